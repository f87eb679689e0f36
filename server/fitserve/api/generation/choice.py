"""One request's outputs as deltas, with its counts of tokens."""

from fitserve.api.errors import STOPPED
from fitserve.api.generation.deltas import Delta, FinishReason
from fitserve.chat.facade import ReplyReader
from fitserve.chat.parsing.events import Reasoning
from fitserve.core.errors import Unavailable
from fitserve.core.request import Output


class Choice:
    def __init__(self, reader: ReplyReader) -> None:
        self._reader = reader
        self._tokens_at_last_event = 0
        self.tokens = 0
        self.reasoning_tokens = 0
        self.cached_tokens = 0
        self.finished = False

    def read(self, output: Output) -> Delta:
        if output.finish in ("error", "cancelled"):
            raise output.error or Unavailable(STOPPED)
        reader = self._reader
        events = reader.feed(output.tokens)
        self.finished = reader.stop_string is not None or output.finish is not None
        if self.finished:
            events = events + reader.finish()
        # Tokens after a stop string do not count.
        logprobs = output.logprobs[: reader.tokens_read - self.tokens]
        self.tokens = reader.tokens_read
        self.cached_tokens = max(self.cached_tokens, output.cached_tokens)
        if events:
            if isinstance(events[0], Reasoning):
                self.reasoning_tokens += self.tokens - self._tokens_at_last_event
            self._tokens_at_last_event = self.tokens
        finish = self._reason(output) if self.finished else None
        return Delta(output.index, events, logprobs, output.prompt_logprobs, finish, reader.stop_string)

    def _reason(self, output: Output) -> FinishReason:
        if output.finish == "length" and self._reader.stop_string is None:
            return "length"
        return "tool_calls" if self._reader.calls else "stop"
