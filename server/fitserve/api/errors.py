"""Failures, in the shape and wording of the protocol that was asked."""

from collections.abc import Mapping
from dataclasses import dataclass

from starlette.responses import Response

from fitserve.api.wire import Json, dump, json_response
from fitserve.core.errors import (
    ContextOverflow,
    FitserveError,
    ModelNotFound,
    QueueFull,
    RequestError,
    RequestTooLarge,
    Unavailable,
)

_OPENAI_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}

# For the requests that the server cancels when its grace period is over.
STOPPED = "The server stopped before this reply was finished."


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    code: str | None = None
    param: str | None = None

    def openai(self) -> Json:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def anthropic(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        # This shape has no field for the parameter.
        named = self.param is None or self.param in self.message
        message = self.message if named else f"{self.param}: {self.message}"
        return {"type": "error", "error": {"type": kind, "message": message}}

    def response(self, path: str, headers: Mapping[str, str] | None = None) -> Response:
        body = self.anthropic() if _is_anthropic(path) else self.openai()
        retry = {"Retry-After": "1"} if self.status in (429, 503) else {}
        return json_response(dump(body), self.status, {**retry, **(headers or {})})


def failure_of(error: Exception, path: str = "") -> Failure:
    match error:
        case ContextOverflow():
            return _overflow(error, path)
        case RequestTooLarge():
            return Failure(413, str(error), error.code)
        case RequestError():
            return Failure(
                404 if isinstance(error, ModelNotFound) else 400, str(error), error.code, error.param
            )
        case QueueFull():
            return Failure(429, str(error), "queue_full")
        case Unavailable():
            return Failure(503, str(error), "unavailable")
        case FitserveError():
            return Failure(500, str(error), "engine_error")
    return Failure(500, "The server failed on this request. Its log has the cause.", "internal_error")


def refuse(path: str, status: int, message: str, code: str) -> Response:
    return Failure(status, message, code).response(path)


def _overflow(error: ContextOverflow, path: str) -> Failure:
    """Agents shorten their history when they read their own vendor's words."""
    if _is_anthropic(path):
        return Failure(400, f"prompt is too long: {error.prompt_tokens} tokens > {error.limit} maximum")
    if path.startswith("/v1/responses"):
        return Failure(
            400, f"Your input exceeds the context window of this model. {error}", error.code, "input"
        )
    return Failure(400, str(error), error.code, error.param)


def _is_anthropic(path: str) -> bool:
    return path.startswith("/v1/messages")
