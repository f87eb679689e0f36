"""One request inside the engine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fitserve.core.generation import Output, Request, TokenLogprobs
from fitserve.engine.drafting import Drafter
from fitserve.engine.guessing import Guess

if TYPE_CHECKING:
    from fitserve.engine.picking import Picker


@dataclass(eq=False, slots=True)
class Sequence:
    """Has known tokens and computed ones; every step spends its budget on closing the gap."""

    request: Request
    index: int
    deliver: Callable[[Output], None]
    picker: "Picker"
    # Known: the prompt, then what was sampled or forced.
    tokens: list[int]
    prompt_length: int
    # The length at which it ends.
    limit: int
    # Its arrival and its opening tokens, on one count.
    arrival: int = 0
    began: int = 0
    slot: int | None = None
    computed: int = 0
    # Lengths at which prefill halts, because another request will start from there.
    halts: set[int] = field(default_factory=set)
    # While it has no slot: the sequence that is computing its first `shared` tokens.
    leader: "Sequence | None" = None
    shared: int = 0
    overtaken: int = 0
    # False once a cached start has failed it, so that it cannot fail in that way again.
    may_reuse: bool = True
    # The sources of drafts: repeats in the text, what the grammar expects next, and how a value may end.
    drafter: Drafter | None = None
    likely: list[int] = field(default_factory=list)
    guess: Guess | None = None
    cached_tokens: int | None = None
    # Generated tokens that the client has been sent.
    reported: int = 0
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def unscored(self) -> bool:
        """Whether the prompt's own logprobs are still being computed."""
        wanted = self.request.prompt_logprobs and not self.reported
        return wanted and len(self.prompt_logprobs) < self.prompt_length - 1

    @property
    def reusable(self) -> list[int]:
        """The tokens that may come from a cache: none whose logits are still needed."""
        return self.tokens[: len(self.prompt_logprobs) if self.unscored else -1] if self.may_reuse else []
