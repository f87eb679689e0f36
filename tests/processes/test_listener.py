import errno
import socket

import pytest

from fitserve.core.errors import SettingsError
from fitserve.processes.listener import is_loopback, listen, listen_on_ipv6_too, url_of


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "localhost", "::1", "[::1]"])
def test_loopback(host):
    assert is_loopback(host)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.1"])
def test_beyond_loopback(host):
    assert not is_loopback(host)


def test_a_busy_port_is_named():
    with listen("localhost", 0) as first:
        port = first.getsockname()[1]
        assert url_of(first) == f"http://127.0.0.1:{port}"
        with pytest.raises(SettingsError, match=f"Port {port} is already in use"):
            listen("127.0.0.1", port)


def test_tokens_are_not_held_back_by_nagles_algorithm():
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        accepted, _ = listener.accept()
        with accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_named_address_is_the_only_one():
    with listen_on_ipv6_too("127.0.0.1", 0) as second:
        assert second is None


@pytest.mark.parametrize("code", [errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL, errno.EADDRINUSE])
def test_localhost_does_without_ipv6_and_warns_of_a_rival(monkeypatch, caplog, code):
    def refuse(*_, **__):
        raise OSError(code, "refused")

    monkeypatch.setattr(socket, "create_server", refuse)
    with listen_on_ipv6_too("localhost", 8080) as second:
        assert second is None
    assert ("Another program has [::1]:8080" in caplog.text) == (code == errno.EADDRINUSE)
