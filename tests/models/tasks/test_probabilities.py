"""An output that holds probabilities gets no second softmax, however its graph spells them. Logits still get one."""

import tracemalloc

import numpy as np
import pytest

import convserve
from convserve.models.formats.readers import read_checkpoint
from tests.models.onnx.files import original_outputs
from tests.models.tasks.tiny import painted, save

PHOTO = painted((32, 32), red=(0, 0, 32, 8), green=(0, 8, 32, 32))
BODY = "g = GlobalAveragePool(x) p = Flatten(g) h = Gemm(p, hidden) r = Relu(h) f = Gemm(r, head, bias)"
RANDOM = np.random.default_rng(0)
CONSTANTS = {
    "hidden": RANDOM.normal(size=(3, 16)),
    "head": RANDOM.normal(size=(16, 4)) / 4,
    "bias": np.full(4, 0.5),
    "groups": np.repeat(np.eye(2), 2, axis=0),
    "first": np.eye(4, 1),
    "signs": [[-1.0, 1.0]],
    "complement": [1.0, 0.0],
    "axis": [1],
    "zero": 0.0,
    "half": 0.5,
    "one": 1.0,
    "hundred": 100.0,
    "shrink": np.eye(4) / 1000,
    "learned": RANDOM.uniform(-0.25, 0.25, (16, 4)) / 2,
    "mixture": RANDOM.uniform(-0.45, 0.45, (16, 4)),
    "wide": RANDOM.normal(size=(4, 1000)),
    "some": np.eye(1000, 3),
    "confusion": RANDOM.dirichlet(np.ones(4), 4),
    "start": [0],
    "three": [3],
}
SPELLED_SOFTMAX = "e = Exp(f) s = ReduceSum(e, axis) y = Div(e, s)"
PROBABILITIES = {
    "softmax spelled out": SPELLED_SOFTMAX,
    "softmax by log-sum-exp": "e = Exp(f) s = ReduceSum(e, axis) l = Log(s) d = Sub(f, l) y = Exp(d)",
    "log softmax undone": "a = LogSoftmax(f) y = Exp(a)",
    "sigmoid spelled out": "n = Neg(f) e = Exp(n) d = Add(e, one) y = Reciprocal(d)",
    "sigmoid by tanh": "t = Tanh(f) m = Mul(t, half) y = Add(m, half)",
    "hard sigmoid": "y = HardSigmoid(f)",
    "clipped softmax": "a = Softmax(f) y = Clip(a, zero, one)",
    "mean of two heads": "a = Softmax(f) b = Sigmoid(f) y = Mean(a, b)",
    "geometric mean": "a = Softmax(f) b = Sigmoid(f) m = Mul(a, b) y = Sqrt(m)",
    "renormalised sigmoids": "a = Sigmoid(f) s = ReduceSum(a, axis) y = Div(a, s)",
    "classes merged by a matrix": "a = Softmax(f) y = MatMul(a, groups)",
    "complement, then probability": "l = MatMul(f, first) a = Sigmoid(l) n = Sub(one, a) y = Concat<axis=1>(n, a)",
    "the same by a matrix": "l = MatMul(f, first) a = Sigmoid(l) y = Gemm(a, signs, complement)",
    "mean of twenty sigmoids": "".join(f"l{i} = Gemm(r, head) a{i} = Sigmoid(l{i}) " for i in range(20))
    + f"y = Mean({', '.join(f'a{i}' for i in range(20))})",
    "three of an ensemble's thousand": "k = MatMul(f, wide) l = Gemm(f, wide) a = Softmax(k) b = Softmax(l) "
    "m = Mean(a, b) y = Slice(m, start, three, axis)",
    "three of a thousand, by a matrix": "l = MatMul(f, wide) a = Softmax(l) y = MatMul(a, some)",
    "through a confusion matrix": "a = Softmax(f) y = MatMul(a, confusion)",
    "clipped to the range": "y = Clip(f, zero, one)",
    "one probability's complement": "l = MatMul(f, first) a = Sigmoid(l) y = Sub(one, a)",
}
LOGITS = {
    "plain": "y = Identity(f)",
    "never negative": "y = Relu(f)",
    "log softmax": "y = LogSoftmax(f)",
    "bounded by tanh": "y = Tanh(f)",
    "from a tanh layer, and between 0 and 1": "a = Tanh(h) y = Gemm(a, learned, bias)",
    "from attention, and between 0 and 1": "a = Softmax(h) y = Gemm(a, mixture, bias)",
    "of unit length": "a = Relu(f) l = ReduceL2<axes=[1]>(a) y = Div(a, l)",
    "from a sigmoid layer, and all near a half": "a = Sigmoid(f) y = Gemm(a, shrink, bias)",
}


def write(folder, ending, **settings):
    return save(folder, f"{BODY} {ending}", {"mean": 0, "std": 1} | settings, **CONSTANTS)


def own_output(path):
    return original_outputs(path, {"x": np.float32([PHOTO]).transpose(0, 3, 1, 2) / 255})[0][0]


def scores(path, device="cpu"):
    (found,) = convserve.load(path, device, tune=False, max_batch_size=1).predict([PHOTO])
    return [each.score for each in sorted(found, key=lambda each: each.index)]


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


@pytest.mark.parametrize("name", PROBABILITIES)
def test_probabilities_are_left_as_they_are(tmp_path, name):
    path = write(tmp_path, PROBABILITIES[name])
    np.testing.assert_allclose(scores(path), own_output(path), 1e-5)


@pytest.mark.parametrize("name", LOGITS)
def test_logits_get_a_softmax(tmp_path, name):
    path = write(tmp_path, LOGITS[name], task="classification")
    np.testing.assert_allclose(scores(path), softmax(own_output(path)), 1e-5)


def test_the_kernels_leave_them_too(tmp_path, gpu):
    path = write(tmp_path, SPELLED_SOFTMAX)
    np.testing.assert_allclose(scores(path, "cuda"), own_output(path), 5e-3)


def test_asking_for_a_softmax_gives_one_and_never_two(tmp_path):
    path = write(tmp_path, SPELLED_SOFTMAX, scores="softmax")
    np.testing.assert_allclose(scores(path), own_output(path), 1e-5)
    path = write(tmp_path, PROBABILITIES["hard sigmoid"], scores="softmax")
    np.testing.assert_allclose(scores(path), softmax(own_output(path)), 1e-5)


@pytest.mark.parametrize("function", ["Softmax", "Sigmoid"])
def test_percentages_are_refused_until_the_settings_take_them_as_they_are(tmp_path, function):
    percentages = f"a = {function}(f) y = Mul(a, hundred)"
    with pytest.raises(convserve.InputError, match=r'up to 100.* add "scores": "none"'):
        scores(write(tmp_path, percentages))
    path = write(tmp_path, percentages, scores="none")
    np.testing.assert_allclose(scores(path), own_output(path), 1e-5)


def test_a_mask_of_probabilities_gets_no_second_sigmoid(tmp_path):
    body = "l = Conv(x, redness) t = Tanh(l) m = Mul(t, half) y = Add(m, half)"
    redness = np.reshape([1.0, -1, 0], (1, 3, 1, 1))
    path = save(tmp_path, body, {"task": "segmentation", "mean": 0, "std": 1}, redness=redness, half=0.5)
    (result,) = convserve.load(path, "cpu").predict([PHOTO])
    np.testing.assert_array_equal(result.pixels, np.asarray(PHOTO)[..., 0] > 0)


@pytest.mark.parametrize("ending", ["y = Softmax<axis=1>(l)", "y = Sigmoid(l)", "y = Identity(l)"])
def test_the_trial_run_of_a_large_map_holds_only_a_few_copies_of_it(tmp_path, ending):
    body = f"u = Resize(x, , scales) f = Conv(u, features) r = Relu(f) l = Conv(r, classes) {ending}"
    weights = {"features": RANDOM.normal(size=(64, 3, 1, 1)), "classes": RANDOM.normal(size=(5, 64, 1, 1))}
    path = save(tmp_path, body, {"mean": 0, "std": 1}, scales=[1.0, 1, 16, 16], **weights)
    tracemalloc.start()
    try:
        read_checkpoint(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * (5 * 512 * 512 * 4)
