"""Sends a crowd's requests to one model at a time, and judges each reply."""

import json
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from itertools import count

import numpy as np

from tests.support.replies import CHAT, Client, Refused, Reply, Wrong, expect
from tests.support.soak.cases import SHARES, Case, make_case, overflowing_case
from tests.support.soak.subjects import CONTEXT, EMBEDDER

# Few clients leave room for long drafts, and many fill the KV cache.
CROWDS = (16, 8, 3)
# For each thing that must have happened, the counter that shows it.
_COUNTERS = {
    "cached prefixes": "cached_prompt_tokens_total",
    "reads of the disk cache": "disk_cache_read_tokens_total",
    "preemption": "pauses_total",
    "hang-ups": f"http_requests_total {CHAT} 499",
} | {
    f"{outcome} drafts from the source {source}": f"draft_tokens_by_source_total {outcome} {source}"
    for source in ("ngram", "grammar", "drafter")
    for outcome in ("accepted", "rejected")
}
# One request in so many overflows the KV cache.
_OVERFLOW_EVERY = 300


class Traffic:
    """Each of its cases is first served alone, without a cache. Later replies must be the same."""

    def __init__(self, client: Client, model: str, cases: int, tolerance: float = 0.0) -> None:
        self.model = model
        self._client, self._tolerance = client, tolerance
        self._known: list[tuple[Case, Reply]] = []
        for number in range(cases):
            case = make_case(model, number)
            if number % 4 == 3 and number > len(SHARES):
                case = self._known[-1][0].followed_by(self._known[-1][1].text)
            self._known.append((case, self._alone(case.body)))
        self._check_that_features_matter()
        self._overflowing = overflowing_case(model).body
        self._overflowed = self._alone(self._overflowing)
        self._texts = [f"passage {number} " * (number + 1) for number in range(8)]
        self._vectors = self._embed(list(range(len(self._texts))))
        self._seen: Counter = Counter()
        self._sent = count()
        self._weights = {
            self._chat: 80, self._hang_up_in_stream: 7, self._hang_up_unanswered: 4, self._embeddings: 4,
            self._oversized_prompt: 2, self._oversized_schema: 1, self._broken_body: 2,
        }  # fmt: skip

    def send(self, numbers: range, clients: int, before: Callable[[int], None] = lambda _: None) -> Counter:
        """Counts the outcomes: `right`, `error`, and a line for each that is wrong or hung."""

        def send_one(number: int) -> str:
            before(number)
            chance = random.Random(number)
            [kind] = chance.choices(list(self._weights), list(self._weights.values()))
            try:
                (kind if next(self._sent) % _OVERFLOW_EVERY else self._overflow)(chance)
            except TimeoutError:
                return f"hung: {self.model}, request {number}"
            except (Refused, OSError, HTTPException):
                return "error"
            except (Wrong, LookupError, ValueError) as wrong:
                return f"wrong: {self.model}, request {number}: {wrong}"
            return "right"

        with ThreadPoolExecutor(clients) as pool:
            return Counter(pool.map(send_one, numbers))

    def send_and_count(self, numbers: range, clients: int) -> Counter:
        """As `send`, and it notes what the server did meanwhile."""
        before = self._client.metrics(self.model)
        outcomes = self.send(numbers, clients)
        self._seen += self._client.metrics(self.model) - before
        return outcomes

    def unexercised(self) -> Iterator[str]:
        """What has never happened to this model in a crowd."""
        yield from (f"{self.model}: {what}" for what, key in _COUNTERS.items() if not self._seen[key])
        yield from (f"{self.model}: {feature}" for feature in SHARES if not self._seen[feature])

    def _alone(self, body: dict) -> Reply:
        return self._client.chat(body | {"cache_prompt": False})

    def _check_that_features_matter(self) -> None:
        """Otherwise a reply with another's image or adapter would pass."""
        case, reply = self._known[len(SHARES)]
        opening, question = case.body["messages"]
        [other_image, _] = next(
            parts
            for number in range(100)
            if len(parts := make_case(self.model, number).body["messages"][1]["content"]) == 2
            and parts[0] != question["content"][0]
        )
        changes = {
            "adapter": {"lora": [{"id": 0, "scale": 0}]},
            "image": {"messages": [opening, question | {"content": [other_image, question["content"][1]]}]},
        }
        for feature, change in changes.items():
            is_changed = self._alone(case.body | change).difference_from(reply, 2 * self._tolerance)
            expect(is_changed, f"{self.model}: another {feature} changes no reply")

    def _chat(self, chance: random.Random) -> None:
        at = chance.randrange(len(self._known))
        case, alone = self._known[at]
        reply = self._client.chat(case.body | {"stream": chance.random() < 0.5})
        difference = reply.difference_from(alone, self._tolerance)
        expect(not difference, f"case {at} {sorted(case.features)}: {difference}")
        self._seen.update(case.features)

    def _overflow(self, _: random.Random) -> None:
        difference = self._client.chat(self._overflowing).difference_from(self._overflowed)
        expect(not difference, f"the choices that overflow: {difference}")

    def _embeddings(self, chance: random.Random) -> None:
        known = chance.sample(range(len(self._texts)), chance.randrange(1, 4))
        gap = np.abs(self._embed(known) - self._vectors[known]).max()
        expect(gap <= self._tolerance, f"vectors {known} are {gap:.3g} off")

    def _hang_up_in_stream(self, chance: random.Random) -> None:
        with self._client.post(CHAT, self._body(chance, stream=True, max_tokens=150)) as response:
            for _ in range(chance.randrange(6)):
                response.readline()

    def _hang_up_unanswered(self, chance: random.Random) -> None:
        with self._client.connect() as connection:
            connection.request("POST", CHAT, json.dumps(self._body(chance, max_tokens=150)))
            time.sleep(chance.random() / 50)

    def _oversized_prompt(self, chance: random.Random) -> None:
        body = {"model": self.model, "prompt": "a " * chance.randrange(CONTEXT, 10 * CONTEXT)}
        error = self._refusal("/v1/completions", body)
        expect(error["code"] == "context_length_exceeded", error)

    def _oversized_schema(self, chance: random.Random) -> None:
        nested: dict = {"type": "string"}
        for _ in range(300):
            nested = {"type": "array", "items": nested}
        wrapped = {"type": "json_schema", "json_schema": {"name": "deep", "schema": nested}}
        error = self._refusal(CHAT, self._body(chance, response_format=wrapped))
        expect(error["message"], "an error without a message")

    def _broken_body(self, chance: random.Random) -> None:
        error = self._refusal(CHAT, self._body(chance, messages=7))
        expect(error["param"] == "messages", error)

    def _body(self, chance: random.Random, **fields) -> dict:
        return chance.choice(self._known)[0].body | fields

    def _refusal(self, path: str, body: dict) -> dict:
        with self._client.post(path, body, 400) as response:
            return json.load(response)["error"]

    def _embed(self, known: list[int]) -> np.ndarray:
        body = {"model": EMBEDDER, "input": [self._texts[each] for each in known]}
        with self._client.post("/v1/embeddings", body) as response:
            return np.array([item["embedding"] for item in json.load(response)["data"]])
