"""Limits on one timer behave as `asyncio.timeout` does."""

import asyncio
import random
from time import monotonic

import pytest

from tierwise.gateway.deadlines import Deadline, SharedTimer


async def wait_within(timer, limit_s, wait_s=600):
    with Deadline(timer, monotonic() + limit_s):
        await asyncio.sleep(wait_s)


def test_each_limit_falls_due_and_none_early_in_whatever_order_they_are_set():
    async def overrun(timer, start_s, limit_s):
        await asyncio.sleep(start_s)
        began = monotonic()
        with pytest.raises(TimeoutError):
            await wait_within(timer, limit_s)
        return monotonic() - began - limit_s, asyncio.current_task().cancelling()

    async def run():
        timer, rng = SharedTimer(), random.Random(0)
        await wait_within(timer, 600, 0)  # leaves the timer set for much later
        waits = [overrun(timer, rng.random() / 10, rng.random() / 10) for _ in range(200)]
        return await asyncio.gather(*waits), timer.kept

    results, kept = asyncio.run(run())
    assert all(late_s >= 0 and not cancelling for late_s, cancelling in results)
    assert not kept


def test_a_withdrawn_limit_interrupts_nothing():
    async def run():
        with Deadline(SharedTimer(), monotonic()):
            pass
        return await asyncio.sleep(0.05, "undisturbed")

    assert asyncio.run(run()) == "undisturbed"


def test_an_inner_limit_does_not_swallow_an_outer_one_that_falls_with_it():
    async def run():
        timer = SharedTimer()
        outer = Deadline(timer)
        with outer:
            asyncio.get_running_loop().call_soon(outer.interrupt, LookupError())
            with (inner := Deadline(timer)):
                asyncio.get_running_loop().call_soon(inner.interrupt, TimeoutError())
                await asyncio.sleep(600)

    with pytest.raises(LookupError):
        asyncio.run(run())


def test_a_cancellation_from_elsewhere_stays_one():
    async def run():
        waiting = asyncio.create_task(wait_within(SharedTimer(), 600))
        await asyncio.sleep(0)
        waiting.cancel()
        await asyncio.wait([waiting])
        return waiting.cancelled()

    assert asyncio.run(run())
