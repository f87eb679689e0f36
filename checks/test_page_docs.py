"""/docs in a real browser, with a key set and nothing but the server in reach."""

from playwright.sync_api import expect

from checks.page_steps import KEY, add_fields, ask, unlocked

pytest_plugins = ["checks.page_fixtures"]


def execute(operation):
    """Runs an operation as it is filled in, and returns the server's reply."""
    summary = operation.locator(".opblock-summary-control")
    path = operation.locator(".opblock-summary-path").get_attribute("data-path")
    summary.click()
    with operation.page.expect_response(f"**{path}") as answered:
        operation.locator("button.execute").click()
    expect(operation.locator(".live-responses-table")).to_contain_text(str(answered.value.status))
    summary.click()
    return answered.value


def test_the_docs_open_without_a_key_and_take_one(visit, server):
    page = visit(f"{server.url}/docs")
    models = page.locator(".opblock-get", has=page.locator("[data-path='/v1/models']"))
    assert execute(models).status == 401
    page.get_by_role("button", name="Authorize").click()
    page.locator(".modal-ux input").fill(KEY)
    page.get_by_role("button", name="Apply credentials").click()
    page.locator(".modal-ux .btn-done").click()
    assert execute(models).status == 200


def test_under_a_sub_path_the_page_chats_and_every_example_is_accepted(visit, proxied):
    page = unlocked(visit(proxied))
    add_fields(page, max_tokens=2, ignore_eos=True)
    ask(page, "Hello")
    expect(page.locator(".usage")).to_contain_text("wrote 2")
    page.unroute("**/chat/completions")

    # The key that the page was given goes along.
    page.get_by_role("link", name="API").click()
    paths = page.request.get(f"{proxied}openapi.json").json()["paths"]
    operations = page.locator(".opblock-post")
    expect(operations).to_have_count(sum("post" in each for each in paths.values()))
    for operation in operations.all():
        reply = execute(operation)
        assert reply.status == 200, f"{reply.url}: {reply.text()}"
