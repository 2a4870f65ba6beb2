import pytest

from convserve.models.formats.onnx.operators import CONVERTERS
from tests.models.onnx import node_cases


@pytest.fixture(scope="module")
def outcomes():
    """Making it fails if any case is answered wrongly."""
    return node_cases.outcomes()


def test_every_case_passes_or_is_refused_for_a_documented_reason(outcomes):
    assert set(outcomes) <= {"passed", *node_cases.REASONS}


def test_every_operator_passes_a_case(outcomes):
    # These have no case that computes floats from floats, sample by sample. Other tests cover them.
    passed = set(map(node_cases.operator, outcomes["passed"]))
    assert set(CONVERTERS) - passed == {"If", "QuantizeLinear", "Shape", "Size", "Tile"}


def test_the_float_2d_cases_of_the_image_operators_all_pass(outcomes):
    image_operators = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize"}
    excused = ("passed", "not float", "3-D")
    refused = {
        case.name
        for outcome, cases in outcomes.items()
        for case in cases
        if outcome not in excused and node_cases.operator(case) in image_operators
    }
    assert refused == {
        "test_maxpool_with_argmax_2d_precomputed_pads",
        "test_maxpool_with_argmax_2d_precomputed_strides",
        "test_resize_downsample_scales_cubic_align_corners",
        "test_resize_downsample_scales_linear_align_corners",
    }
