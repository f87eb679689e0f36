"""The tensor types that each precision gives, and what `auto` chooses."""

import ctypes
import os
from collections import Counter

import numpy as np
import pytest
from gguf import GGUFReader, quants

from fitserve.core.errors import ModelError
from fitserve.core.options import ModelOptions
from fitserve.llama.bindings.library import native, transcript
from fitserve.llama.quantize import FILE_TYPES
from fitserve.models import Target, open_source
from fitserve.models.precision import PRECISIONS
from tests.support.checkpoints import write_checkpoint
from tests.support.generated_models import TINY, tiny_model, write_model
from tests.support.raw_outputs import logits_after, opened, relative_error
from tests.support.real_models import imported

pytestmark = pytest.mark.usefixtures("cache")

CPU, BF16_CPU, GPU = Target(), Target(cpu_bf16=True), Target(gpu=True)
OLD_GPU = Target(gpu=True, cpu_bf16=True, gpu_bf16=False)
STEPS = ["q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Rows of 256, as K-quants need."""
    folder = tmp_path_factory.mktemp("checkpoint")
    return write_checkpoint(folder, dtype="BF16", shards=2, hidden_size=256, intermediate_size=256)


def source(model, precision="auto"):
    return open_source(ModelOptions(model=str(model), precision=precision))


def order(model, target):
    return [candidate.precision for candidate in source(model).candidates(target)]


def types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(path).tensors}


def test_every_precision(checkpoint, tmp_path):
    # The type of most matrices, that of the output, and the most that the logits may be off by.
    expected = {
        "f32": ("F32", "F32", 0), "f16": ("F16", "F16", 0.003), "bf16": ("BF16", "BF16", 0.02),
        "q8_0": ("Q8_0", "Q8_0", 0.04), "q6_k": ("Q6_K", "Q6_K", 0.08), "q5_k_m": ("Q5_K", "Q6_K", 0.15),
        "q4_k_m": ("Q4_K", "Q6_K", 0.25), "q4_0": ("Q4_0", "Q6_K", 0.3), "mxfp4": ("MXFP4", "Q8_0", 0.4),
    }  # fmt: skip
    paths, logits = set(), {}
    for precision in PRECISIONS:
        model = source(checkpoint, precision)
        [candidate] = model.candidates(CPU)
        header = model.header(candidate, tmp_path)
        path = model.build(candidate, threads=2)
        built = types(path)
        matrices, output, error = expected[precision]
        assert Counter(built.values()).most_common(1)[0][0] == matrices
        assert built["output.weight"] == output
        assert {kind for name, kind in built.items() if "norm" in name or "rope" in name} == {"F32"}
        assert types(header) == built
        assert candidate.size == header.stat().st_size == path.stat().st_size
        with opened(path, length=32) as (context, _):
            logits[precision] = logits_after(context, list(range(16)))
        assert relative_error(logits[precision], logits["f32"]) <= error
        paths.add(path)
    assert len(paths) == len(PRECISIONS)


@pytest.mark.parametrize("precision", ["f16", "bf16", "q8_0", "q4_k_m", "q4_0"])
def test_the_weights_are_those_that_llama_quantize_writes(checkpoint, tmp_path, precision):
    params = native.llama_model_quantize_default_params()
    params.ftype, params.nthread = FILE_TYPES[precision], 1
    whole, theirs = imported(checkpoint), tmp_path / "theirs.gguf"
    with transcript():
        assert not native.llama_model_quantize(os.fsencode(whole), os.fsencode(theirs), ctypes.byref(params))

    def weights(path):
        return {each.name: (each.tensor_type, each.data.tobytes()) for each in GGUFReader(path).tensors}

    assert weights(imported(checkpoint, precision)) == weights(theirs)
    assert weights(imported(whole, precision)) == weights(theirs)


def test_planning_converts_nothing_and_f32_is_twice_a_bf16_folder(checkpoint, cache):
    sizes = {candidate.precision: candidate.size for candidate in source(checkpoint).alternatives()}
    stored = sum(path.stat().st_size for path in checkpoint.glob("*.safetensors"))
    assert set(sizes) == set(PRECISIONS)
    assert list(sizes.values()) == sorted(sizes.values(), reverse=True)
    assert sizes["f32"] == pytest.approx(2 * stored, rel=0.01)
    assert sum(path.stat().st_size for path in cache.rglob("*")) < stored / 20


@pytest.mark.parametrize(
    ("dtype", "config", "target", "start"),
    [
        ("BF16", {}, CPU, ["f16"]),
        ("BF16", {}, BF16_CPU, ["bf16"]),
        ("BF16", {}, GPU, ["bf16"]),
        ("BF16", {}, OLD_GPU, ["f16"]),
        ("F16", {"torch_dtype": "float32"}, BF16_CPU, ["f16"]),
        ("F32", {}, CPU, ["f32", "f16"]),
        ("F32", {}, BF16_CPU, ["f32", "bf16"]),
        ("F32", {"torch_dtype": "bfloat16"}, BF16_CPU, ["bf16"]),
    ],
)
def test_auto_starts_from_the_stored_type(tmp_path, dtype, config, target, start):
    folder = write_checkpoint(tmp_path / "m", dtype=dtype, hidden_size=256, intermediate_size=256, **config)
    assert order(folder, target) == start + STEPS


def test_auto_steps_down_only_as_far_as_the_budget_demands(checkpoint):
    sizes = {candidate.precision: candidate.size for candidate in source(checkpoint).candidates(CPU)}
    chosen = next(source(checkpoint).candidates(Target(memory=sizes["q8_0"])))
    assert (chosen.precision, chosen.path) == ("q8_0", None)
    assert "f16 does not fit" in chosen.reason
    assert order(checkpoint, Target(memory=sizes["q8_0"] - 1)) == STEPS[1:]
    assert order(checkpoint, Target(memory=1)) == ["q4_0"]


def test_a_step_that_saves_nothing_is_left_out(tmp_path):
    """Rows of 64 are too short for K-quants, so llama.cpp falls back from Q6_K to Q8_0."""
    assert "q6_k" not in order(write_checkpoint(tmp_path / "m"), CPU)


def test_a_local_gguf_is_served_as_it_is(tmp_path, cache):
    path = write_model(tmp_path / "named-q4_0.gguf", TINY["dense"], "q8_0")
    [candidate] = source(path).candidates(Target(memory=1))
    assert (candidate.precision, candidate.path) == ("q8_0", path)
    assert imported(path, "q8_0") == path
    smaller = [each.precision for each in source(path).alternatives()]
    assert smaller[0] == "q8_0" and "q4_0" in smaller and "f16" not in smaller
    assert not cache.exists()


def test_shards_are_converted_into_one_file(tmp_path):
    first = write_model(tmp_path / "m.gguf", TINY["dense"], shards=3)
    whole = write_model(tmp_path / "whole.gguf", TINY["dense"])
    results = []
    for path in (first, whole):
        with opened(imported(path, "q8_0"), length=32) as (context, _):
            results.append(logits_after(context, [1, 2, 3]))
    assert np.array_equal(*results)


def test_mxfp4_is_for_the_experts_where_there_are_some(tmp_path):
    built = types(imported(tiny_model(tmp_path, "moe"), "mxfp4"))
    assert (built["blk.0.ffn_up_exps.weight"], built["blk.0.attn_q.weight"]) == ("MXFP4", "Q8_0")


@pytest.mark.parametrize("stored", ["f16", "bf16", "f32"])
def test_an_unquantized_t5_gguf_is_f32_on_a_cpu_and_bf16_on_a_gpu(tmp_path, stored):
    path = imported(tiny_model(tmp_path, "t5"), stored)
    assert order(path, BF16_CPU)[:3] == ["f32", "bf16" if stored == "bf16" else "f16", "q8_0"]
    assert order(path, Target(own_kernels=False))[:3] == ["f32", "bf16", "q8_0"]
    assert order(path, GPU)[:2] == ["bf16", "q8_0"]
    assert order(path, OLD_GPU)[:3] == ["f32", "bf16", "q8_0"]
    assert set(types(imported(path, "auto")).values()) == {"F32"}


def test_f32_of_a_quantized_t5_is_its_dequantized_weights(tmp_path):
    path = imported(tiny_model(tmp_path, "t5"), "q8_0")
    [candidate] = source(path).candidates(CPU)
    assert candidate.path == path and "--precision f32" in candidate.reason
    exact = {tensor.name: tensor.data for tensor in GGUFReader(imported(path, "f32")).tensors}
    for tensor in GGUFReader(path).tensors:
        assert np.array_equal(exact[tensor.name], quants.dequantize(tensor.data, tensor.tensor_type))


@pytest.mark.parametrize(
    ("value", "precision", "cause"), [(np.nan, "q8_0", "NaN"), (-1e6, "f16", "--precision bf16")]
)
def test_a_weight_that_cannot_be_held_is_refused(tmp_path, cache, value, precision, cause):
    folder = write_checkpoint(tmp_path / "m")
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32(value).tobytes())
    with pytest.raises(ModelError, match=f"output.weight.*{cause}"):
        imported(folder, precision)
    assert not [*cache.rglob("*.gguf"), *cache.rglob("*.partial")]
