"""Gives the tests our command and our models, and judges what they find by `differences`."""

import inspect
import re
import sys
from copy import copy
from pathlib import Path

import pytest
import utils
from gguf import GGUFReader, GGUFValueType, GGUFWriter, Keys
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata

from checks.llama_server.differences import COMPARING_RUNS, LACKING, MEANT
from checks.llama_server.judging import Judge
from tests.support import real_models
from tests.support.generated_models import tiny_model

_START, _STOP = utils.ServerProcess.start, utils.ServerProcess.stop


def _coder(folder: Path) -> Path:
    """No real model that fills gaps is small enough, so this has random weights."""
    path = folder / "coder.gguf"
    keys = Keys.Tokenizer.FIM_PRE_ID, Keys.Tokenizer.FIM_SUF_ID, Keys.Tokenizer.FIM_MID_ID
    ids = {key: MetadataDetails(GGUFValueType.UINT32, token) for token, key in enumerate(keys, 1)}
    copy_with_new_metadata(GGUFReader(tiny_model(folder, context=2048)), GGUFWriter(path, "llama"), ids, [])
    return path


@pytest.fixture(scope="session")
def _models(tmp_path_factory):
    """By a word in the name of the repository that each stands in for."""
    coder = _coder(tmp_path_factory.mktemp("coder"))
    return {
        "bert": real_models.minilm(),
        "rerank": real_models.ms_marco(),
        "infill": coder,
        "": real_models.smollm2(),
    }


@pytest.fixture(scope="session")
def _running():
    """The one server, by its settings. Starting takes seconds, so the next test may use it too."""
    running = {}
    yield running
    for server in running.values():
        _STOP(server)


@pytest.fixture(autouse=True)
def _our_server(request, monkeypatch, _models, _running):
    needs_a_new_one = re.search("cache|prompt_n|sleep", inspect.getsource(request.function))

    def start(server, *arguments, **keywords):
        if server.server_host != "127.0.0.1":
            pytest.fail("Servers under test listen on loopback.")
        if repository := server.model_hf_repo:
            server.model_file = next(path for word, path in _models.items() if word in repository)
        if re.search(COMPARING_RUNS, request.node.name):
            server.model_file = real_models.smollm2("f32")
        server.model_hf_repo = server.model_hf_file = None
        server.server_path = Path(sys.executable).with_name("serve")
        settings = repr(sorted(vars(server).items()))
        if needs_a_new_one or settings not in _running:
            while _running:
                _STOP(_running.popitem()[1])
            _START(own := copy(server), *arguments, **keywords)
            _running[settings] = own

    monkeypatch.setenv("FITSERVE_CALIBRATE", "false")
    monkeypatch.setattr(utils.ServerProcess, "start", start)
    monkeypatch.setattr(utils.ServerProcess, "stop", lambda server: None)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Judge(MEANT))
    utils.ServerPreset.load_all = lambda: None


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if reason := next(
            (reason for reason, names in LACKING.items() if re.search(names, item.nodeid)), None
        ):
            item.add_marker(pytest.mark.skip(reason))
