import asyncio
import threading
import time

import anyio

from fitserve.limits.offload import Lane, offload, stop_if_abandoned


def test_small_work_passes_large_and_one_that_leaves_loses_no_turn():
    async def scenario():
        lane, order = Lane(), []

        async def work(name, seconds):
            async with lane.turn(seconds):
                await asyncio.sleep(0)
                order.append(name)

        jobs = {"first": 9, "large": 5, "leaves": 0, "small": 0.001}
        tasks = [asyncio.create_task(work(*job)) for job in jobs.items()]
        await asyncio.sleep(0)
        tasks[2].cancel()
        await asyncio.wait(tasks)
        return order

    assert asyncio.run(scenario()) == ["first", "small", "large"]


def test_heavy_work_holds_up_no_light_work_and_ends_with_its_client():
    has_begun, ran_out = threading.Event(), []

    def heavy():
        has_begun.set()
        for _ in range(20_000):
            stop_if_abandoned()
            time.sleep(0.001)
        ran_out.append(True)

    async def scenario():
        async with anyio.create_task_group() as clients:
            for _ in range(50):
                clients.start_soon(offload, 2**30, heavy)
            await anyio.to_thread.run_sync(has_begun.wait)
            assert await offload(10_000, lambda: "light") == "light"
            clients.cancel_scope.cancel()

    asyncio.run(scenario())
    assert not ran_out
