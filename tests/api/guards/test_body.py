import asyncio
import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.responses import Response

from fitserve.api.guards import Access, json_size
from fitserve.api.guards.body import BodyGuard
from fitserve.api.guards.json_size import MAX_CONTAINERS, MAX_DEPTH, MAX_FIELDS, MAX_VALUES, excess


@pytest.mark.parametrize("framed", [bytes, lambda body: iter([body])], ids=["length", "chunked"])
def test_the_size_limit_is_exact(guarded, framed):
    client = guarded(max_body_bytes=1000)
    assert client.post("/v1/x", content=framed(b"x" * 1000)).json() == {"bytes": 1000}
    reply = client.post("/v1/x", content=framed(b"x" * 1001))
    assert reply.status_code == 413
    assert "--max-body-size" in reply.json()["message"]


@pytest.mark.parametrize(
    ("make", "limit", "cause"),
    [
        (lambda count: b"[" * count + b"]" * count, MAX_DEPTH, "nested"),
        (lambda count: b'{"a":' * count + b"1" + b"}" * count, MAX_DEPTH, "nested"),
        (lambda count: b"[" + b"{}," * (count - 1) + b"1]", MAX_CONTAINERS, "lists and objects"),
        (lambda count: b"{" + b'"":1,' * (count - 1) + b'"":1}', MAX_FIELDS, "fields"),
        (lambda count: b"[" + b"1," * count + b"1]", MAX_VALUES, "values"),
    ],
)
def test_json_past_a_limit_is_refused_by_name(guarded, make, limit, cause):
    assert guarded().post("/v1/x", content=make(limit)).status_code == 200
    reply = guarded().post("/v1/x", content=make(limit + 1))
    assert reply.status_code == 400
    assert cause in reply.json()["message"]


@pytest.mark.parametrize(("spare", "limit"), [(0, 4 * 2**20), (48 * 2**20, 6 * 2**20)])
def test_little_spare_memory_lowers_the_limit(guarded, spare, limit):
    client = guarded(spare_ram=lambda: spare)
    assert client.post("/v1/x", content=b" " * limit).status_code == 200
    reply = client.post("/v1/x", content=b" " * (limit + 1))
    assert reply.status_code == 413
    assert "more memory" in reply.json()["message"]


def depth_of(value):
    if isinstance(value, str):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


TEXT = st.text('"\\[]{},é', max_size=6)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=12))
def test_brackets_in_strings_are_text(value):
    with patch.multiple(json_size, MAX_DEPTH=2, _SLICE=5):
        assert bool(excess(json.dumps(value).encode())) == (depth_of(value) > 2)


def test_large_bodies_share_a_budget_and_small_ones_still_pass():
    large = b" " * 2**22

    async def scenario():
        finish = asyncio.Event()

        async def slow_app(scope, receive, send):
            await finish.wait()
            await Response()(scope, receive, send)

        access = Access(spare_ram=lambda: 16 * len(large))
        guard = BodyGuard(slow_app, access, lambda path, status, *_: Response(status_code=status))

        async def post(body):
            incoming, sent = asyncio.Queue(), asyncio.Queue()
            incoming.put_nowait({"type": "http.request", "body": body})
            await guard({"type": "http", "path": "/", "headers": []}, incoming.get, sent.put)
            return sent.get_nowait()["status"]

        together = asyncio.gather(post(large), post(large), post(large), post(b"{}"))
        await asyncio.sleep(0)
        finish.set()
        return await together, await post(large)

    assert asyncio.run(scenario()) == ([200, 200, 429, 200], 200)
