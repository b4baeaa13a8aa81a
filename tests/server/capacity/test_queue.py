"""The bounds on samples and bytes hold, and one tenant cannot use up another's room."""

import asyncio
import random
from contextlib import ExitStack, suppress

import pytest

from multigraft.core.request import Tenant
from multigraft.errors import InvalidRequestError, OverloadedError
from multigraft.server.capacity.queue import MemoryBound, SampleBound
from multigraft.server.capacity.turns import Pacer, Turns
from multigraft.server.client import Client

LIMIT = 100 << 20
A, B, C = (Client(tenant=Tenant(name), share=1 / 3) for name in "abc")


def flood(stack, bound, client, size):
    with suppress(OverloadedError):
        while True:
            stack.enter_context(bound.reserve(client)).resize(body=size)


def test_a_tenant_gets_its_share_of_samples_beside_one_that_holds_them_all():
    bound = SampleBound(30)
    with bound.hold(A, 30), bound.hold(B, 9), bound.hold(B), bound.hold(C, 31):
        for client in (A, B, C):
            with pytest.raises(OverloadedError, match="--max-num-queued-reqs is 30"):
                bound.check(client)
    with bound.hold(B, 29):
        bound.check(B)


@pytest.mark.parametrize("size", [1 << 16, 1 << 21])
def test_floods_take_most_of_the_memory_and_leave_each_tenant_some(size):
    bound = MemoryBound(LIMIT)
    with ExitStack() as stack:
        flood(stack, bound, A, size)
        assert bound.total > LIMIT * 2 / 3
        with bound.reserve(B) as other:
            other.resize(body=LIMIT // 6)
        flood(stack, bound, B, size)
        stack.enter_context(bound.reserve(C)).resize(body=LIMIT // 31)
        flood(stack, bound, C, size)
        assert LIMIT * 0.95 < bound.total <= LIMIT
    assert bound.total == 0


def test_no_order_of_requests_passes_the_limit():
    rng, bound = random.Random(0), MemoryBound(LIMIT)
    with ExitStack() as stack:
        held = [stack.enter_context(bound.reserve(client)) for client in (A, B, C) * 5]
        for _ in range(2000):
            with suppress(OverloadedError):
                rng.choice(held).resize(**{rng.choice("xy"): rng.randrange(LIMIT // 8)})
            assert bound.total == sum(each.total for each in held) <= LIMIT
    assert bound.total == 0


def test_what_can_never_fit_is_no_overload_and_names_its_largest_part():
    with MemoryBound(LIMIT).reserve(Client()) as reservation:
        reservation.resize(body=100)
        with pytest.raises(InvalidRequestError, match="for its outputs"):
            reservation.resize(outputs=LIMIT)
        assert reservation.total == 100


def test_turns_go_round_the_tenants():
    turns, order = Turns(), []

    async def work(tenant):
        async with turns.take(tenant):
            await asyncio.sleep(0)
            order.append(tenant)

    async def main():
        await asyncio.gather(*map(work, "aaaaabb"))

    asyncio.run(main())
    assert "".join(order) == "ababaaa"


def test_a_crowd_of_one_tenant_lets_another_go_early():
    pacer, order = Pacer(), []

    async def work(tenant):
        await pacer.wait(tenant)
        order.append(tenant)

    async def main():
        await asyncio.gather(*map(work, "a" * 500 + "b"))

    asyncio.run(main())
    assert order.index("b") < 20 and len(order) == 501
