"""The reply formats that no template shows in full. All others are derived from their templates."""

from dataclasses import replace

from fitserve.chat.formats.records import NAME, CallFormat, Family, Thinking
from fitserve.chat.formats.spellings import TaggedArguments

THINK = Thinking("<think>", "</think>")

# Each is for the templates whose source holds all of its key.
THINKING = {
    # gpt-oss also writes on channels, and with headers, that its template never does.
    ("<|channel|>analysis<|message|>",): Thinking(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        resume="<|start|>assistant",
        answer="<|channel|>final<|message|>",
        remark="<|channel|>commentary<|message|>",
        framing={"<|channel|>": "<|message|>", "<|start|>assistant": "", "<|end|>": ""},
        reopens=True,
        efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
    ),
    # Granite 3 is asked for this in words.
    ("</think>", "<response></response>"): replace(THINK, framing={"<response>": "", "</response>": ""}),
    # So is Apriel, whose markers are words too.
    ("[BEGIN FINAL RESPONSE]",): Thinking(
        "Here are my reasoning steps:",
        "[BEGIN FINAL RESPONSE]",
        framing={"[END FINAL RESPONSE]": "", "<|end|>": ""},
    ),
    # Apertus's template takes thoughts only in a structure of its own.
    ("<|inner_prefix|>", "<|inner_suffix|>"): Thinking("<|inner_prefix|>", "<|inner_suffix|>"),
}

BARE_OBJECT = CallFormat(
    "",
    head=f'{{"name": "{NAME}", "arguments": ',
    foot="}",
    keys=("name", "arguments"),
    only_first=True,
    is_marked=False,
)
_OBJECT = replace(BARE_OBJECT, only_first=False, is_marked=True)
_HERMES = replace(
    _OBJECT, opener="<tool_call>", lead="\n", tail="\n</tool_call>", separator="\n<tool_call>\n"
)
_GRANITE = replace(_OBJECT, opener="<|tool_call|>", lead="[", separator=", ", closer="]")
_LFM = CallFormat(
    "<|tool_call_start|>",
    lead="[",
    head=f"{NAME}(",
    arguments=TaggedArguments("", "=", "", between=", ", quote='"', python=frozenset({"boolean", "null"})),
    tail=")",
    separator=", ",
    closer="]<|tool_call_end|>",
)
_HARMONY = CallFormat(
    "<|channel|>commentary to=functions.",
    head=f"{NAME} <|constrain|>json<|message|>",
    arguments_after="<|message|>",
)

# For a template without a format of its own: Hermes's, which is the one that most models have seen.
GENERIC = Family("generic", (_HERMES,), slips=(BARE_OBJECT,))

# For templates that list tools and never write a call, by a text that their list comes with.
UNSHOWN = {
    "<|tool_call|>": Family(
        "JSON after <|tool_call|>", (_GRANITE,), slips=(replace(_GRANITE, opener="<tool_call>"),)
    ),
    "List of tools: ": Family("Python calls after <|tool_call_start|>", (_LFM,)),
    "<tool_call>": replace(GENERIC, name="JSON after <tool_call>"),
}

# Llama 3 puts this before a call when it likes.
PYTHON_TAG = "<|python_tag|>"
# Kimi's template writes the id that it is given, where the model writes one of this form.
KIMI_ID = "functions.{name}:{index}"
# An earlier version numbers each turn's calls itself, and writes the given id only with the result.
KIMI_ID_IN_TURN = "functions.{name}:{place}"


def harmony(head: str) -> Family:
    """The model spells a call in four ways. Its template has the recipient first, and then this head."""
    shown = replace(_HARMONY, head=head)
    forms = (
        _HARMONY,
        replace(_HARMONY, opener="<|channel|>analysis to=functions."),
        replace(shown, opener="<|start|>assistant to=functions."),
        replace(shown, opener="to=functions.", only_first=True, indent=" "),
    )
    return Family("gpt-oss channels", forms)
