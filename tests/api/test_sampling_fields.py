"""What reaches the engine, from a request and from a model's own defaults."""

import math

import pytest

from fitserve.core.request import Sampling
from tests.api.wire import ALL_GENERATING, HELLO

CHAT = "/v1/chat/completions"
# As chat front ends send them with nothing switched on.
ALL_OFF = {
    "temperature": 1, "top_k": -1, "top_p": 1, "min_p": 0, "typical_p": 1, "top_a": 0, "tfs_z": 1,
    "top_n_sigma": -1, "xtc_probability": 0, "xtc_threshold": 0.1, "dynatemp_range": 0, "mirostat": 0,
    "dynatemp_exponent": 1, "mirostat_mode": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "dry_multiplier": 0,
    "dry_base": 1.75, "dry_allowed_length": 2, "repeat_penalty": 1, "presence_penalty": 0, "seed": -1,
    "frequency_penalty": 0, "adaptive_target": -0.01, "min_tokens": 0, "stop_token_ids": [], "n_probs": 0,
    "logit_bias": [], "grammar": "", "json_schema": {}, "lora": [], "min_keep": 0,
}  # fmt: skip


def sampling_of(http, script, path=CHAT, **fields):
    reply = http.post(path, json=ALL_GENERATING[path] | fields)
    assert reply.status_code == 200, reply.text
    return script.requests[-1].sampling


@pytest.mark.parametrize(
    "other",
    [
        {},
        {"top_n_sigma": 0, "tfs_z": 0, "top_k": 0, "dynatemp_range": -1, "dry_base": 0},
        {"typical_p": 1.5, "top_p": 2},
    ],
)
def test_what_llama_server_takes_as_off_is_off(http, script, other):
    assert sampling_of(http, script, **ALL_OFF | other) == Sampling(stop_token_ids=[])
    assert script.requests[-1].constraint is None


@pytest.mark.parametrize("path", ALL_GENERATING)
def test_each_sampler_reaches_the_engine_by_every_route(http, script, path):
    asked = {"dry_multiplier": 0.8, "xtc_probability": 0.5, "typical_p": 0.9, "top_n_sigma": 1.5}
    asked |= {"dynatemp_range": 0.3, "mirostat": 2, "min_tokens": 1, "stop_token_ids": [7]}
    sampling = sampling_of(http, script, path, **({"options": asked} if path.startswith("/api") else asked))
    assert {name: getattr(sampling, name) for name in asked} == asked


def test_llama_servers_spellings(http, script):
    fields = {
        "logit_bias": [[5, False], [6, 0], ["ab", "2"]],
        "dry_sequence_breakers": '["*"]',
        "repeat_penalty": 2,
    }
    sampling = sampling_of(http, script, samplers=["temp", "top-k", "dry", "infill"], **fields)
    assert sampling.logit_bias == {5: -math.inf, 6: 0, 97: 2, 98: 2}
    assert (sampling.samplers, sampling.repeat_penalty) == (["temperature", "top_k"], 1)
    assert sampling.dry_sequence_breakers == ["*"]


def test_n_probs_asks_for_logprobs(http):
    choice = http.post(CHAT, json={"messages": HELLO, "n_probs": 3}).json()["choices"][0]
    assert len(choice["logprobs"]["content"][0]["top_logprobs"]) == 3


@pytest.mark.parametrize("path", ALL_GENERATING)
def test_a_models_defaults_hold_until_a_request_names_its_own(http, script, path):
    script.options = {"temperature": 0.3, "top_k": 7, "max_tokens": 9}
    named = {"options": {"top_k": 2}} if path.startswith("/api") else {"top_k": 2}
    sampling = sampling_of(http, script, path, **named)
    top_p = {"/completion": 0.95, "/api/chat": 0.9, "/api/generate": 0.9}.get(path, 1)
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.3, 2, top_p)
    assert script.requests[-1].max_tokens == ALL_GENERATING[path].get("max_tokens", 9)


@pytest.mark.parametrize(("path", "temperature"), [(CHAT, 1), ("/api/chat", 0.8), ("/completion", 0.8)])
def test_without_them_each_protocol_has_its_own(http, script, path, temperature):
    assert sampling_of(http, script, path).temperature == temperature


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages", "/api/chat", "/api/generate"])
def test_a_models_system_prompt_opens_a_chat_that_has_none(http, script, path):
    script.options = {"system": "Be brief."}
    sampling_of(http, script, path)
    assert "system\nBe brief." in script.prompt
    own = {"messages": [{"role": "system", "content": "Be long."}, *HELLO], "system": "Be long."}
    sampling_of(http, script, path, instructions="Be long.", **own)
    assert "Be brief." not in script.prompt


@pytest.mark.parametrize("path", ["/v1/embeddings", "/api/embed", "/embedding"])
@pytest.mark.parametrize(("kind", "read"), [(None, b"x"), ("query", b"Q: x"), ("search_document", b"D: x")])
def test_input_type_chooses_the_prefix(http, script, path, kind, read):
    script.options = {"query_prefix": "Q: ", "document_prefix": "D: "}
    assert http.post(path, json={"input": "x", "input_type": kind}).status_code == 200
    assert bytes(script.passages[0].tokens[1:-1]) == read
