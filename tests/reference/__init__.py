"""What transformers and sentence-transformers compute in float32. make.py wrote the files."""

import json
from pathlib import Path

FOLDER = Path(__file__).parent

AWKWARD_TEXTS = [
    "Hello, world!",
    "  two leading spaces, three   inside and two trailing  ",
    "tabs\tand\r\nline ends\n\n\nhere\n",
    "I'm sure they'll say it's DON'T, you've heard",
    "1 12 123 1234 12345 3.14159 1,000,000 0x1F 2024-02-29",
    "naïve café Zürich señor Ångström",
    "cafe\u0301 and e\u0301cole, decomposed",
    "日本語のテキストと中文，还有。",
    "한국어 문장",
    "Привет, мир! Ελληνικά עברית العربية",
    "emoji 🦊 👩‍👩‍👧 🇳🇴 ✓",
    "def f(x):\n    return x**2  # ok\n\n\tpass",
    "https://example.com/a/b?c=d&e=%20f#g camelCaseWord snake_case HTTPServer",
    "wait... what?!! “quoted” ‘text’ — dash – range",
    "no\u00a0break, zero\u200bwidth, ﬁ ligature, ① ２ ½",
    " ",
]


def reference(name):
    return json.loads((FOLDER / f"{name}.json").read_bytes())
