"""Finds what drafts for a model: the model that --model-draft names, or else its own next-token heads."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from fitserve.core.errors import ModelError
from fitserve.core.files import file_stamp
from fitserve.core.model_info import ModelInfo
from fitserve.core.options import ModelOptions
from fitserve.models import Candidate, Source, Target, open_source
from fitserve.models.precision import UNQUANTIZED
from fitserve.models.reference import parse_reference
from fitserve.models.source import Progress
from fitserve.planner.planner import is_comfortable, make_plan
from fitserve.planner.problem import Draft, Problem
from fitserve.planner.sizer import Sizer

_PRECISION = "q8_0"
_PRECISION_REASON = "It is quantized to q8_0, since a guess takes as long as reading the weights."


@dataclass(frozen=True)
class DraftFile:
    source: Source
    candidate: Candidate
    # For the plan, if the precision is our choice.
    reason: str = ""

    def build(self, threads: int, progress: Progress) -> None:
        self.source.build(self.candidate, threads, progress)


@dataclass(frozen=True)
class Drafting:
    draft: Draft | None = None
    # Of a separate model.
    file: DraftFile | None = None
    sizer: Sizer | None = None
    # For the plan, where a flag has nothing to act on.
    note: str = ""

    def added_to(self, problem: Problem) -> Problem:
        """Heads that nobody asked for give way where memory is short."""
        drafted = replace(problem, draft=self.draft, draft_note=self.note)
        is_unasked = self.draft and self.draft.is_own and problem.options.draft_heads == "auto"
        if is_unasked and not is_comfortable(drafted, make_plan(drafted)):
            return replace(problem, draft_note="The model's next-token heads are left out, to save memory.")
        return drafted


def draft_file(reference: str) -> DraftFile:
    """A file or a precision that the reference names is taken as it is."""
    source = open_source(ModelOptions(model=reference))
    candidate = next(source.candidates(Target()))
    named = parse_reference(reference)
    is_gguf = isinstance(named.place, Path) and named.place.is_file() and named.place.suffix != ".safetensors"
    if candidate.precision in UNQUANTIZED and not (named.selector or is_gguf):
        source = replace(source, precision=_PRECISION)
        return DraftFile(source, next(source.candidates(Target())), _PRECISION_REASON)
    return DraftFile(source, candidate)


def drafting_for(
    options: ModelOptions, model: ModelInfo, sizer: Sizer, sizer_of: Callable[[Source, Candidate], Sizer]
) -> Drafting:
    """Raises `ModelError` for a draft model that cannot draft for this one."""
    asked = "--model-draft" if options.model_draft else "--draft-heads" * (options.draft_heads == "on")

    def without(cause: str) -> Drafting:
        return Drafting(note=f"{asked} has no effect: {cause}." if asked else "")

    if not options.speculate or options.draft_max == 0:
        return without("--no-speculate or --draft-max 0 turns it off")
    if model.task != "generate" or model.has_encoder:
        return without("only a decoder that generates takes drafts")
    own = sizer.draft_traits
    if own.rewind == "none" and not (own.rolls_back or model.checkpoints_state):
        return without("llama.cpp cannot take a wrong guess back from this model's recurrent state")
    if options.model_draft:
        file = draft_file(options.model_draft)
        draft_sizer = sizer_of(file.source, file.candidate)
        return Drafting(_separate(options, model, sizer, draft_sizer, file), file, draft_sizer)
    if not own.heads or options.draft_heads == "off":
        return without("the file has no next-token heads that llama.cpp runs")
    if not (asked or own.heads_are_tested):
        return Drafting(
            note="The model has next-token heads of an untested kind; --draft-heads on uses them."
        )
    return Drafting(Draft(model, sizer.dry_run, own, needs_rollback=own.rolls_back))


def _separate(
    options: ModelOptions, model: ModelInfo, sizer: Sizer, draft_sizer: Sizer, file: DraftFile
) -> Draft:
    def refusal(cause: str) -> ModelError:
        return ModelError(f"{options.model_draft} cannot draft for {options.model}: {cause}.")

    if cause := sizer.draft_misfit(draft_sizer):
        raise refusal(cause)
    path = file.candidate.path
    info, own = replace(draft_sizer.model, path=str(path or "")), sizer.draft_traits
    if info.task != "generate" or info.has_encoder:
        raise refusal("it is no decoder that generates")
    traits = draft_sizer.draft_traits
    is_twin = (info.architecture, traits.state_width) == (model.architecture, own.state_width)
    if traits.is_only_heads and not (traits.heads and is_twin):
        raise refusal("it holds only next-token heads, and none that fit this model")
    stamp = file_stamp(path) if path else ()
    return Draft(info, draft_sizer.dry_run, traits, own.rolls_back, options.model_draft, stamp, file.reason)
