"""Time a long prompt's first token: computed, and read from disk after the server process was killed."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from random import Random
from statistics import median

from benchmarks import models, tables, texts
from benchmarks.client import Endpoint, Json
from benchmarks.results import Results
from benchmarks.servers import engine_counts
from tests.support.server import Server, running_server

WANTED_GAIN = 10
_ALTERNATIVES = 20


def first_token(server: Endpoint, prompt: list[int], **fields: object) -> Json:
    asked = {"max_tokens": 1, "temperature": 0, "logprobs": _ALTERNATIVES}
    sent = time.perf_counter()
    body = server.post("/v1/completions", prompt=prompt, **asked, **fields)
    seconds, reply = time.perf_counter() - sent, json.loads(body)
    return {
        "seconds": seconds,
        "cached": reply["usage"]["prompt_tokens_details"]["cached_tokens"],
        "logprobs": reply["choices"][0]["logprobs"]["top_logprobs"][0],
    }


def crash(running: Server, folder: Path, *, from_the_device: bool) -> None:
    """The new process gets one short request, since the first of any kind builds the request's types."""
    running.kill_server_process()
    running.wait_until_healthy()
    first_token(Endpoint(running.url), [1])
    for path in folder.iterdir() if from_the_device else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_round(running: Server, folder: Path, rng: Random, length: int) -> dict[str, Json]:
    server = Endpoint(running.url)
    prompt = json.loads(server.post("/tokenize", content=texts.prose(rng, 2 * length)))["tokens"][:length]
    written = engine_counts(server)["disk_cache_written_bytes"]
    found = {"Computed, and stored": first_token(server, prompt)}
    time.sleep(0.2)
    found["Computed, and stored"]["bytes"] = engine_counts(server)["disk_cache_written_bytes"] - written
    for name, from_the_device in (("the system's cache", False), ("the device", True)):
        crash(running, folder, from_the_device=from_the_device)
        found[f"After a crash, from {name}"] = first_token(server, prompt)
    return found


def difference(found: Json, cold: Json) -> float:
    """The largest, among the likeliest tokens of both."""
    shared = found["logprobs"].keys() & cold["logprobs"].keys()
    return max(abs(found["logprobs"][token] - cold["logprobs"][token]) for token in shared)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=models.CHAT_MODEL, help=models.MODEL_HELP)
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=3)
    results = Results(parser, "disk_cache")
    options = results.options
    flags = (
        "--model",
        models.gguf_of(options.model),
        "--cache-disk",
        "16GiB",
        "--ctx-size",
        options.tokens + 256,
    )
    with (
        tempfile.TemporaryDirectory() as cache,
        running_server(*flags, "--no-calibrate", env={"FITSERVE_CACHE_DIR": cache}) as running,
    ):
        folder = Path(cache, "prompts")
        first_token(Endpoint(running.url), [1])
        rounds = [one_round(running, folder, Random(seed), options.tokens) for seed in range(options.rounds)]
    cold, *warm = rounds[0]
    gains = {name: [each[cold]["seconds"] / each[name]["seconds"] for each in rounds] for name in warm}
    rows = [
        [
            name,
            f"{min(each[name]['cached'] for each in rounds):,}",
            tables.figure(median(each[name]["seconds"] for each in rounds)),
            tables.ratio(gains[name]) if name in gains else "",
            f"{max(difference(each[name], each[cold]) for each in rounds):.3f}" if name in gains else "",
        ]
        for name in rounds[0]
    ]
    heads = [f"{options.tokens:,} tokens", "Cached", "Seconds", "Sooner", "Logprobs differ by"]
    stored = f"A prompt takes {tables.mebibytes(rounds[0][cold]['bytes'])} MiB."
    results.save(f"{tables.table(heads, rows)}\n\n{stored}", rounds=rounds)
    print(results.markdown)
    if min(map(median, gains.values())) < WANTED_GAIN:
        sys.exit(f"The first token came less than {WANTED_GAIN} times sooner.")


if __name__ == "__main__":
    main()
