"""wgmma and tensor copies against the PTX that Triton emits for sm_90a, which is known to be right on an H100, so
that a kernel and the emulator can't share a misreading of descriptors, swizzles, fences or the order of axes."""

import re

import numpy as np
import pytest

from tests.emulator.support import cupy, encode_tensor_map, launch_ptx, to_device

# Earlier versions leave out the fence.proxy.async between cp.async and wgmma, which the emulator reports.
triton = pytest.importorskip("triton", minversion="3.8")
gluon = pytest.importorskip("triton.experimental.gluon")
sm90 = pytest.importorskip("triton.experimental.gluon.language.nvidia.hopper")
tl, gl = triton.language, gluon.language
pytestmark = [pytest.mark.oracle, pytest.mark.usefixtures("hopper")]

GEMM_TYPES = {"a": "*fp16", "b": "*fp16", "c": "*fp32", "k": "i32"}
NO_SCRATCH = np.uint64(0), np.uint64(0)
STEPS = 7  # goes round the longest ring more than once


@triton.jit
def gemm(a, b, c, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, A: tl.constexpr, B: tl.constexpr):
    """`A` and `B` name the dimension along which each matrix is contiguous."""
    rows, columns, depth = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    sums = tl.zeros((M, N), tl.float32)
    for start in range(0, k, K):
        along, down = start + depth[None, :], start + depth[:, None]
        left = tl.load(a + (along * M + rows if A == "M" else rows * k + along))
        right = tl.load(b + (down * N + columns if B == "N" else columns * k + down))
        if A == "registers":  # where Triton keeps an operand that it has computed
            left = tl.abs(left)
        sums = tl.dot(left, right, sums)
    tl.store(c + rows * N + columns, sums)


@triton.jit
def integer_gemm(a, b, c, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, columns, depth = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    sums = tl.zeros((M, N), tl.int32)
    for start in range(0, k, K):
        left = tl.load(a + rows * k + start + depth[None, :])
        sums = tl.dot(left, tl.load(b + columns * k + start + depth[:, None]), sums, out_dtype=tl.int32)
    tl.store(c + rows * N + columns, sums)


@gluon.jit
def product(a, b, c, k, A: gl.constexpr, B: gl.constexpr):
    """Of 64 x 64 matrices, in Triton's lower-level dialect, where a program chooses its layouts."""
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    rows = gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
    left = gl.allocate_shared_memory(gl.float16, [64, 64], A, gl.load(a + rows * k + columns))
    right = gl.allocate_shared_memory(gl.float16, [64, 64], B, gl.load(b + columns * k + rows))
    sm90.fence_async_shared()
    sums = sm90.warpgroup_mma(left, right, gl.zeros((64, 64), gl.float32, layout))
    gl.store(c + rows * 64 + columns, sums)


@gluon.jit
def tap(images, c, CHANNELS: gl.constexpr):
    """Stores tap (2, 1) of 32 windows, from the one whose corner is at line 1 and column -1 of image 0."""
    tile = gl.allocate_shared_memory(gl.float16, [32, CHANNELS], images.layout)
    landed = gl.allocate_shared_memory(gl.int64, [1], sm90.mbarrier.MBarrierLayout())
    sm90.mbarrier.init(landed, count=1)
    sm90.mbarrier.expect(landed, 32 * CHANNELS * 2)
    sm90.tma.async_load_im2col(images, [0, 1, -1, 0], [2, 1], landed, tile)
    sm90.mbarrier.wait(landed, phase=0)
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0])
    rows = gl.arange(0, 32, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, CHANNELS, gl.SliceLayout(0, layout))[None, :]
    gl.store(c + rows * CHANNELS + columns, tile.load(layout))


def shared_layout(swizzle, transposed):
    if swizzle:
        return gl.NVMMASharedLayout(swizzle, 16, transposed=transposed)
    # What each bit of an element's offset adds to its row and column: 8 x 8 blocks, row by row.
    bits = [
        [0, 1],
        [0, 2],
        [0, 4],
        [1, 0],
        [2, 0],
        [4, 0],
        [0, 8],
        [0, 16],
        [0, 32],
        [8, 0],
        [16, 0],
        [32, 0],
    ]
    return gl.SharedLinearLayout([bit[::-1] if transposed else bit for bit in bits])


def compiled(function, constants, warps=4, stages=1, types=GEMM_TYPES):
    """A function's PTX, and how much shared memory it needs."""
    aligned = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(types) if name in GEMM_TYPES}
    types = types | dict.fromkeys(constants, "constexpr")
    source = gluon._runtime.GluonASTSource if function.is_gluon() else triton.compiler.ASTSource
    kernel = triton.compile(
        source(function, types, constants, aligned),
        triton.backends.compiler.GPUTarget("cuda", 90, 32),
        {"num_warps": warps, "num_stages": stages},
    )
    # Triton declares 16, and counts on dynamic shared memory starting at 1024 in a kernel with no other.
    return kernel.asm["ptx"].replace(".shared .align 16", ".shared .align 1024"), kernel.metadata.shared


def check(ptx, shared_bytes, m, n, k, a_form="K", b_form="K"):
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((rows, k)).astype(np.float16) for rows in (m, n))
    c = cupy.empty((m, n), np.float32)
    operands = to_device(a.T if a_form == "M" else a), to_device(b.T if b_form == "N" else b)
    name, threads = re.search(r"(?s)\.entry (\w+).*?\.reqntid (\d+)", ptx).groups()
    launch_ptx(ptx, name, int(threads), (*operands, c, np.int32(k), *NO_SCRATCH), shared_bytes)
    a, b = (abs(a) if a_form == "registers" else a).astype(np.float64), b.astype(np.float64)
    # The most that k additions can lose, even if each truncates.
    np.testing.assert_array_less(abs(c.get() - a @ b.T), k * 2.0**-23 * (abs(a) @ abs(b.T)))


def forms(ptx):
    """What the wgmmas are: the swizzles in the descriptors' constants, and the forms of A and B."""
    constants = re.findall(r"(?:or|add)\.[bs]64\s.*, (-?\d{10,});", ptx)
    operands = re.findall(r"wgmma\.mma_async.*?\}, (.).*, (\d), (\d);", ptx)
    return {[0, 128, 64, 32][int(constant) >> 62] for constant in constants}, {
        ("registers" if first == "{" else "KM"[int(a)], "KN"[int(b)]) for first, a, b in operands
    }


@pytest.mark.parametrize(
    ("m", "n", "k", "a", "b", "warps", "stages", "swizzle"),
    [
        (128, 128, 64, "K", "K", 8, 3, 128),
        (256, 64, 128, "K", "K", 8, 2, 128),
        (128, 64, 32, "K", "K", 8, 4, 64),
        (64, 32, 16, "K", "K", 4, 1, 32),
        (128, 256, 64, "M", "N", 8, 3, 128),
        (64, 32, 32, "K", "N", 4, 1, 64),
        (64, 16, 16, "K", "N", 4, 3, 32),
        (64, 64, 64, "registers", "K", 4, 3, 128),
    ],
)
def test_tritons_gemm_matches_numpy(m, n, k, a, b, warps, stages, swizzle):
    ptx, shared_bytes = compiled(gemm, {"M": m, "N": n, "K": k, "A": a, "B": b}, warps, stages)
    assert forms(ptx) == ({swizzle}, {(a, b)})
    assert ("cp.async" in ptx) == (stages > 1)
    check(ptx, shared_bytes, m, n, STEPS * k, a, b)


@pytest.mark.parametrize("left", ["s8", "u8"])
@pytest.mark.parametrize(("m", "n", "k", "warps"), [(128, 128, 128, 8), (64, 256, 64, 4), (64, 32, 32, 4)])
def test_tritons_integer_gemm_equals_numpy(m, n, k, warps, left):
    """Triton multiplies only signed bytes. Unsigned ones lie in the same places, so only the opcode changes."""
    types = {"a": "*i8", "b": "*i8", "c": "*i32", "k": "i32"}
    ptx, shared_bytes = compiled(integer_gemm, {"M": m, "N": n, "K": k}, warps, 3, types)
    assert re.search(r"wgmma\S*k32\.s32\.s8\.s8", ptx)
    random = np.random.default_rng(0)
    a, b = (random.integers(-128, 128, (rows, STEPS * k), np.int8) for rows in (m, n))
    a, c = a.view(np.uint8) if left == "u8" else a, cupy.empty((m, n), np.int32)
    arguments = to_device(a), to_device(b), c, np.int32(STEPS * k), *NO_SCRATCH
    launch_ptx(ptx.replace(".s8.s8", f".{left}.s8"), "integer_gemm", 32 * warps, arguments, shared_bytes)
    np.testing.assert_array_equal(c.get(), a.astype(int) @ b.T)


@pytest.mark.parametrize("k_major", [True, False])
@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_each_of_tritons_layouts_matches_numpy(swizzle, k_major):
    ptx, shared_bytes = compiled(
        product, {"A": shared_layout(swizzle, not k_major), "B": shared_layout(swizzle, k_major)}
    )
    assert forms(ptx) == ({swizzle}, {("K", "K") if k_major else ("M", "N")})
    check(ptx, shared_bytes, 64, 64, 64)


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        ("fence.proxy.async.shared::cta;", "no fence.proxy.async"),
        ("wgmma.fence.sync.aligned;", "no wgmma.fence"),
        ("wgmma.wait_group.sync.aligned 1;", "a wgmma may read"),
        ("wgmma.wait_group.sync.aligned 0;", "read before the wait"),
    ],
)
def test_tritons_pipeline_needs_each_of_its_fences_and_waits(emulator, instruction, message):
    ptx, shared_bytes = compiled(gemm, {"M": 128, "N": 128, "K": 64, "A": "K", "B": "K"}, 8, 3)
    with emulator.expect_error(message):
        check(ptx.replace(instruction, ""), shared_bytes, 128, 128, STEPS * 64)


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_tritons_im2col_copy_gives_a_convolutions_windows(swizzle):
    """Of a 3 x 3 filter with a padding of 1, and a stride of 2 down and 1 across."""
    channels = swizzle // 2
    descriptor = f"tensordesc_im2col<fp16[32,{channels}],input_rank=4,{gl.NVMMASharedLayout(swizzle, 16)!r}>"
    ptx, shared_bytes = compiled(tap, {"CHANNELS": channels}, types={"images": descriptor, "c": "*fp16"})
    x = np.random.default_rng(0).standard_normal((3, 5, 7, channels)).astype(np.float16)
    images, c = to_device(x), cupy.empty((32, channels), np.float16)
    corners, steps = ((-1, -1), (-1, -1)), (1, 1, 2, 1)
    _, tensor_map = encode_tensor_map(images.data.ptr, x.shape[::-1], (channels, 32), corners, steps, swizzle)
    layout = *np.int32(x.shape), *np.int64(x.strides) // 2
    launch_ptx(ptx, "tap", 128, (tensor_map, *layout, c, *NO_SCRATCH), shared_bytes)
    taps = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])[:, 2::2, 1:-1].reshape(-1, channels)
    np.testing.assert_array_equal(c.get(), taps[7 : 7 + 32])
