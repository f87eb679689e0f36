"""An install outside the checkout, with the run-time dependencies alone, serves a model."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import pytest

from tests.support import server
from tests.support.generated_models import tiny_model
from tests.support.kernels import best_set

CHECKOUT = Path(__file__).parent.parent


def run(*command, **variables):
    return subprocess.run(
        command, env=os.environ | variables, check=True, stdout=subprocess.PIPE, text=True
    ).stdout.strip()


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
    # `make install` has compiled the other instruction sets already.
    monkeypatch.setenv("CMAKE_ARGS", f"-DFITSERVE_SETS={best_set()}")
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
    assert_serves_on_our_kernels(tmp_path)


def test_the_portable_build_of_the_image_takes_our_kernels(tmp_path, monkeypatch):
    script = CHECKOUT / "scripts" / "llama_wheel.py"
    with zipfile.ZipFile(
        run(sys.executable, script, "--portable", CMAKE_ARGS="-DGGML_CPU_ALL_VARIANTS=ON")
    ) as built:
        built.extractall(tmp_path)
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path / "llama_cpp" / "lib"))
    assert any("libggml-cpu-" in path for path in assert_serves_on_our_kernels(tmp_path))


def assert_serves_on_our_kernels(folder):
    """Returns the files that the server had mapped."""
    with (
        server.running_server(
            "--model", tiny_model(folder, "dense"), "--no-calibrate", cwd=folder
        ) as running,
        httpx.Client(base_url=running.url, timeout=60) as client,
    ):
        request = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "ignore_eos": True}
        assert client.post("/v1/chat/completions", json=request).json()["usage"]["completion_tokens"] == 3
        assert client.get("/page/main.js").status_code == 200
        assert client.get("/plan").json()["kernels"] == best_set()
        return [each.path for each in running.server_process().memory_maps()]
