"""Anthropic's content blocks, and the messages that a turn of them means."""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import Field, model_validator

from fitserve.api.protocols.content import Content, placeholder, result_text, text_only
from fitserve.api.wire import Items, Json, Wire, dump
from fitserve.chat.conversation import Message, ToolCall

_REQUIRED = {"text": ("text",), "tool_use": ("id", "name"), "tool_result": ("tool_use_id",)}
# Only Anthropic's service can read or run these, and a chat goes on without them.
_HOSTED_ENDINGS = ("redacted_thinking", "_tool_use", "_tool_result")


class DocumentSource(Wire):
    type: str
    data: str | None = None
    content: Content | None = None

    def text(self) -> str | None:
        if self.content is not None:
            return result_text(self.content)
        return self.data if self.type == "text" else None


class Block(Wire):
    """The fields of all the kinds of block together; `type` says which of them count."""

    type: str
    text: str | None = None
    thinking: str = ""
    id: str | None = None
    name: str | None = None
    input: Json = Field(default_factory=dict)
    tool_use_id: str | None = None
    content: "str | Items[Block] | Json" = Field("", union_mode="left_to_right")
    is_error: bool = False
    source: DocumentSource | str | None = None
    title: str | None = None
    context: str | None = None
    tool_name: str | None = None

    @model_validator(mode="after")
    def _has_the_fields_of_its_type(self) -> Self:
        for name in _REQUIRED.get(self.type, ()):
            if getattr(self, name) is None:
                raise ValueError(f"needs the field {name}")
        return self

    def readable(self) -> str | None:
        """The text that stands for this block, if it has one."""
        match self.type:
            case "text":
                return self.text
            case "tool_reference":
                return self.tool_name
            case "search_result":
                return _lines(self.title, self.source if isinstance(self.source, str) else None, self.inner())
            case "document" if (
                isinstance(self.source, DocumentSource) and (text := self.source.text()) is not None
            ):
                return _lines(self.title, self.context, text)
        return None

    def inner(self) -> str:
        if isinstance(self.content, str):
            return self.content
        if isinstance(self.content, dict):
            return dump(self.content).decode()
        texts = ((block.readable(), block.type) for block in self.content)
        return "\n".join(placeholder(kind) if text is None else text for text, kind in texts)


class Turn(Wire):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block]

    def messages(self, param: str) -> Iterator[Message]:
        """Tool results are messages of their own, ahead of what else the turn says."""
        if isinstance(self.content, str):
            yield Message(self.role, self.content)
            return
        texts, thoughts, calls = [], [], []
        has_results = False
        for index, block in enumerate(self.content):
            if block.type == "tool_result":
                has_results = True
                result = f"Error: {block.inner()}" if block.is_error else block.inner()
                yield Message("tool", result, tool_call_id=block.tool_use_id)
            elif block.type == "tool_use":
                calls.append(ToolCall(block.id or "", block.name or "", dump(block.input).decode()))
            elif block.type == "thinking":
                thoughts.append(block.thinking)
            elif (text := block.readable()) is not None:
                texts.append(text)
            elif not block.type.endswith(_HOSTED_ENDINGS):
                raise text_only(block.type, f"{param}[{index}]")
        if texts or calls or not has_results:
            yield Message(self.role, "\n".join(texts), "\n".join(thoughts), calls)


def _lines(*texts: str | None) -> str:
    return "\n".join(text for text in texts if text)
