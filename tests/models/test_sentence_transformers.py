"""A sentence-transformers checkpoint's settings reach its GGUF, and earlier imports keep opening."""

import hashlib
import json

import pytest

from fitserve.llama.header import read_header
from fitserve.models import cache as cache_module
from fitserve.models.checkpoint import location
from fitserve.models.inventory import stored_models
from tests.support.checkpoints import write_checkpoint
from tests.support.real_models import imported


def with_prompts(folder, **config):
    (folder / "config_sentence_transformers.json").write_text(json.dumps(config))
    return folder


def prompts(path):
    metadata = read_header(path).metadata
    return tuple(metadata.get(f"fitserve.prompt.{role}") for role in ("query", "document"))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"prompts": {"query": "Instruct: é\nQuery:", "document": ""}}, ("Instruct: é\nQuery:", None)),
        ({"prompts": {"query": "q: ", "document": "", "passage": "p: "}}, ("q: ", "p: ")),
        ({"prompts": {"sts": "s: ", "query": "q: "}, "default_prompt_name": "sts"}, ("q: ", "s: ")),
        ({"prompts": None, "default_prompt_name": None}, (None, None)),
    ],
)
def test_prompts_are_carried_over(tmp_path, cache, config, expected):
    folder = with_prompts(write_checkpoint(tmp_path / "m"), **config)
    assert prompts(imported(folder)) == expected


@pytest.mark.parametrize(
    ("own", "tokenizers", "expected"), [(256, 512, 256), (None, 128, 128), (None, 1e30, None)]
)
def test_the_length_at_which_it_cuts_is_carried_over(tmp_path, cache, own, tokenizers, expected):
    folder = write_checkpoint(tmp_path / "m")
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": own}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": tokenizers}))
    assert read_header(imported(folder)).metadata.get("fitserve.max_seq_length") == expected


def test_edited_prompts_are_imported_again(tmp_path, cache):
    folder = with_prompts(write_checkpoint(tmp_path / "m"), prompts={"query": "a"})
    imported(folder)
    assert prompts(imported(with_prompts(folder, prompts={"query": "longer"}))) == ("longer", None)


@pytest.fixture
def earlier(hub, monkeypatch):
    """An import of org/repo by the first importer, which knew neither the prompts nor their file."""
    with_prompts(write_checkpoint(hub.repository("org/repo")), prompts={"query": "q: "})
    with monkeypatch.context() as first:
        first.setattr(location, "_SENTENCE_TRANSFORMERS", ())
        first.setattr("fitserve.models.checkpoint.importer.describe_modules", lambda *_: None)
        path = imported("org/repo")
    # Where release 0.1.0 put it.
    key = {"model": "org/repo", "revision": hub.commit, "part": "", "importer": 1}
    assert path.parent.name == f"repo-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]}"
    assert prompts(path) == (None, None)
    return path


def test_an_earlier_import_is_made_again_once_and_without_downloading_its_weights(earlier, hub):
    hub.downloads.clear()
    path = imported("org/repo")
    assert prompts(path) == ("q: ", None) and hub.downloads == ["config_sentence_transformers.json"]
    kinds = {item.files[0]: item.kind for item in stored_models()}
    assert (kinds[earlier], kinds[path]) == ("outdated", "imported")
    hub.requests.clear()
    assert imported("org/repo") == path and not hub.requests


def test_an_earlier_import_opens_offline_and_without_its_source(earlier, hub, tmp_path):
    hub.stop()
    for file in tmp_path.glob("downloads/**/model.safetensors"):
        file.unlink()
    assert imported("org/repo") == imported("org/repo", "auto") == earlier


def test_an_earlier_import_opens_from_a_cache_that_cannot_be_written(earlier, monkeypatch):
    def refuse(_):
        raise PermissionError(30, "Read-only file system")

    monkeypatch.setattr(cache_module.Entry, "lock", refuse)
    assert imported("org/repo") == earlier


def test_other_checkpoints_keep_the_first_importers_key(tmp_path, cache):
    imported(write_checkpoint(tmp_path / "m"))
    assert [entry.importer for entry in cache_module.stored_entries()] == [1]
