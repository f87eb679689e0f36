import pytest


@pytest.mark.parametrize(
    "headers",
    [
        {"Authorization": "Bearer first"},
        {"Authorization": "bearer  second "},
        {"X-Api-Key": "second"},
        {"Authorization": "Bearer placeholder", "x-api-key": "first"},
    ],
)
def test_any_key_passes_in_either_header(guarded, headers):
    assert guarded(api_keys=("first", "second")).post("/v1/x", headers=headers).status_code == 200


@pytest.mark.parametrize(
    "value",
    ["", "Bearer ", "Bearer secre", "Bearer secrets", "Bearer SECRET", "Basic secret", b"Bearer \xff"],
)
def test_a_wrong_key_is_told_how_to_send_one(guarded, value):
    reply = guarded(api_keys=("secret",)).get("/v1/models", headers={"Authorization": value})
    assert (reply.status_code, reply.json()["code"]) == (401, "invalid_api_key")
    assert "Authorization: Bearer KEY" in reply.json()["message"]
    assert reply.headers["www-authenticate"] == "Bearer"
    assert "secre" not in reply.text


def test_only_health_the_page_and_the_docs_need_no_key(guarded):
    client = guarded(api_keys=("secret",))
    public = ["/", "/health", "/v1/health", "/page/main.js", "/docs", "/openapi.json"]
    others = ["/healthz", "/health/x", "/pages", "/stats", "/metrics", "/docs/x"]
    assert [path for path in public + others if client.get(path).status_code == 200] == public


def test_health_says_whether_a_key_is_needed_but_not_whether_one_is_right(guarded):
    assert "www-authenticate" not in guarded().get("/health").headers
    client = guarded(api_keys=("secret",))
    for key in ("secret", "wrong"):
        assert client.get("/health", headers={"x-api-key": key}).headers["www-authenticate"] == "Bearer"
