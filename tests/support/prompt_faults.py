"""Reads a prompt as a model must, and says what it lacks or muddles of a generated chat."""

import re

from tests.support.generated_chats import Round

_WORD = re.compile(
    r"(?:rule|question|aside|answer|greeting|remark|argument|result|speaker)\d+q|\[no result\]"
)
_ID = re.compile(r"tool\d+q:\d+|call_\d+q?\b|(?<![a-z0-9])[0-9a-f]{9}(?![a-z0-9])")
_TOOL = re.compile(r"tool\d+q")


def history_faults(prompt, history):
    expected = [*history.rules]
    for entry in history.course:
        expected += filter(None, entry.arguments + entry.results) if isinstance(entry, Round) else [entry]
    if lost := [word for word in expected + history.details if word not in prompt]:
        return [f"lacks {lost}"]
    place = {word: prompt.index(word) for word in expected}
    faults = [f"repeats {word}" for word in expected if prompt.count(word) > 1 and "argument" not in word]
    chains, end = [history.rules], []
    for entry in history.course:
        if not isinstance(entry, Round):
            chains.append([*end, entry])
            end = [entry]
            continue
        results = list(filter(None, entry.results))
        answered = [pair for pair in zip(entry.arguments, entry.results, strict=True) if pair[1]]
        chains += [[*end, *entry.arguments], results, *answered]
        end = [max(entry.arguments + results, key=place.get)]
        faults += _misattributed(prompt, entry, place)
    return faults + [
        f"has {chain} out of order" for chain in chains if list(chain) != sorted(chain, key=place.get)
    ]


def _misattributed(prompt, made, place):
    """A result belongs to the tool and id just before it, or else to the first call that has none."""
    faults = []
    for at, (result, argument) in enumerate(zip(made.results, made.arguments, strict=True)):
        if not result:
            continue
        before = prompt[place[made.arguments[0]] : place[result]]
        header = re.sub(r'"id": "\w+', "", _WORD.split(before)[-1])
        calls = sum(each in before for each in made.arguments)
        answers = before.count("[no result]") + sum(each in before for each in made.results if each)
        # A call's id stands before its arguments, or as Mistral Nemo has it, after them.
        own = _ID.findall(_WORD.split(prompt[: place[argument]])[-1])[-1:]
        own = re.findall(rf'{argument}"}}, "id": "(\w+)', prompt) or own
        given = re.findall(rf'{result}, "call_id": "(\w+)', prompt) or _ID.findall(header)[-1:]
        if (
            _TOOL.findall(header)[-1:] not in ([], [made.names[at]])
            or (own and given and own != given)
            or (answers != at and calls != at + 1)
        ):
            faults.append(f"gives {result} to another call")
    return faults
