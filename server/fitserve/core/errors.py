"""Failures that users see. Each message is one line that names the cause."""

from collections.abc import Iterable


class FitserveError(Exception):
    """Shown as it is, without a traceback."""


class SettingsError(FitserveError):
    """A flag, environment variable or models.yaml entry is wrong."""


class ModelError(FitserveError):
    """A model cannot be found, read, imported or loaded."""


class DoesNotFit(FitserveError):
    """No plan keeps within the memory budgets."""


class AllocationError(FitserveError):
    """Memory that the plan counted on was gone at load time; a smaller plan may work."""


class KernelsUnavailable(FitserveError):
    """Our own CPU kernels cannot be used. The message says why, as a clause about "them"."""


class RequestError(FitserveError):
    """The client's mistake. `param` names the field."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class RequestTooLarge(RequestError):
    """The request passes the limit on a body, or on memory."""

    def __init__(self, message: str) -> None:
        super().__init__(message, code="request_too_large")


LARGER_CONTEXT = "Shorten it, or serve with a larger --ctx-size."


def overflow_message(limit: int, subject: str, count: object, remedy: str) -> str:
    """Clients such as LiteLLM match this wording."""
    opening = f"This model's maximum context length is {limit} tokens."
    return f"{opening} However, {subject} has {count} tokens. {remedy}"


class ContextOverflow(RequestError):
    """The prompt leaves no room in the context."""

    def __init__(self, prompt_tokens: int, limit: int, param: str | None = None) -> None:
        message = overflow_message(limit, "your prompt", prompt_tokens, LARGER_CONTEXT)
        super().__init__(message, param, "context_length_exceeded")
        self.prompt_tokens = prompt_tokens
        self.limit = limit


class ModelNotFound(RequestError):
    """The request names a model that is not served."""

    def __init__(self, name: str, served: Iterable[str]) -> None:
        message = f"The model {name[:200]!r} does not exist. This server has: {', '.join(served)}."
        super().__init__(message, "model", "model_not_found")


class QueueFull(FitserveError):
    """Too much work is waiting; the client should retry."""


class Unavailable(FitserveError):
    """The server is starting, stopping or cannot load the model now."""


class EngineError(FitserveError):
    """Computing an admitted request failed."""
