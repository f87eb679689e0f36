"""Trains the small tokenizers of the generated checkpoints, each set up as its family's is.

Needs tokenizers and sentencepiece: `python -m tests.reference.make_tokenizers`, and then make.py.
"""

import io
import json

import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.reference import AWKWARD_TEXTS
from tests.support.checkpoints import TOKENIZERS

SIZE = 600
CORPUS = AWKWARD_TEXTS * 4
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
)

ENDING = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORD = rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*|"


def save(name, tokenizer, bos, eos):
    folder = TOKENIZERS / name
    folder.mkdir(parents=True, exist_ok=True)
    if bos:
        marks = [(bos, tokenizer.token_to_id(bos))]
        tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=marks)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": bos, "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": CHAT_TEMPLATE}))


def byte_level(name, pattern, bos, eos, normalizer=None):
    tokenizer = Tokenizer(models.BPE(ignore_merges=bos is not None))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=SIZE, initial_alphabet=alphabet))
    tokenizer.add_special_tokens([mark for mark in (bos, eos) if mark])
    tokenizer.add_tokens(["<tool_call>"])
    save(name, tokenizer, bos, eos)


def sentence_pieces():
    # As in Llama 2 and Mistral, no piece holds a line feed.
    proto, lines = io.BytesIO(), iter("\n".join(CORPUS).split("\n"))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=proto, model_type="bpe", vocab_size=SIZE,
        byte_fallback=True, character_coverage=0.98, normalization_rule_name="identity",
        remove_extra_whitespaces=False, allow_whitespace_only_pieces=True, minloglevel=2,
    )  # fmt: skip
    trained = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    vocab = {trained.id_to_piece(token): token for token in range(SIZE)}
    splits = ((piece[:at], piece[at:]) for piece in vocab for at in range(1, len(piece)))
    merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
    for name in ("llama2", "mistral"):
        tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
        if name == "llama2":
            tokenizer.normalizer = normalizers.Sequence(
                [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            )
        else:
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
        save(name, tokenizer, "<s>", "</s>")
    (TOKENIZERS / "llama2" / "tokenizer.model").write_bytes(proto.getvalue())


if __name__ == "__main__":
    byte_level("llama3", WORD + r"\p{N}{1,3}|" + ENDING, "<|begin_of_text|>", "<|eot_id|>")
    byte_level("qwen", WORD + r"\p{N}|" + ENDING, None, "<|im_end|>", normalizers.NFC())
    byte_level("tekken", CASED_WORD + r"\p{N}|" + ENDING.replace(r"[\r\n]*", r"[\r\n/]*"), "<s>", "</s>")
    sentence_pieces()
