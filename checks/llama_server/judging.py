"""Lets a test go on after a failed assertion, and then judges it by the differences that are meant.

Many of the tests assert a word that their own model writes, and would otherwise check nothing after it.
"""

import ast
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pytest

_MOST_SHOWN = 8


@dataclass(frozen=True)
class Difference:
    """One assertion that may fail in one test, if what we do instead holds."""

    reason: str
    # The name of the test's function, and the assertion's source as `ast.unparse` writes it.
    test: str
    theirs: str
    # Its parameters name variables of the test, which it gets as they are at that assertion.
    ours: Callable[..., object]

    def holds(self, variables: Mapping[str, Any]) -> bool:
        return bool(self.ours(*(variables[name] for name in inspect.signature(self.ours).parameters)))


class _GoingOn(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        handler = f"__import__('pytest').failed_assertion({ast.unparse(node.test)!r}, globals() | locals())"
        [attempt] = ast.parse(f"try: pass\nexcept Exception: {handler}").body
        attempt.body = [node]
        return attempt


def going_on(source: str) -> str:
    """With each failed assertion reported to the `Judge`, instead of raised."""
    return ast.unparse(_GoingOn().visit(ast.parse(source)))


class Judge:
    """A pytest plug-in. Any exception outside an assertion fails the test, since the rest of it never ran."""

    def __init__(self, differences: Sequence[Difference]) -> None:
        self._differences = differences
        self._test = ""
        self._meant: set[str] = set()
        self._unmeant: list[str] = []
        self._outcomes: Counter[str] = Counter()
        self._reasons: Counter[str] = Counter()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Function) -> Generator[None, object, object]:
        self._test, self._meant, self._unmeant = item.originalname, set(), []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pytest, "failed_assertion", self._failed, raising=False)
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        try:
            yield
        finally:
            # Also after a skip or an exception, whose cause is often an assertion that failed before it.
            if self._unmeant:
                pytest.fail("\n".join(list(dict.fromkeys(self._unmeant))[:_MOST_SHOWN]), pytrace=False)
        self._outcomes[
            "pass but for a difference that is meant" if self._meant else "pass as they stand"
        ] += 1
        self._reasons.update(self._meant)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for text, count in (*self._outcomes.items(), *self._reasons.most_common()):
            terminalreporter.write_line(f"{count:4} {text}")

    def _failed(self, assertion: str, variables: Mapping[str, Any]) -> None:
        error = repr(sys.exception())[:600]
        listed = [each for each in self._differences if (each.test, each.theirs) == (self._test, assertion)]
        remark = " (nor does it differ as meant)" if listed else ""
        try:
            if meant := next((each for each in listed if each.holds(variables)), None):
                return self._meant.add(meant.reason)
        except Exception as other:
            remark = f" (what is meant instead raised {other!r})"
        self._unmeant.append(f"{assertion}{remark}\n    {error}")
