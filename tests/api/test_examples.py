"""The description at /openapi.json, against what its routes do."""

import jsonschema
import pytest

# The first model cannot fill a gap.
NAMED = {"/infill": {"model": "org/coder"}}


@pytest.fixture
def posts(http):
    paths = http.get("/openapi.json").json()["paths"]
    assert {"/v1/chat/completions", "/api/chat", "/completion"} <= paths.keys()
    return {path: each["post"] for path, each in paths.items() if "post" in each}


def example_of(path, post):
    content = post["requestBody"]["content"]["application/json"]
    assert "example" in content, f"The request of {path} needs an entry in api/examples.py."
    return content["example"] | NAMED.get(path, {})


def test_each_example_is_accepted_and_answered_in_the_forms_described(http, posts):
    for path, post in posts.items():
        example = example_of(path, post)
        replies = [http.post(path, json=body) for body in (example, example | {"stream": True})]
        assert replies[0].status_code == 200, f"{path}: {replies[0].text}"
        forms = {reply.headers["content-type"].partition(";")[0] for reply in replies}
        assert forms == post["responses"]["200"]["content"].keys(), path


def test_each_route_refuses_in_the_form_described(http, posts):
    for path, post in posts.items():
        schema = post["responses"]["default"]["content"]["application/json"]["schema"]
        for body in ([], example_of(path, post) | {"model": "absent"}):
            reply = http.post(path, json=body)
            assert reply.status_code in (400, 404), path
            jsonschema.validate(reply.json(), schema)
