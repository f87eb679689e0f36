"""The page, used in headless Chromium against a real server. CHROMIUM names the browser if PATH does not."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.server import running_server

KEY = "page-key"
MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b>'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_server("--api-key", KEY, "--no-calibrate", cwd=tmp_path_factory.mktemp("page")) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert program, "Install Chromium, or name it in CHROMIUM."
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def locked(browser, server):
    """Fails a test in which a script raised, or the page asked another server for anything."""
    with browser.new_page() as page:
        errors, urls = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.url)
        yield page
    assert errors == []
    assert all(url.startswith(server.url) for url in urls)


@pytest.fixture
def page(locked):
    enter(locked, "#key", KEY)
    expect(locked.locator("#health")).to_have_text("ok")
    return locked


def enter(page, field, text):
    page.fill(field, text)
    page.press(field, "Enter")


def test_a_wrong_key_is_asked_for_again(locked):
    enter(locked, "#key", "wrong")
    expect(locked.locator("#key-prompt")).to_contain_text("not one of")
    expect(locked.locator("main")).to_be_hidden()
    enter(locked, "#key", f" {KEY} ")
    expect(locked.locator("main")).to_be_visible()


def test_each_model_shows_its_plan(page, server):
    for model in page.request.get(f"{server.url}/stats", headers={"x-api-key": KEY}).json()["models"]:
        page.get_by_role("button", name=model["name"], exact=True).click()
        plan = model["plan"]
        expect(page.locator("#reasons td:last-child")).to_have_text(list(plan["reasons"].values()))
        expect(page.locator("#chat")).to_be_visible(visible=plan["task"] == "generate")
        share = page.locator("#memory .bar .weights").evaluate("part => parseFloat(part.style.width) / 100")
        host = plan["memory"]["host"]
        assert share == pytest.approx(host["weights"] / host["budget"], rel=0.01)


def test_a_chat_streams_and_reuses_its_last_turn(page):
    enter(page, "#message", "Name one colour.")
    expect(page.locator(".answer")).not_to_be_empty()
    # The model decides when to end.
    page.evaluate(
        "document.getElementById('stop').checkVisibility() && document.getElementById('stop').click()"
    )
    expect(page.locator("#send")).to_be_visible()
    with page.expect_request("**/chat/completions") as sent:
        enter(page, "#message", "Write a long story about it.")
    assert [turn["role"] for turn in sent.value.post_data_json["messages"]] == ["user", "assistant", "user"]
    expect(page.locator("#chart-label")).to_contain_text(re.compile(r"peak of (?!0 )"))
    expect(page.locator("#figures")).to_contain_text(re.compile(r"Cache hits[1-9]"))
    page.click("#clear")
    expect(page.locator("#turns")).to_be_empty()
    expect(page.locator("#figures")).to_contain_text("Running0")


def test_markup_stays_text(page):
    chunks = [{"choices": [{"delta": {field: MARKUP}}]} for field in ("reasoning_content", "content")]
    body = "".join(
        f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in [*chunks, {"error": {"message": MARKUP}}]
    )
    page.route("**/chat/completions", lambda route: route.fulfill(body=body))
    enter(page, "#message", MARKUP)
    expect(page.locator(".user, .thinking, .answer, .error")).to_have_text([MARKUP] * 4)
    expect(page.locator("#turns img, #turns b")).to_have_count(0)


def test_a_refusal_is_shown(page):
    enter(page, "#message", "word " * 10_000)
    expect(page.locator(".error")).to_contain_text("maximum context length")
