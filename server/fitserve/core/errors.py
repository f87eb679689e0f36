"""Failures that users see. Each message is one line that names the cause."""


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


class ContextOverflow(RequestError):
    """The prompt leaves no room in the context. Clients such as LiteLLM match this wording."""

    def __init__(self, prompt_tokens: int, limit: int, param: str | None = None) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens. However, your prompt has "
            f"{prompt_tokens} tokens. Shorten it, or serve with a larger --ctx-size.",
            param,
            "context_length_exceeded",
        )
        self.prompt_tokens = prompt_tokens
        self.limit = limit


class ModelNotFound(RequestError):
    """The request names a model that is not served."""


class QueueFull(FitserveError):
    """Too much work is waiting; the client should retry."""


class Unavailable(FitserveError):
    """The server is starting, stopping or cannot load the model now."""


class EngineError(FitserveError):
    """Computing an admitted request failed."""
