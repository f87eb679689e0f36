"""Requests that make a server touch the memory that its plan reserves."""

from random import Random
from time import monotonic

from benchmarks import texts
from benchmarks.client import Endpoint, Json, at_once
from benchmarks.servers import engine_counts


def run_full_load(server: Endpoint, plan: Json, seconds: float) -> None:
    """Every sequence at once and a full batch; then, for `seconds`, prompts that fill the caches."""
    if plan["task"] == "embed":
        _embed(server, plan)
        return
    rng = Random(0)

    def complete(length: int, tokens: int) -> None:
        # Ids give an exact length in any vocabulary, and these exist in all.
        prompt = [rng.randrange(64, 256) for _ in range(min(length, plan["context_length"] - tokens))]
        server.post("/v1/completions", prompt=prompt, max_tokens=tokens, temperature=0.8, ignore_eos=True)

    at_once(lambda _: complete(2, 6), list(range(plan["n_parallel"])))
    complete(plan["n_ubatch"] + 1, 2)
    deadline = monotonic() + seconds
    while monotonic() < deadline:
        complete(plan["n_ubatch"], 2)


def unfilled_cache(server: Endpoint, plan: Json) -> int:
    """The bytes of the planned prompt cache that hold nothing yet."""
    return plan["memory"]["host"]["prompt_cache"] - int(engine_counts(server)["prompt_cache_bytes"])


def _embed(server: Endpoint, plan: Json) -> None:
    rng = Random(0)
    longest = [texts.words(rng, plan["context_length"]) for _ in range(2)]
    short = [texts.words(rng, rng.randint(1, 5)) for _ in range(plan["n_seq_max"])]
    at_once(lambda batch: server.post("/v1/embeddings", input=batch, truncate=True), [longest, short])
