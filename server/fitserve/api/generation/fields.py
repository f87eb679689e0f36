"""The request fields that every generating protocol takes."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Annotated, ClassVar

from pydantic import AfterValidator, AliasChoices, Field

from fitserve.api.limits import MAX_LOGIT_BIASES, MAX_STOP_LENGTH, MAX_STOPS, MAX_TOP_LOGPROBS
from fitserve.api.wire import Items, ModelRequest
from fitserve.core.request import Sampling
from fitserve.core.serving import ServedModel
from fitserve.core.tokenizer import check_ids


def _minus_one_means(meaning: int | None) -> AfterValidator:
    """As llama-server and its clients write it."""
    return AfterValidator(lambda value: meaning if value == -1 else value)


Count = Annotated[int, Field(ge=-1, lt=2**31)]
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
MaxTokens = Annotated[Annotated[int, Field(ge=-1)] | None, _minus_one_means(None)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[Items[Stop], Field(max_length=MAX_STOPS)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]

_SAMPLING_NAMES = [field.name for field in fields(Sampling)]


class GenerationRequest(ModelRequest):
    """A sampling field that is left out takes the model's own default."""

    # Other local servers' samplers and switches.
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "adaptive_target": (-1,),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "dry_multiplier": (0,),
        "dynatemp_range": (0,),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "lora": ([],),
        "min_tokens": (0,),
        "mirostat": (0,),
        "mirostat_mode": (0,),
        "n_probs": (0,),
        "prompt_logprobs": (),
        "reasoning_budget_tokens": (-1,),
        "skip_special_tokens": (True,),
        "stop_token_ids": ([],),
        "tfs_z": (1,),
        "top_a": (0,),
        "top_n_sigma": (0, -1),
        "truncate_prompt_tokens": (),
        "typical_p": (1,),
        "use_beam_search": (False,),
        "xtc_probability": (0,),
    }

    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[Count | None, _minus_one_means(0)] = None
    min_p: Probability | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repeat_penalty: Annotated[float, Field(ge=0.01, le=10)] | None = Field(
        None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    repeat_last_n: Annotated[Count | None, _minus_one_means(2**31 - 1)] = None
    logit_bias: (
        Annotated[dict[Annotated[int, Field(ge=0)], Bias], Field(max_length=MAX_LOGIT_BIASES, fail_fast=True)]
        | None
    ) = None
    seed: Annotated[int | None, _minus_one_means(None)] = None
    ignore_eos: bool | None = None

    def sampling(self, model: ServedModel) -> Sampling:
        check_ids(self.logit_bias or (), model.tokenizer.vocabulary_size, "logit_bias")
        given = {name: value for name in _SAMPLING_NAMES if (value := getattr(self, name)) is not None}
        return replace(model.card.sampling, **given)
