"""A small HTTP client for checks that compare many replies, and that read the server's counters."""

import json
from collections import Counter
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

# No answer and no error for this long is a hang.
PATIENCE_SECONDS = 120
CHAT = "/v1/chat/completions"


class Wrong(Exception):
    """An answer that is not this request's."""


class Refused(Exception):
    """An error that only a restarting server may give."""


def expect(condition: object, what: object) -> None:
    if not condition:
        raise Wrong(str(what)[:400])


class Reply(NamedTuple):
    text: str
    finish_reason: str
    # Each token's own, then those of its alternatives.
    logprobs: tuple[float, ...]

    def difference_from(self, other: "Reply", tolerance: float = 0.0) -> str:
        """Empty if there is none."""
        if (self.text, self.finish_reason) != (other.text, other.finish_reason):
            return f"{self.text!r} ({self.finish_reason}), not {other.text!r} ({other.finish_reason})"
        if len(self.logprobs) != len(other.logprobs):
            return f"{len(self.logprobs)} logprobs, not {len(other.logprobs)}"
        gap = max((abs(a - b) for a, b in zip(self.logprobs, other.logprobs, strict=True)), default=0.0)
        return "" if gap <= tolerance else f"logprobs up to {gap:.3g} off"


class Client:
    def __init__(self, port: int) -> None:
        self._port = port

    def connect(self):
        return closing(HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE_SECONDS))

    def get(self, path: str) -> str:
        with self.connect() as connection:
            connection.request("GET", path)
            return connection.getresponse().read().decode()

    @contextmanager
    def post(self, path: str, body: dict, status: int = 200):
        with self.connect() as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                if response.status == 503:
                    raise Refused
                if response.status != status:
                    raise Wrong(f"status {response.status}: {response.read(300)!r}")
                yield response

    def chat(self, body: dict) -> Reply:
        with self.post(CHAT, body) as response:
            data = response.read().decode()
        if not body.get("stream"):
            return _reply(json.loads(data)["choices"], "message")
        *events, last = [line[6:] for line in data.splitlines() if line.startswith("data: ")]
        events = list(map(json.loads, events))
        expect(last == "[DONE]" and not any("error" in each for each in events), data[-300:])
        return _reply([choice for each in events for choice in each["choices"]], "delta")

    def metrics(self, model: str | None = None) -> Counter:
        """Keyed by name without `fitserve_`, and then by the values of other labels in the labels' order.

        With `model`, other models' samples are left out.
        """
        found: Counter = Counter()
        for family in text_string_to_metric_families(self.get("/metrics")):
            for sample in family.samples:
                labels = dict(sample.labels)
                if labels.pop("model", model) == model or model is None:
                    name = sample.name.removeprefix("fitserve_")
                    found[" ".join([name, *(labels[key] for key in sorted(labels))])] += sample.value
        return found


def _reply(parts: list[dict], key: str) -> Reply:
    entries = [entry for part in parts for entry in (part.get("logprobs") or {}).get("content") or ()]
    return Reply(
        "".join(part[key].get("content") or "" for part in parts),
        parts[-1]["finish_reason"],
        tuple(each["logprob"] for entry in entries for each in (entry, *entry["top_logprobs"])),
    )
