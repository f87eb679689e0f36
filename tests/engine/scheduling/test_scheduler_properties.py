"""Random arrivals, cancellations and kv_cache sizes, for every kind of model memory."""

import random

import pytest

from fitserve.core.errors import EngineError
from tests.engine.scripted import END, Rig, continuation, mostly_cyclic

MEMORIES = {
    "attention": {},
    "window": {"rewind": "batch", "window": 24, "window_token_bytes": 1},
    "recurrent": {"rewind": "none", "state_bytes": 50},
    "checkpoint": {"rewind": "none", "state_bytes": 50},
    "rollback+checkpoint": {"rewind": "none", "state_bytes": 50, "rollback": 2},
}


def random_rig(chance, memory):
    slots = chance.randint(1, 8)
    policy = {
        "parallel": chance.randint(1, slots),
        "prompt_cache_bytes": chance.choice([0, 3_000, 10_000, 10**6]),
        "continuous": chance.random() < 0.9,
    }
    sizes = {"cells": chance.choice([48, 100, 250, 400]), "rows": chance.choice([1, 7, 32, 200])}
    sizes["idle_cells"] = (None, 20)[slots % 2]
    sizes["spare_slot"] = slots if "checkpoint" in memory else None
    return Rig(policy=policy, slots=slots, outputs=chance.choice([1, 4, 64]), **sizes, **MEMORIES[memory])


def make_moves_fail(runner, chance, share):
    def unreliable(move):
        def attempt(*arguments, **named):
            if chance.random() < share:
                raise EngineError("The move failed.")
            return move(*arguments, **named)

        return attempt

    runner.save, runner.restore, runner.share = map(unreliable, (runner.save, runner.restore, runner.share))


def random_prompt(chance, rig):
    """Often the start or the sequel of an earlier request."""
    earlier = chance.choice([[], *(sequence.tokens for sequence in rig.replies)])
    start = earlier[: chance.choice([len(earlier), chance.randint(0, len(earlier))])]
    rest = chance.choices(range(END), k=chance.choice([0, 1, 5, 40, 90]))
    return (start + rest)[: rig.capacity.cells - 1] or [0]


@pytest.mark.parametrize(
    ("memory", "failing_share"),
    [*((each, 0.2 if each == "checkpoint" else 0) for each in MEMORIES), ("attention", 0.2), ("window", 0.2)],
)
def test_every_request_ends_once_with_its_own_answer_and_no_cell_leaks(memory, failing_share):
    pauses = cached = drafted = restored = rollbacks = returns = 0
    for seed in range(60):
        chance = random.Random(seed)
        rig = random_rig(chance, memory)
        make_moves_fail(rig.runner, random.Random(seed), failing_share)
        cancelled = set()
        for _ in range(14):
            prompt = random_prompt(chance, rig)
            scored = chance.random() < 0.15
            stable_prefix = chance.choice([0, chance.randint(0, len(prompt))])
            rig.add(
                prompt,
                chance.choice([0, 1, 10, 70, 130]),
                prompt_logprobs=scored,
                stable_prefix=stable_prefix,
            )
            if chance.random() < 0.2:
                cancelled.add(victim := chance.choice(list(rig.replies)))
                rig.cancel(victim)
            for _ in range(chance.choice([0, 0, 0, 1, 5, 40])):
                if rig.scheduler.has_work:
                    assert rig.step().batches, seed
                    assert rig.scheduler.kv_cache.snapshots.used_bytes <= rig.policy.prompt_cache_bytes
        rig.finish()
        # An idle step makes the moves that the last endings left.
        rig.step()

        for sequence, reply in rig.replies.items():
            prompt = sequence.request.prompt
            expected = continuation(prompt, sequence.limit - len(prompt))
            if reply.finish == "cancelled":
                assert sequence in cancelled
                assert reply.tokens == expected[: len(reply.tokens)], seed
                continue
            assert (reply.finish, reply.tokens) == ("length", expected), seed
            if sequence.request.prompt_logprobs:
                likely = [mostly_cyclic(prompt[:at]) == prompt[at] for at in range(1, len(prompt))]
                assert [entry.logprob > -1 for entry in reply.prompt_logprobs] == likely, seed
        kv_cache = rig.scheduler.kv_cache
        assert (kv_cache.active_cells, kv_cache.used_cells) == (0, rig.runner.cells), seed
        restored += kv_cache.snapshots.used_bytes > 0
        assert kv_cache.make_room(rig.capacity.cells)
        rig.step()
        assert rig.runner.cells == 0, seed
        stats = rig.scheduler.stats
        pauses += stats.pauses
        cached += stats.cached_prompt_tokens
        drafted += stats.accepted_draft_tokens
        rollbacks += rig.runner.rollbacks
        returns += rig.runner.returns_to_checkpoint
    # The runs did reach the hard paths.
    assert min(pauses, cached, restored) > 10
    assert (drafted > 0) == (memory != "recurrent")
    assert (rollbacks > 0, returns > 0) == ("rollback" in memory, "checkpoint" in memory)
