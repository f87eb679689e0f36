"""Gives the tests our command and our models, and judges what they find by `differences`."""

import re
import sys
import traceback
from collections import Counter
from pathlib import Path

import pytest
import utils
from gguf import GGUFReader, GGUFValueType, GGUFWriter, Keys
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata

from checks.llama_server.differences import LACKING, MEANT
from tests.support import real_models
from tests.support.generated_models import tiny_model

_failures: list[tuple[str, str]] = []
_outcomes: Counter[str] = Counter()
_reasons: Counter[str] = Counter()


def failed(assertion: str) -> None:
    _failures.append((assertion, repr(sys.exception())[:600]))


def _coder(folder: Path) -> Path:
    """No real model that fills gaps is small enough, so this has random weights."""
    path = folder / "coder.gguf"
    keys = Keys.Tokenizer.FIM_PRE_ID, Keys.Tokenizer.FIM_SUF_ID, Keys.Tokenizer.FIM_MID_ID
    ids = {key: MetadataDetails(GGUFValueType.UINT32, token) for token, key in enumerate(keys, 1)}
    copy_with_new_metadata(GGUFReader(tiny_model(folder, context=2048)), GGUFWriter(path, "llama"), ids, [])
    return path


@pytest.fixture(scope="session", autouse=True)
def _our_server(tmp_path_factory):
    others = {"bert": real_models.minilm(), "rerank": real_models.ms_marco()}
    others["infill"] = _coder(tmp_path_factory.mktemp("coder"))
    chat, start = real_models.smollm2(), utils.ServerProcess.start

    def start_ours(server, *arguments, **keywords):
        assert server.server_host == "127.0.0.1", "Servers under test listen on loopback."
        if repository := server.model_hf_repo:
            server.model_file = next((path for word, path in others.items() if word in repository), chat)
        server.model_hf_repo = server.model_hf_file = None
        server.server_path = Path(sys.executable).with_name("serve")
        start(server, *arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FITSERVE_CALIBRATE", "false")
        patch.setattr(utils.ServerProcess, "start", start_ours)
        yield


def pytest_configure() -> None:
    utils.ServerPreset.load_all = lambda: None


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if reason := next(
            (reason for reason, names in LACKING.items() if re.search(names, item.nodeid)), None
        ):
            item.add_marker(pytest.mark.skip(reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item):
    _failures.clear()
    try:
        yield
    except Exception as error:
        *_, frame = (each for each in traceback.extract_tb(error.__traceback__) if "/unit/" in each.filename)
        failed(frame.line or "")
    reasons = {(assertion, error): _meant(f"{item.name} {assertion}") for assertion, error in _failures}
    if unmeant := [
        f"{assertion}\n    {error}" for (assertion, error), reason in reasons.items() if not reason
    ]:
        pytest.fail("\n".join(dict.fromkeys(unmeant[:8])), pytrace=False)
    _outcomes["pass but for a difference that is meant" if reasons else "pass as they stand"] += 1
    _reasons.update(set(reasons.values()))


def _meant(failure: str) -> str | None:
    return next((reason for reason, pattern in MEANT.items() if re.search(pattern, failure)), None)


def pytest_terminal_summary(terminalreporter) -> None:
    for text, count in (*_outcomes.items(), *_reasons.most_common()):
        terminalreporter.write_line(f"{count:4} {text}")
