"""The OpenAPI description. The routes parse their own bodies, so FastAPI cannot see those."""

from collections.abc import Sequence

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from fitserve.api.examples import EXAMPLES
from fitserve.api.generation.fields import GenerationRequest
from fitserve.api.protocol import WireProtocol
from fitserve.api.wire import Json

_TEXT = {"type": "string"}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["type", "message"],
            "properties": {
                "type": _TEXT,
                "message": _TEXT,
                "param": {"type": ["string", "null"]},
                "code": {"type": ["string", "null"]},
            },
        }
    },
}
_FAILED = {
    "description": "Refused or failed. The message names the cause.",
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}},
}


def complete_description(app: FastAPI, protocols: Sequence[WireProtocol]) -> Json:
    posts = [post for protocol in protocols for post in protocol.routes]
    description = FastAPI.openapi(app)
    references, definitions = models_json_schema(
        [(post.body, "validation") for post in posts], ref_template="#/components/schemas/{model}"
    )
    components = description.setdefault("components", {})
    components.setdefault("schemas", {}).update(definitions["$defs"], Error=_ERROR)
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    # A key is needed only where the server was given one.
    description["security"] = [{}, {"key": []}]
    for post in posts:
        operation = description["paths"][post.path]["post"]
        body: Json = {"schema": references[post.body, "validation"]}
        # Without one, Swagger UI makes up a value for every field, and the server refuses the whole.
        if post.body in EXAMPLES:
            body["example"] = EXAMPLES[post.body]
        operation["requestBody"] = {"required": True, "content": {"application/json": body}}
        if issubclass(post.body, GenerationRequest):
            operation["responses"]["200"]["content"]["text/event-stream"] = {}
    for operations in description["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = _FAILED
    return description
