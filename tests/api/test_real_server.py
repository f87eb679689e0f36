"""The official clients against `serve` and real models."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import httpx
import numpy as np
import openai
import pytest
from pydantic import BaseModel

from tests.api.scripted import eventually
from tests.api.wire import refusal_of
from tests.reference import FOLDER, reference
from tests.support import real_models
from tests.support.server import running_server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "chat", "temperature": 0}


class Answer(BaseModel):
    city: Literal["Paris", "Rome"]
    certain: bool


SCHEMA = Answer.model_json_schema() | {"additionalProperties": False}


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as connected:
        yield connected


@pytest.fixture(scope="module")
def exact():
    """Float32 models, to compare with transformers."""
    models = ["-m", real_models.smollm2("f32"), "-a", "chat", "-m", real_models.flan_t5(), "-a", "t5"]
    with (
        running_server(*models, "-c", 512, "--no-calibrate") as running,
        openai.OpenAI(base_url=f"{running.url}/v1", api_key="none", max_retries=0) as connected,
    ):
        yield connected


def test_a_chat_whole_streamed_and_continued(client):
    whole = client.chat.completions.create(messages=QUESTION, max_tokens=8, **GREEDY)
    answer = whole.choices[0].message.content
    assert "Paris" in answer
    chunks = client.chat.completions.create(messages=QUESTION, max_tokens=8, stream=True, **GREEDY)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer
    history = [*QUESTION, {"role": "assistant", "content": answer}, {"role": "user", "content": "Thanks."}]
    usage = client.chat.completions.create(messages=history, max_tokens=1, **GREEDY).usage
    assert usage.prompt_tokens_details.cached_tokens >= whole.usage.prompt_tokens


def test_the_async_client_with_several_streams_at_once(server):
    async def capital(client, country):
        messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
        async with client.chat.completions.stream(
            messages=messages, max_tokens=12, stop=".", **GREEDY
        ) as stream:
            return (await stream.get_final_completion()).choices[0].message.content

    async def capitals():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            return await asyncio.gather(*(capital(client, name) for name in ("France", "Italy", "Japan")))

    assert [answer.split()[-1] for answer in asyncio.run(capitals())] == ["Paris", "Rome", "Tokyo"]


def test_each_clients_parse(client, claude):
    chat = client.chat.completions.parse(messages=QUESTION, response_format=Answer, **GREEDY)
    response = client.responses.parse(input=QUESTION, text_format=Answer, **GREEDY)
    message = claude.messages.parse(model="chat", messages=QUESTION, max_tokens=99, output_format=Answer)
    for parsed in (chat.choices[0].message.parsed, response.output_parsed, message.parsed_output):
        assert isinstance(parsed, Answer)


def test_a_required_tool_call_through_each_clients_stream(client, claude):
    tool = openai.pydantic_function_tool(Answer)
    once = {"tool_choice": "required", "parallel_tool_calls": False, **GREEDY}
    with client.chat.completions.stream(messages=QUESTION, tools=[tool], **once) as stream:
        (choice,) = stream.get_final_completion().choices
    assert choice.finish_reason == "tool_calls"
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Answer)

    with client.responses.stream(
        input=QUESTION, tools=[{"type": "function", **tool["function"]}], **once
    ) as stream:
        (call,) = stream.get_final_response().output
    assert json.loads(call.arguments).keys() == {"city", "certain"}

    tools = [{"name": "Answer", "input_schema": SCHEMA}]
    choice = {"type": "tool", "name": "Answer", "disable_parallel_tool_use": True}
    with claude.messages.stream(
        model="chat", messages=QUESTION, max_tokens=99, tools=tools, tool_choice=choice
    ) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, message.content[0].input.keys()) == ("tool_use", {"city", "certain"})


def test_claude_codes_billing_line_does_not_spoil_the_cache(claude):
    def usage(fingerprint):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={fingerprint};"}
        system = [billing, {"type": "text", "text": "You answer questions about maps, briefly."}]
        return claude.messages.create(model="chat", system=system, messages=QUESTION, max_tokens=1).usage

    first, second = usage("1f2e3"), usage("9a8b7")
    assert second.input_tokens <= 1 < first.input_tokens


def test_embeddings_agree_with_sentence_transformers(client):
    expected = reference("minilm")
    vectors = [
        item.embedding for item in client.embeddings.create(model="embed", input=expected["sentences"]).data
    ]
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert np.sum(np.multiply(vectors, expected["vectors"]), axis=1).min() > 0.999


def test_truncation_cuts_where_sentence_transformers_does(client):
    def embed(words, **fields):
        return client.embeddings.create(model="embed", input="word " * words, extra_body=fields)

    cut = embed(398)
    assert (cut.usage.total_tokens, embed(398, truncate=True).usage.total_tokens) == (256, 256)
    with pytest.raises(openai.BadRequestError, match="is 256 tokens"):
        embed(398, truncate=False)
    assert cut.data[0].embedding == pytest.approx(embed(254).data[0].embedding, abs=1e-5)


def test_rerank_scores_are_the_sigmoids_of_transformers_logits(server):
    expected = reference("ms-marco")
    body = {"query": expected["query"], "documents": expected["documents"][::-1]}
    results = httpx.post(f"{server.url}/v1/rerank", json=body, timeout=60).json()["results"]
    assert [result["index"] for result in results] == [2, 1, 0]
    scores = np.array([result["relevance_score"] for result in results])
    assert np.log(scores / (1 - scores)) == pytest.approx(expected["logits"], abs=0.05)


def test_prompt_logprobs_agree_with_transformers_cold_and_cached(exact):
    expected = reference("smollm2")
    for _ in range(2):
        reply = exact.completions.create(
            prompt=expected["prompt"], echo=True, logprobs=1, max_tokens=0, **GREEDY
        )
        first, *logprobs = reply.choices[0].logprobs.token_logprobs
        assert (first, logprobs) == (None, pytest.approx(expected["prompt_logprobs"], abs=0.02))
        text = exact.completions.create(prompt=expected["prompt"], max_tokens=3, **GREEDY).choices[0].text
        assert expected["greedy_text"].startswith(text)
        assert text


def test_t5_completes_and_gives_its_encoder_states(exact):
    expected = reference("flan-t5-small")
    reply = exact.completions.create(model="t5", prompt=expected["prompt"], temperature=0)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (expected["greedy_text"], "stop")
    fields = {"model": "t5", "input": expected["prompt"], "encoding_format": "float"}
    states = np.array(exact.embeddings.create(**fields, extra_body={"pooling": "none"}).data[0].embedding)
    wanted = np.load(FOLDER / "flan-t5-small-states.npy")
    assert np.linalg.norm(states - wanted) / np.linalg.norm(wanted) < 1e-3
    mean = wanted.mean(axis=0)
    assert exact.embeddings.create(**fields).data[0].embedding == pytest.approx(
        mean / np.linalg.norm(mean), abs=1e-3
    )


@pytest.fixture(scope="module")
def small_context(tiny_chat):
    with (
        running_server("-m", tiny_chat, "-c", 512, "--no-calibrate") as running,
        httpx.Client(base_url=running.url, timeout=60) as connection,
    ):
        yield connection


def test_a_capped_context_is_stated_refused_and_filled(small_context):
    assert small_context.get("/v1/models/any-name").json()["max_model_len"] == 512
    long = {"model": "any-name", "messages": [{"role": "user", "content": "x" * 2000}], "stream": True}
    assert (
        refusal_of(small_context.post("/v1/chat/completions", json=long))["code"] == "context_length_exceeded"
    )
    greedy = {"prompt": [65] * 400, "max_tokens": 32_000, "ignore_eos": True}
    reply = small_context.post("/v1/completions", json=greedy).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (512, "length")


def test_streams_that_hang_up_leave_the_others_whole_and_nothing_running(small_context):
    def stream(number):
        body = {"prompt": f"Stream {number}", "stream": True, "ignore_eos": True}
        with small_context.stream(
            "POST", "/v1/completions", json=body | {"max_tokens": 400 if number % 2 else 4}
        ) as reply:
            lines = reply.iter_lines()
            return next(lines) if number % 2 else [line for line in lines if line][-1]

    with ThreadPoolExecutor(8) as pool:
        assert set(list(pool.map(stream, range(80)))[::2]) == {"data: [DONE]"}

    def stats():
        return small_context.get("/stats").json()["models"][0]["stats"]

    assert eventually(lambda: stats()["running"] == stats()["waiting"] == stats()["kv_used_tokens"] == 0)
