"""Agent and evaluation frameworks, unchanged, against the real server on loopback."""

import asyncio
import json
import math
import os
import subprocess
import sys
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.support.server import running_server

QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]
# The frameworks read these as they are imported, so each test imports its own.
OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_OFFLINE": "1",
}


class Answer(BaseModel):
    """The city that was asked for."""

    city: Literal["Paris", "Rome"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The shipped models: `chat`, `embed` and `rerank`."""
    with running_server("--no-calibrate", cwd=tmp_path_factory.mktemp("server"), timeout=900) as running:
        yield running


@pytest.fixture
def base_url(server, monkeypatch):
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    return f"{server.url}/v1"


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_chat(base_url, use_responses_api):
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(
        base_url=base_url, api_key="none", model="chat", temperature=0, use_responses_api=use_responses_api
    )
    brief = chat.bind(max_tokens=8)
    assert "Paris" in brief.invoke(QUESTION).text
    assert "Paris" in "".join(chunk.text for chunk in brief.stream(QUESTION))
    for method in ("json_schema", "function_calling"):
        assert isinstance(chat.with_structured_output(Answer, method=method).invoke(QUESTION), Answer)


def test_langchain_embeddings(base_url):
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import OpenAIEmbeddings

    embeddings = OpenAIEmbeddings(
        base_url=base_url, api_key="none", model="embed", check_embedding_ctx_length=False
    )
    store = InMemoryVectorStore.from_texts(
        ["Cats purr.", "Paris lies on the Seine.", "Iron rusts."], embeddings
    )
    assert store.similarity_search(QUESTION, k=1)[0].page_content == "Paris lies on the Seine."


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_litellm_chat(base_url, provider):
    import litellm

    api_base = base_url if provider == "openai" else base_url.removesuffix("/v1")
    target = {"model": f"{provider}/chat", "api_base": api_base, "api_key": "none", "temperature": 0}
    chunks = litellm.completion(messages=MESSAGES, max_tokens=8, stream=True, **target)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    tools = [{"type": "function", "function": {"name": "answer", "parameters": Answer.model_json_schema()}}]
    reply = litellm.completion(
        messages=MESSAGES, tools=tools, tool_choice="required", parallel_tool_calls=False, **target
    )
    assert Answer.model_validate_json(reply.choices[0].message.tool_calls[0].function.arguments)
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(messages=[{"role": "user", "content": "word " * 10_000}], **target)


def test_litellm_embeddings_and_rerank(base_url):
    import litellm

    reply = litellm.embedding(model="openai/embed", api_base=base_url, api_key="none", input=[QUESTION])
    assert math.hypot(*reply.data[0]["embedding"]) == pytest.approx(1)
    documents = ["Cats purr.", "Paris is the capital of France."]
    ranked = litellm.rerank(
        model="cohere/rerank",
        api_base=f"{base_url}/rerank",
        api_key="none",
        query=QUESTION,
        documents=documents,
    )
    assert [result["index"] for result in ranked.results] == [1, 0]


@pytest.mark.parametrize("protocol", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_the_agents_sdk_runs_a_tool_and_gives_a_typed_answer(base_url, protocol):
    import agents
    from openai import AsyncOpenAI

    asked = []

    # So small a model must be told to use its tool, and would then use it for ever.
    @agents.function_tool(is_enabled=lambda *_: not asked)
    def capital_of(country: Literal["France", "Italy"]) -> str:
        """Look up a country's capital."""
        asked.append(country)
        return {"France": "Paris", "Italy": "Rome"}[country]

    async def run():
        async with AsyncOpenAI(base_url=base_url, api_key="none") as client:
            agent = agents.Agent(
                name="Geographer",
                model=getattr(agents, protocol)("chat", client),
                model_settings=agents.ModelSettings(
                    temperature=0, tool_choice="required", parallel_tool_calls=False
                ),
                tools=[capital_of],
                output_type=Answer,
            )
            result = agents.Runner.run_streamed(agent, QUESTION)
            async for _ in result.stream_events():
                pass
            return result.final_output

    assert isinstance(asyncio.run(run()), Answer)
    assert asked


def test_lm_evaluation_harness(base_url, tmp_path):
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}
    rows = [
        {"country": country, "city": city, "label": n} for n, (country, city) in enumerate(capitals.items())
    ]
    (tmp_path / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "capitals.jsonl")}},
        "test_split": "test",
        "doc_to_text": "The capital of Spain is Madrid. The capital of {{country}} is",
    }
    tasks = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": list(capitals.values()),
            "doc_to_target": "label",
        },
        "write": {
            "output_type": "generate_until",
            "doc_to_target": " {{city}}",
            "generation_kwargs": {"until": [".", ","], "max_gen_toks": 4},
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(shared | task | {"task": name}))
    target = f"base_url={base_url}/completions,model=chat"
    subprocess.run(
        [
            *(sys.executable, "-m", "lm_eval", "run", "--model", "local-completions", "--model_args", target),
            *("--include_path", tmp_path, "--tasks", ",".join(tasks), "--output_path", tmp_path / "out"),
        ],
        env=os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"},
        check=True,
    )
    results = json.loads(next(tmp_path.glob("out/**/results*.json")).read_text())["results"]
    assert (results["choose"]["acc,none"], results["write"]["exact_match,none"]) == (1, 1)
