import jsonschema
import pytest

from tests.api.wire import GENERATING, refusal_of


def test_models_say_their_served_length(openai_client):
    models = {model.id: model for model in openai_client.models.list()}
    assert (models["chat"].context_length, models["chat"].max_model_len) == (4096, 4096)
    assert openai_client.models.retrieve("org/coder") == models["org/coder"]


@pytest.mark.parametrize("path", ["/v1/models/gpt", "/plan?model=gpt"])
def test_an_unknown_name_lists_the_known_ones(http, path):
    error = refusal_of(http.get(path), 404)
    assert error["code"] == "model_not_found"
    assert "chat, org/coder" in error["message"]


def test_the_plan_is_the_first_models_unless_another_is_named(http):
    assert http.get("/plan").json()["reasons"] == {"n_ctx": "Chosen for chat."}
    assert http.get("/plan?model=embed").json()["reasons"] == {"n_ctx": "Chosen for embed."}


@pytest.mark.parametrize(
    ("state", "status"), [("ok", 200), ("loading", 503), ("stuck", 503), ("stopping", 503)]
)
def test_health(http, script, state, status):
    script.health = state
    reply = http.get("/health")
    assert (reply.status_code, reply.json()) == (status, {"status": state})
    assert http.head("/health").status_code == status


def test_the_description_has_each_bodys_schema(http):
    description = http.get("/openapi.json").json()
    for path, body in GENERATING.items():
        schema = description["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        validator = jsonschema.Draft202012Validator(schema | {"components": description["components"]})
        assert validator.is_valid(body)
        assert not validator.is_valid(body | {"temperature": -1})
    assert "/openapi.json" in http.get("/docs").text


def test_tokenizer_info(http):
    assert http.get("/tokenizer_info").json() == {"bos_token": "<s>", "eos_token": "<|im_end|>"}
    assert http.get("/tokenizer_info?model=embed").json() == {"bos_token": None, "eos_token": None}


def test_tokenize_and_detokenize(http):
    reply = http.post("/tokenize", json={"content": "a</s>", "add_special": True}).json()
    assert (reply["tokens"], reply["count"]) == ([256, 97, 257], 3)
    assert http.post("/detokenize", json=reply).json()["content"] == "<s>a</s>"
    assert http.post("/tokenize", json={"prompt": "</s>", "parse_special": False}).json()["count"] == 4
    pieces = http.post("/tokenize", json={"content": "aé", "with_pieces": True}).json()["tokens"]
    assert [each["piece"] for each in pieces] == ["a", [0xC3], [0xA9]]


@pytest.mark.parametrize("token", [-1, 265, 2**64, True, "7"])
def test_detokenize_refuses_what_is_not_a_token(http, token):
    assert refusal_of(http.post("/detokenize", json={"tokens": [token]}))["param"].startswith("tokens")
