import math

import ollama
import pytest

from fitserve.core.errors import EngineError
from tests.api.scripted import MIDDLE, PREFIX, SUFFIX, call_text, eventually
from tests.api.wire import CITY, HELLO, lines_of, refusal_of

RAIN = {"type": "function", "function": {"name": "rain", "description": "Rain?", "parameters": CITY}}


@pytest.fixture(params=["whole", "streamed"])
def chat(request, ollama_client):
    def chunks(**fields):
        reply = ollama_client.chat(
            **{"model": "chat", "messages": HELLO} | fields, stream=request.param == "streamed"
        )
        return list(reply) if request.param == "streamed" else [reply]

    return chunks


def test_a_chat_ends_with_its_counts_and_durations(chat, script):
    chunks = chat(model="chat:latest")
    assert "".join(chunk.message.content for chunk in chunks) == "Hi"
    *others, last = chunks
    assert not any(chunk.done for chunk in others)
    assert (last.model, last.done, last.done_reason) == ("chat:latest", True, "stop")
    assert (last.prompt_eval_count, last.eval_count) == (len(script.requests[0].prompt), 3)
    assert last.total_duration > last.load_duration + last.prompt_eval_duration + last.eval_duration > 0


def test_options_limit_and_stop_a_reply_and_those_for_loading_are_ignored(chat, script):
    script.text = "One. Two."
    assert chat(options={"num_predict": 2, "num_ctx": 9, "num_gpu": 1})[-1].done_reason == "length"
    assert (
        "".join(chunk.message.content for chunk in chat(options={"stop": ["."], "num_predict": -1})) == "One"
    )


def test_thinking_and_calls_come_apart_and_go_back_as_history(chat, script):
    script.text = (
        "<think>Hm.</think>" + call_text("rain", '{"city": "Oslo"}') + call_text("rain", '{"city": "Lima"}')
    )
    messages = [chunk.message for chunk in chat(tools=[RAIN], think=True)]
    calls = [call for message in messages for call in message.tool_calls or ()]
    assert [call.function.arguments for call in calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    assert "".join(message.thinking or "" for message in messages) == "Hm."
    turn = ollama.Message(role="assistant", thinking="Hm.", tool_calls=calls)
    chat(
        messages=[*HELLO, turn, {"role": "tool", "tool_name": "rain", "content": "Dry."}],
        tools=[RAIN],
        think=False,
    )
    assert script.text in script.prompt
    assert script.prompt.endswith("<think></think>")


def test_a_broken_call_is_text(chat, script):
    script.text = call_text("rain", '{"city": "x" oops')
    messages = [chunk.message for chunk in chat(tools=[RAIN])]
    assert not any(message.tool_calls for message in messages)
    assert "".join(message.content for message in messages) == script.text


@pytest.mark.parametrize(("form", "is_constrained"), [("", False), ("json", True), (CITY, True)])
def test_format_constrains_the_reply(chat, script, form, is_constrained):
    script.text = '{"city": "Oslo"}'
    chat(format=form)
    assert (script.requests[0].constraint is not None) == is_constrained


def test_a_request_streams_unless_it_says_otherwise_and_a_late_failure_is_its_last_line(http, script):
    script.then = EngineError("NaN.")
    lines = lines_of(http.post("/api/chat", json={"messages": HELLO}))
    assert ([line["message"]["content"] for line in lines[:-1]], lines[-1]) == (["H", "i"], {"error": "NaN."})


def test_a_silent_stream_gets_empty_lines_and_a_hang_up_cancels_it(serving_with, script):
    script.then = "silence"
    with serving_with(sse_keep_alive=0.02) as http:
        with http.stream("POST", "/api/generate", json={"prompt": "Hello"}) as reply:
            assert any('"response":""' in line for line in reply.iter_lines())
        assert eventually(lambda: script.cancelled)


def test_generate_uses_the_template_and_continues_from_its_context(ollama_client, script):
    first = ollama_client.generate("chat", "Hello", system="Be brief.")
    assert first.response == "Hi"
    assert "system\nBe brief." in script.prompt
    before = script.prompt
    ollama_client.generate("chat", "More", context=first.context)
    assert script.prompt.startswith(f"{before}Hi<|im_end|><|im_start|>user\nMore")


def test_raw_and_suffix_leave_the_template_out(ollama_client, script):
    ollama_client.generate("chat", "Hello", raw=True)
    assert script.prompt == "<s>Hello"
    ollama_client.generate("org/coder", "a", suffix="b")
    assert list(script.requests[-1].prompt) == [PREFIX, 97, SUFFIX, 98, MIDDLE]


@pytest.mark.parametrize(
    ("given", "seconds"), [("5m", 300), ("1h30m", 5400), (20, 20), (-1, math.inf), ("-1m", math.inf)]
)
def test_an_empty_request_loads_a_model_for_its_keep_alive(ollama_client, script, given, seconds):
    assert ollama_client.generate("chat", keep_alive=given).done_reason == "load"
    assert (script.kept, script.requests) == ([("chat", seconds)], [])


def test_so_it_does_an_embedding_model(ollama_client):
    assert ollama_client.generate("embed").done_reason == "load"


def test_a_keep_alive_of_0_unloads(ollama_client, script):
    assert ollama_client.chat("chat", keep_alive=0).done_reason == "unload"
    assert script.kept == [("chat", 0)]


def test_embeddings_are_cut_unless_the_client_declines(ollama_client):
    reply = ollama_client.embed("embed", ["a", "x" * 600], dimensions=3)
    assert ([len(vector) for vector in reply.embeddings], reply.prompt_eval_count) == ([3, 3], 3 + 512)
    assert ollama_client.embeddings("embed", "a").embedding == ollama_client.embed("embed", "a").embeddings[0]
    with pytest.raises(ollama.ResponseError, match="512 tokens"):
        ollama_client.embed("embed", "x" * 600, truncate=False)


def test_models_are_listed_and_described_without_loading_any(ollama_client, http, stage, monkeypatch):
    monkeypatch.setattr(stage, "lease", None)
    listed = ollama_client.list().models
    assert [model.model for model in listed[:2]] == ["chat:latest", "org/coder:latest"]
    assert listed[0].details.parameter_size == "135.00M"
    assert ollama_client.ps().models[0].context_length == 4096
    assert ollama_client.show("chat:latest").modelinfo["llama.context_length"] == 4096
    assert [ollama_client.show(name).capabilities for name in ("chat", "org/coder", "embed")] == [
        ["completion", "tools", "thinking"],
        ["completion", "tools", "insert"],
        ["embedding"],
    ]
    assert http.get("/api/version").json()["version"].count(".") == 2


@pytest.mark.parametrize(
    ("call", "instead"),
    [
        (lambda client: client.pull("x"), "serve pull"),
        (lambda client: client.create("x", from_="chat"), "models.yaml"),
        (lambda client: client.copy("chat", "x"), "models.yaml"),
        (lambda client: client.delete("chat"), "serve models remove"),
        (lambda client: client.push("chat"), "serve models"),
    ],
)
def test_no_route_changes_the_models(ollama_client, call, instead):
    with pytest.raises(ollama.ResponseError, match=instead):
        call(ollama_client)


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/api/chat", {"model": "gpt", "messages": HELLO}, 404, "chat"),
        ("/api/show", {"model": "", "name": "gpt"}, 404, "chat"),
        ("/api/chat", {"messages": HELLO, "keep_alive": "soon"}, 400, "keep_alive"),
        ("/api/chat", {"messages": HELLO, "options": {"top_p": "x"}}, 400, "options.top_p"),
        ("/api/generate", {"prompt": "x", "template": "{{ .System }}"}, 400, "template"),
        ("/api/generate", {"prompt": "x", "context": [99999]}, 400, "context"),
    ],
)
def test_an_error_is_a_text(http, path, body, status, cause):
    error = refusal_of(http.post(path, json=body), status)
    assert isinstance(error, str)
    assert cause in error
