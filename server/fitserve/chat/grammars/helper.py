"""The process in which a client's grammar is first built, so that a crash costs that request alone.

What drives llguidance's recursion and memory is not the size of a schema but what it expands to: a chain
of references, a product of `allOf`s, a counted repetition. So we try it here instead of predicting it.
"""

import contextlib
import sys
import threading
from typing import IO

import psutil
from llguidance import LLMatcher, LLTokenizer

from fitserve.chat.conversation import JsonObject
from fitserve.chat.formats.reply import Reply
from fitserve.chat.grammars.helper_terms import STACK_BYTES, Tried
from fitserve.chat.grammars.reply_grammar import parser_limits, reply_grammar
from fitserve.core.children import become_child, received, send
from fitserve.core.errors import RequestError

# Steps along the grammar, since a lexer builds its states only when it needs them.
_WALKED_BYTES = 32


def main() -> None:
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve, args=(become_child(), int(sys.argv[1]))).start()


def _serve(answers: IO[bytes], allowance: int) -> None:
    tokenizer, process = LLTokenizer("byte"), psutil.Process()
    _build(tokenizer, Reply(output=JsonObject()), "")
    start = process.memory_info()
    if sys.platform == "linux":
        with contextlib.suppress(psutil.Error, ValueError):
            process.rlimit(psutil.RLIMIT_CORE, (0, 0))
            # `data` counts the main thread's stack too, which is small.
            process.rlimit(psutil.RLIMIT_DATA, (start.data + allowance,) * 2)
    send(answers, "ready")
    for reply, param in received(sys.stdin.buffer):
        try:
            text, _matcher = _build(tokenizer, reply, param)
            send(answers, Tried(text, max(process.memory_info().rss - start.rss, 0)))
        except RequestError as error:
            send(answers, error)
        except RecursionError:
            send(answers, "deep")


def _build(tokenizer: LLTokenizer, reply: Reply, param: str) -> tuple[str, LLMatcher]:
    text = reply_grammar(reply, param)
    matcher = LLMatcher(tokenizer, text, log_level=0, limits=parser_limits())
    for step in range(_WALKED_BYTES):
        mask = int.from_bytes(matcher.compute_bitmask()[:32], "little")
        if matcher.is_stopped() or not mask:
            break
        allowed = [byte for byte in range(256) if mask >> byte & 1]
        matcher.consume_token(allowed[step * 37 % len(allowed)])
    return text, matcher


if __name__ == "__main__":
    main()
