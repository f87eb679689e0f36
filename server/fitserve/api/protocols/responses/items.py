"""The items of a Responses input, and the messages that they mean."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fitserve.api.protocols.content import Content, result_text, text_of
from fitserve.api.protocols.responses.toolbox import ResponseTool, as_arguments, flat_name
from fitserve.api.protocols.tools import Tools
from fitserve.api.wire import Wire, unsupported
from fitserve.chat.conversation import Message, ToolCall

STATELESS = 'This server stores no responses. Send the whole history in input, with "store": false.'


class MessageItem(Wire):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Wire):
    type: Literal["reasoning"]
    content: Content = ""
    summary: Content = ""


class CallItem(Wire):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""


class ResultItem(Wire):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Content = ""


class ToolsItem(Wire):
    type: Literal["additional_tools", "tool_search_output"]
    tools: Tools[ResponseTool]


class HostedItem(Wire):
    """What a hosted tool did earlier in the chat. Skipped, as those tools are."""

    type: Literal[
        "code_interpreter_call",
        "file_search_call",
        "image_generation_call",
        "mcp_call",
        "mcp_list_tools",
        "tool_search_call",
        "web_search_call",
    ]


class StoredItem(Wire):
    """Refused: only the service that stored it can read it."""

    type: Literal["item_reference", "compaction"]


def _with_type(item: Any) -> Any:
    """A message need not say that it is one."""
    if isinstance(item, dict) and item.get("type") is None:
        return {
            **item,
            "type": "item_reference" if item.keys() <= {"id", "type"} and "id" in item else "message",
        }
    return item


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem | ToolsItem | HostedItem | StoredItem,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


def messages_of(items: Sequence[Item]) -> list[Message]:
    """One assistant turn arrives as several items: its reasoning, its text and each of its calls."""
    found = (_message(item, f"input[{index}]") for index, item in enumerate(items))
    messages: list[Message] = []
    for is_assistant, run in groupby(filter(None, found), lambda message: message.role == "assistant"):
        parts = list(run)
        messages += [_one_turn(parts)] if is_assistant else parts
    return messages


def _one_turn(parts: Sequence[Message]) -> Message:
    return Message(
        "assistant",
        text="\n".join(part.text for part in parts if part.text),
        reasoning="\n".join(part.reasoning for part in parts if part.reasoning),
        tool_calls=[call for part in parts for call in part.tool_calls] or (),
    )


def _message(item: Item, param: str) -> Message | None:
    match item:
        case MessageItem():
            role = "system" if item.role == "developer" else item.role
            return Message(role, text_of(item.content, f"{param}.content"))
        case ReasoningItem() if reasoning := result_text(item.content or item.summary):
            return Message("assistant", reasoning=reasoning)
        case CallItem():
            arguments = item.arguments if item.type == "function_call" else as_arguments(item.input)
            call = ToolCall(item.call_id, flat_name(item.name, item.namespace), arguments)
            return Message("assistant", tool_calls=[call])
        case ResultItem():
            return Message("tool", result_text(item.output), tool_call_id=item.call_id)
        case StoredItem():
            raise unsupported(param, f"It is of type {item.type}. {STATELESS}")
    return None
