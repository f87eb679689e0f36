"""What chat completions and completions share: their common fields, and replies that list choices."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from pydantic import Field

from fitserve.api.errors import Failure
from fitserve.api.generation.deltas import Delta, Usage, by_choice
from fitserve.api.generation.fields import Stop, Stops
from fitserve.api.limits import MAX_CHOICES
from fitserve.api.protocols.output_formats import FormattedRequest
from fitserve.api.wire import Json, Wire, dump, new_id


class StreamOptions(Wire):
    include_usage: bool = False


class ChoicesRequest(FormattedRequest):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Stop | Stops = Field(default_factory=list)
    stream_options: StreamOptions | None = None

    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class ChoicesWriter(ABC):
    id_prefix: str
    chunk_object: str
    whole_object: str

    def __init__(self, request: ChoicesRequest, model_name: str) -> None:
        self._include_usage = request.stream_options is not None and request.stream_options.include_usage
        self._head = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": model_name,
        }

    @abstractmethod
    def streamed_choices(self, delta: Delta) -> Iterable[Json]:
        """Each goes out in a chunk of its own."""

    @abstractmethod
    def whole_choice(self, deltas: Sequence[Delta]) -> Json: ...

    def opening(self, usage: Usage) -> bytes:
        return b""

    def delta(self, delta: Delta) -> bytes:
        return b"".join([_data({**self._head, "choices": [each]}) for each in self.streamed_choices(delta)])

    def closing(self, usage: Usage) -> bytes:
        last = _data({**self._head, "choices": [], "usage": _usage(usage)}) if self._include_usage else b""
        return last + b"data: [DONE]\n\n"

    def failure(self, failure: Failure) -> bytes:
        return _data(failure.openai())

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def whole(self, deltas: Sequence[Delta], usage: Usage) -> Json:
        choices = [self.whole_choice(choice) for choice in by_choice(deltas)]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": _usage(usage)}


def _data(chunk: Json) -> bytes:
    return b"data: %b\n\n" % dump(chunk)


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
