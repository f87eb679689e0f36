"""The plug-in that judges llama.cpp's server tests passes only what a listed difference explains."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from checks.llama_server.differences import MEANT
from checks.llama_server.judging import going_on

CONFTEST = """
from checks.llama_server.judging import Difference, Judge

def pytest_configure(config):
    tests = "meant", "otherwise", "later", "aborted", "aborted_on_that_line", "missing_variable"
    ours = lambda found: found == 2
    listed = [Difference("Ours is 2", f"test_{each}", "found == 1", ours) for each in tests]
    config.pluginmanager.register(Judge(listed))
"""
SAMPLE = """
import pytest

def test_sound(found=1):
    assert found == 1

def test_meant(found=2):
    assert found == 1

def test_unlisted(found=2):
    assert found == 1

def test_otherwise(found=3):
    assert found == 1

def test_later(found=2):
    assert found == 1
    assert found == 4

def test_aborted(found=2):
    assert found == 1
    raise ConnectionError

def test_aborted_on_that_line(found=2):
    {}[found == 1]

def test_missing_variable():
    assert found == 1

def test_skipped_after_failing(found=2):
    assert found == 1
    pytest.skip()

@pytest.fixture
def failing():
    assert False

def test_fixture(failing):
    pass
"""


def test_only_a_sound_test_and_a_difference_as_it_is_meant_pass(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_sample.py").write_text(going_on(SAMPLE))
    command = [sys.executable, "-m", "pytest", "-rA", "--rootdir", tmp_path, tmp_path]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout
    found = re.findall(r"^([A-Z]+) \S*::test_(\w+)", output, re.MULTILINE)
    outcomes = {name: outcome for outcome, name in found}
    failing = dict.fromkeys(re.findall(r"def test_(\w+)", SAMPLE), "FAILED")
    assert outcomes == failing | {"sound": "PASSED", "meant": "PASSED"}, output
    assert re.search(r" 1 pass as they stand\n +1 pass but for a difference.*\n +1 Ours is 2\n", output)


@pytest.mark.parametrize(
    ("finish_reason", "tokens", "is_meant"),
    [("stop", 5, True), ("stop", 8, False), ("stop", 9, False), ("tool_calls", 5, False), (None, 5, False)],
)
def test_another_finish_reason_is_meant_only_for_a_reply_that_ended_early(finish_reason, tokens, is_meant):
    [difference] = [
        each for each in MEANT if each.test == "test_chat_completion" and "finish_reason" in each.theirs
    ]
    body = {"choices": [{"finish_reason": finish_reason}], "usage": {"completion_tokens": tokens}}
    assert difference.holds({"res": SimpleNamespace(body=body), "max_tokens": 8}) == is_meant
