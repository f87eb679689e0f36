"""The Python surface, and loading again after a failed allocation."""

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import fitserve
import fitserve.serving.app
from fitserve.core.errors import AllocationError
from fitserve.serving.tool_format import FELL_BACK
from tests.chat.small_templates import HERMES_CALL, with_calls

REQUEST = {"prompt": "a", "max_tokens": 3, "logit_bias": {ord("x"): 100}}


def local(app):
    return TestClient(app, base_url="http://localhost")


def test_plan_takes_a_path_and_the_settings_of_models_yaml(tiny_chat):
    plan = fitserve.plan(tiny_chat, ctx_size=1024, ram="512GiB")
    assert (plan.fits, plan.n_ctx, plan.memory.host.budget) == (True, 1024, 512 * 2**30)


def test_an_application_serves_behind_its_key_and_can_start_again(tiny_chat):
    app = fitserve.create_app(tiny_chat, calibrate=False, api_key="secret")
    for _ in range(2):
        with local(app) as http:
            assert http.post("/v1/completions", json=REQUEST).status_code == 401
            reply = http.post("/v1/completions", json=REQUEST, headers={"x-api-key": "secret"})
            assert reply.json()["choices"][0]["text"] == "xxx"


def test_a_mounted_application_loads_on_demand(tiny_chat):
    outer = FastAPI()
    outer.mount("/llm", fitserve.create_app(tiny_chat, calibrate=False))
    with local(outer) as http:
        assert http.post("/llm/v1/completions", json=REQUEST).json()["choices"][0]["text"] == "xxx"


@pytest.mark.parametrize(
    ("call", "name"),
    [(HERMES_CALL, "JSON after <tool_call>"), ("{{ name }} {{ given.values() | join }}", "generic")],
)
def test_the_log_and_the_plan_name_the_tool_format_and_warn_of_a_fallback(
    tiny_chat, tmp_path, caplog, call, name
):
    path = tmp_path / "own.jinja"
    path.write_text(with_calls(call))
    caplog.set_level("INFO", "fitserve")
    with local(fitserve.create_app(tiny_chat, calibrate=False, chat_template=path)) as http:
        plan = http.get("/plan").json()
    assert plan["tool_format"] == name
    assert f": {name}." in caplog.text
    assert (FELL_BACK in plan["notes"]) == (FELL_BACK in caplog.text) == (name == "generic")


def test_a_failed_allocation_is_planned_again_smaller_and_said(tiny_chat, monkeypatch, caplog):
    tried, load = [], fitserve.serving.app.load

    def load_second_time(plan, *more):
        tried.append(plan.memory.host.total)
        if len(tried) == 1:
            raise AllocationError("The memory has gone.")
        return load(plan, *more)

    monkeypatch.setattr(fitserve.serving.app, "load", load_second_time)
    with local(fitserve.create_app(tiny_chat, calibrate=False)) as http:
        assert http.post("/v1/completions", json=REQUEST).status_code == 200
        assert str(tried[1]) in http.get("/plan").text
    assert tried[1] < tried[0] and "again with less memory. The memory has gone." in caplog.text
