"""A reply as it arrives, and collected."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from fitserve.chat.parsing.events import (
    Event,
    Reasoning,
    Text,
    ToolArguments,
    ToolCallBroken,
    ToolCallStart,
    append_event,
)
from fitserve.core.request import TokenLogprobs

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int
    completion: int
    reasoning: int
    # Until the first token, any wait in the queue included, and from there to the last.
    prompt_seconds: float = 0.0
    completion_seconds: float = 0.0


@dataclass(slots=True)
class Delta:
    """What one step added to one choice. Each choice's last delta, and no other, has `finish` and `usage`."""

    index: int
    events: Sequence[Event]
    tokens: Sequence[int] = ()
    logprobs: Sequence[TokenLogprobs] = ()
    prompt_logprobs: Sequence[TokenLogprobs] = ()
    finish: FinishReason | None = None
    # The stop string that ended the choice, if one did.
    stop: str | None = None
    usage: Usage | None = None

    @property
    def text(self) -> str:
        return "".join([event.text for event in self.events if isinstance(event, Text)])


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str


def merged(deltas: Sequence[Delta]) -> Delta:
    """One choice's consecutive deltas as one, which takes far less memory."""
    events: list[Event] = []
    for delta in deltas:
        for event in delta.events:
            append_event(events, event)
    logprobs = [entry for delta in deltas for entry in delta.logprobs]
    tokens = array("i", [token for delta in deltas for token in delta.tokens])
    return replace(
        deltas[-1], events=events, tokens=tokens, logprobs=logprobs, prompt_logprobs=deltas[0].prompt_logprobs
    )


def by_choice(deltas: Iterable[Delta]) -> list[list[Delta]]:
    choices: dict[int, list[Delta]] = {}
    for delta in deltas:
        choices.setdefault(delta.index, []).append(delta)
    return [choices[index] for index in sorted(choices)]


def collect_parts(deltas: Iterable[Delta]) -> list[Text | Reasoning | Call]:
    """One choice's events, joined into whole parts and without its broken calls."""
    runs: list[tuple[Text | Reasoning | ToolCallStart, list[str]]] = []
    for event in (event for delta in deltas for event in delta.events):
        if isinstance(event, ToolCallBroken):
            runs.pop()
        elif isinstance(event, ToolCallStart):
            runs.append((event, []))
        elif isinstance(event, ToolArguments) or (runs and type(runs[-1][0]) is type(event)):
            runs[-1][1].append(event.text)
        else:
            runs.append((event, [event.text]))
    texts = [(first, "".join(pieces)) for first, pieces in runs]
    return [Call(of.name, text) if isinstance(of, ToolCallStart) else type(of)(text) for of, text in texts]
