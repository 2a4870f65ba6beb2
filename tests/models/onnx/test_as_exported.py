"""What exporters do beyond layers: folding the batch, old opsets, other kinds of input, and ranked outputs."""

import json

import numpy as np
import pytest
from PIL import Image

import convserve
from convserve.models.formats.readers import read_checkpoint
from tests.models.onnx.files import assert_cut, assert_matches_original, normal, original_outputs, save
from tests.models.runners import runner_of

WINDOWS = "r = Reshape(x, windows) {} y = Reshape(z, back)"
FOLDED = {"windows": [-1, 2, 3, 5], "back": [-1, 4, 6, 5]}
PLAIN = {"mean": 0, "std": 1, "labels": ["ant", "bee", "cat"]}
HEAD = "c = Conv(i, w) g = GlobalAveragePool(c) logits = Flatten(g)"
PHOTO = np.random.default_rng(0).integers(0, 256, (6, 5, 3), np.uint8)


@pytest.mark.parametrize("batch", ["N", "1"])
@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("z = Softmax<axis=1>(r)", {}),
        ("m = MatMul(r, w) s = Sigmoid(m) z = Mul(m, s)", {"w": normal(5, 5)}),
        ("t = Transpose<perm=[0,1,3,2]>(r) s = MatMul(r, t) p = Softmax(s) z = MatMul(p, r)", {}),
        ("c = Conv<pads=[1,1,1,1]>(r, w, b) z = BatchNormalization(c, b, b, b, v)",
         {"w": normal(2, 2, 3, 3), "b": normal(2), "v": [0.5, 2.0]}),
        ("z = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(r)", {}),
        ("m = ReduceMax<axes=[2], keepdims=0>(r) u = Unsqueeze(m, a) z = Sub(r, u)", {"a": [2]}),
        ('z = Einsum<equation="bhwc,hkc->bhwk">(r, w)', {"w": normal(2, 5, 5)}),
        ('z = Einsum<equation="kc,bhwc->bwhk">(w, r)', {"w": normal(5, 5)}),
        ('s = Einsum<equation="bhic,bhjc->bjhi">(r, r) z = Einsum<equation="bjhi,bhjc->bhic">(s, r)', {}),
        ("m = ReduceMean<axes=[1,3]>(r) z = Tile(m, counts)", {"counts": [1, 2, 1, 5]}),
        ("z = LayerNormalization(r, w)", {"w": normal(5)}),
        ("p = Pad(r, pads) z = Slice(p, a, b, c)", {"pads": [0, 0, 1, 0] * 2, "a": [2], "b": [5], "c": [2]}),
        ("t = Transpose<perm=[1,0,2,3]>(r) a = Gather(t, i) b = Gather(t, j) z = Concat<axis=1>(b, a)",
         {"i": 0, "j": 1}),
    ],
)  # fmt: skip
def test_windows_folded_into_the_batch_are_computed_for_each_sample(tmp_path, batch, body, constants):
    path = save(tmp_path, WINDOWS.format(body), f"float[{batch},4,6,5] x", **FOLDED, **constants)
    assert_matches_original(read_checkpoint(path).graph, path)


@pytest.mark.parametrize(
    "body",
    [
        "z = Softmax<axis=0>(r)",
        "z = Transpose<perm=[1,0,2,3]>(r)",
        "m = ReduceMean<axes=[0]>(r) z = Sub(r, m)",
        "a, b = Split(r) z = Concat<axis=0>(b, a)",
    ],
)
def test_work_across_windows_is_taken_only_from_a_file_exported_at_batch_1(tmp_path, body):
    assert_cut(save(tmp_path, WINDOWS.format(body), **FOLDED), "mixes or moves the batch axis")
    path = save(tmp_path, WINDOWS.format(body), "float[1,4,6,5] x", **FOLDED)
    assert_matches_original(read_checkpoint(path).graph, path)


def test_a_bare_squeeze_at_batch_1_loses_no_batch(tmp_path):
    body, x, w = (
        "g = GlobalMaxPool(x) s = Squeeze(g) m = MatMul(s, w) y = Softmax(m)",
        normal(2, 4, 6, 5),
        normal(4, 3),
    )
    path = save(tmp_path, body, "float[1,4,6,5] x", w=w)
    expected = original_outputs(path, {"x": x})[0].reshape(2, 3)
    np.testing.assert_allclose(
        convserve.load(path, "cpu").run({"x": x})["y"], expected, atol=1e-6, strict=True
    )


@pytest.mark.parametrize(
    ("opset", "body", "constants"),
    [
        (7, "p = Pad<pads=[0,0,1,2,0,0,1,0], value=2.0>(x) y = Clip<min=0.0, max=3.0>(p)", {}),
        (9, "s = Slice<starts=[1], ends=[3], axes=[1]>(x) y = Softmax(s)", {}),
        (7, 'y = Upsample<scales=[1.0,1.0,2.0,2.0], mode="linear">(x)', {}),
        (9, 'y = Upsample<mode="linear">(x, s)', {"s": [1.0, 1.0, 2.0, 2.0]}),
        (9, "y = Upsample(x, s)", {"s": [1.0, 1.0, 1.5, 3.0]}),
        (10, 'y = Resize<mode="linear">(x, s)', {"s": [1.0, 1.0, 2.0, 2.0]}),
        (10, "y = Resize(x, s)", {"s": [1.0, 1.0, 1.5, 3.0]}),
    ],
)
def test_an_old_opset_keeps_its_meaning(tmp_path, opset, body, constants):
    path = save(tmp_path, body, opset=opset, **constants)
    assert_matches_original(read_checkpoint(path).graph, path)


def classifier(folder, body, inputs, settings=PLAIN, **options):
    path = save(folder, body, inputs, **{"outputs": "logits", "w": normal(3, 3, 1, 1) / 9} | options)
    (folder / "model.convserve.json").write_text(json.dumps(settings))
    return path


def assert_scores(model, logits):
    (predictions,) = model.predict([Image.fromarray(PHOTO)])
    scores = [each.score for each in sorted(predictions, key=lambda each: each.index)]
    np.testing.assert_allclose(scores, np.exp(logits[0]) / np.exp(logits).sum(), atol=1e-5, equal_nan=False)


def test_a_channels_last_input_of_bytes_takes_photos_and_tensors_in_its_own_layout(tmp_path):
    body = f"t = Transpose<perm=[0,3,1,2]>(x) i = Cast<to=1>(t) {HEAD}"
    path = classifier(tmp_path, body, "uint8[N,H,W,3] x", PLAIN | {"std": 1 / 255, "size": [6, 5]})
    model, (logits,) = convserve.load(path, "cpu"), original_outputs(path, {"x": PHOTO[None]})
    assert_scores(model, logits)
    np.testing.assert_allclose(model.run({"x": PHOTO[None]})["logits"], logits, rtol=1e-5, equal_nan=False)
    assert "gather" not in str(runner_of(model).plan())

    with pytest.raises(convserve.ModelError, match="takes pixels as they are"):
        read_checkpoint(classifier(tmp_path, body, "uint8[N,6,5,3] x"))


@pytest.mark.parametrize(
    ("ranking", "outputs"),
    [
        ("best = ArgMax<axis=1, keepdims=0>(logits)", "best logits"),
        ("p = Softmax(logits) values, best = TopK(p, k)", "values best"),
    ],
)
def test_ranked_outputs_are_there_for_tensors_and_photos_are_scored_before_them(tmp_path, ranking, outputs):
    body = f"i = Identity(x) {HEAD} {ranking}"
    x = PHOTO.transpose(2, 0, 1)[None] / np.float32(255)
    (logits,) = original_outputs(classifier(tmp_path, body, "float[N,3,6,5] x", k=[2]), {"x": x})
    path = classifier(tmp_path, body, "float[N,3,6,5] x", outputs=outputs, k=[2], integers=["best"])
    model, feeds = convserve.load(path, "cpu"), {"x": normal(4, 3, 6, 5)}
    assert_scores(model, logits)
    actual = model.run(feeds)
    assert list(actual) == list(runner_of(model).checkpoint.output_shapes) == outputs.split()
    for ours, theirs in zip(actual.values(), original_outputs(path, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6, equal_nan=False, strict=True)
