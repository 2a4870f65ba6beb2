"""The scheduler and the shared memory, with no protocol in front of them."""

import asyncio
import math
import socket
import threading
from time import monotonic

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convserve.models.images.decoding import ImageError
from convserve.models.tasks.classification import ClassOptions
from convserve.service.engine.batcher import Batcher
from convserve.service.engine.inbox import Inbox
from convserve.service.front_end.slots import Slots
from convserve.service.scheduling.limits import PixelBudget
from convserve.service.scheduling.photos import PhotoJob, Upload
from convserve.service.shared.channel import Channel
from convserve.service.shared.counters import SharedCounters
from convserve.service.shared.errors import UnknownModel
from convserve.service.shared.messages import Answer, tensor_payload, unpack
from tests.models.runners import runner_of
from tests.service.servers import PATIENCE, Gate, ServerThread, png, wait_until

TENSOR = np.random.default_rng(0).normal(size=(2, 3, 32, 32)).astype(np.float32)


def test_a_protocol_needs_only_to_unpack_its_files(tiny, library):
    def find_files(files, limit):
        return [Upload(f"file {index}", file) for index, file in enumerate(files)]

    async def complete(registry, name, files):
        with registry.get(name) as served:
            job = PhotoJob(served, find_files, served.model.task.check_options(ClassOptions(top_k=3)))
            return await served.complete(job, files)

    with ServerThread(tiny) as server:

        def ask(name, files):
            work = complete(server.server.front_ends[0].part.registry, name, files)
            return asyncio.run_coroutine_threadsafe(work, server.served()._loop).result(PATIENCE)

        with pytest.raises(UnknownModel):
            ask("other", [png()])
        with pytest.raises(ImageError, match=r"^file 1: "):
            ask("tiny", [png(), b"junk"])
        results = ask("tiny", [png(1), png(2)])

    for result, expected in zip(results, library.predict([png(1), png(2)], 3), strict=True):
        scores = {prediction.index: prediction.score for prediction in result.predictions}
        assert scores == pytest.approx({entry.index: entry.score for entry in expected}, abs=1e-5)


@pytest.fixture
def inbox(library):
    """An engine's inbox for one front end, with the library's model as number 0."""
    inbox, faults = Inbox(SharedCounters(1, 1).slots), []
    batcher = Batcher(
        runner_of(library), 0, inbox, threading.Lock(), lambda _: None, lambda *_: None, faults.append
    )
    yield inbox
    batcher.close()
    inbox.close()
    assert not faults


def connect(inbox):
    ours, theirs = socket.socketpair()
    inbox.connect(0, theirs)
    return Channel(ours)


def send(link, number, deadline=math.inf, model=0):
    payload = tensor_payload({"input": TENSOR})
    link.send(
        (model, b"".join(payload.parts), number, payload.key, payload.rows, payload.detail, deadline, True)
    )


def test_every_item_is_answered_but_a_late_or_stray_one_does_not_run(inbox, library):
    link, contents = connect(inbox), {}
    send(link, 0, deadline=monotonic())
    send(link, 1)
    send(link, 2, model=7)

    def answered():
        for answer in (Answer(*message) for message in link.receive()):
            contents.update(dict.fromkeys(answer.numbers, answer.content))
        return len(contents) == 3

    wait_until(answered)
    assert contents[0] is contents[2] is None
    np.testing.assert_array_equal(unpack(contents[1])["logits"], library.run({"input": TENSOR})["logits"])


def test_a_dead_front_ends_slots_stay_taken_while_its_items_run(inbox, library, monkeypatch):
    monkeypatch.setattr(
        runner_of(library).backend, "run", runner_of(library).backend.run
    )  # so that the gate is removed again
    gate, dead = Gate(runner_of(library).backend, "run"), connect(inbox)
    send(dead, 0)
    wait_until(lambda: gate.calls)
    send(dead, 1)
    replacement = connect(inbox)
    assert inbox.reads_old_slots(0)
    gate.open()
    wait_until(lambda: not inbox.reads_old_slots(0))
    send(replacement, 5)
    assert [Answer(*message).numbers for message in wait_until(replacement.receive)] == [[5]]
    assert len(gate.calls) == 2


@settings(max_examples=30, derandomize=True)
@given(st.lists(st.integers(-3, 200_000)))
def test_slots_never_overlap_and_all_come_back(steps):
    slots, held = Slots(memoryview(bytes(2**19))), []
    assert slots.take(1) is None
    slots.open()
    for size in steps:
        if size % 3 == 0 and held:
            slots.free(*held.pop(size % len(held)))
        elif (start := slots.take(size := abs(size))) is not None:
            assert start + size <= 2**19
            assert all(start + size <= other or other + length <= start for other, length in held)
            held.append((start, size))
    for slot in held:
        slots.free(*slot)
    assert slots.take(2**19 - 1) == 0


def test_a_sender_never_waits_for_a_reader_and_long_messages_keep_their_order():
    sender, reader = map(Channel, socket.socketpair())
    messages, received = [bytes([size % 251]) * size for size in (3, 2_000_000, 0, 70_000)], []
    for message in messages:
        sender.send(message)
    wait_until(lambda: received.extend(reader.receive()) or len(received) == len(messages))
    assert received == messages


def test_pixels_are_one_budget_which_a_dead_front_end_gives_back():
    board, entered = SharedCounters(2, 1), threading.Event()

    def decode():
        with PixelBudget(10, board, 1).hold(6):
            entered.set()

    with PixelBudget(10, board, 0).hold(5):
        threading.Thread(target=decode, daemon=True).start()
        wait_until(lambda: board.wants_pixels_since[1])
        assert not entered.is_set()
        board.release(0)
        assert entered.wait(PATIENCE)
