from datetime import date

import pytest

from tests.api.scripted import BOS, MIDDLE, PREFIX, SUFFIX
from tests.api.wire import GENERATING, HELLO, events_of, refusal_of


@pytest.fixture(params=["whole", "streamed"])
def complete(request, http):
    """A stream's last chunk, with the text of them all."""

    def reply(path="/completion", **fields):
        response = http.post(path, json={"prompt": "Hello", "stream": request.param == "streamed"} | fields)
        if request.param == "whole":
            return response.json()
        chunks = events_of(response)
        assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
        return chunks[-1] | {"content": "".join(chunk["content"] for chunk in chunks)}

    return reply


@pytest.mark.parametrize(
    ("fields", "content", "stop_type", "word"),
    [
        ({}, "One. Two.", "eos", ""),
        ({"n_predict": 2}, "On", "limit", ""),
        ({"stop": [". "]}, "One", "word", ". "),
    ],
)
def test_a_completion_says_how_it_ended(complete, script, fields, content, stop_type, word):
    script.text, script.cached_tokens = "One. Two.", 2
    reply = complete(**fields)
    assert (reply["content"], reply["stop_type"], reply["stopping_word"]) == (content, stop_type, word)
    assert (reply["prompt"], reply["tokens_evaluated"]) == ("<s>Hello", 6)
    assert (reply["timings"]["cache_n"], reply["timings"]["prompt_n"]) == (2, 4)


def test_a_prompt_mixes_texts_and_ids_and_a_list_of_texts_is_several(http, script):
    http.post("/completion", json={"prompt": ["a", 5, "b"]})
    assert list(script.requests[0].prompt) == [BOS, 97, 5, 98]
    replies = http.post("/completion", json={"prompt": ["a", [5, 6]], "n_cmpl": 2}).json()
    assert [reply["prompt"] for reply in replies] == ["<s>a", "<s>a", "\5\6", "\5\6"]


def test_each_token_of_a_stream_has_its_own_probabilities(http, script):
    script.tokens_per_output = 3
    chunks = events_of(http.post("/completion", json={"prompt": "a", "n_probs": 2, "stream": True}))
    for chunk, text in zip(chunks[:2], "Hi", strict=True):
        [entry] = chunk["completion_probabilities"]
        assert (chunk["content"], entry["token"], len(entry["top_logprobs"])) == (text, text, 2)


def test_response_fields_pick_from_the_reply(http):
    fields = {
        "prompt": "a",
        "n_predict": 9,
        "response_fields": ["content", "generation_settings/n_predict", "no"],
    }
    assert http.post("/completion", json=fields).json() == {
        "content": "Hi",
        "generation_settings/n_predict": 9,
    }


def test_infill_frames_the_gap_and_ends_at_a_line_that_is_indented_less(complete, script):
    script.text = "x\n    y\n  z"
    reply = complete("/infill", model="org/coder", input_prefix="a", prompt="b", input_suffix="c", n_indent=4)
    assert list(script.requests[0].prompt) == [PREFIX, 97, 98, SUFFIX, 99, MIDDLE]
    assert reply["content"].rstrip() == "x\n    y"


def test_infill_keeps_what_is_nearest_to_the_gap(http, script):
    sides = {"input_prefix": "a" * 5000 + "B", "input_suffix": "C" + "d" * 5000}
    assert http.post(
        "/infill", json=sides | {"model": "org/coder", "input_extra": [{"text": "e" * 9}]}
    ).is_success
    assert "aB<|suf|>Cd" in script.prompt
    assert 300 < len(script.requests[0].prompt) < 400
    assert "code model" in refusal_of(http.post("/infill", json=sides | {"model": "chat"}))["message"]


def test_an_applied_template_completes_as_the_chat_would(http, script):
    prompt = http.post("/apply-template", json={"messages": HELLO}).json()["prompt"]
    http.post("/completion", json={"prompt": prompt})
    http.post("/v1/chat/completions", json={"messages": HELLO})
    assert list(script.requests[0].prompt) == list(script.requests[1].prompt)


@pytest.mark.parametrize(
    ("fields", "end"),
    [
        ({}, "assistant\nWell"),
        ({"add_generation_prompt": False}, "assistant\nWell<|im_end|>\n"),
        ({"add_generation_prompt": False, "continue_final_message": True}, "assistant\nWell"),
    ],
)
def test_a_template_is_applied_at_any_length_with_its_last_turn_open_or_closed(http, fields, end):
    messages = [{"role": "user", "content": "x" * 5000}, {"role": "assistant", "content": "Well"}]
    assert http.post("/apply-template", json={"messages": messages} | fields).json()["prompt"].endswith(end)


def test_a_text_to_embed_may_stand_in_an_object(http, script):
    inputs = ["ab", {"prompt_string": "ab"}, {"content": [{"type": "text", "text": text} for text in "ab"]}]
    assert http.post("/v1/embeddings", json={"input": inputs}).is_success
    assert [bytes(passage.tokens[1:-1]) for passage in script.passages] == [b"ab"] * 3


def test_llama_3_is_told_todays_date(http, script, tmp_path):
    (tmp_path / "dated.jinja").write_text(
        "{{ date_string | default('26 Jul 2024') }} {{ messages[0].content }}"
    )
    script.options = {"chat_template": tmp_path / "dated.jinja"}
    prompt = http.post("/apply-template", json={"messages": HELLO}).json()["prompt"]
    assert prompt == f"{date.today():%d %b %Y} Hello"


def test_props_and_slots_describe_the_model_and_show_no_prompt(http, script):
    script.options = {"temperature": 0.6}
    props = http.get("/props").json()
    settings = props["default_generation_settings"]
    assert (settings["n_ctx"], settings["params"]["temperature"]) == (4096, 0.6)
    assert "<|im_start|>" in props["chat_template"]
    assert (
        http.get("/slots").json() == [{"id": 0, "n_ctx": 4096, "is_processing": False}] * props["total_slots"]
    )


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_openais_routes_answer_without_v1(http, path):
    body = GENERATING[path] | {"model": "chat"}
    assert (
        http.post(path.removeprefix("/v1"), json=body).json().keys()
        == http.post(path, json=body).json().keys()
    )


def test_a_path_that_both_claim_is_llama_servers_without_a_model(http):
    assert http.post("/completions", json={"prompt": "a"}).json()["content"] == "Hi"
    [own] = http.post("/embeddings", json={"content": "a"}).json()
    [named] = http.post("/embeddings", json={"input": "a", "model": "embed"}).json()["data"]
    assert own["embedding"] == [named["embedding"]]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_openais_replies_have_timings(http, path):
    assert http.post(path, json=GENERATING[path]).json()["timings"]["predicted_n"] == 3
    assert (
        events_of(http.post(path, json=GENERATING[path] | {"stream": True}))[-1]["timings"][
            "predicted_per_second"
        ]
        > 0
    )


@pytest.mark.parametrize(
    ("form", "content", "reasoning"),
    [
        ("deepseek", "Four", "Hm."),
        ("none", "<think>Hm.</think>Four", None),
        ("deepseek-legacy", "<think>Hm.</think>Four", "Hm."),
    ],
)
def test_the_reasoning_format_says_where_thoughts_go(http, script, form, content, reasoning):
    script.text, script.options = "<think>Hm.</think>Four", {"reasoning_format": form}
    message = http.post("/chat/completions", json={"messages": HELLO}).json()["choices"][0]["message"]
    assert (message["content"], message.get("reasoning_content")) == (content, reasoning)


def test_an_overflow_has_llama_servers_type_and_both_counts(http):
    error = refusal_of(http.post("/completion", json={"prompt": "x" * 5000}))
    assert (error["code"], error["type"]) == (400, "exceed_context_size_error")
    assert (error["n_prompt_tokens"], error["n_ctx"]) == (5001, 4096)


@pytest.mark.parametrize("path", ["/health", "/v1/health"])
@pytest.mark.parametrize(("state", "is_logged"), [("loading", False), ("stopping", False), ("stuck", True)])
def test_only_an_unexpected_503_of_health_is_logged(http, script, caplog, path, state, is_logged):
    script.health = state
    with caplog.at_level("INFO", "fitserve.requests"):
        assert http.get(path).status_code == 503
        # Its line is written before the next request is read.
        http.get("/models")
    assert (path in caplog.text) == is_logged
