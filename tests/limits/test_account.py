import asyncio
import random

import pytest

from fitserve.core.errors import QueueFull, RequestTooLarge
from fitserve.limits.account import REQUEST_BYTES, Account

CAPACITY = 64 * 2**20


async def request(account, stages, turns=0):
    with account.reservation() as reservation:
        for place, size in enumerate(stages, 1):
            await (reservation.settle if place == len(stages) else reservation.grow)(size)
            assert account.reserved <= account.limit
            reservation.shrink(size // 3)
            for _ in range(turns):
                await asyncio.sleep(0)


def run(*requests):
    async def together():
        return await asyncio.wait_for(asyncio.gather(*requests, return_exceptions=True), 20)

    return asyncio.run(together())


def crowd(account, rng, most_share):
    for _ in range(150):
        total = account.limit * most_share * rng.choice([1, 0.3, 0.01, 0.001]) * rng.uniform(0.5, 1)
        parts = [rng.random() ** 3 for _ in range(rng.randint(1, 5))]
        yield request(account, [int(total * part / sum(parts)) + 1 for part in parts], rng.randint(0, 6))


@pytest.mark.parametrize("seed", range(10))
def test_requests_of_up_to_half_the_limit_all_wait_and_are_served(seed):
    account = Account(lambda: CAPACITY)
    assert set(run(*crowd(account, random.Random(seed), 0.49))) == {None}
    assert account.reserved == account.waiting == 0


@pytest.mark.parametrize("seed", range(10))
def test_larger_ones_and_hang_ups_never_deadlock(seed):
    account, rng = Account(lambda: CAPACITY), random.Random(seed)

    async def maybe_leaving(work):
        task = asyncio.create_task(work)
        for _ in range(rng.randint(1, 400)):
            await asyncio.sleep(0)
        if rng.random() < 0.2:
            task.cancel()
        await task

    outcomes = run(*map(maybe_leaving, crowd(account, rng, 0.99)))
    assert {type(each) for each in outcomes} <= {type(None), QueueFull, asyncio.CancelledError}
    assert outcomes.count(None) > 100
    assert account.reserved == account.waiting == 0


def test_what_can_never_fit_is_refused_without_a_wait():
    account = Account(lambda: CAPACITY)
    fits, too_large = run(request(account, [1, account.limit - 1], 5), request(account, [account.limit + 1]))
    assert fits is None
    assert isinstance(too_large, RequestTooLarge) and "the limit is 40 MiB" in str(too_large)


def test_a_steady_flow_of_small_requests_does_not_starve_a_large_one():
    account, is_served = Account(lambda: CAPACITY), asyncio.Event()

    async def small(turns):
        while not is_served.is_set():
            await request(account, [100, 2**20], turns)

    async def large():
        await request(account, [100, account.limit - 2**19], 3)
        is_served.set()

    assert run(small(5), small(7), small(11), large()) == [None] * 4


def test_one_that_waits_for_another_request_does_not_keep_it_waiting():
    account, has_ended = Account(lambda: CAPACITY), asyncio.Event()

    async def waits(size):
        with account.reservation() as reservation:
            await reservation.grow(size)
            with reservation.elsewhere():
                await has_ended.wait()

    async def awaited():
        await request(account, [100, account.limit // 4, 1])
        has_ended.set()

    assert run(waits(account.limit // 3), waits(account.limit // 3), awaited()) == [None] * 3


def test_waiting_requests_are_counted_too():
    account = Account(lambda: 12 * REQUEST_BYTES)
    outcomes = run(*(request(account, [1], 3) for _ in range(4)))
    assert [type(each) for each in outcomes] == [type(None)] * 3 + [QueueFull]


def test_a_large_request_that_waits_for_a_long_stream_lets_chats_go_on():
    account, chats_ended = Account(lambda: CAPACITY), asyncio.Event()

    async def stream():
        with account.reservation() as reservation:
            await reservation.settle(account.limit // 2)
            await chats_ended.wait()

    async def chats():
        for _ in range(300):
            await request(account, [100, 2**16], 1)
        chats_ended.set()

    assert run(stream(), request(account, [100, account.limit * 3 // 4]), chats()) == [None] * 3


def test_requests_that_wait_for_one_model_leave_room_for_those_of_another():
    account, has_loaded = Account(lambda: CAPACITY), asyncio.Event()

    async def waits_for_a_load():
        with account.reservation() as reservation:
            await reservation.grow(2**20)
            with reservation.elsewhere():
                await has_loaded.wait()

    async def served():
        await request(account, [2**20, 1])
        has_loaded.set()

    assert run(*(waits_for_a_load() for _ in range(12)), served()) == [None] * 13


def test_a_wait_that_ends_at_once_is_no_deadlock():
    account = Account(lambda: CAPACITY)

    async def passes_a_free_lock():
        with account.reservation() as reservation:
            await reservation.grow(account.limit // 3)
            for _ in range(5):
                with reservation.elsewhere():
                    await asyncio.sleep(0)

    assert run(passes_a_free_lock(), request(account, [100, account.limit * 3 // 4])) == [None] * 2
