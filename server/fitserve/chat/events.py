"""The parts of a reply, in the order that the model wrote them. No event's text is empty."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCallStart:
    """Calls count from 0 and never interleave. The wire protocol makes up the call's id."""

    index: int
    name: str


@dataclass(frozen=True, slots=True)
class ToolArguments:
    """The next piece of a call's arguments. Joined, the pieces are a JSON object."""

    index: int
    text: str


@dataclass(frozen=True, slots=True)
class ToolCallBroken:
    """The call that was started last turned out malformed, or was cut off.

    A `Text` with the call's raw text follows. A collected reply drops the call; a stream cannot take
    it back, but does not count it towards the finish reason `tool_calls`.
    """

    index: int


Event = Text | Reasoning | ToolCallStart | ToolArguments | ToolCallBroken
