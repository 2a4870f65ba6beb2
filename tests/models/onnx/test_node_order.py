"""Files whose nodes are not in the order in which they run, as Ultralytics' half=True exports are."""

import numpy as np
import onnx
import pytest

import convserve
from convserve.models.formats.readers import read_checkpoint
from tests.models.onnx.files import assert_matches_original, model, normal, original_outputs, save
from tests.models.onnx.test_reader import refusal


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_float16_file_whose_casts_come_last_runs(request, tmp_path, device):
    if device == "cuda":
        request.getfixturevalue("gpu")
    body = "c = Conv(half, w) r = Relu(c) half = Cast<to=10>(x) y = Cast<to=1>(r)"
    network, weights = model(body), normal(8, 4, 3, 3).astype(np.float16)
    network.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(network, tmp_path / "half.onnx")
    feeds = {"x": normal(2, 4, 6, 5).astype(np.float16).astype(np.float32)}
    (expected,) = original_outputs(save(tmp_path, "c = Conv(x, w) y = Relu(c)", w=weights), feeds)
    loaded = convserve.load(tmp_path / "half.onnx", device, tune=False, max_batch_size=2)
    np.testing.assert_allclose(loaded.run(feeds)["y"], expected, 1e-3 if device == "cuda" else 1e-5, 1e-5)
    loaded.close()


@pytest.mark.parametrize("opset", [9, 17])
def test_nodes_in_reverse_order_load(tmp_path, opset):
    path = save(tmp_path, "y = Add(r, c) r = Relu(c) c = Conv(x, w)", opset=opset, w=normal(4, 4, 3, 3))
    assert_matches_original(read_checkpoint(path).graph, path)


def test_a_branch_may_read_what_is_computed_after_it(tmp_path):
    body = """
        y = If(yes) <then_branch = a () => (float t) { s = Tanh(r) t = Neg(s) },
                     else_branch = b () => (float e) { e = Neg(x) }>
        r = Relu(x)
    """
    loaded, x = convserve.load(save(tmp_path, body, yes=True), "cpu"), normal(2, 4, 6, 5)
    np.testing.assert_allclose(loaded.run({"x": x})["y"], -np.tanh(np.maximum(x, 0)), atol=1e-6)


def test_a_final_ranking_is_found_in_any_order(tmp_path):
    body = "y = Cast<to=1>(best) best = ArgMax<axis=1>(r) r = Neg(x)"
    loaded, x = convserve.load(save(tmp_path, body, "float[N,7] x"), "cpu"), normal(3, 7)
    np.testing.assert_array_equal(loaded.run({"x": x})["y"].ravel(), x.argmin(1))


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("y = Relu(a) a = Add(x, b) b = Relu(a)", "tensor a is computed from itself"),
        ("y = Add(x, y)", "tensor y is computed from itself"),
        ("y = Relu(a) a = Add(x, gone)", "tensor gone is used before anything computes it"),
    ],
)
def test_a_cycle_or_a_missing_tensor_is_refused(tmp_path, body, complaint):
    assert complaint in refusal(save(tmp_path, body))
