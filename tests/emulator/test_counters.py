"""The counters, on kernels whose answers can be worked out by hand."""

import numpy as np
import pytest

from tests.emulator.support import Gemm, cupy, kernel, to_device

LANE = np.arange(32)


def read(emulator, size, indices):
    """The launch, and its reads of shared and of global memory."""
    data, out = cupy.zeros((1024, size), np.uint8), cupy.empty((64, size), np.uint8)
    with emulator.counting() as launches:
        kernel("strides", f"read{size}")((1,), (32,), (data, to_device(indices.astype(np.int32)), out))
    (launch,) = launches
    loads = [site for site in launch.sites if site.opcode.startswith("ld")]
    assert [(site.space, site.bytes_per_thread) for site in loads[1:]] == [("shared", size), ("global", size)]
    return launch.read.bytes(data.data.ptr, data.nbytes), *loads[1:]


@pytest.mark.parametrize(
    ("size", "indices", "wavefronts", "ideal"),
    [
        (4, LANE, 1, 1),
        (4, LANE * 2, 2, 1),
        (4, LANE * 32, 32, 1),
        (4, LANE * 33, 1, 1),
        (4, LANE * 0, 1, 1),  # a broadcast
        (4, LANE % 2 * 32, 2, 1),  # two broadcasts from one bank
        (2, LANE, 1, 1),  # pairs share a word
        (2, LANE * 4, 2, 1),
        (8, LANE, 2, 2),
        (8, LANE * 2, 4, 2),
        (8, LANE % 16 + LANE // 16 * 64, 2, 2),  # the halves use the same banks, but in turn
        (16, LANE, 4, 4),
        (16, LANE * 8, 32, 4),
        (16, LANE * 9, 4, 4),
        (16, LANE % 8 * 4 + LANE // 8, 16, 4),  # even over the warp, but not within a quarter
        (16, np.where(LANE < 8, LANE, -1), 1, 1),
    ],
)
def test_shared_wavefronts(emulator, size, indices, wavefronts, ideal):
    _, site, _ = read(emulator, size, indices % 1024 - 1024 * (indices < 0))
    assert (site.requests, site.wavefronts, site.ideal_wavefronts) == (1, wavefronts, ideal)


@pytest.mark.parametrize(
    ("size", "indices", "sectors", "used"),
    [
        (4, LANE, 4, 128),
        (4, LANE + 1, 5, 128),
        (4, LANE * 8, 32, 128),
        (4, LANE * 0, 1, 4),
        (2, LANE * 2, 4, 64),
        (16, LANE[::-1], 16, 512),
        (16, LANE * 2, 32, 512),
        (16, np.where(LANE < 3, LANE, -1), 2, 48),
    ],
)
def test_global_sectors(emulator, size, indices, sectors, used):
    distinct_bytes, _, site = read(emulator, size, indices)
    assert (site.requests, site.sectors, site.bytes_used, distinct_bytes) == (1, sectors, used, used)


def counted(emulator, gemm):
    with emulator.counting() as launches:
        gemm.launch()
    (launch,) = launches
    return launch


def test_a_gemm_counts_padded_macs_and_each_byte_once(emulator, each_gpu):
    gemm = Gemm(m=100, n=128, k=256)
    launch = counted(emulator, gemm)
    assert (launch.name, launch.grid, launch.block) == ("gemm", (2, 2, 1), (128, 1, 1))
    assert launch.mma_macs == 128 * 128 * 256
    assert launch.read.bytes() == gemm.a.nbytes + gemm.b.nbytes
    assert launch.read.bytes(gemm.a.data.ptr, gemm.a.nbytes) == gemm.a.nbytes
    assert launch.read.bytes(gemm.b.data.ptr + 10, 7) == 7
    assert launch.read.bytes(gemm.c.data.ptr, gemm.c.nbytes) == 0
    assert launch.written.ranges.tolist() == [[gemm.c.data.ptr, gemm.c.data.ptr + gemm.c.nbytes]]


def test_a_gemms_sites_are_placed_in_and_out_of_its_main_loop(emulator):
    sites = counted(emulator, Gemm(m=64, n=64, k=256)).sites
    warps, steps = 4, 8

    def requests(opcode, in_main_loop):
        return sum(
            s.requests for s in sites if s.opcode.startswith(opcode) and s.in_main_loop == in_main_loop
        )

    assert (requests("cp.async", False), requests("cp.async", True)) == (
        warps * 4 * 2,
        warps * 4 * (steps - 2),
    )
    assert (requests("ldmatrix", False), requests("ldmatrix", True)) == (0, warps * 8 * steps)
    assert (requests("st.global", False), requests("st.global", True)) == (warps * 16, 0)
    assert not any(site.bank_conflicts for site in sites)
    # A copy reads 64 bytes of each row, and a store writes 16.
    assert {(s.space, s.bytes_used / s.bytes_fetched) for s in sites if s.sectors} == {
        ("global->shared", 1),
        ("global", 0.5),
    }


def test_a_loop_without_an_mma_is_not_a_main_loop(emulator):
    with emulator.counting() as launches:
        kernel("threads", "spin")((1,), (32,), (cupy.zeros(1, np.int32),))
    assert [(site.in_loop, site.in_main_loop) for site in launches[0].sites] == [(True, False)]


def test_lanes_that_took_a_path_at_the_end_of_the_code_rejoin_for_one_request(emulator):
    out = cupy.empty(32, np.int32)
    with emulator.counting() as launches:
        kernel("threads", "detour")((1,), (32,), (out,))
    assert out.get().tolist() == [1, 2] * 16
    assert [(site.requests, site.sectors, site.in_loop) for site in launches[0].sites] == [(1, 4, False)]


def test_ldmatrix_conflicts_four_ways_on_unswizzled_rows_of_64_bytes(emulator):
    sites = counted(emulator, Gemm(bug="NO_SWIZZLE")).sites
    ratios = {(s.opcode[:8], s.wavefronts / s.requests, s.ideal_wavefronts / s.requests) for s in sites}
    assert ratios == {("ldmatrix", 16, 4), ("cp.async", 4, 4), ("st.globa", 0, 0)}


def test_each_replay_of_a_graph_is_counted_and_nothing_outside_the_block(emulator):
    gemm = Gemm()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        gemm.launch()
        graph = stream.end_capture()
        graph.launch()
        with emulator.counting() as launches:
            graph.launch()
            graph.launch()
        graph.launch()
        stream.synchronize()
    assert [launch.name for launch in launches] == ["gemm", "gemm"]
