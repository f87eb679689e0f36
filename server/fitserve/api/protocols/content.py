"""A message's content, which each protocol gives as a text or as a list of parts."""

from typing import Self

from pydantic import AliasChoices, Field, model_validator

from fitserve.api.wire import Items, Wire
from fitserve.core.errors import RequestError

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")


class ContentPart(Wire):
    type: str = "text"
    text: str | None = Field(None, validation_alias=AliasChoices("text", "refusal"))

    @model_validator(mode="after")
    def _text_parts_have_text(self) -> Self:
        if self.type in _TEXT_TYPES and self.text is None:
            raise ValueError("needs a text")
        return self


Content = str | Items[ContentPart]


def text_of(content: Content, param: str) -> str:
    if isinstance(content, str):
        return content
    for index, part in enumerate(content):
        if part.text is None:
            raise text_only(part.type, f"{param}[{index}]")
    return "\n".join(part.text or "" for part in content)


def result_text(content: Content) -> str:
    """A tool's result is never refused: the agent cannot take it back, and would be stuck."""
    if isinstance(content, str):
        return content
    return "\n".join(placeholder(part.type) if part.text is None else part.text for part in content)


def text_only(kind: str, param: str) -> RequestError:
    message = f"{param} is of type {kind[:100]!r}, but the model reads text only: no image, audio or file."
    return RequestError(message, param, "unsupported_content")


def placeholder(kind: str) -> str:
    noun = kind.removeprefix("input_").removesuffix("_url")[:100]
    return f"[{noun} omitted: the model reads text only]"
