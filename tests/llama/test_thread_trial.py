import random

import pytest

from fitserve.llama.thread_trial import ThreadTrial


def serve(seconds_with, steps=2000, rows=lambda step: 1):
    """One thread was calibrated where the planner guessed two. Returns the verdicts and the threads used."""
    verdicts, used, noise = [], [], random.Random(0)
    trial = ThreadTrial((1, 2), (2, 2), verdicts.append)
    for step in range(steps):
        used.append(trial.threads_for(rows(step)))
        trial.observe(rows(step), rows(step) * seconds_with[used[-1]] * noise.lognormvariate(0, 0.1))
    return verdicts, used


def test_a_wrong_count_is_overturned_within_one_reply():
    verdicts, used = serve({1: 0.043, 2: 0.027})
    assert verdicts == ["n_threads"]
    assert set(used[40:]) == {2}


@pytest.mark.parametrize("guessed_seconds", [0.027, 0.043])
def test_a_count_that_is_no_worse_stays_and_is_seldom_doubted(guessed_seconds):
    verdicts, used = serve({1: 0.027, 2: guessed_seconds})
    assert not verdicts
    assert used.count(2) < 60


def test_batches_do_not_speak_for_single_tokens():
    verdicts, used = serve({1: 0.043, 2: 0.027}, rows=lambda step: 2 + step % 3)
    assert not verdicts and set(used) == {2}
