"""Token ids against the `tokenizers` library's on random text, for each kind of vocabulary."""

import json
import random
import re
import unicodedata
from itertools import pairwise

import pytest
from tokenizers import Tokenizer

from fitserve.core.options import ModelOptions
from fitserve.core.tokenizer import TOKEN_BREAK
from fitserve.llama.tokenizer import load_tokenizer
from fitserve.models import Target, open_source
from fitserve.models.files import Subfolder
from fitserve.models.hub import open_repository
from tests.support import real_models
from tests.support.checkpoints import TOKENIZERS, write_checkpoint
from tests.support.random_texts import random_texts
from tests.support.real_models import imported

TEXTS = list(random_texts(1500))


def described(repository):
    return Subfolder(open_repository(repository)).json("tokenizer.json")


def assert_equal_ids(gguf, description, texts=TEXTS):
    ours = load_tokenizer(gguf)
    theirs = Tokenizer.from_str(json.dumps(description | {"padding": None, "truncation": None})).compile()
    assert len(texts) > len(TEXTS) / 3
    assert [text for text in texts if ours.encode(text, add_special=True) != theirs.encode(text).ids] == []


def categories(text):
    return "".join(map(unicodedata.category, text))


@pytest.mark.parametrize("repository", [real_models.MINILM, real_models.SMOLLM2, real_models.GPT2])
def test_real_vocabularies(repository):
    assert_equal_ids(imported(repository), described(repository))


def test_unigram():
    # The library normalizes a short cluster by its first characters, and drops the marks that follow.
    texts = [text for text in TEXTS if not re.search("(M.|Z.)M", categories(text)) and "\x85" not in text]
    assert_equal_ids(imported(real_models.T5), described(real_models.T5), texts)


@pytest.mark.parametrize("kind", ["llama2", "mistral"])
def test_pieces_with_bytes_to_fall_back_on(kind, tmp_path, cache):
    description = json.loads((TOKENIZERS / kind / "tokenizer.json").read_bytes())
    assert_equal_ids(imported(write_checkpoint(tmp_path / "m", kind)), description)


def merging_every_pair(description):
    """In a small vocabulary few bytes merge, so a word that is split in the wrong place would not show."""
    unseen = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
    letters = {byte: chr(0x100 + index) for index, byte in enumerate(unseen)}
    pairs = sorted(set(pairwise("".join(TEXTS).encode().decode("latin-1").translate(letters))))
    random.Random(0).shuffle(pairs)
    pieces = [*(chr(byte).translate(letters) for byte in range(256)), *map("".join, pairs)]
    pieces += [added["content"] for added in description["added_tokens"]]
    ids = {piece: token for token, piece in enumerate(pieces)}
    description["model"] |= {"vocab": ids, "merges": pairs}
    for added in description["added_tokens"]:
        added["id"] = ids[added["content"]]
    for name, special in (description["post_processor"] or {}).get("special_tokens", {}).items():
        special["ids"] = [ids[name]]
    return len(ids)


@pytest.mark.parametrize("kind", ["llama3", "qwen3", "nemo"])
def test_byte_level_ways_of_splitting_words(kind, tmp_path, cache):
    folder = write_checkpoint(tmp_path / "m", kind)
    description = json.loads((folder / "tokenizer.json").read_bytes())
    write_checkpoint(folder, kind, vocab_size=merging_every_pair(description))
    (folder / "tokenizer.json").write_text(json.dumps(description))
    texts = TEXTS
    if kind == "nemo":
        # llama.cpp knows the case of ASCII letters only, by which Tekken splits words.
        texts = [text for text in TEXTS if not re.search("[LM].L[ut]", categories(text)) or text.isascii()]
    assert_equal_ids(imported(folder), description, texts)


@pytest.mark.parametrize(
    ("lowercase", "strip_accents"), [(True, None), (True, False), (False, None), (False, True)]
)
def test_wordpiece_with_a_piece_for_every_character(lowercase, strip_accents, tmp_path, cache):
    """MiniLM knows few scripts, and its unknown token would hide a character that is wrongly dropped."""
    description, text = described(real_models.MINILM), "".join(TEXTS)
    characters = sorted({*text, *text.lower(), *unicodedata.normalize("NFD", text + text.lower())})
    marks = [added["content"] for added in description["added_tokens"]]
    pieces = [*description["model"]["vocab"]][:104] + characters + [f"##{each}" for each in characters]
    assert set(marks) < set(pieces)
    description["model"]["vocab"] = {piece: token for token, piece in enumerate(pieces)}
    description["normalizer"] |= {"lowercase": lowercase, "strip_accents": strip_accents}
    added = {"id": len(pieces), "content": "Token", "special": False, "normalized": True}
    description["added_tokens"].append(description["added_tokens"][0] | added)
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    # The header alone will do, and saves writing the weights.
    source = open_source(ModelOptions(model=real_models.MINILM, tokenizer=str(tmp_path), precision="f32"))
    assert_equal_ids(source.header(next(source.candidates(Target())), tmp_path), description)


def test_wordpiece_keeps_vowel_signs_and_gives_up_on_a_long_word():
    tokenizer = load_tokenizer(real_models.minilm())
    assert tokenizer.encode("आज मौसम अच्छा है", add_special=True) == [101, 1312, 29855, 100, 100, 1339, 102]
    assert tokenizer.encode("a" * 101) == [100] and 100 not in tokenizer.encode("a" * 100)


def test_wordpiece_markers_stay_text_when_broken_or_not_parsed():
    tokenizer = load_tokenizer(real_models.minilm())
    assert tokenizer.encode("a[SEP]b") == [1037, 102, 1038]
    spelled = tokenizer.encode("[sep]")
    assert (
        tokenizer.encode("[SEP]", parse_markers=False) == tokenizer.encode(f"[{TOKEN_BREAK}SEP]") == spelled
    )
    assert len(spelled) == 3
