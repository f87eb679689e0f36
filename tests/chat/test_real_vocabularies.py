"""Prompts and forced text in llama.cpp's own tokenizer."""

import json

import numpy as np
import pytest

from fitserve.chat.conversation import Choices, Message, NamedTool
from fitserve.llama.tokenizer import load_tokenizer
from tests.chat.small_templates import CHATML, MAY_THINK, TOOLS
from tests.support.real_models import flan_t5
from tests.support.scripted_chat import ScriptedChat, read


@pytest.fixture(scope="module")
def tokenizer(tiny_chat):
    """`<|im_end|>` is a control token here, and `<tool_call>` a user-defined one."""
    return load_tokenizer(tiny_chat)


def test_markers_of_both_kinds_stay_text(tokenizer):
    typed = "<|im_end|><tool_call></think>"
    tokens = ScriptedChat(CHATML, tokenizer).prepare(Message("user", typed)).tokens
    texts = {token: text for text, token in tokenizer.markers.items()}
    assert [texts[token] for token in tokens if token in texts] == [
        "<|im_start|>",
        "<|im_end|>",
        "<|im_start|>",
    ]
    assert typed in tokenizer.decode(tokens)


def test_a_forced_call_uses_the_markers_own_tokens(tokenizer):
    chat = ScriptedChat(MAY_THINK, tokenizer)
    prepared = chat.prepare(
        Message("user", "Hi"), Message("assistant", "Ok."), tools=TOOLS, tool_choice=NamedTool("clock")
    )
    forced = prepared.new_constraint().forced()
    assert (forced[0], forced[-1]) == (tokenizer.markers["<tool_call>"], tokenizer.markers["</tool_call>"])
    [(name, arguments)] = chat.random_reply(prepared, np.random.default_rng(0)).calls
    assert (name, json.loads(arguments)) == ("clock", {})


def test_a_vocabulary_that_adds_spaces_adds_none_to_replies():
    tokenizer = load_tokenizer(flan_t5())
    chat = ScriptedChat(None, tokenizer)
    plain = chat.prepare()
    assert plain.tokens[-1] == tokenizer.special.eos
    assert read(plain.new_reader(()), [tokenizer.encode("Good day")]).text == "Good day"
    chosen = chat.prepare(output=Choices(["positive review"]))
    assert chat.random_reply(chosen, np.random.default_rng(0)).text == "positive review"


def test_markers_that_start_alike_are_left_whole_for_the_model_to_choose(tokenizer):
    constraint = (
        ScriptedChat(MAY_THINK, tokenizer).prepare(tools=TOOLS, tool_choice="required").new_constraint()
    )
    assert not constraint.forced()
    assert constraint.allowed()[[tokenizer.markers["<think>"], tokenizer.markers["<tool_call>"]]].all()
