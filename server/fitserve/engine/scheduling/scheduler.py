"""Who runs, who waits and who pauses. Pure: no I/O, threads, clocks or native calls."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import count, islice

from fitserve.core.errors import FitserveError
from fitserve.core.generation import Finish, Output
from fitserve.core.runner import Capacity
from fitserve.core.serving import EngineStats
from fitserve.engine.drafting import Drafter, Odds
from fitserve.engine.gap import Gap
from fitserve.engine.pool import Pool, Reuse
from fitserve.engine.prefix_tree import common_length
from fitserve.engine.sequence import Sequence
from fitserve.engine.shaping import Shaper
from fitserve.engine.step import Chunk, Picked, Snapshot, Step, StepResult

# Fewer tokens than this are not worth a wait for a leader, or a checkpoint.
_WORTH_SHARING = 8
# Cells kept for each running request's next tokens, so that one admitted is not paused at once.
_HEADROOM = 32
# A prompt that must wait for room lets this many smaller ones go first, and then no more.
_MOST_OVERTAKES = 16
# A burst's first request often runs before the rest are in, so a stream has begun only after these.
_OPENING_TOKENS = 4


@dataclass(frozen=True)
class Policy:
    parallel: int
    cache_bytes: int = 0
    speculate: bool = True
    # Whether requests may join a running batch.
    continuous: bool = True


class Scheduler:
    def __init__(self, capacity: Capacity, policy: Policy, shaper: Shaper) -> None:
        self._capacity = capacity
        self._policy = policy
        self._shaper = shaper
        self._odds = Odds() if policy.speculate and capacity.rewind != "none" else None
        self._arrivals = count()
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._running: dict[Sequence, None] = {}
        # Set when the queue was tried in vain; only an arrival or an ending can change that.
        self._queue_is_blocked = False
        self._outputs: list[tuple[Sequence, Output]] = []
        self.pool = Pool(capacity, policy.cache_bytes)
        self.stats = EngineStats(kv_capacity_tokens=capacity.cells)

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting)

    @property
    def gap(self) -> Gap | None:
        """What its running streams should wait at most, if it has any."""
        return self._shaper.gap if any(sequence.reported for sequence in self._running) else None

    def add(self, sequence: Sequence, opening: Picked) -> None:
        sequence.arrival = next(self._arrivals)
        self._extend(sequence, opening)
        self._waiting[sequence] = None
        self._queue_is_blocked = False
        if opening.error or opening.stopped or (opening.tokens and len(sequence.tokens) == sequence.limit):
            self._report(sequence, opening)

    def cancel(self, sequence: Sequence) -> None:
        if sequence in self._running or sequence in self._waiting:
            self._end(sequence, Output(sequence.index), "cancelled")

    def fail(self, error: FitserveError, *, waiting_too: bool) -> None:
        """End the running requests and forget the pool, whose state is no longer known."""
        for sequence in [*self._running, *(self._waiting if waiting_too else ())]:
            sequence.slot = None
            self._end(sequence, Output(sequence.index, error=error), "error")
        self.pool = Pool(self._capacity, self._policy.cache_bytes)

    def schedule(self, share: Gap | None = None) -> Step:
        self._admit()
        with_drafts = True
        while True:
            self._start_followers()
            chunks = self._shaper.chunks(
                [each for each in self._running if each.slot is not None], with_drafts, share
            )
            if self.pool.make_room(sum(len(chunk.tokens) for chunk in chunks)):
                batches = self._shaper.batches(chunks)
                return Step(self.pool.take_moves(), batches, sum(map(self._shaper.seconds, batches)))
            if with_drafts:
                with_drafts = False
            else:
                self._pause(max(self._running, key=lambda sequence: sequence.arrival))

    def update(self, result: StepResult) -> None:
        self.stats.steps += 1
        self._forget(result.lost_slots, result.lost_snapshots)
        for batch in result.batches:
            self._shaper.observe(batch.chunks, batch.seconds)
            for chunk, picked in zip(batch.chunks, batch.picked, strict=True):
                self._advance(chunk, picked)

    def take_outputs(self) -> list[tuple[Sequence, Output]]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def refresh_stats(self) -> None:
        stats = self.stats
        stats.running, stats.waiting = len(self._running), len(self._waiting)
        stats.kv_used_tokens = self.pool.active_cells
        stats.kv_cached_tokens = self.pool.used_cells - stats.kv_used_tokens
        stats.prompt_cache_bytes = self.pool.snapshots.used_bytes

    def _admit(self) -> None:
        if self._running and (self._queue_is_blocked or not self._policy.continuous):
            return
        passed: list[Sequence] = []
        while len(self._running) < self._policy.parallel and len(passed) < _MOST_OVERTAKES:
            sequence = next(islice(self._waiting, len(passed), None), None)
            if sequence is None or (passed and passed[0].overtaken >= _MOST_OVERTAKES):
                break
            if not self._try_to_run(sequence):
                passed.append(sequence)
            elif passed:
                passed[0].overtaken += 1
        self._queue_is_blocked = True

    def _try_to_run(self, sequence: Sequence) -> bool:
        reuse = self._find_start(sequence)
        held = sequence.shared if sequence.leader else self.pool.already_active(reuse)
        promised = sum(_growth(each, each.shared if each.leader else each.computed) for each in self._running)
        if (
            self._running
            and self.pool.active_cells + promised + _growth(sequence, held) > self._capacity.cells
        ):
            sequence.leader = None
            return False
        del self._waiting[sequence]
        self._running[sequence] = None
        self._start(sequence, reuse)
        return True

    def _find_start(self, sequence: Sequence) -> Reuse:
        """Also names a leader, if a running request is about to compute more of it than any cache has."""
        reusable = sequence.reusable
        reuse = self.pool.find(reusable)
        sequence.leader, sequence.shared = None, reuse.length + _WORTH_SHARING - 1
        # Without RAM for a checkpoint, a follower could not start from its leader's state.
        if self._capacity.causal and (self._capacity.rewind == "any" or self._policy.cache_bytes):
            for other in self._running:
                if other.slot is not None and other.pending > 1:
                    shared = common_length(reusable, other.tokens)
                    if shared > max(sequence.shared, other.computed):
                        sequence.leader, sequence.shared = other, shared
        return reuse

    def _start_followers(self) -> None:
        for sequence in self._running:
            leader = sequence.leader
            if leader is None:
                continue
            left = sequence.shared - leader.computed
            # The last few tokens are not worth a second halt.
            is_near = left < _WORTH_SHARING and leader.computed in leader.halts
            if is_near and left > 0:
                leader.halts.discard(sequence.shared)
            if is_near or left <= 0 or leader.slot is None:
                self._start(sequence, self._find_start(sequence))

    def _start(self, sequence: Sequence, reuse: Reuse) -> None:
        if sequence.leader is not None:
            sequence.leader.halts.add(sequence.shared)
            return
        sequence.slot, sequence.computed = self.pool.acquire(reuse)
        if self._capacity.rewind != "any" and self._policy.cache_bytes:
            # Where this prompt left an earlier one, and where the next is likely to leave this one.
            forks = (reuse.matched, sequence.request.stable_prefix or sequence.prompt_length - 1)
            sequence.halts.update(at for at in forks if at >= sequence.computed + _WORTH_SHARING)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
            self.stats.prompt_tokens += sequence.prompt_length
            self.stats.cached_prompt_tokens += sequence.cached_tokens

    def _pause(self, sequence: Sequence) -> None:
        """Its cells become a cached prefix, which it resumes from as any request would."""
        self.stats.pauses += 1
        self._requeue(sequence, keep_cells=True)
        self._queue_is_blocked = True

    def _forget(self, slots: set[int], snapshots: set[Snapshot]) -> None:
        """What a failed move has spoiled. A request that stood on it is computed again from its start."""
        for snapshot in snapshots:
            self.pool.snapshots.discard(snapshot)
        for slot in slots:
            self.pool.discard_cached(slot)
            if sequence := next((each for each in self._running if each.slot == slot), None):
                self._requeue(sequence, keep_cells=False)
                sequence.may_reuse, sequence.cached_tokens, self._queue_is_blocked = False, 0, False

    def _requeue(self, sequence: Sequence, *, keep_cells: bool) -> None:
        self._leave(sequence, keep_cells=keep_cells)
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)

    def _advance(self, chunk: Chunk, picked: Picked) -> None:
        sequence = chunk.sequence
        kept = len(chunk.tokens) - chunk.drafted + picked.accepted
        self.pool.extend(chunk.slot, chunk.tokens[:kept])
        self.stats.drafted_tokens += chunk.drafted
        self.stats.accepted_draft_tokens += picked.accepted
        sequence.computed += kept
        self._extend(sequence, picked)
        sequence.prompt_logprobs += picked.prompt_logprobs
        if sequence.computed in sequence.halts and not picked.error:
            self.pool.checkpoint(chunk.slot)
        if picked.tokens or picked.error or not sequence.pending:
            self._report(sequence, picked)

    def _extend(self, sequence: Sequence, picked: Picked) -> None:
        sequence.tokens += picked.tokens
        if self._odds is not None and (picked.tokens or picked.likely):
            sequence.likely, sequence.guess = picked.likely, picked.guess

    def _report(self, sequence: Sequence, picked: Picked) -> None:
        tokens = sequence.tokens[sequence.prompt_length + sequence.reported :]
        output = Output(sequence.index, tokens, picked.logprobs, error=picked.error)
        if sequence.reported < _OPENING_TOKENS:
            sequence.began = next(self._arrivals)
        if not sequence.reported:
            output.prompt_logprobs, output.cached_tokens = (
                sequence.prompt_logprobs,
                sequence.cached_tokens or 0,
            )
        sequence.reported += len(tokens)
        self.stats.generated_tokens += len(tokens)
        if picked.error or picked.stopped or len(sequence.tokens) >= sequence.limit:
            self._end(sequence, output, "error" if picked.error else "stop" if picked.stopped else "length")
            return
        self._outputs.append((sequence, output))
        if sequence.drafter is not None:
            sequence.drafter.extend(tokens)
        elif self._odds is not None:
            sequence.drafter = Drafter(sequence.tokens, self._odds)

    def _end(self, sequence: Sequence, output: Output, finish: Finish) -> None:
        output.finish = finish
        self._outputs.append((sequence, output))
        self._leave(sequence, keep_cells=finish != "error")
        self._queue_is_blocked = False

    def _leave(self, sequence: Sequence, *, keep_cells: bool) -> None:
        self._waiting.pop(sequence, None)
        self._running.pop(sequence, None)
        if sequence.slot is not None:
            self.pool.release(sequence.slot, keep_cells=keep_cells)
        sequence.slot, sequence.computed, sequence.leader = None, 0, None


def _growth(sequence: Sequence, held: int) -> int:
    return min(len(sequence.tokens) + _HEADROOM, sequence.limit) - held
