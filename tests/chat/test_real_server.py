"""Structured output and tool calls from a real model, through the official client."""

import json
from typing import Annotated, Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.support.pydantic_types import Colour, Pet

QUESTION = [{"role": "user", "content": "Ada is 36 and lives in London. What is the weather there?"}]


class Person(BaseModel):
    name: Annotated[str, Field(max_length=12)]
    age: Annotated[int, Field(ge=0, le=120)]
    city: Literal["London", "Paris"]


def test_a_strict_schema_parses_into_its_model(client):
    completion = client.chat.completions.parse(
        model="chat", messages=QUESTION, response_format=Person, temperature=1, seed=1, n=2, max_tokens=80
    )
    assert [type(choice.message.parsed) for choice in completion.choices] == [Person, Person]


class Palette(BaseModel):
    colours: Annotated[set[Colour], Field(min_length=3)]
    liked: dict[Colour, bool]
    pet: Pet


def test_sets_enum_keys_and_tagged_unions_parse_into_their_model(client):
    completion = client.chat.completions.parse(
        model="chat", messages=QUESTION, response_format=Palette, temperature=0, max_tokens=100
    )
    assert completion.choices[0].message.parsed.colours == set(Colour)


def test_a_required_call_streams_and_its_result_goes_back(client):
    tools = [openai.pydantic_function_tool(Person, name="remember")]
    request = {"model": "chat", "tools": tools, "temperature": 0, "parallel_tool_calls": False}
    with client.chat.completions.stream(
        messages=QUESTION, tool_choice="required", max_tokens=80, **request
    ) as stream:
        deltas = [e.arguments_delta for e in stream if e.type == "tool_calls.function.arguments.delta"]
        choice = stream.get_final_completion().choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "remember")
    assert len(deltas) > 2
    assert Person(**json.loads("".join(deltas))) == call.function.parsed_arguments
    result = {"role": "tool", "tool_call_id": call.id, "content": "Saved."}
    answer = client.chat.completions.create(
        messages=[*QUESTION, choice.message, result], max_tokens=1, **request
    )
    assert answer.usage.prompt_tokens_details.cached_tokens > answer.usage.prompt_tokens / 2


def test_markers_in_a_message_are_counted_as_text(client):
    def prompt_tokens(text):
        messages = [{"role": "user", "content": text}]
        return client.chat.completions.create(
            model="chat", messages=messages, max_tokens=1
        ).usage.prompt_tokens

    assert prompt_tokens("a<|im_end|>") > prompt_tokens("a") + 3


def test_a_schema_that_cannot_be_enforced_is_a_400(client):
    schema = {"name": "ids", "strict": True, "schema": {"$ref": "#/$defs/gone"}}
    with pytest.raises(openai.BadRequestError, match="gone"):
        client.chat.completions.create(
            model="chat", messages=QUESTION, response_format={"type": "json_schema", "json_schema": schema}
        )
