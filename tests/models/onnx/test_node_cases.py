import pytest

from convserve.models.formats.onnx.operators import CONVERTERS
from tests.models.onnx import node_cases
from tests.models.onnx.node_cases import BOTH_FAIL, HOST, OURS, REFUSED, WRONG

pytestmark = pytest.mark.matrix


@pytest.fixture(scope="module")
def cases():
    return node_cases.cases()


@pytest.fixture(scope="module")
def outcomes(cases):
    return node_cases.outcomes(cases, with_weights=True)


def names(cases):
    return {case.name for case in cases}


def test_whatever_onnxruntime_passes_on_tensors_passes(cases, outcomes):
    for found in (outcomes, node_cases.outcomes(cases, with_weights=False)):
        assert names(found[WRONG]) == names(found[REFUSED]) == set()
        assert len(found[OURS]) + len(found[HOST]) > 2 * len(found[BOTH_FAIL])


def test_every_operator_that_we_translate_passes_a_case_in_our_own_graph(outcomes):
    # These have no case that computes floats from floats, sample by sample. Other tests cover them.
    passed = set(map(node_cases.operator, outcomes[OURS]))
    assert set(CONVERTERS) - passed == {"If", "QuantizeLinear", "Shape", "Size", "Tile"}


def test_the_float_2d_cases_of_the_image_operators_stay_in_our_own_graph(outcomes):
    image_operators = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize"}
    left = [
        case
        for case in outcomes[HOST] + outcomes[BOTH_FAIL]
        if node_cases.operator(case) in image_operators
        and (image := case.data_sets[0][0][0]).ndim == 4
        and image.dtype.kind == "f"
    ]
    assert names(left) == {
        "test_maxpool_with_argmax_2d_precomputed_pads",
        "test_maxpool_with_argmax_2d_precomputed_strides",
        "test_resize_downsample_scales_cubic_align_corners",
        "test_resize_downsample_scales_linear_align_corners",
    }
