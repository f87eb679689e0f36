"""The settings beside placement: context, batch, sequences and attention, built round the user's pins."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from fitserve.core.errors import SettingsError
from fitserve.core.kernels import ATTENTION, STOCK
from fitserve.core.model_info import HOST
from fitserve.core.plan import KvType, LlamaSettings
from fitserve.launch.problem import Problem

AIM_CONTEXT = 65_536
# Dense layers leave the GPU before the context goes under the floor. Only a pin goes under the least.
FLOOR_CONTEXT = 8_192
LEAST_CONTEXT = 2_048
# For a model that reads a passage whole, in a buffer that grows with the square of its length.
AIM_PASSAGE = 8_192
LEAST_PASSAGE = 512
# Requests share the pool, so it may be this many times as long as any one of them.
POOL_PER_TRAINED = 2
MOST_PARALLEL = 64

# llama.cpp rounds a context up to a multiple of this, and has no more sequence ids.
CONTEXT_STEP = 256
MOST_SEQUENCES = 256

PLAIN_TYPES: tuple[KvType, ...] = ("f16", "bf16", "f32")
# llama.cpp turns an f32 cache into f16 for flash attention.
_OWN_ATTENTION_TYPES = {*PLAIN_TYPES, "q8_0"}


@dataclass(frozen=True)
class Shape:
    """What to take for the settings that are not pinned."""

    parallel: int
    ubatch: int
    kv_type: KvType = "f16"
    load_mode: Literal["none", "mmap"] = "none"

    def quantized(self) -> Self:
        return replace(self, kv_type="q8_0")


def roomy_shape(problem: Problem) -> Shape:
    lean = lean_shape(problem)
    if problem.model.keeps_every_token:
        return replace(lean, parallel=MOST_PARALLEL)
    # Each sequence has a window or a state of its own, and together they get a sixteenth of the memory.
    most = replace(lean, parallel=16)
    context = problem.options.ctx_size or AIM_CONTEXT
    few, many = (
        problem.dry_run(settings_for(problem, each, context)).pools[HOST].kv_cache for each in (lean, most)
    )
    each = max((many - few) // (most.parallel - lean.parallel), 1)
    affordable = max(problem.budgets.values()) // 16 // each
    return next((replace(lean, parallel=count) for count in (16, 8) if count <= affordable), lean)


def lean_shape(problem: Problem) -> Shape:
    # A CPU's kernels gain nothing from more than 256 rows, except where experts divide the rows among them.
    ubatch = 512 if problem.hardware.devices or problem.model.experts else 256
    return Shape(8 if problem.model.keeps_every_token else 4, ubatch)


def leanest_shape(problem: Problem) -> Shape:
    return Shape(4 if problem.model.keeps_every_token else 1, 64)


def contexts(problem: Problem) -> list[int]:
    """The contexts to choose from, largest first."""
    model, options = problem.model, problem.options
    if options.ctx_size:
        return [options.ctx_size]
    if not model.reads_whole:
        return ladder(
            min(AIM_CONTEXT, POOL_PER_TRAINED * model.trained_context),
            min(LEAST_CONTEXT, model.trained_context),
        )
    if pinned := options.ubatch_size or options.batch_size:
        return [pinned]
    return ladder(min(AIM_PASSAGE, max(model.trained_context, LEAST_PASSAGE)), LEAST_PASSAGE)


def floor_context(problem: Problem) -> int:
    return min(FLOOR_CONTEXT, round_up(problem.model.trained_context))


def ladder(most: int, least: int) -> list[int]:
    """Four rungs to each doubling. Round numbers keep a plan the same while free memory wavers."""
    rungs = {quarters << power for power in range(8, 30) for quarters in (4, 5, 6, 7)} | {256, 512, 768}
    rungs |= {round_up(most), round_up(least)}
    return sorted((rung for rung in rungs if least <= rung <= round_up(most)), reverse=True)


def round_up(tokens: int) -> int:
    return -(-tokens // CONTEXT_STEP) * CONTEXT_STEP


def settings_for(problem: Problem, shape: Shape, n_ctx: int) -> LlamaSettings:
    """With every layer on the host."""
    model, options = problem.model, problem.options
    threads = options.threads or problem.hardware.cores.threads
    type_k, type_v = options.cache_type_k or shape.kv_type, options.cache_type_v or shape.kv_type
    flash_attn = options.flash_attn != "off" and not model.has_encoder
    base = LlamaSettings(
        path=model.path,
        task=model.task,
        pooling=options.pooling,
        n_cpu_moe=pinned_cpu_moe(problem) or 0,
        split_mode=options.split_mode or "layer",
        load_mode=shape.load_mode,
        n_threads=threads,
        n_threads_batch=options.threads_batch or threads,
        kernels=problem.hardware.cpu_kernels.name,
        left_to_stock=problem.hardware.cpu_kernels.left_to_stock,
        n_ctx=n_ctx,
        flash_attn=flash_attn,
        type_k=type_k,
        # llama.cpp reads quantized values only with flash attention.
        type_v=type_v if flash_attn or type_v in PLAIN_TYPES else "f16",
    )
    return _for_passages(problem, shape, base) if model.reads_whole else _for_streams(problem, shape, base)


def _for_streams(problem: Problem, shape: Shape, base: LlamaSettings) -> LlamaSettings:
    options = problem.options
    n_ubatch = options.ubatch_size or min(
        max(shape.ubatch, options.parallel or 0), options.batch_size or base.n_ctx, base.n_ctx
    )
    n_batch = options.batch_size or max(n_ubatch, options.parallel or 0)
    rows = min(n_batch, base.n_ctx)
    n_parallel = options.parallel or min(shape.parallel, rows)
    # Spare ids hold cached prefixes. They are free unless each has a window or a state.
    spare = max(shape.parallel, n_parallel) if problem.model.keeps_every_token else 0
    n_seq_max = max(min(n_parallel + spare, MOST_SEQUENCES, rows), n_parallel)
    # Drafted tokens need logits too.
    n_outputs_max = max(n_seq_max, min(4 * shape.parallel, 64, rows))
    return replace(
        base,
        n_batch=n_batch,
        n_ubatch=n_ubatch,
        n_parallel=n_parallel,
        n_seq_max=n_seq_max,
        n_outputs_max=n_outputs_max,
    )


def _for_passages(problem: Problem, shape: Shape, base: LlamaSettings) -> LlamaSettings:
    model, options = problem.model, problem.options
    longest = min(base.n_ctx, max(round_up(model.trained_context), LEAST_PASSAGE))
    n_ubatch = options.ubatch_size or min(options.batch_size or longest, base.n_ctx)
    # A context holds one encoder result, so a whole T5 answers one request at a time.
    n_parallel = 1 if model.task == "generate" else options.parallel or min(shape.parallel, n_ubatch)
    n_batch = options.batch_size or n_ubatch
    return replace(
        base,
        n_batch=n_batch,
        n_ubatch=n_ubatch,
        n_parallel=n_parallel,
        n_seq_max=n_parallel,
        n_outputs_max=n_batch,
    )


def has_own_attention(settings: LlamaSettings) -> bool:
    """Whether our kernel attends on the CPU, where it spends nothing on other sequences' cells."""
    is_ours = settings.kernels != STOCK and ATTENTION not in settings.left_to_stock
    return is_ours and settings.flash_attn and {settings.type_k, settings.type_v} <= _OWN_ATTENTION_TYPES


def longest_request(problem: Problem, settings: LlamaSettings) -> int:
    whole = settings.n_ubatch if problem.model.reads_whole else settings.n_ctx
    return min(settings.n_ctx, whole, problem.model.trained_context)


def pinned_cpu_moe(problem: Problem) -> int | None:
    model, options = problem.model, problem.options
    if options.cpu_moe:
        return model.blocks if model.experts else 0
    return None if options.n_cpu_moe is None else min(options.n_cpu_moe, model.blocks)


def check_pins(problem: Problem) -> None:
    """Refuse what llama.cpp would abort on, or change without a word."""
    options, devices = problem.options, problem.hardware.devices
    parallel, ubatch = options.parallel or 0, options.ubatch_size or 0
    if parallel > MOST_SEQUENCES:
        raise SettingsError(f"--parallel {parallel} is more than llama.cpp's {MOST_SEQUENCES} sequences.")
    limits = {"--batch-size": options.batch_size, "--ctx-size": options.ctx_size}
    if problem.model.reads_whole:
        limits["--ubatch-size"] = options.ubatch_size
    for flag, limit in limits.items():
        if limit and parallel > limit:
            raise SettingsError(
                f"--parallel {parallel} is more than {flag} {limit}, and each request needs a token."
            )
    if options.batch_size and ubatch > options.batch_size:
        raise SettingsError(f"--ubatch-size {ubatch} is more than --batch-size {options.batch_size}.")
    if options.flash_attn == "on" and problem.model.has_encoder:
        raise SettingsError(
            "--flash-attn on is impossible for T5, whose attention has a bias that the kernel lacks."
        )
    if options.cache_type_v not in (None, *PLAIN_TYPES) and (
        options.flash_attn == "off" or problem.model.has_encoder
    ):
        raise SettingsError(f"--cache-type-v {options.cache_type_v} needs flash attention, which is off.")
    if devices and len(options.tensor_split or ()) > len(devices):
        names = ", ".join(device.name for device in devices)
        raise SettingsError(f"--tensor-split has more shares than there are devices ({names}).")
