"""Control flow, the address spaces, and cooperation among threads."""

import numpy as np
import pytest

from tests.emulator.support import cupy, kernel, to_device


def run(name, threads, shape, *arguments, dtype=np.int32):
    out = cupy.zeros(shape, dtype)
    kernel("threads", name)((1,), (threads,), (out, *arguments))
    return out.get()


def test_every_thread_of_a_three_dimensional_launch_runs(gpu):
    out = cupy.empty((24, 105), np.int32)
    kernel("threads", "coordinates")((2, 3, 4), (7, 5, 3), (out,))
    np.testing.assert_array_equal(out.get(), 1000 * np.arange(24)[:, None] + np.arange(105))


def test_lanes_that_loop_differently_meet_again(gpu):
    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    assert run("collatz", 64, 64).tolist() == [steps((thread ^ 1) + 1) for thread in range(64)]


def test_each_lane_takes_its_own_entry_of_a_jump_table(gpu):
    assert run("jump_table", 33, 33).tolist() == [10, 21, 32] * 11


def test_every_address_space_is_read_directly_and_through_a_generic_pointer(gpu):
    thread = np.arange(32)
    index = (thread * 3 % 8).astype(np.int32)
    table = np.array([(0, np.arange(8) + 50)], np.dtype([("pad", "i1"), ("values", "i4", 8)], align=True))
    out = cupy.empty((32, 6), np.int32)
    kernel("threads", "spaces")((1,), (32,), (table, to_device(index), out))
    direct = np.stack([index + 50, -10 * index, 100 * thread + index, 7 * index, index[index]], axis=1)
    np.testing.assert_array_equal(out.get(), np.column_stack([direct, direct[thread, thread % 5]]))


def test_shuffles_votes_and_reducing_barriers(gpu):
    t = np.arange(64)
    ballots = np.packbits(t % 3 == 0, bitorder="little").view(np.int32)
    expected = [
        np.where(t % 8 >= 3, t - 3, t),
        np.where(t % 16 < 13, t + 3, t),
        t // 8 * 8 + 5,
        ballots[t // 32],
        np.full(64, 22),
        np.full(64, 1),
        np.where(t >= 32, 1, 2),
        np.where(t % 32 < 16, t ^ 1, t ^ 2),
    ]
    np.testing.assert_array_equal(run("exchanges", 64, (64, 8)).T, expected)


def test_blocks_arrive_in_a_new_random_order_and_the_last_sees_all(emulator):
    counter, orders = cupy.zeros(1, np.uint32), []
    for _ in range(2):
        partial, arrivals, total = cupy.empty(20, np.int32), cupy.empty(20, np.int32), cupy.zeros(1, np.int32)
        kernel("threads", "last_block_sums")((20,), (64,), (counter, partial, arrivals, total))
        assert total.get() == sum(range(20))
        orders.append(arrivals.get().tolist())
    assert sorted(orders[0]) == list(range(20)) != orders[0] != orders[1]


def test_warps_run_in_random_order(emulator):
    order = run("warp_order", 512, 17)[1:].tolist()
    assert sorted(order) == list(range(16)) != order


def test_a_warp_may_share_bytes_after_syncwarp(gpu):
    assert run("neighbours", 32, 64, np.int32(1), dtype=np.uint8)[:32].tolist() == [t ^ 1 for t in range(32)]


def test_a_missing_syncwarp_is_reported(emulator):
    with emulator.expect_error("race: .* no __syncwarp"):
        run("neighbours", 32, 64, np.int32(0), dtype=np.uint8)


def test_fresh_memory_holds_nan(emulator):
    assert np.isnan(run("unwritten_shared", 32, 32, dtype=np.float32)).all()
    assert np.isnan(cupy.empty(5, np.float16).get()).all()


@pytest.mark.parametrize(
    ("name", "threads", "message"),
    [
        ("divergent_barrier", 16, "divergent barrier: only lanes"),
        ("divergent_barrier", 32, "divergent barrier: another warp"),
        ("divergent_shuffle", 16, "divergent collective: only lanes 0xffff"),
    ],
)
def test_divergence_is_reported(emulator, name, threads, message):
    with emulator.expect_error(message):
        run(name, 64, 64, np.int32(threads))


@pytest.mark.matrix
def test_an_endless_loop_is_reported(emulator):
    flag = to_device(np.ones(1, np.int32))
    with emulator.expect_error("loop forever"):
        kernel("threads", "spin")((1,), (1,), (flag,))
        cupy.cuda.Device().synchronize()
