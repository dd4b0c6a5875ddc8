import asyncio

from fleetwatch.util.aio import Batcher


async def waiting_at_a_lock(numbers):
    lock, batches = asyncio.Lock(), []

    async def invert(numbers):
        batches.append(list(numbers))
        return [1 / number for number in numbers]

    batcher = Batcher(invert, lock)
    async with lock:
        tasks = [asyncio.create_task(batcher.join(number)) for number in numbers]
        await asyncio.sleep(0)
    return tasks, batches


async def test_those_that_wait_go_together_and_each_gets_its_own_answer():
    tasks, batches = await waiting_at_a_lock([1, 2, 4])
    assert await asyncio.gather(*tasks) == [1, 0.5, 0.25]
    assert batches == [[1, 2, 4]]


async def test_an_error_reaches_only_the_one_that_caused_it():
    tasks, _ = await waiting_at_a_lock([1, 0, 4])
    first, second, third = await asyncio.gather(*tasks, return_exceptions=True)
    assert (first, type(second), third) == (1, ZeroDivisionError, 0.25)


async def test_a_cancelled_leader_strands_nobody():
    (leader, *others), _ = await waiting_at_a_lock([1, 2, 4])
    leader.cancel()
    assert await asyncio.gather(*others) == [0.5, 0.25]
