"""Ollama keeps a manifest at HOST/NAMESPACE/MODEL/TAG, which names its files under `blobs` by digest."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fitserve.models.other_programs.found import Found, entries, expanded, folder_from, read_object

PROGRAM = "Ollama"
# Where its Linux installer's service keeps them.
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
# Newer releases read the first, and fall back to the second.
_MANIFESTS = ("manifests-v2", "manifests")
_OWN_HOSTS = ("ollama.com", "registry.ollama.ai")
_LAYER = "application/vnd.ollama.image."
# Its first releases called the template a prompt.
_MODELFILE = {"prompt": "template"} | {kind: kind for kind in ("template", "system", "params", "messages")}


def models() -> list[Found]:
    chosen = folder_from("OLLAMA_MODELS")
    found: dict[str, Found] = {}
    for store in [chosen] if chosen else [expanded("~/.ollama/models"), _SERVICE_STORE]:
        for path in (path for tree in _MANIFESTS for path in entries(store / tree, "*/*/*/[!.]*")):
            # One manifest of a shape that we do not know must not hide the others.
            with suppress(LookupError, TypeError, AttributeError, ValueError):
                model = _model(store, path)
                found.setdefault(model.name.lower(), model)
    return [*found.values()]


def _model(store: Path, path: Path) -> Found:
    host, namespace, model, tag = path.parts[-4:]
    name = f"{host}/{namespace}/{model}"
    if host in _OWN_HOSTS:
        name = model if namespace == "library" else f"{namespace}/{model}"
    manifest = next(_with_gguf(store, read_object(path)), None)
    if manifest is None:
        return Found(f"{name}:{tag}", PROGRAM, path, obstacle="it has no GGUF on this disk")
    weights, *more = _layers(store, manifest, "model")
    obstacle = None
    if more:
        obstacle = "its shards are stored under names by which llama.cpp cannot find them"
    elif _layers(store, manifest, "adapter"):
        obstacle = "it needs a LoRA adapter"
    config = read_object(_blob(store, manifest["config"]))
    precision = str(config.get("file_type", "")).lower()
    short_names = [f"{each}/{namespace}/{model}:{tag}" for each in _OWN_HOSTS if host in _OWN_HOSTS]
    if "/" not in name:
        # With a slash, the name alone means a repository on the hub.
        short_names += [name, f"{namespace}/{model}:{tag}"]
    projector = next(iter(_layers(store, manifest, "projector")), None)
    modelfile = {kind: path for layer, kind in _MODELFILE.items() for path in _layers(store, manifest, layer)}
    found = Found(
        f"{name}:{tag}", PROGRAM, weights, precision or None, tuple(short_names), obstacle, projector
    )
    return replace(found, modelfile=modelfile, renderer=str(config.get("renderer") or ""))


def _with_gguf(store: Path, manifest: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A manifest may list one for each of Ollama's runners, in place or as a blob."""
    if "manifests" in manifest:
        for child in sorted(manifest["manifests"], key=lambda child: child.get("runner") != "llamacpp"):
            if whole := child if child.get("layers") else read_object(_blob(store, child)):
                yield from _with_gguf(store, whole)
    elif (weights := _layers(store, manifest, "model")) and all(map(os.path.isfile, weights)):
        yield manifest


def _layers(store: Path, manifest: dict[str, Any], kind: str) -> list[Path]:
    return [_blob(store, layer) for layer in manifest["layers"] or () if layer["mediaType"] == _LAYER + kind]


def _blob(store: Path, layer: dict[str, Any]) -> Path:
    if not re.fullmatch(r"sha256[:-][0-9a-fA-F]{64}", layer["digest"]):
        raise ValueError("not a digest")
    return store / "blobs" / str(layer["digest"]).replace(":", "-")
