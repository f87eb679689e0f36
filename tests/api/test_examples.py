def test_each_documented_post_has_an_example_that_is_accepted(http):
    paths = http.get("/openapi.json").json()["paths"]
    bodies = {path: each["post"].get("requestBody") for path, each in paths.items() if "post" in each}
    assert "/v1/chat/completions" in bodies
    for path, body in bodies.items():
        example = body["content"]["application/json"].get("example")
        assert example, f"The request of {path} needs an entry in api/examples.py."
        reply = http.post(path, json=example)
        assert reply.status_code == 200, f"{path}: {reply.text}"
