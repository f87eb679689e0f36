"""Random histories and tools. Each text is a word of its own, so a prompt shows what became of it."""

import json
import random
from dataclasses import dataclass, field, replace
from itertools import count

from fitserve.chat.conversation import Message, Tool, ToolCall


class Words:
    """No word is part of another, or of any template."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self._numbers = count(100)

    def __call__(self, kind):
        return f"{kind}{next(self._numbers)}q"

    def number(self):
        return 7_000_000 + next(self._numbers)

    def chance(self, probability):
        return self.random.random() < probability


@dataclass
class Toolkit:
    tools: list
    # All that the schemas say: names, descriptions, choices, bounds and defaults.
    facts: list


class _SchemaWriter:
    """Writes schemas as Pydantic, Zod and people do."""

    def __init__(self, words):
        self._words = words
        self.facts, self.definitions = [], {}

    def fact(self, kind):
        self.facts.append(self._words.number() if kind == "number" else self._words(kind))
        return self.facts[-1]

    def object(self, depth):
        words = self._words
        names = [self.fact("field") for _ in range(words.random.randint(1, 3))]
        # Properties are often named like keywords.
        names += [words.random.choice(["type", "description", "items", "name"])] * words.chance(0.25)
        properties = {name: self.described(self.value(depth)) for name in names}
        required = [name for name in names if words.chance(0.5)]
        return {"type": "object", "properties": properties} | ({"required": required} if required else {})

    def described(self, node):
        node = node | ({"title": "Title"} if self._words.chance(0.3) else {})
        return node | ({"description": self.fact("meaning")} if self._words.chance(0.6) else {})

    def defined(self, write):
        name = self._words("Model")
        reference = {"$ref": f"#/$defs/{name}"}
        self.definitions[name] = self.described(write(reference))
        return reference

    def value(self, depth):
        fact = self.fact
        scalars = [
            lambda: {"type": self._words.random.choice(["string", "integer", "number", "boolean"])},
            lambda: {"type": "string", "enum": [fact("choice"), fact("choice")]},
            lambda: {"type": "string", "enum": [fact("choice")], "default": None},
            lambda: {"enum": [fact("choice"), fact("number")]},
            lambda: {"type": "integer", "enum": [fact("number"), fact("number")], "default": self.facts[-1]},
            lambda: {"const": fact("choice")},
            lambda: {"type": "integer", "minimum": fact("number"), "maximum": fact("number")},
            lambda: {"type": "string", "pattern": fact("pattern"), "default": fact("default")},
            lambda: {"type": ["string", "null"], "format": fact("format")},
            lambda: self.defined(lambda _: {"type": "string", "enum": [fact("choice"), fact("choice")]}),
        ]
        nested = [
            lambda: self.object(depth - 1),
            lambda: self.defined(lambda _: self.object(depth - 1)),
            lambda: self.defined(lambda itself: {"type": "object", "properties": {fact("field"): itself}}),
            lambda: {"allOf": [self.defined(lambda _: self.object(depth - 1))]},
            lambda: {"type": "array", "items": self.value(depth - 1)},
            lambda: {"type": "array", "items": self.defined(lambda _: self.object(depth - 1))},
            lambda: {"type": "array", "prefixItems": [self.value(0), self.value(0)]},
            lambda: {"type": "object", "additionalProperties": self.value(depth - 1)},
            lambda: {"type": "object", "patternProperties": {fact("pattern"): self.value(0)}},
            lambda: {"anyOf": [self.value(depth - 1), {"type": "null"}], "default": None},
            lambda: {"anyOf": [self.value(depth - 1), self.value(depth - 1)]},
            lambda: {"oneOf": [self.object(depth - 1), self.object(depth - 1)]},
        ]
        return self._words.random.choice(scalars + nested * (depth > 0))()


def random_toolkit(words):
    tools, facts = [], []
    for _ in range(2):
        writer = _SchemaWriter(words)
        roots = [
            lambda writer: writer.defined(lambda _: writer.object(1)),
            lambda writer: {"type": "object", "anyOf": [writer.object(0), writer.object(0)]},
            *[lambda writer: writer.described(writer.object(2))] * 6,
        ]
        schema = words.random.choice(roots)(writer)
        schema = schema | ({"$defs": writer.definitions} if writer.definitions else {})
        tools.append(Tool(writer.fact("tool"), writer.fact("purpose"), schema))
        facts += map(str, writer.facts)
    return Toolkit(tools, facts)


def plain_tools(words):
    """What every template was made for."""
    schema = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    return [Tool(words("tool"), words("purpose"), schema | {"required": ["key"]}) for _ in range(3)]


@dataclass
class Round:
    """A turn of calls: each call's tool, its argument, and its result or None."""

    names: list
    arguments: list
    results: list


@dataclass
class History:
    # As a careless client sends them, and with each result in the place of its call and under its id.
    messages: list = field(default_factory=list)
    tidy: list = field(default_factory=list)
    # The leading system messages' words, which a template may put anywhere.
    rules: list = field(default_factory=list)
    # The other words and `Round`s, in the order in which the model must read them.
    course: list = field(default_factory=list)
    # The rest of the calls' arguments.
    details: list = field(default_factory=list)
    # The numbers of messages after which the model was asked for a reply.
    requests: list = field(default_factory=list)

    def say(self, role, word, name=None):
        self.course += [name, word] if name else [word]
        self.add(Message(role, word, name=name))

    def add(self, message):
        self.messages.append(message)
        self.tidy.append(message)


def random_history(words, tools):
    history, chance = History(), words.chance
    for _ in range(words.random.choice([0, 1, 1, 2])):
        history.rules.append(words("rule"))
        history.add(Message("system", history.rules[-1]))
    if chance(0.15):
        history.say("assistant", words("greeting"))
    for remaining in reversed(range(words.random.randint(1, 3))):
        history.say("user", words("question"), words("speaker") if chance(0.15) else None)
        for role in ("user", "system"):
            if chance(0.15):
                history.say(role, words("aside"))
        unanswered = []
        for _ in range(words.random.choice([0, 1, 1, 2]) if tools else 0):
            history.requests.append(len(history.messages))
            unanswered += _add_round(history, words, tools)
        if remaining:
            history.requests.append(len(history.messages))
            # Text that follows calls at once is part of their reply, so a result after it is not late.
            is_new_reply = history.messages[-1].role != "assistant"
            for _ in range(1 + chance(0.15)):
                history.say("assistant", words("answer"))
            if tools and is_new_reply and (unanswered or chance(0.15)):
                # A late result, or one whose call was cut from the history.
                history.course.append(words("result"))
                call_id = unanswered[0].id if unanswered else words("call_")
                history.add(Message("tool", history.course[-1], tool_call_id=call_id))
    return history


def _add_round(history, words, tools):
    """Returns the calls that it leaves unanswered, of those that have an id of their own."""
    chance, called = words.chance, words.random.sample(tools, words.random.randint(1, len(tools)))
    made = Round(
        [tool.name for tool in called],
        [words("argument") for _ in called],
        [words("result") if chance(0.85) else None for _ in called],
    )
    # Right after unanswered calls, only an id of its own tells which call a result answers.
    is_alone = history.messages[-1].role != "assistant"
    style = words.random.choice(["own", "own", *["counted", "none"] * is_alone])
    ids = [{"own": words("call_"), "counted": f"call_{at}", "none": ""}[style] for at in range(len(called))]
    details = [words("detail"), words("detail"), words.number()]
    history.details += map(str, details)
    arguments = [{"key": each} for each in made.arguments]
    arguments[0] = {"deep": [{details[0]: details[1]}], "figure": details[2]} | arguments[0]
    calls = list(map(ToolCall, ids, made.names, map(json.dumps, arguments)))
    remark = words("remark") if chance(0.4) else ""
    history.course += [remark, made] if remark else [made]
    turn = Message("assistant", remark, words("thought") if chance(0.3) else "", calls)
    results = [
        Message("tool", text, tool_call_id=call.id or None, name=None if call.id else call.name)
        for call, text in zip(calls, made.results, strict=True)
        if text
    ]
    later = [Message("assistant", tool_calls=[call]) for call in calls[1:]]
    turns = [replace(turn, tool_calls=calls[:1]), *later] if chance(0.2) else [turn]
    history.tidy += [*turns, *results]
    history.messages += turns
    arrived = words.random.sample(results, len(results))
    if chance(0.2):
        # The user, or the client, speaks while the tools run.
        history.course.append(words("aside"))
        history.tidy.append(Message(words.random.choice(["user", "system"]), history.course[-1]))
        arrived.insert(words.random.randint(0, len(arrived)), history.tidy[-1])
    history.messages += arrived
    return [call for call, text in zip(calls, made.results, strict=True) if not text and style == "own"]
