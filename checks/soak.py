"""Mixed requests against a real server: none lost or crossed and memory level, then again while it is killed.

python -m checks.soak [--requests 5000] [--kills 10]
"""

import argparse
import json
import random
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import numpy as np

from tests.support.crowd import watching
from tests.support.generated_models import tiny_model
from tests.support.server import Server, running_server

CLIENTS = 16
# Small enough that requests evict and pause each other.
CONTEXT = 768
# No answer and no error for this long is a hang.
PATIENCE_SECONDS = 60
KNOWN_INPUTS = 40
# Batch shape changes rounding.
TOLERANCE = 5e-3
ALLOWED_GROWTH = 4 * 2**20


class Wrong(Exception):
    """An answer that is not this request's."""


class Refused(Exception):
    """An error that only a restarting server may give."""


def expect(condition: bool, what: object) -> None:
    if not condition:
        raise Wrong(str(what)[:300])


class Traffic:
    """Each kind of request knows its own right answer."""

    def __init__(self, server: Server) -> None:
        self._port = server.port
        chance = random.Random(0)
        openings = ["".join(chance.choices("abcdefgh ", k=40)) for _ in range(4)]
        self._texts = [
            chance.choice(openings) + "".join(chance.choices("abcdefgh ", k=chance.randrange(5, 50)))
            for _ in range(KNOWN_INPUTS)
        ]
        self._logprobs = [
            self._complete(known)["logprobs"]["token_logprobs"] for known in range(KNOWN_INPUTS)
        ]
        self._vectors = self._embed(range(KNOWN_INPUTS))
        for answers in (np.array(self._logprobs), self._vectors):
            gaps = np.abs(answers[:, None] - answers).max(axis=2) + np.eye(KNOWN_INPUTS)
            expect(gaps.min() > 2 * TOLERANCE, "two inputs are too alike to tell a crossed answer")
        self.weights = {
            self.completion: 25, self.streamed_chat: 20, self.schema: 10, self.embeddings: 15,
            self.hang_up_in_stream: 10, self.hang_up_unanswered: 5,
            self.oversized_prompt: 5, self.oversized_schema: 5, self.broken_body: 5,
        }  # fmt: skip

    def completion(self, chance: random.Random) -> None:
        known = chance.randrange(KNOWN_INPUTS)
        logprobs = self._complete(known)["logprobs"]["token_logprobs"]
        expect(np.allclose(logprobs, self._logprobs[known], atol=TOLERANCE, rtol=0), (known, logprobs))

    def streamed_chat(self, chance: random.Random) -> None:
        letter, length = chr(chance.randrange(65, 91)), chance.randrange(1, 24)
        body = self._chat(chance, stream=True, max_tokens=length, logit_bias={ord(letter): 100})
        with self._post("/v1/chat/completions", body) as response:
            lines = [line[6:] for line in response.read().decode().splitlines() if line.startswith("data: ")]
        expect(lines[-1] == "[DONE]", lines[-1])
        text = "".join(json.loads(line)["choices"][0]["delta"].get("content") or "" for line in lines[:-1])
        expect(text == letter * length, (letter, length, text))

    def schema(self, chance: random.Random) -> None:
        ticket = chance.randrange(10**9)
        properties = {"ticket": {"const": ticket}, "ok": {"type": "boolean"}}
        with self._post("/v1/chat/completions", self._with_schema(chance, properties)) as response:
            content = json.load(response)["choices"][0]["message"]["content"]
        expect(json.loads(content)["ticket"] == ticket, (ticket, content))

    def embeddings(self, chance: random.Random) -> None:
        known = chance.sample(range(KNOWN_INPUTS), chance.randrange(1, 4))
        expect(np.allclose(self._embed(known), self._vectors[known], atol=TOLERANCE, rtol=0), known)

    def hang_up_in_stream(self, chance: random.Random) -> None:
        with self._post("/v1/chat/completions", self._chat(chance, stream=True, ignore_eos=True)) as response:
            for _ in range(chance.randrange(6)):
                response.readline()

    def hang_up_unanswered(self, chance: random.Random) -> None:
        with self._connect() as connection:
            connection.request(
                "POST", "/v1/chat/completions", json.dumps(self._chat(chance, ignore_eos=True))
            )
            time.sleep(chance.random() / 50)

    def oversized_prompt(self, chance: random.Random) -> None:
        body = {"model": "chat", "prompt": "a " * chance.randrange(CONTEXT, 10 * CONTEXT)}
        with self._post("/v1/completions", body, 400) as response:
            error = json.load(response)["error"]
        expect(error["code"] == "context_length_exceeded", error)

    def oversized_schema(self, chance: random.Random) -> None:
        nested: dict = {"type": "string"}
        for _ in range(300):
            nested = {"type": "array", "items": nested}
        with self._post("/v1/chat/completions", self._with_schema(chance, {"deep": nested}), 400) as response:
            expect(json.load(response)["error"]["message"], "an error without a message")

    def broken_body(self, chance: random.Random) -> None:
        with self._post("/v1/chat/completions", self._chat(chance, messages=7), 400) as response:
            error = json.load(response)["error"]
        expect(error["param"] == "messages", error)

    def unfinished(self) -> int:
        with self._connect() as connection:
            connection.request("GET", "/metrics")
            metrics = connection.getresponse().read().decode()
        gauges = re.findall(
            r"^fitserve_(?:requests_running|requests_waiting|kv_used_tokens)\S* (\S+)", metrics, re.M
        )
        expect(gauges, "no gauges in /metrics")
        return int(sum(map(float, gauges)))

    def _complete(self, known: int) -> dict:
        body = {"prompt": self._texts[known], "max_tokens": 6, "logprobs": 0, "logit_bias": {65 + known: 100}}
        with self._post("/v1/completions", {"model": "chat", **body}) as response:
            choice = json.load(response)["choices"][0]
        expect(choice["text"] == chr(65 + known) * 6, (known, choice["text"]))
        return choice

    def _embed(self, known) -> np.ndarray:
        body = {"model": "embed", "input": [self._texts[each] for each in known]}
        with self._post("/v1/embeddings", body) as response:
            return np.array([item["embedding"] for item in json.load(response)["data"]])

    def _chat(self, chance: random.Random, **fields) -> dict:
        content = f"{chance.choice(self._texts)} {chance.random()}"
        return {"model": "chat", "messages": [{"role": "user", "content": content}], **fields}

    def _with_schema(self, chance: random.Random, properties: dict) -> dict:
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        wrapped = {"name": "reply", "schema": schema | {"additionalProperties": False}}
        return self._chat(chance, response_format={"type": "json_schema", "json_schema": wrapped})

    def _connect(self):
        return closing(HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE_SECONDS))

    @contextmanager
    def _post(self, path: str, body: dict, status: int = 200):
        with self._connect() as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                if response.status == 503:
                    raise Refused
                if response.status != status:
                    raise Wrong(f"status {response.status}: {response.read(300)!r}")
                yield response


def send_all(traffic: Traffic, numbers: range, before=lambda number: None) -> Counter:
    def send(number: int) -> str:
        before(number)
        chance = random.Random(number)
        [kind] = chance.choices(list(traffic.weights), list(traffic.weights.values()))
        try:
            kind(chance)
        except TimeoutError:
            print(f"request {number} ({kind.__name__}) hung")
            return "hung"
        except (Refused, OSError, HTTPException):
            return "error"
        except (Wrong, LookupError, ValueError) as wrong:
            print(f"request {number} ({kind.__name__}) is wrong: {wrong!r}")
            return "wrong"
        return "right"

    with ThreadPoolExecutor(CLIENTS) as pool:
        return Counter(pool.map(send, numbers))


def is_idle(traffic: Traffic) -> bool:
    deadline = time.monotonic() + 5
    while traffic.unfinished() and time.monotonic() < deadline:
        time.sleep(0.1)
    return not traffic.unfinished()


def steady_phase(server: Server, traffic: Traffic, requests: int) -> bool:
    process = server.server_process()
    outcomes: Counter = Counter()
    memory = []
    for fifth in range(5):
        # A single reading would depend on when the heap was last trimmed.
        with watching(server) as watch:
            outcomes += send_all(traffic, range(requests * fifth // 5, requests * (fifth + 1) // 5))
        memory.append(watch.peak_bytes)
    idle = is_idle(traffic)
    print(f"steady: {dict(outcomes)}; nothing left running: {idle}")
    print("  peak resident MiB in each fifth:", ", ".join(f"{each / 2**20:.1f}" for each in memory))
    # Caches, buffers and the heap settle during the first three.
    is_level = memory[-1] - memory[2] <= ALLOWED_GROWTH
    return outcomes["right"] == requests and idle and is_level and process.is_running()


def killing_phase(server: Server, traffic: Traffic, requests: int, kills: int) -> bool:
    moments = {requests + requests * (kill + 1) // (kills + 1) for kill in range(kills)}
    one_at_a_time = threading.Lock()
    recoveries = []

    def kill_at(number: int) -> None:
        if number in moments:
            with one_at_a_time:
                started = time.monotonic()
                server.kill_server_process()
                server.wait_until_healthy(PATIENCE_SECONDS)
                recoveries.append(time.monotonic() - started)

    outcomes = send_all(traffic, range(requests, 2 * requests), kill_at)
    afterwards = send_all(traffic, range(2 * requests, 2 * requests + 50))
    print(f"killed {len(recoveries)} times: {dict(outcomes)}; afterwards: {dict(afterwards)}")
    print(f"  healthy again after {min(recoveries):.1f} to {max(recoveries):.1f} s")
    return (
        outcomes["right"] + outcomes["error"] == requests and afterwards["right"] == 50 and is_idle(traffic)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=5000, help="in each of the two phases")
    parser.add_argument("--kills", type=int, default=10, help="0 leaves the second phase out")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "models.yaml")
        chat = {"model": str(tiny_model(Path(folder), layers=2)), "ctx_size": CONTEXT, "cache_ram": "4MiB"}
        embed = str(tiny_model(Path(folder), "encoder", layers=1))
        config.write_text(json.dumps({"models": {"chat": chat, "embed": embed}}))
        with running_server(
            "--config", config, "--no-calibrate", "--threads", 1, "--threads-batch", 1
        ) as server:
            traffic = Traffic(server)
            passed = steady_phase(server, traffic, arguments.requests)
            if arguments.kills:
                passed &= killing_phase(server, traffic, arguments.requests, arguments.kills)
            if "Traceback" in server.log():
                print("The log holds a traceback:", server.log().partition("Traceback")[2][:3000])
                passed = False
    print("passed" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
