"""Pictures in the page's chat, in a real browser against a real server."""

import pytest
from playwright.sync_api import expect

from checks.page_steps import add_fields, ask, choose
from tests.support.generated_models import tiny_model
from tests.support.generated_models.projectors import tiny_projector
from tests.support.pictures import data_url, drawn, saved
from tests.support.server import running_server

pytest_plugins = ["checks.page_fixtures"]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("seeing")
    tiny_projector(folder / "mmproj-F32.gguf", "gemma3")
    models = "-m", tiny_model(folder), "-a", "sees", "-m", tiny, "-a", "reads"
    with running_server(*models, "--no-calibrate", "-t", 1, "-tb", 1) as running:
        yield running


def attach(page, content):
    with page.expect_file_chooser() as asked:
        page.click("#attach")
    asked.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": content})
    expect(page.locator("#pictures img")).to_have_count(1)


def test_a_picture_is_sent_shown_and_kept_and_a_refused_one_comes_back(visit, seeing):
    page = visit(seeing.url)
    add_fields(page, structured_outputs={"choice": ["Red."]})
    attach(page, saved(drawn()))
    [first] = ask(page, "What colour?")["messages"]
    assert first["content"][0]["image_url"]["url"] == data_url(drawn())
    expect(page.locator(".answer")).to_have_text("Red.")
    expect(page.locator("#reasons")).to_contain_text("--mmprojmmproj-F32.gguf")
    page.reload()
    expect(page.locator(".user img")).to_be_visible()
    attach(page, b"no picture")
    assert ask(page, "And this?")["messages"][0] == first
    expect(page.locator("#refusal")).to_contain_text("is no JPEG")
    page.get_by_role("button", name="Remove picture 1").click()
    expect(page.locator("#pictures")).to_be_empty()
    choose(page, "reads")
    expect(page.locator("#attach")).to_be_hidden()
