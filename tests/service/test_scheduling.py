"""The small mechanisms under the request path: shared memory, channels, and the queues' fairness."""

import asyncio
import math
import socket
from functools import wraps

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import convserve
from convserve.service.engine.batcher import Batcher
from convserve.service.engine.inbox import Inbox
from convserve.service.front_end.admission import PixelBudget
from convserve.service.front_end.engine_connections import Slots
from convserve.service.front_end.fair_semaphore import FairSemaphore
from convserve.service.front_end.request import Request
from convserve.service.shared.channel import Channel
from convserve.service.shared.counters import SharedCounters
from convserve.service.shared.errors import Unavailable
from convserve.service.shared.messages import Cancel, Dropped, Run, RunTensors, unpack
from tests.models.runners import runner_of
from tests.service.servers import wait_until


def test_every_item_is_answered_but_a_cancelled_or_stray_one_does_not_run(tiny, library):
    tensor = np.random.default_rng(0).normal(size=(2, 3, 32, 32)).astype(np.float32)
    inbox, counters, faults, replies = Inbox(), SharedCounters(1, 1), [], {}
    runner = runner_of(convserve.load(tiny, device="cpu"))
    batcher = Batcher(runner, 0, inbox, 1, counters.model(0), counters.tables[1], faults.append)
    ours, theirs = socket.socketpair()
    channel, operation = Channel(ours), RunTensors({"input": ("<f4", (3, 32, 32))})
    runs = [
        Run(id, model_id, operation, 2, (0, tensor.nbytes), True, math.inf, False)
        for id, model_id in enumerate([0, 0, 7])
    ]
    for message in (*runs, Cancel(0)):
        channel.send(message)
    inbox.connect(theirs, memoryview(tensor.tobytes()))

    def all_answered():
        for message in channel.receive():
            replies.update(dict.fromkeys(message.ids, message))
        return len(replies) == 3

    wait_until(all_answered)
    batcher.close(), inbox.close(), channel.close()
    assert (replies[0], type(replies[2].result), faults) == (Dropped([0]), Unavailable, [])
    np.testing.assert_array_equal(
        unpack(replies[1].result)["logits"], library.run({"input": tensor})["logits"]
    )


@settings(max_examples=30, derandomize=True)
@given(st.lists(st.integers(-3, 200_000)))
def test_slots_never_overlap_and_all_come_back(steps):
    memory = memoryview(bytearray(2**19))
    slots, held = Slots(memory), []
    for number, size in enumerate(steps):
        data = bytes([number % 256]) * abs(size)
        if size % 3 == 0 and held:
            slots.free(*held.pop(size % len(held))[0])
        elif slot := slots.store([data[:5], data[5:]], len(data)):
            held.append((slot, data))
        assert all(memory[slice(*slot)].tobytes() == data for slot, data in held)
    for slot, _ in held:
        slots.free(*slot)
    assert slots.store([bytes(2**19 - 1)], 2**19 - 1) == (0, 2**19 - 1)


def test_a_sender_never_waits_for_a_reader_and_long_messages_keep_their_order():
    sender, reader = map(Channel, socket.socketpair())
    messages, received = [Dropped(bytes([size % 251]) * size) for size in (3, 2_000_000, 0, 70_000)], []
    for message in messages:
        sender.send(message)
    wait_until(lambda: received.extend(reader.receive()) or len(received) == len(messages))
    assert received == messages


def in_event_loop(test):
    return wraps(test)(lambda *arguments, **named: asyncio.run(test(*arguments, **named)))


async def settle():
    await asyncio.sleep(0.02)


@in_event_loop
async def test_waiting_requests_take_turns_and_every_other_turn_is_the_oldests():
    semaphore, requests, order = FairSemaphore(1), {name: Request() for name in "abc"}, []

    async def take(name):
        async with semaphore.turn(requests[name]):
            order.append(name)

    await semaphore.acquire(Request(), 1)
    turns = [asyncio.create_task(take(name)) for name in "aaaabbcc"]
    await settle()
    semaphore.release(1)
    await asyncio.gather(*turns)
    assert "".join(order) == "abacabac"


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 6)), max_size=12))
def test_a_semaphore_loses_no_turn_whenever_its_callers_are_cancelled(callers):
    async def scenario():
        semaphore, requests, inside = FairSemaphore(2), [Request() for _ in range(3)], set()

        async def take(request):
            async with semaphore.turn(request):
                inside.add(asyncio.current_task())
                try:
                    assert len(inside) <= 2
                    await asyncio.sleep(0)
                finally:
                    inside.remove(asyncio.current_task())

        tasks = {asyncio.create_task(take(requests[who])): cancel_at for who, cancel_at in callers}
        for step in range(6):
            for task, cancel_at in tasks.items():
                if cancel_at == step:
                    task.cancel()
            await asyncio.sleep(0)
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            assert not isinstance(outcome, Exception)
        async with asyncio.timeout(1), semaphore.turn(requests[0]), semaphore.turn(requests[1]):
            assert semaphore.backlog_seconds() == 0

    asyncio.run(scenario())


async def decode(budget, pixels, order):
    async with budget.reserve(pixels):
        order.append(pixels)


@in_event_loop
async def test_pixels_are_one_budget_which_a_dead_front_end_gives_back():
    counters, order = SharedCounters(2, 1), []
    async with PixelBudget(10, counters, 0).reserve(5):
        other = asyncio.create_task(decode(PixelBudget(10, counters, 1), 6, order))
        await settle()
        assert not order
        counters.release(0)
        await other
    assert order == [6]


@pytest.mark.parametrize("front_end", [0, 1])
@in_event_loop
async def test_a_large_image_is_not_overtaken_by_small_ones(front_end):
    counters, order = SharedCounters(2, 1), []
    budgets = [PixelBudget(10, counters, index) for index in (0, 1)]
    async with budgets[0].reserve(5):
        waiting = [asyncio.create_task(decode(budgets[0], 10, order))]
        await settle()
        waiting.append(asyncio.create_task(decode(budgets[front_end], 1, order)))
        await settle()
    await asyncio.gather(*waiting)
    assert order == [10, 1]


@in_event_loop
async def test_an_image_stops_waiting_for_pixels_when_its_request_ends():
    counters, order = SharedCounters(1, 1), []
    budget = PixelBudget(10, counters, 0)
    async with budget.reserve(6):
        first, second, third = (asyncio.create_task(decode(budget, pixels, order)) for pixels in (7, 8, 4))
        await settle()
        first.cancel(), second.cancel()
        await third
    assert order == [4]
    assert counters.reserved_pixels[0] == counters.waiting_for_pixels_since[0] == 0
