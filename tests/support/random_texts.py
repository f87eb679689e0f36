"""Seeded random texts in many scripts, with the things that tokenizers get wrong."""

import random
import unicodedata

_BLOCKS = {
    "Latin": (0xC0, 0x24F), "Vietnamese": (0x1EA0, 0x1EF9), "Greek": (0x386, 0x3CE),
    "Polytonic": (0x1F00, 0x1FFC), "Cyrillic": (0x400, 0x4FF), "Armenian": (0x531, 0x587),
    "Hebrew": (0x5B0, 0x5EA), "Arabic": (0x621, 0x6D3), "Devanagari": (0x901, 0x96F),
    "Bengali": (0x981, 0x9EF), "Gurmukhi": (0xA01, 0xA75), "Tamil": (0xB82, 0xBEF),
    "Telugu": (0xC05, 0xC6F), "Kannada": (0xC85, 0xCEF), "Malayalam": (0xD05, 0xD6F),
    "Sinhala": (0xD82, 0xDF4), "Thai": (0xE01, 0xE5B), "Tibetan": (0xF40, 0xFBC),
    "Myanmar": (0x1000, 0x104F), "Georgian": (0x10D0, 0x10FB), "Ethiopic": (0x1200, 0x137C),
    "Khmer": (0x1780, 0x17E9), "Kana": (0x3041, 0x30FF), "Han": (0x4E00, 0x5200),
    "Rare Han": (0x20000, 0x20100), "Hangul": (0xAC00, 0xD7A3), "Jamo": (0x1100, 0x11F9),
    "Wide": (0xFF01, 0xFF9F), "Punctuation": (0x2010, 0x205E), "Letterlike": (0x2100, 0x2183),
    "Mathematics": (0x2200, 0x22FF), "Emoji": (0x1F600, 0x1F64F),
}  # fmt: skip
_WORDS = (
    "the The THE quick unaffable tokenization don't I'M they'LL x2 3.14159 1,000,000 2024-02-29 a_b "
    "camelCase ##ing http://a.b/c?d=e naïve cafe\u0301 İstanbul ΟΔΟΣ Straße आज मौसम अच्छा है বাংলা தமிழ் สวัสดี "
    "한국어 がぎ 中文 مَرْحَبًا Привет 👩‍👩‍👧 ❤\ufe0f 🇳🇴 ﬁn ½ … -- (!) $+<=>^`|~"
)
_GAPS = (*" " * 12, "", "", "  ", "    ", "\n", "\n\n", "\r\n", "\t", " \n", ". ", ", ", "\u00a0", "\u3000")
_UNSEEN = "\x01\x0b\x0c\x1c\x7f\x85\u00ad\u200b\u200c\u200d\u200e\u2028\ue000\ufeff\ufffd"


def random_texts(count, seed=0):
    chance = random.Random(seed)
    scripts = [_characters(*block) for block in _BLOCKS.values()]
    words, accents = _WORDS.split(), _characters(0x300, 0x36F)

    def some(characters, least, most):
        return "".join(chance.choices(characters, k=chance.randint(least, most)))

    kinds = {
        lambda: chance.choice(words): 8,
        lambda: some(chance.choice(scripts), 1, 6): 8,
        lambda: some([chr(code) for code in range(0x21, 0x7F)], 1, 5): 2,
        lambda: some("aeAO", 1, 2) + some(accents, 1, 3): 1,
        lambda: some(_UNSEEN, 1, 1): 1,
        # WordPiece gives up after 100 characters.
        lambda: some(chance.choice(["abcdefgh", "абв", "éa"]), 98, 103): 0.3,
    }
    for _ in range(count):
        parts = chance.choices([*kinds], [*kinds.values()], k=chance.randint(1, 8))
        yield chance.choice(("", "", "", " ")) + "".join(part() + chance.choice(_GAPS) for part in parts)


def _characters(first, last):
    """Only those of Unicode 3.2, since each library has another version's tables for the newest."""
    is_old = unicodedata.ucd_3_2_0.category
    return [chr(code) for code in range(first, last + 1) if first > 0xFFFF or is_old(chr(code)) != "Cn"]
