"""Has a helper process build a grammar before the server does, and judge replies by their schemas.

Nearly all grammars take the quick lane: a helper that stays, with a second and a little memory for each.
One that needs more moves to the slow lane and a helper of its own, where it holds up only its like.
"""

import subprocess
import sys
import threading
from contextlib import AsyncExitStack, suppress
from typing import Literal, TypeVar, cast

from anyio.to_thread import run_sync

from fitserve.chat.formats.reply import Reply
from fitserve.chat.grammars.helper_terms import STACK_BYTES, Building, Judging, Tried, Verdict
from fitserve.core.children import received, send, signal_name, small_pages_environment, start_child
from fitserve.core.errors import RequestError, Unavailable
from fitserve.core.plan import GRAMMAR_HELPER_BYTES
from fitserve.core.sizes import MIB, size_text
from fitserve.limits.account import current_reservation
from fitserve.limits.growth import killed_past
from fitserve.limits.offload import lane

# A helper at rest. The plan holds one, with the quick lane's allowance.
_PROCESS_BYTES = 30 * MIB
_QUICK_BYTES, _QUICK_SECONDS = GRAMMAR_HELPER_BYTES - _PROCESS_BYTES, 1.0
MOST_BYTES, MOST_SECONDS = 512 * MIB, 20.0
# Where there is no memory for a second helper, the quick lane is the only one, and a little more patient.
_ONLY_LANE_SECONDS = 4.0
# A helper that has grown by more than this is replaced, or it would hide what later grammars take.
_WORN_BYTES = 2 * MIB
_JUDGING_SECONDS = 4.0
_START_SECONDS = 60.0
_CHARACTERS_PER_SECOND = 1e6
_COMMAND = (sys.executable, "-P", "-m", "fitserve.chat.grammars.helper")

_Excess = Literal["deep", "large", "slow"]
_Answer = TypeVar("_Answer", Tried, Verdict)


async def try_grammar(reply: Reply, param: str, characters: int) -> Tried:
    """`param` names the field for a `RequestError`, and `characters` is the size of what the client sent."""
    reservation, expected = current_reservation(), characters / _CHARACTERS_PER_SECOND
    has_slow_lane = reservation.room >= GRAMMAR_HELPER_BYTES
    allowance, seconds = _QUICK_BYTES, _QUICK_SECONDS if has_slow_lane else _ONLY_LANE_SECONDS
    question = Building(reply, param)
    outcome = await _ask_quickly(question, Tried, seconds, expected)
    # Half of the account at most, so that other requests go on meanwhile.
    more = min(reservation.account.limit // 2 - reservation.size - _PROCESS_BYTES, MOST_BYTES)
    if (outcome == "slow" and has_slow_lane) or (outcome == "large" and more > allowance):
        allowance, seconds = max(more, allowance), MOST_SECONDS
        async with AsyncExitStack() as held:
            with reservation.elsewhere():
                await held.enter_async_context(lane("slow grammars").turn(expected))
            await held.enter_async_context(reservation.borrowing(_PROCESS_BYTES + allowance))
            outcome = await _Helper(allowance).ask(question, Tried, seconds, stays=False)
    if isinstance(outcome, Tried):
        return outcome
    raise _refusal(outcome, "tools" if reply.output is None else param, allowance, seconds)


async def find_breach(document: str, text: str) -> str | None:
    """How the text breaks the schema, or why that could not be found out.

    The request can reserve nothing more by now, so this has only the quick lane.
    """
    expected = (len(document) + len(text)) / _CHARACTERS_PER_SECOND
    outcome = await _ask_quickly(Judging(document, text), Verdict, _JUDGING_SECONDS, expected)
    if isinstance(outcome, Verdict):
        return outcome.breach
    limit = {
        "deep": f"a stack of {size_text(STACK_BYTES)}",
        "large": size_text(_QUICK_BYTES),
        "slow": f"{_JUDGING_SECONDS:g} s",
    }[outcome]
    return f"it could not be checked within the limit of {limit}"


async def _ask_quickly(
    question: object, kind: type[_Answer], seconds: float, expected: float
) -> _Answer | _Excess:
    async with lane("quick grammars").turn(expected):
        helper = _resting.pop() if _resting and _resting[-1].is_alive() else _Helper(_QUICK_BYTES)
        return await helper.ask(question, kind, seconds, stays=True)


def _refusal(excess: _Excess, param: str, allowance: int, seconds: float) -> RequestError:
    remedy = ", or serve with a larger --request-ram"
    problem = {
        "deep": f"its references or rules nest deeper than the limit, a stack of {size_text(STACK_BYTES)}. "
        "About 200 in a chain fit. Flatten it",
        "large": f"building its grammar takes more than the limit of {size_text(allowance)}. "
        f"Simplify it{remedy * (allowance < MOST_BYTES)}",
        "slow": f"building its grammar takes longer than the limit of {seconds:g} s. "
        f"Simplify it{remedy * (seconds < MOST_SECONDS)}",
    }[excess]
    return RequestError(f"{param} cannot be enforced: {problem}.", param, "grammar_too_complex")


class _Helper:
    """It ends when its stdin closes, and so with the server."""

    def __init__(self, allowance: int) -> None:
        self._process = start_child(
            [*_COMMAND, str(allowance)], small_pages_environment(), stderr=subprocess.DEVNULL
        )
        self._allowance = allowance
        assert self._process.stdout is not None
        self._answers = received(self._process.stdout)
        self._is_ready = False

    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def ask(
        self, question: object, kind: type[_Answer], seconds: float, *, stays: bool
    ) -> _Answer | _Excess:
        outcome = None
        try:
            outcome = await run_sync(self._exchange, question, seconds, abandon_on_cancel=True)
        finally:
            is_fresh = isinstance(outcome, RequestError) or (
                isinstance(outcome, kind) and outcome.growth <= _WORN_BYTES
            )
            if stays and is_fresh:
                _resting[:] = [self]
            else:
                self._process.kill()
                self._process.wait()
        if isinstance(outcome, RequestError):
            raise outcome
        return cast("_Answer | _Excess", outcome)

    def _exchange(self, question: object, seconds: float) -> object:
        if not self._is_ready and self._answer(None, _START_SECONDS) != "ready":
            raise Unavailable("The process that checks grammars could not start.")
        self._is_ready = True
        with killed_past(self._allowance, self._process.pid):
            return self._answer(question, seconds)

    def _answer(self, question: object, seconds: float) -> object:
        process, is_late = self._process, threading.Event()
        assert process.stdin is not None and process.stdout is not None

        def give_up() -> None:
            is_late.set()
            process.kill()

        timer = threading.Timer(seconds, give_up)
        timer.start()
        if question is not None:
            send(process.stdin, question)
        answer = next(self._answers, None)
        timer.cancel()
        if answer is not None:
            return answer
        status = process.wait()
        process.stdout.close()
        with suppress(OSError):
            process.stdin.close()
        if is_late.is_set():
            return "slow"
        return "deep" if signal_name(status) in ("SIGSEGV", "SIGBUS") else "large"


# The quick lane's helper, between two grammars.
_resting: list[_Helper] = []
