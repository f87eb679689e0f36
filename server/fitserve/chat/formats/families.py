"""The reply formats that we know. A new model family is a new record here."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass, replace
from functools import cache

from fitserve.chat.formats.records import ID, CallFormat, Family, QuotedArguments, TaggedArguments, Thinking

THINK = Thinking("<think>", "</think>")

# A template has the first of these whose opener it holds.
THINKING = (
    Thinking(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        resume="<|start|>assistant",
        answer="<|channel|>final<|message|>",
        framing={"<|channel|>": "<|message|>", "<|start|>assistant": "", "<|end|>": ""},
        reopens=True,
        efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
    ),
    Thinking("<|channel>thought", "<channel|>", reopens=True),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<seed:think>", "</seed:think>"),
    Thinking(
        "<|START_THINKING|>", "<|END_THINKING|>", framing={"<|START_RESPONSE|>": "", "<|END_RESPONSE|>": ""}
    ),
    THINK,
)
# Granite shares its opener with others, so this one goes by its framing.
THINK_THEN_RESPOND = replace(THINK, framing={"<response>": "", "</response>": ""})

_BARE = CallFormat("", envelope='{"name": "', after_name='", "arguments": ', only_first=True)
_HERMES = replace(
    _BARE,
    opener="<tool_call>",
    lead="\n",
    tail="\n</tool_call>",
    separator="\n<tool_call>\n",
    only_first=False,
)
_LLAMA = replace(_BARE, after_name='", "parameters": ')
_QWEN_XML = CallFormat(
    "<tool_call>",
    lead="\n<function=",
    after_name=">\n",
    arguments=TaggedArguments("<parameter=", ">\n", "\n</parameter>\n"),
    tail="</function>\n</tool_call>",
    separator="\n<tool_call>\n<function=",
)
_MISTRAL = CallFormat("[TOOL_CALLS]", after_name="[ARGS]", arguments_after="[ARGS]", separator="[TOOL_CALLS]")
_DEEPSEEK = CallFormat(
    "<｜tool▁calls▁begin｜>",
    lead="<｜tool▁call▁begin｜>",
    after_name="<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    separator="<｜tool▁call▁begin｜>",
    closer="<｜tool▁calls▁end｜>",
)
_HARMONY = CallFormat(
    "<|channel|>commentary to=functions.",
    after_name=" <|constrain|>json<|message|>",
    arguments_after="<|message|>",
)
_HARMONY_RECIPIENT_FIRST = replace(_HARMONY, after_name="<|channel|>commentary json<|message|>")


def _json_list(opener: str, closer: str = "") -> CallFormat:
    return replace(_BARE, opener=opener, lead="[", separator=", ", closer="]" + closer, only_first=False)


def _glm(gap: str) -> CallFormat:
    return CallFormat(
        "<tool_call>",
        after_name=gap,
        arguments=TaggedArguments("<arg_key>", f"</arg_key>{gap}<arg_value>", f"</arg_value>{gap}"),
        tail="</tool_call>",
        separator=f"{gap}<tool_call>",
    )


def _invocations(section: str, prefix: str, after_key: str, after_json_key: str | None = None) -> CallFormat:
    invoke = f'\n<{prefix}invoke name="'
    return CallFormat(
        f"<{section}>",
        lead=invoke,
        after_name='">\n',
        arguments=TaggedArguments(
            f'<{prefix}parameter name="', after_key, f"</{prefix}parameter>\n", after_json_key
        ),
        tail=f"</{prefix}invoke>",
        separator=invoke,
        closer=f"\n</{section}>",
    )


def _dsml(section: str) -> CallFormat:
    return _invocations(f"｜DSML｜{section}", "｜DSML｜", '" string="true">', '" string="false">')


# Also what a template without a format of its own gets: it is the one that most models have seen.
HERMES = Family("hermes", (_HERMES,), slips=(_BARE,))
# Its template asks for this format in words, and never writes a call.
GRANITE = Family("granite-3", (_json_list("<|tool_call|>"),), slips=(_json_list("<tool_call>"),))

FAMILIES = (
    HERMES,
    Family("qwen-xml", (_QWEN_XML,), slips=(replace(_QWEN_XML, opener="<function=", lead=""),)),
    Family("glm", (_glm("\n"),)),
    Family("glm-4.7", (_glm(""),)),
    Family("mistral", (_MISTRAL,), history_id="{digest}"),
    Family(
        "mistral-ids",
        (replace(_MISTRAL, after_name=f"[CALL_ID]{ID}[ARGS]", id_pattern="[a-zA-Z0-9]{9}"),),
        history_id="{digest}",
    ),
    Family("mistral-list", (_json_list("[TOOL_CALLS]"),), history_id="{digest}"),
    Family("deepseek-v3.1", (_DEEPSEEK,)),
    Family(
        "deepseek-r1",
        (
            replace(
                _DEEPSEEK,
                lead="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
                after_name="\n```json\n",
                tail="\n```<｜tool▁call▁end｜>",
                separator="\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
            ),
        ),
    ),
    Family("deepseek-v3.2", (_dsml("function_calls"),)),
    Family("deepseek-v4", (_dsml("tool_calls"),)),
    Family(
        "gemma-4",
        (
            CallFormat(
                "<|tool_call>",
                lead="call:",
                arguments=QuotedArguments('<|"|>'),
                tail="<tool_call|>",
                separator="<|tool_call>call:",
            ),
        ),
    ),
    Family(
        "gpt-oss",
        (
            _HARMONY,
            replace(_HARMONY, opener="<|channel|>analysis to=functions."),
            replace(_HARMONY_RECIPIENT_FIRST, opener="<|start|>assistant to=functions."),
            replace(_HARMONY_RECIPIENT_FIRST, opener="to=functions.", only_first=True),
        ),
    ),
    Family(
        "kimi-k2",
        (
            CallFormat(
                "<|tool_calls_section_begin|>",
                lead="<|tool_call_begin|>functions.",
                after_name=f":{ID}<|tool_call_argument_begin|>",
                arguments_after="<|tool_call_argument_begin|>",
                tail="<|tool_call_end|>",
                separator="<|tool_call_begin|>functions.",
                closer="<|tool_calls_section_end|>",
            ),
        ),
        history_id="functions.{name}:{index}",
    ),
    Family("minimax-m2", (_invocations("minimax:tool_call", "", '">'),)),
    Family(
        "seed",
        (
            replace(
                _QWEN_XML,
                opener="<seed:tool_call>",
                arguments=TaggedArguments("<parameter=", ">", "</parameter>\n"),
                tail="</function>\n</seed:tool_call>",
                separator="\n<seed:tool_call>\n<function=",
            ),
        ),
    ),
    Family("nemotron", (_json_list("<TOOLCALL>", "</TOOLCALL>"),)),
    Family(
        "command-r",
        (
            replace(
                _json_list("<|START_ACTION|>", "<|END_ACTION|>"),
                envelope=f'{{"tool_call_id": "{ID}", "tool_name": "',
                after_name='", "parameters": ',
            ),
        ),
    ),
    GRANITE,
    # Last, since a bare object is part of other formats.
    Family("llama-3", (_LLAMA, replace(_LLAMA, opener="<|python_tag|>"))),
)


# How markers stand in a longer text: between brackets, or as the infix of DeepSeek's tags.
_MARKERS = (r"<[^<>]+>|\[/?[A-Z_]+\]", r"｜\w+｜(?=\w)")


def _texts(record: object) -> Iterator[str]:
    if isinstance(record, str):
        yield record
    elif isinstance(record, Mapping):
        yield from _texts((*record, *record.values()))
    elif isinstance(record, tuple):
        yield from (text for part in record for text in _texts(part))
    elif is_dataclass(record):
        yield from _texts(tuple(vars(record).values()))


@cache
def known_markers() -> frozenset[str]:
    """Every marker that some format reads."""
    texts = set(_texts((THINKING, THINK_THEN_RESPOND, FAMILIES)))
    return frozenset(marker for text in texts for pattern in _MARKERS for marker in re.findall(pattern, text))
