"""The order in which a plan gives things up until it fits."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from fitserve.core.errors import ModelError
from fitserve.core.plan import LlamaSettings
from fitserve.launch import shapes
from fitserve.launch.memory import Sized, measure
from fitserve.launch.offload import fastest, fitting, nearest, pinned_layers
from fitserve.launch.problem import Problem
from fitserve.launch.shapes import FLOOR_CONTEXT, Shape, settings_for

_Option = TypeVar("_Option")

_CORRECTIONS = 6


def search(problem: Problem) -> Sized:
    """The best settings that fit or, if there are none, the smallest."""
    cautious = problem
    for _ in range(_CORRECTIONS):
        estimated = _best(cautious)
        if estimated is None:
            break
        if (measured := measure(problem, estimated.settings)).fits:
            return measured
        # A real device took more than its estimated share.
        pairs = zip(estimated.pools, measured.pools, strict=True)
        cautious = cautious.with_budgets(
            {
                real.name: min(real.budget - (real.total - guess.total), guess.total - 1)
                for guess, real in pairs
                if real.total > real.budget
            }
        )
    smallest = settings_for(problem, shapes.leanest_shape(problem), shapes.contexts(problem)[-1])
    if problem.options.page_from_disk:
        smallest = replace(smallest, load_mode="mmap")
    return measure(problem, nearest(cautious, smallest).settings)


def largest_context(problem: Problem, most: int) -> int | None:
    """With the other pins as they are, and the KV cache not quantized unasked."""
    problem = problem.with_options(ctx_size=None)
    shape = shapes.leanest_shape(problem)
    rungs = shapes.ladder(most, shapes.CONTEXT_STEP)
    return _first(rungs, lambda n_ctx: bool(fitting(problem, settings_for(problem, shape, n_ctx))))


def _best(problem: Problem) -> Sized | None:
    lean = shapes.lean_shape(problem)
    roomy = lean if problem.frugal else shapes.roomy_shape(problem)
    rungs = shapes.contexts(problem)
    floor = next((rung for rung in rungs if rung <= FLOOR_CONTEXT), rungs[-1])
    small = rungs[rungs.index(floor) :]
    n_ctx = (
        None
        if problem.frugal or len(rungs) == 1
        else _ample_context(problem, roomy, rungs[: rungs.index(floor) + 1])
    )
    n_ctx = n_ctx or _tight_context(problem, lean, small)
    if n_ctx:
        # More sequences are worth having only where they cost neither speed nor the margin.
        wide = [each for each in fitting(problem, settings_for(problem, roomy, n_ctx)) if each.spare_ram >= 0]
        # On the host alone both are equally fast, and a dry run is saved.
        narrow = (
            []
            if wide and not problem.hardware.devices
            else fitting(problem, settings_for(problem, lean, n_ctx))
        )
        if wide or narrow:
            return fastest(problem, wide + narrow)
    return _last_resort(problem, small)


def _ample_context(problem: Problem, shape: Shape, rungs: list[int]) -> int | None:
    """The largest that is in proportion to the model, and pushes no dense layer off the devices."""

    def candidates(n_ctx: int) -> list[Sized]:
        placed = fitting(problem, settings_for(problem, shape, n_ctx))
        return [
            each
            for each in placed
            if each.spare_ram >= 0 and (n_ctx <= FLOOR_CONTEXT or _is_modest(problem, each))
        ]

    layers = pinned_layers(problem)
    if layers is None:
        # Devices that would get nothing even at the floor are no reason to keep the context down.
        at_floor = candidates(rungs[-1])
        layers = len(problem.model.layers) if at_floor and fastest(problem, at_floor).settings.devices else 0
    return _first(
        rungs, lambda n_ctx: any(each.settings.n_gpu_layers == layers for each in candidates(n_ctx))
    )


def _tight_context(problem: Problem, shape: Shape, rungs: list[int]) -> int | None:
    """The largest that keeps the margin, or else the smallest if it fits at all."""

    def placed(n_ctx: int) -> list[Sized]:
        return fitting(problem, settings_for(problem, shape, n_ctx))

    if len(rungs) == 1:
        return rungs[0]
    if not placed(rungs[-1]):
        return None
    return _first(rungs, lambda n_ctx: any(each.spare_ram >= 0 for each in placed(n_ctx))) or rungs[-1]


def _last_resort(problem: Problem, rungs: list[int]) -> Sized | None:
    shape = shapes.leanest_shape(problem)
    attempts = [settings_for(problem, shape, rungs[-1])]
    if not problem.model.reads_whole:
        attempts.append(settings_for(problem, shape.quantized(), rungs[-1]))
    if problem.options.page_from_disk:
        # Every byte of the context is one less for weights, so it gets at most a quarter of the budget.
        paged = [
            replace(settings_for(problem, shapes.lean_shape(problem), rung), load_mode="mmap")
            for rung in rungs
        ]
        modest = _first(paged, lambda settings: _leaves_room_to_page(nearest(problem, settings)))
        attempts.append(modest or replace(attempts[0], load_mode="mmap"))
    for settings in attempts:
        if placed := _fitting_if_possible(problem, settings, is_required=settings is attempts[0]):
            return fastest(problem, placed)
    return None


def _fitting_if_possible(problem: Problem, settings: LlamaSettings, *, is_required: bool) -> list[Sized]:
    try:
        return fitting(problem, settings)
    except ModelError:
        # Not every head size can be quantized.
        if is_required:
            raise
        return []


def _leaves_room_to_page(sized: Sized) -> bool:
    return sized.fits and sized.memory.host.kv_cache <= sized.memory.host.budget // 4


def _is_modest(problem: Problem, sized: Sized) -> bool:
    """A small model does not take all the RAM, and length that no single request can use must come cheap."""
    host = sized.memory.host
    if sized.settings.n_ctx > problem.model.trained_context:
        return all(pool.kv_cache <= pool.budget // 16 for pool in sized.pools)
    return host.kv_cache <= max(problem.model.size, host.budget // 4)


def _first(options: Sequence[_Option], works: Callable[[_Option], bool]) -> _Option | None:
    """Once one works, all later ones do. A try may be a dry run, and the first is most often the answer."""
    if works(options[0]):
        return options[0]
    at = bisect_left(options, True, lo=1, key=works)
    return options[at] if at < len(options) else None
