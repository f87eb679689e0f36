"""The grammars that have been tried and compiled, within their share of the memory for requests."""

import hashlib
import re
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import anyio

from fitserve.chat.conversation import Grammar, Regex
from fitserve.chat.formats.reply import Reply
from fitserve.chat.grammars.helper_terms import Tried
from fitserve.chat.grammars.trial import try_grammar
from fitserve.limits.account import GRAMMARS_SHARE, current_reservation
from fitserve.limits.offload import lane, offload

if TYPE_CHECKING:
    from fitserve.chat.grammars.constraint import Compiler, GrammarConstraint

# A matcher beyond what its helper showed, since a real vocabulary reaches more of its lexer's states.
_MATCHER_BYTES = 2**18
# Copies share a matcher's lexer, which gains states as replies go on. A pattern or a bound on length
# gains them without end, about nine a character. Such a matcher serves one request, under a limit.
# A property may have a keyword's name, but then its value is a schema.
_COUNTS = re.compile(r"'(?:pattern|format|minLength|maxLength)': [^{]|'patternProperties'")
_BOUNDS = re.compile(r"""(?:Length['"]: ?|\{(?:\d*, ?)?(?=\d+,?\}))(\d{1,9})""")
_STATE_BYTES = 640
_LEAST_STATES, _STATES_PER_COUNT, MOST_STATES = 4_096, 16, 250_000
_QUICKLY_BUILT_BYTES = 2**22


@dataclass
class Compiled:
    # At its start, to be copied for each choice.
    constraint: "GrammarConstraint"
    size: int


@dataclass
class _Entry:
    tried: Tried
    compiled: Compiled | None = None

    @property
    def size(self) -> int:
        return 4 * len(self.tried.grammar) + 1_024 + (self.compiled.size if self.compiled else 0)


class GrammarCache:
    """One for all models. The least recently used grammar goes first."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[Hashable, bytes], _Entry] = OrderedDict()
        self._size = 0
        # So that equal requests wait for the first, instead of each building the grammar.
        self._building: WeakValueDictionary[tuple[Hashable, bytes], anyio.Lock] = WeakValueDictionary()

    async def compiled(
        self, owner: Hashable, compiler: Callable[[], "Compiler"], reply: Reply, param: str
    ) -> Compiled:
        """`owner` stands for the vocabulary. Adds the grammar to the request's reservation."""
        reservation = current_reservation()
        digest, characters, states = await offload(reservation.size // 16, lambda: _described(reply))
        key = owner, digest
        building = self._building.setdefault(key, anyio.Lock())
        with reservation.elsewhere():
            await building.acquire()
        try:
            entry = self._entries.get(key) or _Entry(await try_grammar(reply, param, characters))
            size = entry.tried.growth + _MATCHER_BYTES
            states = min(states, max(reservation.room // 2 // _STATE_BYTES, _LEAST_STATES))
            # The request keeps it alive, whatever the cache does.
            await reservation.grow(size + states * _STATE_BYTES)
            compiled = entry.compiled or Compiled(
                await _compile(compiler, entry.tried, states, "tools" if reply.output is None else param),
                size,
            )
            self._keep(key, _Entry(entry.tried, None if states else compiled), reservation.account.capacity())
        finally:
            building.release()
        return compiled

    def forget(self, owner: Hashable) -> None:
        for key in [key for key in self._entries if key[0] == owner]:
            self._size -= self._entries.pop(key).size

    def _keep(self, key: tuple[Hashable, bytes], entry: _Entry, capacity: int) -> None:
        most = capacity * GRAMMARS_SHARE
        if key in self._entries:
            self._size -= self._entries.pop(key).size
        self._entries[key] = entry = entry if entry.size <= most / 2 else _Entry(entry.tried)
        self._size += entry.size
        while self._size > most:
            self._size -= self._entries.popitem(last=False)[1].size


async def _compile(
    compiler: Callable[[], "Compiler"], tried: Tried, states: int, param: str
) -> "GrammarConstraint":
    name = "quick compiles" if tried.growth <= _QUICKLY_BUILT_BYTES else "slow compiles"
    async with lane(name).turn(0):
        return await anyio.to_thread.run_sync(
            lambda: compiler().compile(tried.grammar, states or MOST_STATES, param)
        )


def _described(reply: Reply) -> tuple[bytes, int, int]:
    """A digest, a length, and the lexer states to allow; none for a lexer that cannot grow far."""
    text = ascii(reply)
    enforced = ascii([reply.output, *(tool.parameters for tool in reply.tools if reply.enforces(tool))])
    states = 0
    if isinstance(reply.output, Regex | Grammar) or _COUNTS.search(enforced):
        counted = sum(map(int, _BOUNDS.findall(enforced)))
        states = min(_LEAST_STATES + _STATES_PER_COUNT * counted + len(text), MOST_STATES)
    return hashlib.sha256(text.encode()).digest(), len(text), states
