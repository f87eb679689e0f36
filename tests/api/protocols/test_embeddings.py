import base64
import struct

import numpy as np
import pytest

from tests.api.scripted import CLS, SEP
from tests.api.wire import refusal_of

PATH = "/v1/embeddings"


def vectors_of(http, **body):
    return [item["embedding"] for item in http.post(PATH, json=body).json()["data"]]


def unit(*values):
    return pytest.approx(np.array(values) / np.linalg.norm(values), abs=1e-6)


def test_many_texts_keep_their_order_at_unit_length(openai_client):
    lengths = [number * 7 % 50 for number in range(2048)]
    reply = openai_client.embeddings.create(
        model="embed", input=["x" * n for n in lengths], encoding_format="float"
    )
    assert [item.index for item in reply.data] == list(range(2048))
    expected = np.array([[length + 2, 0, 3, 4] for length in lengths])
    expected = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose([item.embedding for item in reply.data], expected, atol=1e-6)
    assert reply.usage.prompt_tokens == sum(lengths) + 2 * 2048


def test_base64_is_little_endian_float32(http):
    (encoded,) = vectors_of(http, input="abc", encoding_format="base64")
    assert [list(struct.unpack("<4f", base64.b64decode(encoded)))] == vectors_of(http, input="abc")


def test_fewer_dimensions_are_still_unit_length(http):
    assert vectors_of(http, input="ab", dimensions=3) == [unit(4, 0, 3)]


def test_no_pooling_gives_each_tokens_raw_vector(http):
    assert vectors_of(http, input="a", pooling="none") == [[[CLS, 0, 3, 4], [97, 0, 3, 4], [SEP, 0, 3, 4]]]
    (rows,) = vectors_of(http, input="a", pooling="none", encoding_format="base64")
    assert struct.unpack("<4f", base64.b64decode(rows[1])) == (97, 0, 3, 4)


@pytest.mark.parametrize(("pooling", "first"), [("cls", CLS), ("last", SEP), ("mean", (CLS + 97 + SEP) / 3)])
def test_a_request_may_choose_its_pooling(http, pooling, first):
    assert vectors_of(http, input="a", pooling=pooling) == [unit(first, 0, 3, 4)]


def test_markers_in_a_text_stay_text(http, script):
    vectors_of(http, input="[SEP]")
    assert script.passages[0].tokens == [CLS, *b"[SEP]", SEP]


def test_a_long_text_is_refused_by_its_index(http):
    error = refusal_of(http.post(PATH, json={"input": ["x" * 10, "x" * 900, "x" * 10]}))
    assert (error["param"], error["code"]) == ("input[1]", "context_length_exceeded")
    assert "is 512 tokens. However, input[1] has 902" in error["message"]


@pytest.mark.parametrize("length", [900, 5_000_000])
@pytest.mark.parametrize("permission", [{"truncate": True}, {"model": "cutting"}])
def test_truncation_keeps_the_end_token(http, script, permission, length):
    assert len(vectors_of(http, input=["x" * 10, "x" * length, "x" * 10], **permission)) == 3
    assert script.passages[1].tokens == [CLS, *b"x" * 510, SEP]


def test_the_models_own_ids_are_taken(http):
    assert vectors_of(http, input=[CLS, 97, SEP]) == vectors_of(http, input="a")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
        ({"input": [CLS, 97]}, "check_embedding_ctx_length=False"),
        ({"input": [CLS, 999, SEP]}, "999"),
        ({"input": []}, "at least 1 item"),
        ({"input": ["x"] * 2049}, "at most 2048 items"),
        ({"input": "x", "dimensions": 5}, "this model has 4"),
        ({"input": "x", "normalize": False}, "not supported"),
        ({"input": "x" * 900, "model": "cutting", "truncate": False}, "902 tokens"),
        ({"input": ["x" * 500] * 5, "model": "cutting", "pooling": "none"}, "numbers"),
    ],
)
def test_refusals(http, script, fields, cause):
    assert cause in refusal_of(http.post(PATH, json=fields))["message"]
    assert not script.passages
