"""What a model's last layers tell about its task is still seen when a quantiser has put roundings between them."""

import numpy as np
import pytest
from onnxruntime.quantization import QuantFormat, QuantType

import convserve
from convserve.models.formats.readers import read_checkpoint
from tests.models.onnx.files import normal, original_outputs
from tests.models.onnx.quantized_files import quantize_static, weight
from tests.models.runners import classify, runner_of
from tests.models.tasks.tiny import ULTRALYTICS, painted, save

PHOTO = painted((32, 32), red=(0, 0, 32, 8), green=(0, 8, 20, 32))
TENSOR = np.float32([PHOTO]).transpose(0, 3, 1, 2) / 255
BODY = "c = Conv(x, w) r = Relu(c) g = GlobalAveragePool(r) p = Flatten(g) f = Gemm <transB = 1> (p, head)"
WEIGHTS = {"w": weight(8, 3, 3, 3), "head": 4 * normal(4, 8), "axis": [1]}
ENDINGS = {
    "softmax": "y = Softmax(f)",
    "sigmoid": "y = Sigmoid(f)",
    "softmax spelled out": "e = Exp(f) s = ReduceSum(e, axis) y = Div(e, s)",
    "mean of two softmaxes": "a = Softmax(f) n = Add(f, f) b = Softmax(n) y = Mean(a, b)",
}


def quantized(folder, body, form=QuantFormat.QDQ):
    path = save(folder, body, {"mean": 0, "std": 1}, **WEIGHTS)
    options = {"quant_format": form, "activation_type": QuantType.QUInt8, "reduce_range": True}
    return quantize_static(path, [TENSOR[0], 1 - TENSOR[0]], **options)


@pytest.mark.parametrize("form", list(QuantFormat))
@pytest.mark.parametrize("ending", ENDINGS)
def test_rounded_probabilities_get_no_second_softmax(tmp_path, ending, form):
    path = quantized(tmp_path, f"{BODY} {ENDINGS[ending]}", form)
    (found,) = convserve.load(path, "cpu").predict([PHOTO])
    scores = [each.score for each in sorted(found, key=lambda each: each.index)]
    np.testing.assert_allclose(scores, original_outputs(path, {"x": TENSOR})[0][0], atol=1.01 / 255)


def test_a_quantised_classifier_has_a_heat_map_that_equals_its_grad_cam(tmp_path):
    model = convserve.load(quantized(tmp_path, f"{BODY} y = Softmax(f)"), "cpu")
    (result,) = classify(model, [runner_of(model).prepare(PHOTO)], heatmap=True)
    (explanation,) = model.explain([PHOTO])
    assert np.ptp(explanation.values) == 1
    np.testing.assert_allclose(explanation.values, result.heatmap.values, atol=1e-4)


def test_a_quantised_segmenter_with_as_many_classes_as_rows_has_its_classes_last(tmp_path):
    body, settings = (
        "c = Conv(x, w) y = Transpose <perm = [0, 2, 3, 1]> (c)",
        {"task": "segmentation", "mean": 0, "std": 1},
    )
    path = quantize_static(save(tmp_path, body, settings, w=weight(32, 3, 1, 1)), TENSOR)
    assert read_checkpoint(path).classes_last


def test_a_map_of_rounded_probabilities_is_recognised_as_a_segmenters(tmp_path):
    path = quantized(tmp_path, "c = Conv(x, w) y = Softmax <axis = 1> (c)")
    assert read_checkpoint(path).task == "segmentation"


def quantized_detector(folder, largest_box, settings, metadata=None, form=QuantFormat.QDQ, **options):
    """A YOLOv8 head, after onnxruntime's quantiser has rounded every node that `options` don't exclude."""
    body = """c = Conv<strides=[8,8]>(x, w) logits = Reshape(c, shape) scores = Sigmoid(logits)
        d = Conv<strides=[8,8]>(x, v) e = Reshape(d, shape) f = Sigmoid(e) boxes = Mul(f, side)
        ["join"] head = Concat<axis=1>(boxes, scores) ["last"] y = Reshape(head, shape)"""
    constants = {"w": 4 * weight(3, 3, 1, 1), "v": abs(normal(4, 3, 1, 1)) * 9, "shape": [1, -1, 16]}
    path = save(folder, body, settings, metadata, side=float(largest_box), **constants)
    return quantize_static(path, [TENSOR[0]], quant_format=form, activation_type=QuantType.QUInt8, **options)


@pytest.mark.parametrize(
    ("settings", "metadata", "options"),
    [
        (None, ULTRALYTICS, {}),
        (None, ULTRALYTICS, {"form": QuantFormat.QOperator}),
        ({"layout": "yolov8"}, None, {"nodes_to_exclude": ["last"]}),
        ({"mean": 0, "std": 1}, None, {}),
    ],
    ids=["metadata", "QLinear operators", "named layout", "unnamed layout"],
)
def test_a_detector_whose_scores_can_only_be_zero_gives_tensors_but_no_boxes(
    tmp_path, settings, metadata, options
):
    path = quantized_detector(tmp_path, 640, settings, metadata, **options)
    with convserve.load(path, "cpu") as model:
        with pytest.raises(convserve.InputError, match=r"together with its boxes.*`convserve quantize`"):
            model.predict([PHOTO])
        output = model.run({"x": TENSOR})["y"]
    assert not output[:, 4:].any()
    np.testing.assert_allclose(output, original_outputs(path, {"x": TENSOR})[0], atol=640 / 254)


def test_a_detector_with_coarse_scores_has_a_warning(tmp_path):
    (warning,) = read_checkpoint(quantized_detector(tmp_path, 64, None, ULTRALYTICS)).warnings
    assert "in steps of 0.25" in warning


def test_a_detector_whose_boxes_are_rounded_apart_from_its_scores_has_no_warning(tmp_path):
    path = quantized_detector(tmp_path, 640, None, ULTRALYTICS, nodes_to_exclude=["join", "last"])
    assert not read_checkpoint(path).warnings
    assert convserve.load(path, "cpu").predict([PHOTO])[0]
