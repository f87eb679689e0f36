"""What the scheduler asks for, and what came of it."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from fitserve.core.errors import FitserveError
from fitserve.core.generation import TokenLogprobs
from fitserve.engine.costs import Shape, joined
from fitserve.engine.guessing import Guess
from fitserve.engine.sequence import Sequence


@dataclass(eq=False)
class Snapshot:
    """A slot's state in RAM. A partial one is a checkpoint: it lacks the cells that can be rewound."""

    length: int
    size: int
    partial: bool
    state: object = None


class Share(NamedTuple):
    source: int
    target: int
    length: int


class Truncate(NamedTuple):
    slot: int
    length: int


class Save(NamedTuple):
    slot: int
    snapshot: Snapshot


class Restore(NamedTuple):
    slot: int
    snapshot: Snapshot


Move = Share | Truncate | Save | Restore


@dataclass(slots=True)
class Chunk:
    """A `Run` of one sequence. Its last `drafted` tokens are guesses."""

    sequence: Sequence
    slot: int
    start: int
    tokens: list[int]
    outputs: int
    prompt_length: int
    drafted: int = 0
    silent: range = range(0)

    @staticmethod
    def of(sequence: Sequence, rows: int) -> "Chunk":
        """Its next tokens."""
        assert sequence.slot is not None
        start = sequence.computed
        # Each row gives the next token's logprob, so the rows before the first unscored one are of no use.
        scored = min(max(len(sequence.prompt_logprobs) - start, 0), rows)
        outputs = rows - scored if sequence.unscored else int(rows == sequence.pending)
        tokens = sequence.tokens[start : start + rows]
        return Chunk(sequence, sequence.slot, start, tokens, outputs, sequence.prompt_length)

    @property
    def rows(self) -> int:
        return len(self.tokens)

    @property
    def shape(self) -> Shape:
        return Shape.of_run(len(self.tokens), self.start, self.outputs)

    def add_draft(self, draft: list[int], silent: range = range(0)) -> None:
        self.silent = range(self.rows + silent.start, self.rows + silent.stop)
        self.tokens += draft
        self.drafted = len(draft)
        self.outputs += len(draft) - len(silent)


def shape_of(chunks: list[Chunk]) -> Shape:
    return joined(chunk.shape for chunk in chunks)


@dataclass
class Step:
    # Taken from the left as they are made, so that a dropped snapshot is freed before the next is saved.
    moves: deque[Move]
    batches: list[list[Chunk]]
    expected_seconds: float


@dataclass(slots=True)
class Picked:
    """The tokens that follow a sequence's known ones."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    # Drafted tokens that were right, and whose cells stay.
    accepted: int = 0
    # What the grammar expects after these tokens, and how the value that they are part of may end.
    likely: list[int] = field(default_factory=list)
    guess: Guess | None = None
    stopped: bool = False
    error: FitserveError | None = None


@dataclass
class BatchResult:
    chunks: list[Chunk]
    picked: list[Picked]
    seconds: float


@dataclass
class StepResult:
    batches: list[BatchResult] = field(default_factory=list)
    # After a move has failed: the slots that do not hold what the books say, and the snapshots to forget.
    lost_slots: set[int] = field(default_factory=set)
    lost_snapshots: set[Snapshot] = field(default_factory=set)
