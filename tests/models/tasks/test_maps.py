"""Which maps are taken for a segmenter's, and on which axis its classes are."""

import numpy as np
import pytest

import convserve
from convserve.models.formats.readers import read_checkpoint
from tests.models.runners import runner_of
from tests.models.tasks.test_segmentation import assert_best_classes, bilinear
from tests.models.tasks.tiny import SIDE, ULTRALYTICS, painted, save

PHOTO = painted((SIDE, SIDE), red=(0, 0, SIDE, SIDE), green=(4, 8, 20, 12), blue=(16, 16, SIDE, 30))
COLOURS = np.argmax(PHOTO, 2)
PLAIN = {"mean": 0, "std": 1}
TASK = {"task": "segmentation"}
CONSTANTS = {
    "three": np.eye(3)[..., None, None],
    "one": np.eye(1, 3)[..., None, None],
    "as_many_as_rows": np.eye(SIDE, 3)[..., None, None],
    "cube": [1, SIDE, SIDE, SIDE],
    "flat": [1, SIDE * SIDE, 3],
    "pixels": [1, SIDE, SIDE, 3],
}
LAST = "Transpose<perm=[0,2,3,1]>"


def write(folder, body, outputs="y", **settings):
    return save(folder, body, PLAIN | settings, outputs=outputs, **CONSTANTS)


def mask(path):
    return convserve.load(path, "cpu").predict([PHOTO])[0].pixels


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv(x, one)",
        "c = Conv(x, one) y = Sigmoid(c)",
        "y = Conv(x, three)",
        "c = Conv(x, three) y = Sigmoid(c)",
    ],
    ids=["depth", "disparity or matte", "restored colours", "colours in [0, 1]"],
)
def test_a_map_that_may_not_be_a_mask_is_refused_with_the_line_to_add(tmp_path, body):
    with pytest.raises(convserve.InputError, match=r'model\.convserve\.json, add "task": "segmentation"'):
        mask(write(tmp_path, body))
    assert mask(write(tmp_path, body, **TASK)).shape == (SIDE, SIDE)


@pytest.mark.parametrize(
    ("body", "output", "settings"),
    [
        ("c = Conv(x, three) y = Softmax<axis=1>(c)", "y", {}),
        (f"c = Conv(x, three) t = {LAST}(c) y = Softmax(t)", "y", {}),
        ("c = Conv(x, three) a = ArgMax<axis=1>(c) y = Cast<to=1>(a)", "y", {}),
        ("y = Conv(x, three)", "y", {"labels": ["r", "g", "b"]}),
        ("logits = Conv(x, three)", "logits", {}),
    ],
    ids=["softmax", "softmax, channels last", "argmax", "labels", "its name"],
)
def test_a_map_that_surely_has_classes_is_a_mask_without_a_warning(tmp_path, caplog, body, output, settings):
    np.testing.assert_array_equal(mask(write(tmp_path, body, output, **settings)), COLOURS)
    assert not caplog.records


@pytest.mark.parametrize(
    "body",
    [
        f"c = Conv(x, three) y = {LAST}(c)",
        f"c = Conv(x, three) t = {LAST}(c) f = Reshape(t, flat) s = Softmax(f) y = Reshape(s, pixels)",
        f"c = Conv(x, as_many_as_rows) y = {LAST}(c)",
        "y = Conv(x, as_many_as_rows)",
    ],
    ids=["last", "last, by its shape alone", "a cube, last", "a cube, first"],
)
def test_classes_are_found_on_either_axis(tmp_path, body):
    np.testing.assert_array_equal(mask(write(tmp_path, body, **TASK)), COLOURS)


def test_a_cube_whose_axes_cannot_be_followed_needs_a_setting(tmp_path):
    body = f"c = Conv(x, as_many_as_rows) t = {LAST}(c) f = Flatten(t) r = Relu(f) y = Reshape(r, cube)"
    with pytest.raises(convserve.InputError, match='"classes_last": false or true'):
        mask(write(tmp_path, body, **TASK))
    np.testing.assert_array_equal(mask(write(tmp_path, body, **TASK, classes_last=True)), COLOURS)


@pytest.mark.parametrize("settings", [None, PLAIN | TASK], ids=["alone", "with settings"])
def test_an_ultralytics_segmenter_sees_a_letterboxed_photo(tmp_path, settings):
    body = "c = Conv(x, three) a = ArgMax<axis=1, keepdims=0>(c) y = Cast<to=1>(a)"
    model = convserve.load(
        save(tmp_path, body, settings, ULTRALYTICS | {"task": "semantic"}, **CONSTANTS), "cpu"
    )
    wide = PHOTO.crop((0, 0, SIDE, 20))
    (result,) = model.predict([wide])
    np.testing.assert_array_equal(result.pixels, np.argmax(wide, 2))
    assert [each.label for each in result.segments] == ["red", "green", "blue"]
    assert runner_of(model).checkpoint.preprocessing.fit == "letterbox"


def test_an_ultralytics_segmenter_scales_classes_by_their_corners_and_logits_bilinearly(tmp_path):
    """The model's classes alternate from column to column, whatever the photo."""
    stripes = np.float32([[np.tile([1, 0], (SIDE, SIDE // 2)), np.tile([0, 1], (SIDE, SIDE // 2))]])
    logits = "g = GlobalAveragePool(x) m = ReduceMean<axes=[1]>(g) none = Mul(m, zero) y = Add(none, stripes)"
    classes = logits.replace("y =", "c =") + " a = ArgMax<axis=1, keepdims=0>(c) y = Cast<to=2>(a)"
    metadata = ULTRALYTICS | {"task": "semantic", "names": ["even", "odd"]}

    def wide_mask(body):
        model = convserve.load(save(tmp_path, body, None, metadata, zero=0.0, stripes=stripes), "cpu")
        return model.predict([PHOTO.resize((80, 40))])[0].pixels

    np.testing.assert_array_equal(wide_mask(classes), np.tile(np.arange(80) * 2 // 5 % 2, (40, 1)))
    assert_best_classes(wide_mask(logits), bilinear(stripes[0], 80, 40))


def test_a_segmenters_scores_must_be_a_known_function(tmp_path):
    with pytest.raises(convserve.ModelError, match=r"scores in model\.convserve\.json is 'sofmax'"):
        mask(write(tmp_path, "y = Conv(x, three)", **TASK, scores="sofmax"))


def test_a_list_of_pixels_is_not_taken_for_one_tall_channel(tmp_path):
    with pytest.raises(convserve.InputError, match=r"shape \[batch, 1024, 3\] is not"):
        mask(write(tmp_path, f"c = Conv(x, three) t = {LAST}(c) y = Reshape(t, flat)", **TASK))


@pytest.mark.parametrize(
    ("body", "output", "settings", "scaled"),
    [
        ("y = Conv(x, three)", "y", {}, "classes"),
        ("y = Conv(x, three)", "y", {"mask_scaling": "logits"}, "logits"),
        ("logits = Conv(x, three)", "logits", {}, "logits"),
        ("y = Conv<strides=[4,4]>(x, three)", "y", {}, "logits"),
    ],
)
def test_logits_are_scaled_to_the_photo_where_their_library_must_do_so(
    tmp_path, body, output, settings, scaled
):
    assert read_checkpoint(write(tmp_path, body, output, **TASK, **settings)).mask_scaling == scaled
