"""Checks a folder of chat templates: `python -m checks.templates FOLDER`.

Each must render a chat with tools and lose none of its text. Where the template writes tool calls,
those that it writes must parse back to the same calls however the stream is cut. And a reply drawn at
random under a strict tool's grammar must be a valid call.
"""

import argparse
import json
import random
import sys
from pathlib import Path

import jsonschema
import numpy as np

from fitserve.chat.conversation import Message, Tool, ToolCall
from fitserve.chat.formats.markers import MarkerGuard
from fitserve.chat.formats.reply import Reply
from fitserve.chat.parsing.parser import ReplyParser
from fitserve.chat.templates.dialect import Dialect
from fitserve.chat.templates.history import History
from fitserve.chat.templates.jinja import Template
from fitserve.core.errors import RequestError
from tests.support.scripted_chat import MARKER, ScriptedChat, SmallTokenizer, collect

SCHEMA = {
    "type": "object",
    "properties": {
        "title": {"type": "string", "description": "What to call it."},
        "body": {"type": "string"},
        "count": {"type": "integer"},
        "pinned": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "place": {"type": "object", "properties": {"x": {"type": "number"}}},
    },
    "required": ["title"],
}
TOOLS = [Tool("add_note", "Saves a note.", SCHEMA, strict=True), Tool("list-notes", "Lists them.")]
ARGUMENTS = {
    "title": "null",
    "body": 'é🦊語 "quoted" \\ {braces}\n  </tool_call> [TOOL_CALLS] end',
    "count": 1234567890123456789,
    "pinned": True,
    "tags": ["a, b", "]"],
    "place": {"x": -1.5},
}
CALLS = [ToolCall("call_ab_1", "add_note", json.dumps(ARGUMENTS)), ToolCall("call_ab_2", "list-notes", "{}")]
CHAT = [
    Message("system", "first-rule"),
    Message("system", "second-rule"),
    Message("user", "first-question"),
    Message("user", "second-question"),
    Message("assistant", "first-answer"),
    Message("system", "late-rule"),
    Message("user", "third-question"),
    Message("assistant", tool_calls=[ToolCall("call_ab_0", "add_note", '{"pa'), CALLS[1]]),
    Message("tool", "first-result", tool_call_id="call_ab_0"),
    Message("tool", "second-result", tool_call_id="call_ab_2"),
]
RANDOM_CUTS, RANDOM_REPLIES = 200, 10


class Failure(Exception):
    pass


def check_chats(chat):
    for messages, tools in [
        (CHAT[:7], ()),
        (CHAT, TOOLS),
        ([*CHAT, Message("user", "last-question")], TOOLS),
    ]:
        prompt = chat.prompt(*messages, tools=tools)
        expected = [message.text for message in messages] + [tool.description for tool in tools]
        if lost := [text for text in expected if text not in prompt]:
            raise Failure(f"the prompt lacks {lost}")


def check_round_trip(dialect):
    """Returns how many ways of cutting the stream were tried."""
    support = dialect.tools
    calls = CALLS if support.writes_parallel_calls and support.family.calls[0].separator else CALLS[:1]
    history = History(dialect, support, MarkerGuard(()))
    turns = history.turns([Message("user", "the-question"), Message("assistant", tool_calls=calls)], TOOLS)
    rendered = dialect.render(turns, history.tools(TOOLS), {"add_generation_prompt": False})
    turn = rendered.rpartition("the-question")[2]
    text = turn[min(at for form in support.family.calls if (at := turn.find(form.trigger)) >= 0) :]
    draw = random.Random(0)
    cuttings = [[], range(len(text)), *([at] for at in range(len(text)))]
    cuttings += [sorted(draw.sample(range(len(text)), draw.randint(2, 40))) for _ in range(RANDOM_CUTS)]
    for cuts in cuttings:
        parser = ReplyParser(Reply("answer", dialect.thinking, tools=TOOLS, calls=support.family.calls))
        chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        reply = collect([event for chunk in chunks for event in parser.feed(chunk)] + parser.finish())
        parsed = [(name, json.loads(arguments)) for name, arguments in reply.calls]
        if parsed != [(call.name, json.loads(call.arguments)) for call in calls]:
            raise Failure(f"{chunks} gave {reply}")
    return len(cuttings)


def check_grammar(chat):
    prepared = chat.prepare(tools=TOOLS[:1], tool_choice="required", reasoning_effort="none")
    replies = [chat.random_reply(prepared, np.random.default_rng(seed)) for seed in range(RANDOM_REPLIES)]
    finished = [reply for reply in replies if reply]
    if not finished:
        raise Failure("no reply under the grammar finished")
    for reply in finished:
        if reply.text or not reply.calls:
            raise Failure(f"the grammar allowed {reply}")
        for _, arguments in reply.calls:
            jsonschema.validate(json.loads(arguments), SCHEMA)


def check(source):
    dialect = Dialect(Template(source, {"bos_token": "<s>", "eos_token": "</s>"}))
    support = dialect.tools
    # A random reply closes a value only if the closing tag is one token.
    chat = ScriptedChat(source, SmallTokenizer(MARKER.findall(source + repr(support.family))))
    check_chats(chat)
    trip = (
        f"same calls in {check_round_trip(dialect)} cuttings" if support.writes_calls else "writes no calls"
    )
    check_grammar(chat)
    return f"{support.family.name if support.writes_calls or support.lists_tools else 'generic':14} {trip}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds *.jinja files")
    paths = sorted(parser.parse_args().folder.glob("*.jinja"))
    if not paths:
        parser.error("the folder holds no *.jinja file")
    failures = 0
    for path in paths:
        try:
            outcome = check(path.read_text(encoding="utf-8-sig"))
        except (Failure, RequestError, jsonschema.ValidationError) as failure:
            outcome, failures = f"FAILED: {failure}", failures + 1
        print(f"{path.stem:48} {outcome}")
    print(f"{len(paths) - failures} of {len(paths)} templates pass")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
