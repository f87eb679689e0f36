"""llguidance's matchers, as the engine's `Constraint`."""

import re
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from fitserve.chat.formats.markers import MarkerGuard
from fitserve.chat.grammars.reply_grammar import parser_limits
from fitserve.core.errors import EngineError, RequestError
from fitserve.core.tokenizer import Tokenizer, encode_continuation

# Sets of tokens that a mask can allow at once: those that fit in a short JSON string, and in any.
_SLICES = [r'[^"\\\x00-\x1F\x7F]{1,10}', r'[^"\\\x00-\x1F\x7F]+']
_PAST_A_LIMIT = re.compile(r"too many|too complex|max is|fuel|limit", re.IGNORECASE)


class GrammarConstraint:
    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._size = tokenizer.vocab_size

    def copy(self) -> "GrammarConstraint":
        return GrammarConstraint(self._matcher.deep_copy(), self._tokenizer)

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> Sequence[int]:
        tokens = self._matcher.compute_ff_tokens()
        self._check()
        return tokens

    def likely(self) -> Sequence[int]:
        text = self._matcher.compute_ff_bytes()
        return self._tokenizer.tokenize_bytes(text) if text else ()

    def finished(self) -> bool:
        return self._matcher.is_stopped()

    def _check(self) -> None:
        """A matcher does not raise: it stops, which would pass for a finished reply."""
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            if _PAST_A_LIMIT.search(reason):
                message = f"The grammar passed a limit while the reply was written ({reason}). Simplify it."
                raise RequestError(message, code="grammar_too_complex")
            raise EngineError(f"The reply's grammar could not be followed: {reason}")


class Compiler:
    """Grammars for one vocabulary. Building it reads every token."""

    def __init__(self, tokenizer: Tokenizer, hidden: frozenset[int]) -> None:
        vocabulary = _Vocabulary(tokenizer, hidden)
        ends = sorted(tokenizer.special.end_of_generation)
        # Both calls hold the GIL, so other streams get a step in between.
        unsliced = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=ends, slices=[])
        self._tokenizer = unsliced.with_slices(_SLICES)
        # llguidance has its own copy now.
        vocabulary.tokens.clear()

    def compile(self, grammar: str, lexer_states: int, param: str) -> GrammarConstraint:
        """A constraint at its start, to be copied for each reply. Only for a grammar that has been tried."""
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=parser_limits(lexer_states))
        constraint = GrammarConstraint(matcher, self._tokenizer)
        try:
            constraint.allowed()
        except (EngineError, RequestError) as error:
            raise RequestError(str(error), param) from None
        return constraint


class _Vocabulary:
    """What llguidance needs of a tokenizer.

    Only hidden tokens are special. So a grammar spells markers as text, and works whether the
    vocabulary has a token for them or not.
    """

    def __init__(self, tokenizer: Tokenizer, hidden: frozenset[int]) -> None:
        self.eos_token_id = min(tokenizer.special.end_of_generation)
        self.bos_token_id = None
        self.tokens = [tokenizer.piece(token) for token in range(tokenizer.vocabulary_size)]
        self.special_token_ids = sorted(hidden)
        self._tokenizer = tokenizer
        self._guard = MarkerGuard(text for text, token in tokenizer.markers.items() if token in hidden)
        shown = [text for text, token in tokenizer.markers.items() if token not in hidden and text.strip()]
        self._marker = re.compile(
            f"({'|'.join(map(re.escape, sorted(shown, key=len, reverse=True))) or '(?!)'})"
        )
        self._bytes = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this forced text, as the model would write it in mid-reply."""
        tokens = []
        for place, part in enumerate(self._marker.split(text.decode(errors="replace"))):
            if place % 2:
                tokens.append(self._tokenizer.markers[part])
            elif part:
                tokens += encode_continuation(self._tokenizer, self._guard.text(part))
        if b"".join(map(self._tokenizer.piece, tokens)) == text:
            return tokens
        # Some tokenizers normalise what they are given.
        return [self._bytes[byte] for byte in text if byte in self._bytes]
