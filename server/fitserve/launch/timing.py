"""Settles a plan's speed settings by calibration, in the probe, or by the answer of an earlier one."""

from collections.abc import Callable
from dataclasses import replace

from fitserve.core.calibration import Calibration
from fitserve.core.errors import AllocationError
from fitserve.core.plan import LlamaSettings, Plan
from fitserve.launch import shapes
from fitserve.launch.memory import PROBE, estimate
from fitserve.launch.planner import noted, sized_of
from fitserve.launch.problem import Problem
from fitserve.launch.sizer import Sizer
from fitserve.launch.store import Store
from fitserve.launch.survey import DOUBTFUL_LIFETIME
from fitserve.launch.tuning import calibrated, choices_for

_TIMED_PINS = {
    "threads",
    "threads_batch",
    "batch_size",
    "ubatch_size",
    "flash_attn",
    "cache_type_k",
    "cache_type_v",
}


def recalled(store: Store, sizer: Sizer, problem: Problem, plan: Plan) -> Plan | None:
    known = store.get(Calibration, _key(sizer, problem, plan))
    return calibrated(problem, plan, known) if known else None


def timed(
    store: Store, sizer: Sizer, problem: Problem, plan: Plan, progress: Callable[[float], None]
) -> Plan:
    from fitserve.llama.calibrate import calibrate

    if plan.load_mode == "mmap":
        return noted(plan, "It is not calibrated, since the disk would be timed instead of the settings.")
    settings = _beside_the_probe(problem, plan)
    if settings is None:
        return noted(plan, "It is not calibrated, since the budget has no room for the process that would.")
    choices = choices_for(problem, plan)
    sizer.release()
    try:
        calibration = calibrate(settings, choices, progress)
    except AllocationError:
        # The server meets the same when it loads, and asks for a smaller plan.
        return plan
    store.put(_key(sizer, problem, plan), calibration, DOUBTFUL_LIFETIME if calibration.disturbed else None)
    return calibrated(problem, plan, calibration) or plan


def _beside_the_probe(problem: Problem, plan: Plan) -> LlamaSettings | None:
    """The probe is one process more than the plan counts, so at the edge it times a shorter context."""
    planned = sized_of(plan)
    host = planned.memory.host
    if host.total + PROBE <= host.budget:
        return planned.settings
    full = estimate(problem, planned.settings).memory.host.total
    for n_ctx in shapes.ladder(plan.n_ctx, plan.n_batch)[1::2]:
        shorter = replace(planned.settings, n_ctx=n_ctx)
        if host.total + PROBE - (full - estimate(problem, shorter).memory.host.total) <= host.budget:
            return shorter
    return None


def _key(sizer: Sizer, problem: Problem, plan: Plan) -> object:
    """The store adds the machine and the build."""
    devices = [problem.device(name).description for name in plan.devices]
    placement = (
        (devices, plan.n_gpu_layers, plan.n_cpu_moe, plan.tensor_split, plan.split_mode) if devices else ()
    )
    pins = problem.options.model_dump(include=_TIMED_PINS)
    passage = plan.n_ubatch if problem.model.reads_whole else None
    return (
        sizer.identity,
        problem.hardware.cores.threads,
        problem.hardware.cores.others,
        placement,
        pins,
        plan.task,
        plan.type_k,
        plan.load_mode,
        passage,
    )
