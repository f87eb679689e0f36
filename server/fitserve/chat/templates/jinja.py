"""Chat templates in Jinja's sandbox, with what transformers adds to the language."""

import json
import time
from collections.abc import Mapping
from datetime import datetime
from itertools import accumulate
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fitserve.core.errors import RequestError
from fitserve.core.tokenizer import TOKEN_BREAK
from fitserve.limits.offload import stop_if_abandoned

REMEDY = "Serve with --chat-template FILE to replace it."
# Some templates take quadratic time in the number of messages.
_LONGEST_RENDER_SECONDS = 10
_MOST_INDENTED = 8


class TemplateRefusal(Exception):
    """The template raised an error on this conversation."""


class Template:
    def __init__(self, source: str, constants: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
        )
        environment.filters["tojson"] = _to_json
        environment.filters["from_json"] = json.loads
        environment.globals.update(constants, raise_exception=_refuse, strftime_now=_format_now)
        try:
            self._compiled = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise RequestError(
                f"The chat template is broken at line {error.lineno}: {error.message} {REMEDY}", "messages"
            ) from None
        self.source = source

    def render(self, variables: Mapping[str, Any]) -> str:
        deadline = time.thread_time() + _LONGEST_RENDER_SECONDS
        parts = []
        try:
            for part in self._compiled.generate(variables):
                parts.append(part)
                if len(parts) % 64 == 0:
                    stop_if_abandoned()
                    if time.thread_time() > deadline:
                        break
            else:
                return "".join(parts)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise TemplateRefusal(" ".join(str(error).replace(TOKEN_BREAK, "").split())) from error
        raise RequestError(
            f"The chat template took over {_LONGEST_RENDER_SECONDS} s on these messages. Send fewer.",
            "messages",
        )


class _GenerationBlock(Extension):
    """Marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent:
        _check_indentation(encoder, value)
    text = encoder.encode(value)
    return text.replace(json.dumps(TOKEN_BREAK)[1:-1], TOKEN_BREAK) if ensure_ascii else text


def _check_indentation(encoder: json.JSONEncoder, value: Any) -> None:
    """Indenting a long list that lies a hundred levels deep would make hundreds of times its size."""
    most = _MOST_INDENTED * len(json.dumps(value)) + 2**16
    if any(length > most for length in accumulate(map(len, encoder.iterencode(value)))):
        raise TemplateRefusal(
            f"indenting a value would make it over {_MOST_INDENTED} times as long; nest it less"
        )


def _refuse(reason: str) -> NoReturn:
    raise TemplateRefusal(reason)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
