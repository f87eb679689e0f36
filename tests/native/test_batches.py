"""Whole models with several sequences in a batch, whose cells and states llama.cpp moves about."""

import random
from itertools import islice

import numpy as np
import pytest

from fitserve.llama.bindings.extension import kernel_library
from fitserve.llama.bindings.library import native
from tests.support.generated_models import TINY, DeltaNet, tiny_model, write_model
from tests.support.kernels import best_set
from tests.support.raw_outputs import logits_after, opened

DECODERS = [kind for kind in TINY if kind not in ("encoder", "t5", "t5_encoder")]
TOKENS = random.Random(0).choices(range(256), k=90)


def logits_in_a_crowd(context, texts, takes_back):
    """By text and position. Each step has runs of some texts, and may add wrong tokens and take them back."""
    rng, found = random.Random(0), [[] for _ in texts]
    while waiting := [at for at, text in enumerate(texts) if len(found[at]) < len(text)]:
        length, wrong = rng.choice([(1, 0), (1, 2 * takes_back), (2, takes_back), (5, 0), (37, 0)])
        chosen = rng.sample(waiting, rng.randint(1, len(waiting)))
        runs = {at: texts[at][len(found[at]) :][:length] for at in chosen}
        context.batch.clear()
        for at, run in runs.items():
            context.batch.add(at, len(found[at]), run + [0] * wrong, len(run) + wrong)
        context.set_threads(*[rng.randint(1, 4)] * 2)
        context.decode()
        rows = iter(context.logits(sum(len(run) + wrong for run in runs.values())).copy())
        for at, run in runs.items():
            found[at] += list(islice(rows, len(run) + wrong))[: len(run)]
            assert native.llama_memory_seq_rm(context.memory, at, len(found[at]), -1)
    return found


@pytest.mark.skipif(best_set() == "neon", reason="On Arm the products are llama.cpp's.")
@pytest.mark.parametrize("kind", DECODERS)
def test_a_text_gets_the_same_bits_in_a_crowd_as_alone(kind, tmp_path):
    path = write_model(tmp_path / "model.gguf", TINY[kind], "q8_0")
    texts = [TOKENS[start:] for start in (0, 7, 20, 21, 50)]
    settings = {"kernels": best_set(), "flash_attn": True, "type_k": "f16", "type_v": "f16", "length": 512}
    with opened(path, **settings) as (context, _):
        alone = [logits_after(context, text) for text in texts]
    # llama.cpp keeps no snapshots of these models' states.
    takes_back = kind not in ("recurrent", "hybrid", "mamba2")
    with opened(path, n_seq_max=6, n_rs_seq=2 * takes_back, **settings) as (context, _):
        for found, expected in zip(logits_in_a_crowd(context, texts, takes_back), alone, strict=True):
            assert np.array_equal(found, expected)


def nodes_taken_by(path, snapshots):
    before = kernel_library(best_set()).nodes_taken()
    with opened(path, kernels=best_set(), n_seq_max=3, n_rs_seq=snapshots) as (context, _):
        # In the second batch an idle sequence lies between the two.
        for sequences in ((0, 1, 2), (0, 2)):
            context.batch.clear()
            for sequence in sequences:
                context.batch.add(sequence, context.length_of(sequence), TOKENS[:3], 1)
            context.decode()
    return kernel_library(best_set()).nodes_taken() - before


@pytest.mark.parametrize(
    ("kind", "larger", "snapshots"),
    [
        ("delta", {"delta_net": DeltaNet(head_size=128)}, 0),
        ("delta", {"delta_net": DeltaNet(head_size=128)}, 2),
        ("mamba2", {"width": 640}, 0),
    ],
)
def test_llama_cpp_copies_no_recurrent_state(kind, larger, snapshots, tmp_path):
    """It would get the copies of large states, though not of small ones, if they were not dropped."""
    small, large = (nodes_taken_by(tiny_model(tmp_path, kind, **each), snapshots) for each in ({}, larger))
    assert small == large > 0
