import pytest


@pytest.mark.parametrize(
    "host",
    ["localhost:8080", "[::1]:8080", "192.0.2.7", "host.docker.internal:8080", "fitserve", "Mac.local."],
)
def test_names_that_no_site_can_own_pass(guarded, host):
    assert guarded().post("/v1/x", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize("host", ["rebound.example:8080", "localhost.example", "127.0.0.1.example"])
def test_a_rebound_name_is_refused_with_the_remedy(guarded, host):
    headers = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
    reply = guarded().post("/v1/x", headers=headers)
    assert reply.status_code == 403
    assert "--allow-host" in reply.json()["message"]
    assert guarded().get("/health", headers=headers).status_code == 200


@pytest.mark.parametrize("allowed", ["llm.example", "LLM.example:443", "https://llm.example/", "*"])
def test_an_allowed_host_passes_however_it_was_typed(guarded, allowed):
    assert (
        guarded(allowed_hosts=(allowed,)).get("/x", headers={"Host": "llm.example:8080"}).status_code == 200
    )


@pytest.mark.parametrize(("origin", "status"), [("https://llm.example", 200), ("*", 403)])
def test_so_does_the_host_of_an_origin_that_is_allowed_by_name(guarded, origin, status):
    assert guarded(allowed_origins=(origin,)).get("/x", headers={"Host": "llm.example"}).status_code == status


def test_with_a_key_any_host_passes(guarded):
    reply = guarded(api_keys=("k",)).get("/x", headers={"Host": "llm.example", "x-api-key": "k"})
    assert reply.status_code == 200


@pytest.mark.parametrize(
    "origin",
    [
        "https://other.example",
        "null",
        "http://localhost.example",
        "http://app.example",
        "https://app.example:1",
    ],
)
def test_another_site_is_refused_also_as_plain_text(guarded, origin):
    client = guarded(allowed_origins=("https://app.example",))
    reply = client.post("/v1/x", content="{}", headers={"Origin": origin, "Content-Type": "text/plain"})
    assert reply.status_code == 403
    assert "--allow-origin" in reply.json()["message"]
    assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(
    ("allowed", "origin"),
    [
        ((), "http://localhost:3000"),
        ((), "http://[::1]:3000"),
        (("https://App.example:443/chat/",), "https://app.example"),
        (("app.example",), "https://app.example"),
        (("*",), "chrome-extension://abc"),
    ],
)
def test_an_allowed_page_passes_its_preflight_without_the_key(guarded, allowed, origin):
    client = guarded(allowed_origins=allowed, api_keys=("k",))
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    replies = [
        client.options("/v1/x", headers={"Origin": origin, **asked}),
        client.post("/v1/x", headers={"Origin": origin, "x-api-key": "k"}),
        client.post("/v1/x", headers={"Origin": origin}),
    ]
    assert [reply.status_code for reply in replies] == [200, 200, 401]
    assert {reply.headers["access-control-allow-origin"] for reply in replies} == {origin}


def test_our_own_page_works_on_another_address(guarded):
    headers = {"Host": "192.0.2.7:8080", "Origin": "http://192.0.2.7:8080"}
    assert guarded().post("/v1/x", headers=headers).status_code == 200
