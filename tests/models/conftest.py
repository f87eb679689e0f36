import os
import re

import pytest
from huggingface_hub import constants

from tests.support.hub import running_hub


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache in place of the one that holds the real models."""
    monkeypatch.setenv("FITSERVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home, so that the developer's own Ollama, LM Studio and llama.cpp are not found."""
    folder = tmp_path / "home"
    folder.mkdir()
    for name in list(os.environ):
        if re.match("OLLAMA_|LMSTUDIO_|LLAMA_|XDG_|HF_HOME|(HF|HUGGINGFACE)_HUB_CACHE|(LOCAL)?APPDATA", name):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("USERPROFILE", str(folder))
    monkeypatch.setattr("fitserve.models.other_programs.ollama._SERVICE_STORE", tmp_path / "service")
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch, cache, home):
    """Stands in for the hub, in this process and in those that it starts."""
    with running_hub(tmp_path / "hub") as running:
        downloads = str(tmp_path / "downloads")
        monkeypatch.setenv("HF_ENDPOINT", running.url)
        monkeypatch.setenv("HF_HUB_CACHE", downloads)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        # huggingface_hub read those variables when it was imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, running.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", running.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", downloads)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield running
