"""The commands that end by themselves, run through `main`."""

import json
import logging
import socket
import subprocess
import sys

import pytest

from fitserve.cli.main import main
from fitserve.core.errors import SettingsError
from tests.support.generated_models import REAL, write_model


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["serve", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return run


def test_the_launcher_imports_nothing_heavy():
    code = "import sys, fitserve.cli.main; print(*sys.modules)"
    imported = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "typer" in imported
    assert not {"llama_cpp", "numpy", "fastapi", "uvicorn", "gguf", "huggingface_hub"} & set(imported)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--ctx 8", "--ctx-size"),
        ("-mdl draft.gguf", "No such option: -mdl"),
        ("x.gguf", "serve --model x.gguf"),
        ("pln", "Did you mean 'plan'?"),
        ("-m a.gguf -c", "'-c' requires an argument"),
        ("-m a.gguf -ctk q3", "--cache-type-k: 'q3' should be 'f32', 'f16'"),
        ("--port 1 worker", "A worker's flags go after its name"),
        ("-m absent.gguf --port 0", "absent.gguf"),
        ("plan -m absent.gguf", "absent.gguf"),
    ],
)
def test_a_mistake_is_one_line_and_a_failure(run, arguments, said):
    status, out, err = run(*arguments.split())
    [line] = err.splitlines()
    assert status != 0 and out == "" and line.startswith("error: ") and said in line


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ((), "would let other machines in without a key"),
        (("--api-key", ""), "would let other machines in without a key"),
        (("--api-key", "secret"), "got as far as listening"),
        (("--allow-no-key",), "whoever reaches this port can use the server"),
    ],
)
def test_listening_beyond_loopback_takes_a_key_or_a_flag(run, monkeypatch, flags, said):
    def listen(host, port):
        raise SettingsError("got as far as listening")

    monkeypatch.setattr("fitserve.cli.serve.listen", listen)
    assert said in run("-m", "a.gguf", "--host", "0.0.0.0", *flags)[2]


def test_a_busy_port(run):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        said = f"error: Port {port} is already in use. Choose another with --port.\n"
        assert run("-m", "a.gguf", "--port", port) == (2, "", said)


def test_plan_obeys_llama_servers_spellings_on_either_side_of_the_command(run, tiny_chat):
    pins = "-c 1024 -t 1 -tb 2 -b 128 -ub 64 -np 3 -ngl 0 -fa off -ctk f32 -ctv f32 -cb --port 9".split()  # noqa: SIM905
    status, out, _ = run("-m", tiny_chat, "-c", 512, "plan", "--json", *pins)
    plan = json.loads(out)
    expected = {
        "fits": True, "n_ctx": 1024, "n_threads": 1, "n_threads_batch": 2, "n_batch": 128, "n_ubatch": 64,
        "n_parallel": 3, "n_gpu_layers": 0, "n_cpu_moe": 0, "flash_attn": False, "type_k": "f32",
    }  # fmt: skip
    assert status == 0 and {key: plan[key] for key in expected} == expected
    parts = ("weights", "kv_cache", "compute", "prompt_cache", "requests", "other")
    assert sum(plan["memory"]["host"][part] for part in parts) == plan["memory"]["host"]["total"]
    assert plan["memory"]["devices"] == [] and plan["predicted"]["decode_tokens_per_s"] > 0


def test_a_plan_that_does_not_fit_is_still_printed(run, tmp_path):
    model = write_model(tmp_path / "big.gguf", REAL["smollm2-135m"], precision="f32", hollow=True)
    status, out, err = run("plan", "-m", model, "--ram", "400MB", "--json")
    plan = json.loads(out)
    assert (status, plan["fits"], err.splitlines()[-1]) == (1, False, f"error: {plan['refusal']}")


def test_a_name_in_brackets_stays_text(run, tiny_chat):
    status, out, _ = run("plan", "-m", tiny_chat, "--alias", "[/bold] :smile:")
    assert status == 0 and "[/bold] :smile: generates text" in out


def test_compare_lists_precisions_largest_first(run, tiny_chat):
    rows = json.loads(run("plan", "-m", tiny_chat, "--compare", "--json")[1])["precisions"]
    sizes = [row["size"] for row in rows]
    assert rows[0]["precision"] == "f32" and sizes == sorted(sizes, reverse=True) and sizes[-1] < sizes[0] / 3


def test_bench_measures_each_model(run, tiny_chat, tiny_encoder):
    flags = ("-m", tiny_chat, "-a", "chat", "-m", tiny_encoder, "-a", "embed", "--no-calibrate", "--json")
    status, out, _ = run("bench", *flags)
    chat, embed = json.loads(out)["models"].values()
    assert (
        status == 0 and min(chat["measured"].values()) > 0 and embed["measured"]["prefill_tokens_per_s"] > 0
    )
    assert embed["measured"]["decode_tokens_per_s"] is embed["predicted"]["decode_tokens_per_s"] is None
