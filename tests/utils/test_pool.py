import asyncio
import threading
from contextvars import copy_context

import pytest

from multigraft.errors import AdapterError, EngineClosedError
from multigraft.utils.deferred import arun, run, wait
from multigraft.utils.pool import WorkerPool
from multigraft.utils.tenant_threads import current_tenant, work_for


@pytest.fixture
def pool():
    yield (pool := WorkerPool("test", 2))
    pool.close()


def occupy(pool, key):
    """Start a task that runs until the returned event is set."""
    begun, released = threading.Event(), threading.Event()
    pool.submit(lambda: begun.set() or released.wait(60), key)
    assert begun.wait(60)
    return released


def test_callers_share_the_next_run_and_never_one_that_has_begun(pool):
    released, runs = occupy(pool, "a"), []
    futures = [pool.submit(lambda: runs.append(1) or len(runs), "a") for _ in range(50)]
    assert pool.submit(lambda: "other", "b").result(60) == "other"
    assert not runs
    released.set()
    assert {future.result(60) for future in futures} == {1}


def test_a_task_whose_callers_have_left_does_not_run(pool):
    released, runs = occupy(pool, "a"), []

    async def leave():
        task = asyncio.create_task(arun(wait(future := pool.submit(lambda: runs.append(1), "a"))))
        await asyncio.sleep(0.05)
        task.cancel()
        while not future.cancelled():
            await asyncio.sleep(0.01)

    asyncio.run(leave())
    for drive in (run, lambda deferred: asyncio.run(arun(deferred))):
        with pytest.raises(TimeoutError):
            drive(wait(pool.submit(lambda: runs.append(1), "a"), 0.01))
    released.set()
    assert pool.submit(lambda: len(runs), "a").result(60) == 0


def as_tenant(name, function, *arguments):
    return copy_context().run(lambda: current_tenant.set(name) and function(*arguments))


def test_tenants_take_turns():
    pool, order = WorkerPool("test", 1), []
    released = as_tenant("a", occupy, pool, None)
    futures = [
        as_tenant(name, pool.submit, lambda name=name: order.append(name))
        for name in "a" * 100 + "bbc"
    ]
    released.set()
    assert [future.result(60) for future in futures] == [None] * 103
    assert "".join(order) == "bcab" + "a" * 99
    pool.close()


def test_a_shared_run_comes_in_the_earliest_turn_of_its_callers():
    pool, order = WorkerPool("test", 1), []
    released = as_tenant("a", occupy, pool, None)
    futures = [
        as_tenant(name, pool.submit, lambda key=key: order.append(key), key)
        for name, key in ("a1", "a2", "a3", "b3")
    ]
    released.set()
    assert [future.result(60) for future in futures] == [None] * 4 and order == [*"312"]
    pool.close()


def test_a_tenant_whose_tasks_are_stuck_leaves_threads_for_others():
    pool = WorkerPool("test", 3, max_each=2)
    released = [as_tenant("a", occupy, pool, key) for key in "xy"]
    third = as_tenant("a", pool.submit, lambda: "third")
    assert as_tenant("b", pool.submit, lambda: "other").result(60) == "other"
    assert not third.done()
    released[0].set()
    assert third.result(60) == "third"
    released[1].set()
    pool.close()


@pytest.mark.parametrize(("size", "at_once"), [(100, 8), (20_000, 2), (2**20, 1)])
def test_a_tenants_requests_are_prepared_on_its_own_few_threads(size, at_once):
    released, begun = threading.Event(), threading.Semaphore(0)

    async def request(tenant, size, work):
        def prepare():
            work()
            yield from ()
            return current_tenant.get()

        work_for(tenant, size)
        return await arun(prepare())

    async def crowd():
        stuck = [
            request("a", size, lambda: begun.release() or released.wait(60)) for _ in range(50)
        ]
        flood = asyncio.gather(*stuck)
        for _ in range(at_once):
            assert await asyncio.to_thread(begun.acquire, timeout=60)
        assert await request("b", size, int) == "b"
        assert size == 100 or await request("a", 100, int) == "a"
        assert not begun.acquire(blocking=False)
        released.set()
        assert await flood == ["a"] * 50

    asyncio.run(crowd())


def test_each_caller_gets_its_own_error(pool):
    def fail():
        raise AdapterError("cut short")

    released = occupy(pool, "a")
    futures = [pool.submit(fail, "a") for _ in range(2)]
    released.set()
    first, second = (future.exception(60) for future in futures)
    assert first is not second and first.args == second.args == ("cut short",)


def test_closing_fails_the_callers_of_a_run_that_is_stuck(pool):
    begun, released = threading.Event(), threading.Event()
    future = pool.submit(lambda: begun.set() or released.wait(60))
    future.add_done_callback(lambda _: released.set())
    assert begun.wait(60)
    pool.close()
    assert isinstance(future.exception(0), EngineClosedError)


def test_closing_fails_the_callers_that_wait(pool):
    released = occupy(pool, "a")
    future = pool.submit(int, "a")
    future.add_done_callback(lambda _: released.set())
    pool.close()
    assert isinstance(future.exception(60), EngineClosedError)
    with pytest.raises(EngineClosedError):
        pool.submit(int)
