"""What one request cost and how long its client waited."""

from contextvars import ContextVar
from time import perf_counter

from prometheus_client import CollectorRegistry, Counter, Histogram

from fitserve.core.errors import ContextOverflow
from fitserve.core.request import Output

_GAP_BUCKETS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)
_WAIT_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Instruments:
    def __init__(self, registry: CollectorRegistry) -> None:
        def seconds(name: str, description: str, label: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"fitserve_{name}", description, [label], buckets=buckets, registry=registry)

        self.requests = Counter(
            "fitserve_http_requests", "Requests answered", ["route", "status"], registry=registry
        )
        self.duration = seconds("http_request_seconds", "Arrival to last byte", "route", _WAIT_BUCKETS)
        self.first_token = seconds(
            "time_to_first_token_seconds", "Arrival to first token, queue included", "model", _WAIT_BUCKETS
        )
        self.gap = seconds("token_gap_seconds", "Between a reply's outputs", "model", _GAP_BUCKETS)


class Meter:
    def __init__(self, instruments: Instruments | None = None) -> None:
        self.arrived = perf_counter()
        self.model: str | None = None
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.first_token_seconds: float | None = None
        # The kind only: a message may quote the prompt.
        self.error: str | None = None
        # Of a prompt that does not fit.
        self.context_length: int | None = None
        self._instruments = instruments
        self._first_token: Histogram | None = None
        self._gap: Histogram | None = None
        self._last_output_at: dict[int, float] = {}

    def admitted(self, model: str, prompt_tokens: int) -> None:
        """`model` is a served model's name, never what the client typed: it becomes a label."""
        self.model = model
        self.prompt_tokens += prompt_tokens
        if self._instruments:
            self._first_token = self._instruments.first_token.labels(model)
            self._gap = self._instruments.gap.labels(model)

    def overflowed(self, model: str, error: ContextOverflow) -> None:
        self.model, self.prompt_tokens, self.context_length = model, error.prompt_tokens, error.limit

    def output(self, output: Output) -> None:
        if output.error:
            self.error = type(output.error).__name__
        if not output.tokens:
            return
        now = perf_counter()
        self.completion_tokens += len(output.tokens)
        before = self._last_output_at.get(output.index)
        self._last_output_at[output.index] = now
        if before is None:
            # Choices of one prompt share its cells, which would count as hits beyond the prompt.
            self.cached_tokens = min(self.cached_tokens + output.cached_tokens, self.prompt_tokens)
        elif self._gap:
            self._gap.observe(now - before)
        if self.first_token_seconds is None:
            self.first_token_seconds = now - self.arrived
            if self._first_token:
                self._first_token.observe(self.first_token_seconds)


CURRENT: ContextVar[Meter | None] = ContextVar("meter", default=None)


def current_meter() -> Meter:
    """The meter of the request being answered; outside a request, one that nobody reads."""
    return CURRENT.get() or Meter()
