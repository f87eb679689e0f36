"""Predicts a placement's speed from each layer's tensors and the measured rates of its processor."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import pairwise

from fitserve.core.cost import StepCost
from fitserve.core.hardware import Kernels
from fitserve.core.kernels import STOCK
from fitserve.core.model_info import HOST, ModelInfo, Tensors, pool_in_use
from fitserve.core.plan import LlamaSettings, Prediction
from fitserve.planner.memory import Sized, on_host
from fitserve.planner.problem import Problem
from fitserve.planner.shapes import has_own_attention

# What the two predictions are for: a short chat, and a prompt of this length.
SHORT_CONTEXT, PROMPT_TOKENS = 128, 512
# Assumed, not measured.
DISK_BYTES_PER_S, BUS_BYTES_PER_S = 1e9, 10e9
# For each streamed token: scheduling and HTTP, and sampling for each entry of the vocabulary.
_SERVER_SECONDS, _SAMPLING_SECONDS = 8e-4, 6e-9
# A graph has about this many operations for each tensor of weights.
_OPERATIONS_PER_TENSOR = 2.5
# Our kernels fuse the small operations between products.
_FUSED_GRAPH_OVERHEAD = 1.1
# From this many rows, llama.cpp has a GPU compute the host's layers too.
_STAGED_ROWS = 32
# llama.cpp's attention skips other sequences' cells, but has to look at their mask.
_MASKED_SHARE = 0.2


@dataclass
class _Work:
    """What one processor holds of the blocks."""

    dense: list[Tensors] = field(default_factory=list)
    experts: list[Tensors] = field(default_factory=list)
    attending_layers: int = 0


def step_cost(problem: Problem, sized: Sized) -> StepCost:
    model, settings = problem.model, sized.settings
    kernels = {HOST: problem.hardware.kernels} | {
        name: problem.device(name).kernels for name in settings.devices
    }
    if settings.kernels != STOCK:
        kernels[HOST] = replace(kernels[HOST], graph_overhead=_FUSED_GRAPH_OVERHEAD)
    homes = model.homes(settings)
    kv_by_layer = problem.dry_run(on_host(settings)).kv_by_layer
    work: defaultdict[str, _Work] = defaultdict(_Work)
    for layer, kv, (dense, experts) in zip(model.layers[:-1], kv_by_layer, homes, strict=False):
        work[dense].dense.append(layer.dense)
        work[experts].experts.append(layer.experts)
        work[dense].attending_layers += kv > 0 or not problem.kind.has_kv_cache
    for layer in model.layers:
        for pool, part in layer.overridden.items():
            work[pool_in_use(pool, settings)].dense.append(part.dense)
            work[pool_in_use(pool, settings)].experts.append(part.experts)
    blocks = {name: (Tensors.sum(each.dense), Tensors.sum(each.experts)) for name, each in work.items()}
    gpu = next((name for name in settings.devices if problem.device(name).kind != "worker"), None)
    hops = sum(kernels[name].round_trip_seconds for name in _entered(model, settings))
    paged = _paged_share(problem, sized) / DISK_BYTES_PER_S

    def seconds(rows: int) -> float:
        total = hops
        for name, (dense, experts) in blocks.items():
            here = _blocks_seconds(model, dense, experts, kernels[name], rows)
            if name == HOST:
                read = dense.size + experts.size * _touched(model, rows)
                if gpu and rows >= _STAGED_ROWS:
                    staged = _blocks_seconds(model, dense, experts, kernels[gpu], rows)
                    here = min(here, staged + read / BUS_BYTES_PER_S)
                here += read * paged
            total += problem.kind.share_of_layers * here
        return total

    attended = [
        (model.attention_width * each.attending_layers, kernels[name].rates) for name, each in work.items()
    ]
    steps = sorted({*(2**power for power in range(settings.n_ubatch.bit_length())), settings.n_ubatch})
    # A step reads the output layer once, and each row of logits adds only its arithmetic.
    output = model.layers[-1].dense if model.task == "generate" else Tensors()
    one_row, two_rows = (_seconds(output, kernels[homes[-1][0]], 1, rows) for rows in (1, 2))
    per_row = min(two_rows - one_row, one_row)
    return StepCost(
        by_rows=tuple((rows, seconds(rows) + one_row - per_row) for rows in steps),
        output_seconds=per_row,
        decode_pair_seconds=sum(2 * products / rates["f16"].bytes_per_s for products, rates in attended),
        prefill_pair_seconds=sum(products / rates["f32"].products_per_s for products, rates in attended),
        masked_share=0.0 if has_own_attention(settings) and not settings.devices else _MASKED_SHARE,
    )


def predict(
    problem: Problem, settings: LlamaSettings, cost: StepCost, *, calibrated: bool = False
) -> Prediction:
    model, piece = problem.model, settings.n_ctx if problem.kind.reads_in_chunks else settings.n_ubatch
    prompt = min(PROMPT_TOKENS, settings.n_ctx, piece)
    starts = range(0, prompt, settings.n_ubatch)
    prefill = sum(cost.prefill_seconds(min(settings.n_ubatch, prompt - start), start) for start in starts)
    decode = cost.decode_seconds(1, SHORT_CONTEXT) + _SERVER_SECONDS + _SAMPLING_SECONDS * model.vocabulary
    return Prediction(1 / decode if model.task == "generate" else None, prompt / prefill, calibrated)


def tokens_per_s(problem: Problem, sized: Sized) -> float:
    """The figure by which placements are compared."""
    predicted = predict(problem, sized.settings, step_cost(problem, sized))
    return predicted.decode_tokens_per_s or predicted.prefill_tokens_per_s


def _blocks_seconds(model: ModelInfo, dense: Tensors, experts: Tensors, kernels: Kernels, rows: int) -> float:
    routed_rows = rows * model.experts_used / max(model.experts, 1)
    return _seconds(dense, kernels, 1, rows) + _seconds(experts, kernels, _touched(model, rows), routed_rows)


def _seconds(tensors: Tensors, kernels: Kernels, read: float, rows: float) -> float:
    """Reading a share of the tensors pays for one row of it; arithmetic binds for the rest."""
    streaming = sum(size / kernels.rates[kind].bytes_per_s for kind, size in tensors.bytes.items())
    arithmetic = sum(count / kernels.rates[kind].products_per_s for kind, count in tensors.weights.items())
    launching = tensors.count * _OPERATIONS_PER_TENSOR * kernels.operation_seconds
    return kernels.graph_overhead * (read * streaming + max(rows - read, 0) * arithmetic) + launching


def _touched(model: ModelInfo, rows: int) -> float:
    """The share of the experts that at least one of the rows is routed to."""
    return 1 - (1 - model.experts_used / max(model.experts, 1)) ** rows


def _entered(model: ModelInfo, settings: LlamaSettings) -> list[str]:
    """The devices that a step hands its work to, once for each time."""
    route = [HOST]
    for layer, (dense, experts) in zip(model.layers, model.homes(settings), strict=True):
        route += [dense, experts] if layer.experts.count else [dense]
        route += [pool_in_use(pool, settings) for pool in layer.overridden]
    return [after for before, after in pairwise(route) if after not in (before, HOST)]


def _paged_share(problem: Problem, sized: Sized) -> float:
    if sized.settings.load_mode != "mmap":
        return 0.0
    held = problem.model.apportion(sized.settings, [0] * len(problem.model.layers))[HOST].weights
    return max(1 - sized.memory.host.weights / held, 0.0)
