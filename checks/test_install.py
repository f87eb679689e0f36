"""An install outside the checkout, with the run-time dependencies alone, serves a model."""

import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support import server
from tests.support.generated_models import tiny_model

CHECKOUT = Path(__file__).parent.parent


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    python = folder / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-deps", run(python, CHECKOUT / "scripts" / "llama_wheel.py"))
    return python


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, CHECKOUT)
    return next(folder.glob("fitserve-*.whl"))


def git_url(_folder):
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_serves(python, source, tmp_path, monkeypatch):
    run(python, "-m", "pip", "uninstall", "--yes", "fitserve")
    run(
        python,
        "-m",
        "pip",
        "install",
        "--no-compile",
        "--constraint",
        CHECKOUT / "constraints.txt",
        source(tmp_path),
    )
    assert run(python.with_name("fitserve"), "--help")
    monkeypatch.setattr(server, "SERVE", [python.with_name("serve")])
    with (
        server.running_server(
            "--model", tiny_model(tmp_path, "dense"), "--no-calibrate", cwd=tmp_path
        ) as running,
        httpx.Client(base_url=running.url, timeout=60) as client,
    ):
        request = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "ignore_eos": True}
        assert client.post("/v1/chat/completions", json=request).json()["usage"]["completion_tokens"] == 3
        assert client.get("/page/main.js").status_code == 200
