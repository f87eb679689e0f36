import shutil
from pathlib import Path

import pytest

import fitserve
from fitserve.config.settings import load_settings
from fitserve.core.errors import SettingsError

CLEAN = "port: 8081\nmodels:\n  café:\n    model: weights/a.gguf\n    ctx_size: 4096\n    flash_attn: off\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "models.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings({"config": path}, {})

    return read


def test_a_file_of_the_first_release_still_opens(tmp_path):
    (tmp_path / "chat.jinja").touch()
    path = shutil.copy(Path(__file__).with_name("data") / "models-v1.yaml", tmp_path)

    settings = load_settings({"config": path}, {})

    assert {name: options.model_dump(exclude_unset=True) for name, options in settings.models.items()} == {
        "chat": {
            "model": str(tmp_path / "weights/chat.gguf"), "precision": "q8_0", "ctx_size": 8192,
            "gpu_layers": "all", "threads": 6, "threads_batch": 8, "batch_size": 1024, "ubatch_size": 256,
            "parallel": 4, "cont_batching": True, "cpu_moe": False, "n_cpu_moe": 3, "tensor_split": (3, 1),
            "split_mode": "layer", "flash_attn": "on", "cache_type_k": "q8_0", "cache_type_v": "q8_0",
            "cache_ram": 512 * 2**20, "page_from_disk": True, "chat_template": tmp_path / "chat.jinja",
            "speculate": False, "target_gap_ms": 80,
        },
        "embed": {
            "model": str(tmp_path / "t5.safetensors"), "tokenizer": "google/flan-t5-small",
            "pooling": "mean", "truncate": True, "threads": 4,
        },
        "rerank": {"model": "cross-encoder/ms-marco-MiniLM-L6-v2", "threads": 4},
    }  # fmt: skip
    assert settings.machine.model_dump(exclude_unset=True) == {
        "ram": 16 * 10**9, "vram": (8 * 2**30, 4 * 2**30), "calibrate": False,
        "rpc": ({"endpoint": "127.0.0.1:50052", "budget": 8 * 2**30},),
    }  # fmt: skip
    assert settings.server.model_dump(exclude_unset=True) == {
        "host": "127.0.0.1", "port": 8081, "api_key": ("first", "second"),
        "api_key_file": tmp_path / "keys.txt", "allow_no_key": False,
        "allow_origin": ("https://chat.example.com",), "allow_host": ("llm.example.com",),
        "max_body_size": 8 * 2**20, "sse_keep_alive": 0, "shutdown_grace": 5, "log_format": "json",
    }  # fmt: skip


def test_the_packaged_file_is_the_one_in_the_repository():
    packaged = Path(fitserve.__file__).with_name("config") / "models.yaml"
    assert packaged.read_text() == (Path(__file__).parents[2] / "models.yaml").read_text()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("weights/a", ".\\weights\\a"),
        CLEAN.replace("\n", "  \n\n"),
        CLEAN.rstrip(),
        f"---\n{CLEAN}...\n",
        CLEAN.replace("ctx_size", "ctx-size"),
        CLEAN.replace("ctx_size", "--ctx-size"),
        CLEAN.replace("ctx_size", "CTX_SIZE").replace("models", "Models"),
        CLEAN.replace("flash_attn: off", "fa: False"),
        CLEAN.replace("4096", '"4096"'),
        CLEAN + "    threads:\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, content):
    assert read(content) == read(CLEAN)


def test_paths_are_relative_to_the_file_and_repositories_stay(read, tmp_path):
    (tmp_path / "org" / "local").mkdir(parents=True)
    models = read("models:\n  a: org/local\n  b: org/remote:Q4_K_M\n  c: missing.gguf\n").models
    assert [options.model for options in models.values()] == [
        str(tmp_path / "org/local"),
        "org/remote:Q4_K_M",
        str(tmp_path / "missing.gguf"),
    ]


def test_names_and_keys_that_look_like_numbers_stay_as_typed(read):
    settings = read("api_key: 007\nmodels:\n  3.10: a/b\n  no: a/c\n")
    assert (list(settings.models), settings.server.api_key) == (["3.10", "no"], ("007",))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (
            CLEAN.replace("ctx_size", "ctx_sise"),
            "unknown key 'ctx_sise' in models.café. Did you mean 'ctx_size'?",
        ),
        (CLEAN.replace("ctx_size", "n_ctx"), "Did you mean 'ctx_size'?"),
        (CLEAN.replace("ctx_size", "keep_alive"), "Did you mean 'idle_unload'?"),
        (CLEAN.replace("ctx_size", "logit_bias"), "send it in requests"),
        (CLEAN + "    query_prefix: query: \n", "a value with a colon lacks its quotes"),
        (CLEAN.replace("models:", "modles:"), "Did you mean 'models'?"),
        (CLEAN.replace("ctx_size", "ram"), "move it to the top level"),
        (CLEAN.replace("4096", "lots"), "models.café.ctx_size: 'lots' should be a whole number"),
        (CLEAN + "    ctx_size: 1\n", "line 7: 'ctx_size' is given twice"),
        (CLEAN + "    c: 1\n", "ctx_size is given twice"),
        (CLEAN.replace("    ctx", "\tctx"), "line 5: YAML takes spaces here, not a tab"),
        (
            CLEAN.replace("weights/a.gguf", '"C:\\models\\a.gguf"'),
            "write a Windows path without double quotes",
        ),
        (CLEAN.replace("port: ", "port:\xa0"), "no-break spaces"),
        (CLEAN.replace("ctx_size: ", "ctx_size="), "a key lacks its colon"),
        (CLEAN.encode("cp1252"), "Save it as UTF-8"),
        ("version: 2\n" + CLEAN, "version 2 is not known"),
        ("models:\n  chat:\n    ctx_size: 1\n", "models.chat needs `model:`"),
        ("models:\n  - model: a/b\n", "should map each name to its model"),
        ("models:\n", "names no model"),
        ("", "expected `models:`"),
        ("models: " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_one_line_that_names_it(read, content, said):
    with pytest.raises(SettingsError) as raised:
        read(content)
    assert said in str(raised.value)
    assert "models.yaml" in str(raised.value) and "\n" not in str(raised.value)


@pytest.mark.parametrize("value", ["!!int", "!!int x", "!!bool x", "!!timestamp x", "!!set [a]"])
def test_a_tag_that_does_not_suit_its_value_is_one_line(tmp_path, value):
    (path := tmp_path / "models.yaml").write_text(f"port: {value}")
    with pytest.raises(SettingsError, match=r"models\.yaml"):
        load_settings({"config": path}, {})
