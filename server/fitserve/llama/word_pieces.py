"""BERT's WordPiece, as the `tokenizers` library applies it.

llama.cpp's own drops the vowel signs of Indian scripts with the accents, and spells out words of any length.
"""

import re
import string
import unicodedata
from collections.abc import Iterable, Iterator, Mapping

# A GGUF has it before each piece that starts a word.
_START = "\u2581"
# A longer word is unknown.
_LONGEST_WORD = 100
# Each is a word. The library's sixth range starts 0x100 after Unicode's.
_IDEOGRAPH = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df"
    "\U0002a700-\U0002b81f\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f]"
)
_REMEMBERED_CHARACTERS = 2**14


class _Spellings(dict[int, str]):
    """For `str.translate`: each character as the vocabulary spells it, in spaces if it is a word alone."""

    def __init__(self, lowercase: bool, strip_accents: bool) -> None:
        self._lowercase, self._strip_accents = lowercase, strip_accents

    def __missing__(self, code: int) -> str:
        spelling = self._spell(chr(code))
        if len(self) < _REMEMBERED_CHARACTERS:
            self[code] = spelling
        return spelling

    def _spell(self, text: str) -> str:
        if text in "\t\n\r":
            return " "
        if text == "\ufffd" or unicodedata.category(text) in ("Cc", "Cf", "Co", "Cs"):
            return ""
        if _IDEOGRAPH.match(text):
            text = f" {text} "
        if self._strip_accents:
            parts = unicodedata.normalize("NFD", text)
            text = "".join(part for part in parts if unicodedata.category(part) != "Mn")
        if self._lowercase:
            text = text.lower()
        return "".join(f" {each} " if _is_punctuation(each) else each for each in text)


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")


class _Literals:
    """Tokens that are found whole, wherever they stand."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        longest_first = sorted(filter(str.strip, tokens), key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})") if longest_first else None

    def split(self, text: str) -> Iterator[str | int]:
        for index, part in enumerate(self._pattern.split(text) if self._pattern else [text]):
            yield self._tokens[part] if index % 2 else part


class WordPieces:
    def __init__(
        self,
        pieces: Iterable[tuple[str, int]],
        special: Mapping[str, int],
        added: Mapping[str, int],
        *,
        unknown: int,
        lowercase: bool,
        strip_accents: bool,
    ) -> None:
        """`special` tokens are found in the text as it is written, and `added` ones as it is spelled."""
        self._first: dict[str, int] = {}
        self._later: dict[str, int] = {}
        for text, token in pieces:
            if text.startswith(_START) and text != _START:
                self._first[text[1:]] = token
            else:
                self._later[text] = token
        self._longest = max(map(len, (*self._first, *self._later)), default=0)
        self._unknown = unknown
        self._spellings = _Spellings(lowercase, strip_accents)
        self._special = _Literals(special)
        self._added = _Literals({text.translate(self._spellings): token for text, token in added.items()})

    def encode(self, text: str, *, parse_markers: bool) -> list[int]:
        tokens: list[int] = []
        for written in self._special.split(text) if parse_markers else [text]:
            if isinstance(written, int):
                tokens.append(written)
                continue
            for spelled in self._added.split(written.translate(self._spellings)):
                if isinstance(spelled, int):
                    tokens.append(spelled)
                    continue
                for word in spelled.split():
                    tokens += self._word(word)
        return tokens

    def _word(self, word: str) -> list[int]:
        if len(word) > _LONGEST_WORD:
            return [self._unknown]
        if (whole := self._first.get(word)) is not None:
            return [whole]
        tokens, start, known = [], 0, self._first
        while start < len(word):
            for end in range(min(len(word), start + self._longest), start, -1):
                if (token := known.get(word[start:end])) is not None:
                    break
            else:
                return [self._unknown]
            tokens.append(token)
            start, known = end, self._later
        return tokens
