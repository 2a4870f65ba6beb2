"""Fragment layouts against tensor-layouts, which derives from CuTe, so that a kernel and the emulator can't
share a misreading of the PTX manual."""

import numpy as np
import pytest

from tests.emulator.support import cupy, kernel, to_device

atoms = pytest.importorskip("tensor_layouts.atoms_nv")


def offsets(layout, values):
    return np.array([[layout(lane, value) for value in values] for lane in range(32)])


def fragments(matrix, layout):
    """CuTe's layouts index a matrix column by column."""
    return matrix.ravel("F")[offsets(layout, range(matrix.size // 32))]


@pytest.mark.parametrize("name", ["SM75_16x8x8_F32F16F16F32_TN", "SM80_16x8x16_F32F16F16F32_TN"])
def test_mma_takes_and_gives_cutes_fragments(gpu, name):
    if int(cupy.cuda.Device(gpu).compute_capability) < int(name[2:4]):
        pytest.skip("the card lacks this shape")
    atom, random = getattr(atoms, name), np.random.default_rng(0)
    m, n, k = atom.shape_mnk
    a, b, c = (random.integers(-99, 99, shape) for shape in [(m, k), (n, k), (m, n)])
    result = to_device(fragments(c, atom.c_layout).astype(np.float32))
    operands = [fragments(a, atom.a_layout), fragments(b, atom.b_layout)]
    arguments = (*(to_device(operand.astype(np.float16)) for operand in operands), result)
    kernel("fragments", f"m{m}n{n}k{k}")((1,), (32,), arguments)
    np.testing.assert_array_equal(result.get(), fragments(a @ b.T + c, atom.c_layout))


@pytest.mark.parametrize("name", ["SM75_8x8x16_S32S8S8S32_TN", "SM80_16x8x32_S32S8S8S32_TN"])
def test_integer_mma_takes_and_gives_cutes_fragments(gpu, name):
    """CuTe gives unsigned bytes the layouts of signed ones. The sums are beyond what a float holds exactly."""
    if int(cupy.cuda.Device(gpu).compute_capability) < int(name[2:4]):
        pytest.skip("the card lacks this shape")
    atom, random = getattr(atoms, name), np.random.default_rng(0)
    m, n, k = atom.shape_mnk
    a, b = random.integers(0, 256, (m, k), np.uint8), random.integers(-128, 128, (n, k), np.int8)
    c = random.integers(-(2**30), 2**30, (m, n), np.int32)
    result = to_device(fragments(c, atom.c_layout))
    arguments = to_device(fragments(a, atom.a_layout)), to_device(fragments(b, atom.b_layout)), result
    kernel("fragments", f"m{m}n{n}k{k}")((1,), (32,), arguments)
    np.testing.assert_array_equal(result.get(), fragments(a.astype(int) @ b.T + c, atom.c_layout))


def test_cvt_pack_saturates_and_orders_bytes_as_cutlass_relies_on(gpu):
    integers = np.random.default_rng(0).integers(-100, 400, 128, np.int32)
    integers[:2] = -(2**31), 2**31 - 1
    result = cupy.empty(128, np.uint8)
    kernel("fragments", "pack_bytes")((1,), (32,), (to_device(integers), result))
    np.testing.assert_array_equal(result.get(), integers.clip(0, 255))


@pytest.mark.parametrize(
    ("name", "matrices"),
    [(f"SM75_U32x{count}_LDSM_N", count) for count in (1, 2, 4)]
    + [(f"SM75_U16x{2 * count}_LDSM_T", count) for count in (1, 2, 4)],
)
def test_ldmatrix_gives_cutes_fragments(gpu, name, matrices):
    atom = getattr(atoms, name)
    # Each element holds its own offset, in the atom's unit of bits.
    rows = offsets(atom.src_layout_bits, range(0, 128, 16)).astype(np.uint16)
    result = cupy.empty((32, 8), np.uint16)
    kernel("fragments", name)((1,), (32,), (to_device(rows), result))
    expected = offsets(atom.dst_layout_bits, range(0, 32 * matrices, 16))
    np.testing.assert_array_equal(result.get()[:, : 2 * matrices], expected)
