"""A correct pipelined GEMM passes, and each bug planted in it is caught."""

import numpy as np
import pytest

from tests.emulator.support import Gemm, cupy


def test_a_correct_gemm_matches_numpy(each_gpu):
    gemm = Gemm()
    assert gemm.is_right(gemm.run())


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("NO_BARRIER", r"race: .* no barrier"),
        ("REUSES_EARLY", r"race: .* no barrier"),
        ("WAITS_FOR_TOO_FEW", r"race: .* no barrier"),
        ("READS_PAST_A", r"out of bounds: .* of a global allocation of 51200 .*cp\.async"),
        ("WRITES_PAST_C", r"out of bounds: .* of a global allocation of 25600 .*st\.global"),
    ],
)
def test_a_bug_is_reported_with_its_cause(emulator, bug, message):
    with emulator.expect_error(message):
        Gemm(bug=bug).run()


def test_a_copy_that_is_never_waited_for_reads_as_nan(emulator):
    gemm = Gemm(k=32, bug="WAITS_FOR_TOO_FEW")
    assert np.isnan(gemm.run()).all()


def test_swapped_asm_operands_give_wrong_numbers(gpu):
    gemm = Gemm(bug="SWAPS_OPERANDS")
    result = gemm.run()
    assert np.isfinite(result).all()
    assert not gemm.is_right(result)


def test_an_argument_of_the_wrong_size_is_reported(emulator):
    gemm = Gemm()
    gemm.problem = np.zeros(1, np.dtype("u8,u8,u8,i4,i4,i4"))  # lacks the structure's padding
    with emulator.expect_error(r"arguments of \[36\] bytes for parameters of \[40\]"):
        gemm.launch()


def test_too_little_shared_memory_is_reported(emulator):
    with emulator.expect_error("out of bounds: .* of 16384 bytes of shared memory"):
        gemm = Gemm()
        gemm.launch(shared_bytes=16384)
        gemm.c.get()


def test_a_misaligned_matrix_is_reported(emulator):
    gemm = Gemm(m=64)
    gemm.problem["a"] += 8
    with emulator.expect_error("misaligned: .* 16 bytes"):
        gemm.run()


def test_a_freed_matrix_is_reported(emulator):
    gemm = Gemm()
    del gemm.b
    with emulator.expect_error("not allocated"):
        gemm.run()


def test_another_devices_matrix_is_reported(emulator):
    gemm = Gemm()
    with cupy.cuda.Device(1), emulator.expect_error("the memory of device 0"):
        gemm.launch()
        cupy.cuda.Device(1).synchronize()
