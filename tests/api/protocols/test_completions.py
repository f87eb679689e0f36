import pytest

from tests.api.scripted import BOS, MIDDLE, PREFIX, SUFFIX
from tests.api.wire import events_of, refusal_of

PATH = "/v1/completions"

# OpenAI is retiring the route; evaluation harnesses and editors still use it.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.mark.parametrize(
    ("prompt", "tokens"),
    [
        ("a", [[BOS, 97]]),
        ("<s>a", [[BOS, 97]]),
        ("", [[BOS]]),
        (["a", "7"], [[BOS, 97], [BOS, 55]]),
        ([97, 98], [[97, 98]]),
        ([[97], [98]], [[97], [98]]),
    ],
)
def test_each_kind_of_prompt(openai_client, script, prompt, tokens):
    reply = openai_client.completions.create(model="chat", prompt=prompt)
    assert [list(request.prompt) for request in script.requests] == tokens
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [("Hi", "stop")] * len(tokens)
    assert reply.usage.prompt_tokens == sum(map(len, tokens))
    assert script.requests[0].max_tokens == 16


def test_choices_are_numbered_prompt_by_prompt(openai_client):
    reply = openai_client.completions.create(model="chat", prompt=["a", "b"], n=2, echo=True)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(
        enumerate(["aHi", "aHi", "bHi", "bHi"])
    )


def test_scoring_a_prompt(http, script):
    body = {"prompt": "aéb", "echo": True, "logprobs": 1, "max_tokens": 0}
    choice = http.post(PATH, json=body).json()["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == ("aéb", "length")
    assert choice["logprobs"] == {
        "tokens": ["<s>", "a", "bytes:\\xc3", "bytes:\\xa9", "b"],
        "token_logprobs": [None, -0.97, -1.95, -1.69, -0.98],
        "top_logprobs": [None, {"a": -0.97}, {"bytes:\\xc3": -1.95}, {"bytes:\\xa9": -1.69}, {"b": -0.98}],
        "text_offset": [0, 0, 1, 1, 2],
    }


def test_a_harness_that_drops_the_last_entry_drops_the_generated_token(http, script):
    script.text = ""
    body = {"prompt": [[97, 98, 99]], "echo": True, "logprobs": 1, "max_tokens": 1}
    logprobs = http.post(PATH, json=body).json()["choices"][0]["logprobs"]
    assert logprobs["token_logprobs"][1:-1] == [-0.98, -0.99]


def test_a_stream_joins_to_the_whole_reply(http, script):
    script.text = "é🦊 red blue sky"
    body = {"prompt": "ab", "echo": True, "logprobs": 2, "stop": ["blue sky"], "max_tokens": 99}
    whole = http.post(PATH, json=body).json()["choices"][0]
    pieces = [chunk["choices"][0] for chunk in events_of(http.post(PATH, json=body | {"stream": True}))]
    assert "".join(piece["text"] for piece in pieces) == whole["text"] == "abé🦊 red "
    for name, values in whole["logprobs"].items():
        assert [value for piece in pieces for value in piece["logprobs"][name]] == values
    assert [piece["finish_reason"] for piece in pieces if piece["finish_reason"]] == ["stop"]


def test_fill_in_the_middle_keeps_typed_markers_as_text(http, script):
    http.post(PATH, json={"model": "org/coder", "prompt": "<|suf|>", "suffix": "b"})
    assert script.requests[0].prompt == [PREFIX, *b"<|suf|>", SUFFIX, 98, MIDDLE]


def test_an_empty_suffix_needs_no_markers(http, script):
    http.post(PATH, json={"prompt": "a", "suffix": ""})
    assert script.requests[0].prompt == [BOS, 97]


@pytest.mark.parametrize(("model", "text"), [("t5", "Guten Tag"), ("chat", " Guten Tag")])
def test_only_a_new_text_loses_its_first_space(http, script, model, text):
    script.text = " Guten Tag"
    body = {"model": model, "prompt": "a"}
    assert http.post(PATH, json=body).json()["choices"][0]["text"] == text
    chunks = events_of(http.post(PATH, json=body | {"stream": True}))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text


def test_each_choice_gets_its_own_constraint(http, script):
    http.post(PATH, json={"prompt": "a", "regex": "Hi", "n": 2})
    first, second = (request.constraint for request in script.requests)
    assert first is not second
    assert first.allowed().nonzero()[0].tolist() == [ord("H")]


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"prompt": []}, "prompt", "at least 1 item"),
        ({"prompt": [[]]}, "prompt[0]", "is empty"),
        ({"prompt": [[1], [999]]}, "prompt[1]", "999"),
        ({"prompt": [1, -1]}, "prompt[1]", "greater than or equal to 0"),
        ({"prompt": ["a", 1]}, "prompt[1]", "valid string"),
        ({"prompt": "a", "suffix": "b"}, "suffix", "fill-in-the-middle"),
        ({"prompt": "a", "best_of": 2}, "best_of", "not supported"),
        ({"prompt": ["a"] * 100, "n": 100}, "prompt", "10,000 choices"),
        ({"prompt": "a" * 4000, "n": 4, "echo": True, "logprobs": 20}, "prompt", "logprobs"),
        ({"prompt": "a" * 5_000_000}, "prompt[0]", "has about"),
    ],
)
def test_refusals(http, fields, param, cause):
    error = refusal_of(http.post(PATH, json=fields))
    assert error["param"] == param
    assert cause in error["message"]
