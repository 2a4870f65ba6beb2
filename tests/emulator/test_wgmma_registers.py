"""Single wgmmas, written in PTX: every shape against CuTe's layout, and what may be done to their registers."""

from pathlib import Path

import numpy as np
import pytest

from tests.emulator.support import cupy, launch_ptx, to_device

atoms = pytest.importorskip("tensor_layouts.atoms_nv")
pytestmark = pytest.mark.usefixtures("hopper")

TEMPLATE = (Path(__file__).parent / "kernels" / "wgmma.ptx").read_text()
FENCE, COMMIT = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"
FINISH = f"{COMMIT} wgmma.wait_group.sync.aligned 0;"
SWIZZLED_ROWS = 1 << 62 | 1024 // 16 << 32  # of 128 bytes
ROWS = np.random.default_rng(0).integers(-9, 10, (384, 64))  # the 64 of A, then those of B


def wgmma(n=8, sums="d", a="a", scale_d="1"):
    registers = ", ".join(f"{sums}{index}" for index in range(n // 2))
    options = "1, 1, 0, 0" if a == "a" else "1, 1, 0"
    return (
        f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.f16.f16 {{{registers}}}, {a}, b, {scale_d}, {options};"
    )


def renamed(to, source):
    return "".join(f"mov.f32 {to}{index}, {source}{index};" for index in range(4))


def run(*instructions, n=8):
    """Each thread's accumulators afterwards."""
    lines = [f"add.u64 a, start, {SWIZZLED_ROWS};", f"add.u64 b, a, {64 * 128 // 16};"]
    lines += [f"mov.f32 d{index}, 0f3F800000;" for index in range(128)]
    lines += [*instructions, *(f"st.global.f32 [address+{4 * index}], d{index};" for index in range(n // 2))]
    rows = np.arange(len(ROWS))[:, None]
    image = ROWS[rows, np.arange(64) ^ rows % 8 * 8].astype(np.float16)
    results, ptx = cupy.empty((128, 128), np.float32), TEMPLATE.replace("INSTRUCTIONS", "\n".join(lines))
    launch_ptx(ptx, "wgmma", 128, (to_device(image), results), image.nbytes)
    return results.get()[:, : n // 2]


def product(n=8):
    """In CuTe's layout, which indexes a matrix column by column."""
    layout = atoms.gmma_c_layout(n)
    offsets = np.add.outer([layout(t, 0) for t in range(128)], [layout(0, value) for value in range(n // 2)])
    return (ROWS[:64, :16] @ ROWS[64 : 64 + n, :16].T).ravel("F")[offsets]


def test_every_shape_gives_cutes_fragments():
    for n in range(8, 257, 8):
        np.testing.assert_array_equal(run(FENCE, wgmma(n), FINISH, n=n), product(n) + 1, f"n{n}")


def test_a_false_scale_d_discards_the_accumulators():
    np.testing.assert_array_equal(run(FENCE, wgmma(scale_d="never"), wgmma(), FINISH), 2 * product())


def test_moves_only_rename_accumulators():
    result = run(FENCE, wgmma(), renamed("copy", "d"), wgmma(sums="copy"), renamed("d", "copy"), FINISH)
    np.testing.assert_array_equal(result, 2 * product() + 1)


A = "{e0, e1, e2, e3}"
MISUSES = {
    "read": ([FENCE, wgmma(), COMMIT, "add.f32 copy0, d3, d3;"], "read before the wait"),
    "read of a copy": ([FENCE, wgmma(), renamed("copy", "d"), "neg.f32 d9, copy1;"], "read before .* `neg"),
    "write": ([FENCE, wgmma(), COMMIT, "mov.f32 d2, 0f00000000;"], "written before the wait"),
    "write by a copy": ([FENCE, wgmma(), COMMIT, "mov.f32 d2, d9;"], "written before the wait"),
    "write to A": ([FENCE, wgmma(a=A), COMMIT, "mov.b32 e1, 0;"], "written before the wait"),
    "sums as A": ([FENCE, wgmma(), FENCE, wgmma(sums="copy", a="{d0, d1, d2, d3}")], "before the wait"),
    "wait without commit": ([FENCE, wgmma(), "wgmma.wait_group.sync.aligned 0;"], "read before the wait"),
    "wait for too few": (
        [FENCE, wgmma(), COMMIT, "wgmma.wait_group.sync.aligned 1;"],
        "read before the wait",
    ),
    "unfenced read": ([FENCE, wgmma(), FINISH, "neg.f32 d9, d0;", wgmma()], "no wgmma.fence"),
    "unfenced write to A": ([FENCE, "mov.b32 e2, 0;", wgmma(a=A)], "no wgmma.fence"),
    "unfenced write of a copy": (
        [renamed("copy", "d"), FENCE, "mov.f32 copy1, 0f00000000;", renamed("d", "copy"), wgmma()],
        "no wgmma.fence",
    ),
    "unfenced change of shape": (
        [FENCE, wgmma(), wgmma(16)],
        "no wgmma.fence since a wgmma of another shape",
    ),
    "store to a matrix": ([FENCE, wgmma(), FINISH, "st.shared.b32 [base], word;"], "a wgmma may read"),
    "store with no proxy fence": (
        ["st.shared.b32 [base], word;", "bar.sync 0;", FENCE, wgmma()],
        "no fence.proxy.async",
    ),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_a_misuse_is_reported(emulator, misuse):
    instructions, message = MISUSES[misuse]
    with emulator.expect_error(message):
        run(*instructions)
