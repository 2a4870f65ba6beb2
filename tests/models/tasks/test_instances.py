"""Keypoints, oriented corners and instance masks, from detectors whose answers are known."""

import csv
import io
import json
from math import ceil, floor, gcd

import numpy as np
import pytest
from PIL import Image, ImageColor

import convserve
from convserve.models.images.boxes import PALETTE, BoxPainter, class_colours
from convserve.models.images.decoding import ImageTooLarge
from convserve.models.tasks import instance_masks
from convserve.service.cli import main
from tests.models.accuracy import loaded
from tests.models.runners import runner_of
from tests.models.tasks.test_crowds import FOUND as CROWD_FOUND
from tests.models.tasks.test_crowds import ROWS as CROWD
from tests.models.tasks.test_crowds import WHITE
from tests.models.tasks.test_detection import SQUARE, answer, assert_found
from tests.models.tasks.test_segmentation import bilinear
from tests.models.tasks.tiny import SIDE, ULTRALYTICS, painted, planted, save, turned

POSE = ULTRALYTICS | {"task": "pose", "kpt_shape": [2, 3]}
ORIENTED = ULTRALYTICS | {"task": "obb"}
# Centre, size, three classes' scores and two keypoints. The first is suppressed by the second.
PEOPLE = np.array(
    [
        [11, 14, 10, 10, 0.5, 0, 0, 1, 1, 1, 1, 1, 1],
        [10, 14, 10, 10, 0.75, 0, 0, 6, 12, 0.875, -3, 30, 0.25],
        [24, 16, 8, 8, 0, 0.375, 0, 22.5, 15, 0.5, 26, 18, 1],
    ]
)
_random = np.random.default_rng(0)
PROTOTYPES = _random.normal(size=(8, SIDE // 4, SIDE // 4)).astype(np.float16).astype(np.float32)
# Centre, size and three classes' scores, with boxes that cross the padding and every edge, and then coefficients.
THINGS = np.c_[
    [
        [16, 16, 40, 40, 0.875, 0, 0],
        [13.25, 14.5, 9.75, 6.25, 0, 0.75, 0],
        [20.5, 19, 5.5, 13, 0, 0, 0.625],
        [4, 17, 11, 7, 0, 0.5, 0],
        [17, 29, 6.5, 8, 0, 0.375, 0],
    ],
    _random.normal(size=(5, 8)).astype(np.float16),
]


def instance_segmenter(folder, rows=THINGS, prototypes=PROTOTYPES):
    """Its outputs are these in any photo, but for its prototypes' sign, which is opposite in a bright one."""
    body = """g = GlobalAveragePool(x) m = ReduceMean<axes=[1]>(g)
        flat = Reshape(m, three_axes) none = Mul(flat, zero) y = Add(none, head)
        dark = Sub(grey, m) steep = Mul(dark, large) sign = Clip(steep, minus_one, one) p = Mul(sign, prototypes)"""
    constants = {
        "zero": 0.0,
        "grey": 0.75,
        "large": 1e3,
        "one": 1.0,
        "minus_one": -1.0,
        "three_axes": [-1, 1, 1],
    }
    outputs = {"head": np.float32([rows.T]), "prototypes": np.float32([prototypes])}
    return save(folder, body, None, ULTRALYTICS | {"task": "segment"}, "y p", **constants, **outputs)


def whole_mask(detection, size):
    """A detection's mask at the photo's size. Its PNG must cover its box rounded outwards."""
    mask, (left, top, right, bottom) = np.zeros(size[::-1], bool), detection.box
    assert detection.mask_pixels.shape == (ceil(bottom) - floor(top), ceil(right) - floor(left))
    mask[floor(top) : ceil(bottom), floor(left) : ceil(right)] = detection.mask_pixels
    return mask


def expected_logits(row, size, prototypes=PROTOTYPES):
    """One anchor's logits for the whole photo, in float64, and minus infinity outside its box."""
    resized = np.maximum(np.round(np.multiply(size, SIDE / max(size))), 1).astype(int)
    (left, top), (right, bottom) = (SIDE - resized) // 2, (SIDE - resized) // 2 + resized
    step = gcd(4, left, top, right, bottom)
    logits = bilinear(np.tensordot(row[7:], prototypes, 1)[None], SIDE // step, SIDE // step)
    logits = bilinear(logits[:, top // step : bottom // step, left // step : right // step], *size)[0]
    starts, stops = ((row[:2] + sign * row[2:4] / 2 - (left, top)) * size / resized for sign in (-1, 1))
    across, down = ((starts[i] <= np.arange(size[i])) & (np.arange(size[i]) < stops[i]) for i in (0, 1))
    return np.where(down[:, None] & across, logits, -np.inf)


def assert_masks(detections, rows, size, prototypes=PROTOTYPES):
    """The detections are the rows whose masks aren't empty, and each pixel is right unless its logit rounds to 0."""
    expected = [(row, x) for row in rows if ((x := expected_logits(row, size, prototypes)) > 0).any()]
    assert [each.score for each in detections] == [row[4:7].max() for row, _ in expected]
    for detection, (_, logits) in zip(detections, expected, strict=True):
        assert ((whole_mask(detection, size) == (logits > 0)) | (np.abs(logits) < 1e-5)).all()


def results_on(device, path, photos, *options):
    with loaded(path, device, check=False, max_batch_size=4, jpeg="host") as model:
        runner = runner_of(model)
        asked = [runner.task.options(**each) for each in options or [{}] * len(photos)]
        return runner.predict_batch([runner.prepare(photo) for photo in photos], asked)


def test_keypoints_are_the_survivors_own_in_the_photo_and_clipped_to_it(tmp_path, device):
    path, wide = planted(tmp_path, metadata=POSE, y=PEOPLE.T), painted((128, 64))
    usual, strict, loose = results_on(device, path, [wide] * 3, {}, {"threshold": 0.9}, {"iou": 1})
    first, second = ((24, 16, 0.875), (0, 64, 0.25)), ((90, 28, 0.5), (104, 40, 1))
    assert [each.keypoints for each in usual.detections] == [first, second]
    assert (usual.warnings, strict.detections) == (None, [])
    assert [each.keypoints for each in loose.detections] == [first, ((4, 0, 1), (4, 0, 1)), second]


def test_keypoints_without_scores_get_a_score_of_one(tmp_path):
    path = planted(tmp_path, metadata=POSE | {"kpt_shape": [2, 2]}, y=np.delete(PEOPLE, [9, 12], 1).T)
    assert answer(path, turned(painted((SIDE, SIDE)))).detections[0].keypoints == ((6, 12, 1), (0, 30, 1))


def test_a_file_that_gives_final_rows_has_its_keypoints_read_from_them(tmp_path):
    rows = [[5, 9, 15, 19, 0.75, 2, *PEOPLE[1, 7:]]]
    (found,) = answer(planted(tmp_path, metadata=POSE, y=rows)).detections
    assert (found.index, found.box, found.keypoints) == (2, (5, 9, 15, 19), ((6, 12, 0.875), (0, 30, 0.25)))


@pytest.mark.parametrize(("shape", "message"), [([3, 3], "end in the 9 numbers"), ("many", "no kpt_shape")])
def test_metadata_that_does_not_fit_the_keypoints_is_refused(tmp_path, shape, message):
    with pytest.raises(convserve.ModelError, match=message):
        answer(planted(tmp_path, metadata=POSE | {"kpt_shape": shape}, y=PEOPLE.T))


def test_the_kernels_decode_keypoints_far_from_the_origin_in_fp32(tmp_path, gpu):
    """In fp16, coordinates past 2,048 would come in steps of two pixels."""
    body = """cells = Conv<strides=[32,32]>(x, zeros, offsets) y3 = Reshape(cells, flat) y4 = Reshape(y3, points)
        xy, shown = Split<axis=2>(y4, parts) twice = Mul(xy, two) moved = Add(twice, anchor) at = Mul(moved, stride)
        score = Sigmoid(shown) joined = Concat<axis=2>(at, score) columns = Reshape(joined, flat)
        m = ReduceMean<axes=[1]>(y3) none = Mul(m, zero) box = Add(none, rows) y = Concat<axis=1>(box, columns)"""
    offsets = np.float32([0.3, -0.7, 0, 1.1, 0.1, 0]).astype(np.float16).astype(np.float32)
    constants = {
        "zeros": np.zeros((6, 3, 1, 1)),
        "offsets": offsets,
        "flat": [1, 6, 1],
        "points": [1, 2, 3, 1],
    }
    constants |= {"parts": [2, 1], "two": 2.0, "anchor": 79.0, "stride": 32.0, "zero": 0.0}
    path = save(tmp_path, body, None, POSE, rows=np.float32([PEOPLE[1:2, :7].T]), **constants)
    with loaded(path, "cuda", check=False, max_batch_size=1) as model:
        points = model.run({"x": np.zeros((1, 3, SIDE, SIDE))})["y"][0, 7:].reshape(2, 3)
    np.testing.assert_allclose(points[:, :2], (2 * offsets.reshape(2, 3)[:, :2] + 79) * 32, 0, 1e-3)


@pytest.mark.parametrize(
    ("settings", "corners"),
    [
        (None, [(20, 58), (28, 52), (4, 20), (-4, 26)]),
        ({"crop": "squash"}, [(20, 45), (28, 42), (4, 26), (-4, 29)]),
    ],
    ids=["letterboxed", "stretched"],
)
def test_an_oriented_box_has_its_corners_unclipped_and_the_upright_box_around_them(
    tmp_path, settings, corners
):
    row = [3, 17.75, 10, 2.5, 0.75, 0, 0, np.arctan2(4, 3)]
    path = planted(tmp_path, settings, ORIENTED, y=np.transpose([row]))
    (found,) = answer(path, painted((128, 64))).detections
    np.testing.assert_allclose(found.polygon, corners, 0, 0.006)
    assert found.box == (0, corners[2][1], 28, corners[0][1])


# The padding is a multiple of four input pixels, then of two, then of one. The last photos are enlarged.
SIZES = [(320, 240), (203, 178), (95, 131), (32, 32), (16, 11), (700, 3)]


def test_masks_are_those_of_logits_scaled_to_the_whole_photo(tmp_path, device):
    sizes = SIZES if device == "cpu" else SIZES[:3]
    with loaded(instance_segmenter(tmp_path), device, check=False, max_batch_size=4) as model:
        photos = [Image.new("RGB", size) for size in sizes] + [WHITE]
        *dark, bright = model.predict(photos)
    for detections, size in zip(dark, sizes, strict=True):
        assert_masks(detections, THINGS, size)
    assert len(dark[0]) == 5
    assert_masks(bright, THINGS, WHITE.size, -PROTOTYPES)


def test_a_box_whose_mask_is_empty_is_dropped(tmp_path):
    rows = THINGS * np.r_[np.ones(7), np.zeros(8)]
    rows[[1, 2], 7] = 1, -1
    (found,) = answer(instance_segmenter(tmp_path, rows, np.ones_like(PROTOTYPES))).detections
    assert (found.score, np.count_nonzero(found.mask_pixels)) == (0.75, 10 * 6)


def test_a_crowd_keeps_each_boxs_own_mask_and_keypoints(tmp_path, device):
    """The first photo's threshold leaves nothing, so only the second runs again."""
    extra = np.random.default_rng(0).normal(size=(len(CROWD), 8)).astype(np.float16)
    rows = np.c_[CROWD, extra]
    pile = np.flatnonzero(CROWD[:, 2] == 20)
    best = rows[[pile[0], *np.argsort(-CROWD[:, 4:].max(1))[len(pile) :]]]
    nothing, crowd = results_on(
        device, instance_segmenter(tmp_path, rows), [SQUARE] * 2, {"threshold": 0.8}, {}
    )
    assert not nothing.detections
    assert_masks(crowd.detections, best, SQUARE.size)

    path = planted(tmp_path, metadata=POSE | {"kpt_shape": [4, 2]}, y=np.c_[CROWD, np.abs(extra)].T)
    (crowd,) = results_on(device, path, [SQUARE])
    assert_found(crowd, CROWD_FOUND)
    keypoints = np.array([each.keypoints for each in crowd.detections])[..., :2]
    np.testing.assert_allclose(keypoints.reshape(-1, 8), np.abs(best[:, 7:]), 0, 0.0051)


def test_only_the_survivors_parts_leave_the_device(tmp_path, gpu, monkeypatch):
    from convserve.engine.cuda.device.runtime import Stream

    def download(stream, data, address, original=Stream.download):
        sizes.append(data.nbytes)
        original(stream, data, address)

    sizes, rows = [], np.repeat(THINGS[1:2], 40, 0)
    with loaded(instance_segmenter(tmp_path, rows), "cuda", check=False, max_batch_size=1) as model:
        monkeypatch.setattr(Stream, "download", download)
        (one,) = model.predict([SQUARE])
        candidates, coefficients, window = 40 * 7 * 4, 8 * 4, 5 * 5 * 4
        assert sizes == [candidates, coefficients, window]
        # Forty windows would be larger than the prototypes, which then come off instead, with the head.
        (forty,) = model.predict([SQUARE], iou=1)
        assert sizes[3:] == [candidates, 40 * 16 * 2, PROTOTYPES.size * 2]
    assert forty == one * 40


@pytest.mark.parametrize(
    ("metadata", "rows", "flags", "expected"),
    [
        (POSE, PEOPLE, [], "fp32"),
        (POSE, PEOPLE, ["--precision=fp16"], "fp16"),
        (ORIENTED, PEOPLE[:, :8], [], "fp16"),
    ],
)
def test_a_plan_has_the_precision_that_would_serve(tmp_path, capsys, metadata, rows, flags, expected):
    assert main(["plan", str(planted(tmp_path, metadata=metadata, y=rows.T)), "--json", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["launches"][0]["compute_type"] == expected


def test_masks_are_computed_in_fp32_by_default_and_the_log_says_so(tmp_path, gpu, caplog):
    caplog.set_level("INFO")
    with loaded(
        instance_segmenter(tmp_path), "cuda in auto", check=False, max_batch_size=1, jpeg="host"
    ) as model:
        assert runner_of(model).precision == "fp32"
    assert "runs in fp32, since fp16 would change its answers" in caplog.text


@pytest.mark.parametrize("kernel", ["anchor_columns", "mask_logits"])
def test_a_gpu_that_fetches_the_wrong_parts_is_refused_at_load(tmp_path, gpu, emulator, kernel):
    path = instance_segmenter(tmp_path)
    with emulator.inject(corrupt=f"^{kernel}"):
        with pytest.raises(convserve.ModelError, match=f"disagrees with the CPU in {kernel},"):
            loaded(path, "cuda", max_batch_size=1, jpeg="host")
        assert main(["check", str(path), "--batch-size=1", "--no-tune"]) == 1


@pytest.mark.matrix
def test_a_photo_whose_prototypes_alone_overflow_gets_its_masks_in_fp32(tmp_path, gpu, caplog):
    """The network is quantised, or else it would be in fp32 from the start."""
    body = """g = GlobalAveragePool(x) q = QuantizeLinear(g, step) rounded = DequantizeLinear(q, step)
        m = ReduceMean<axes=[1], keepdims=0>(rounded) none = Mul(m, zero) y = Add(none, head)
        huge = Conv(g, up) on = Relu(huge) back = Conv(on, down) p = Mul(back, prototypes)"""
    constants = {
        "step": np.float32(1 / 128),
        "up": np.float32([2**15, 2**14, 2**14]).reshape(1, 3, 1, 1),
        "down": np.full((1, 1, 1, 1), 2.0**-16),
        "head": np.float32([THINGS.T]),
        "prototypes": np.float32([PROTOTYPES]),
    }
    path = save(tmp_path, body, None, ULTRALYTICS | {"task": "segment"}, "y p", zero=0.0, **constants)
    with loaded(path, "cuda in auto", max_batch_size=2) as model:
        dark, white = model.predict([SQUARE, WHITE])
    assert "in fp32, one at a time" in caplog.text
    assert not dark
    assert_masks(white, THINGS, WHITE.size)


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_PIXELS", "pixels, and the limit"), ("MAX_BYTES", "take over")]
)
def test_masks_past_a_limit_refuse_their_own_photo_alone(tmp_path, monkeypatch, limit, message):
    monkeypatch.setattr(instance_masks, limit, 3000)
    small, large = results_on("cpu", instance_segmenter(tmp_path), [SQUARE, painted((900, 900))])
    assert len(small.detections) == 5
    assert isinstance(large, ImageTooLarge)
    assert message in str(large)


def printed(capsys, path, *flags):
    SQUARE.save(photo := path.with_name("photo.png"))
    assert main(["predict", str(path), str(photo), "--device=cpu", *flags]) == 0
    return capsys.readouterr().out


def test_the_command_prints_keypoints(tmp_path, capsys):
    path = planted(tmp_path, metadata=POSE, y=PEOPLE.T)
    assert printed(capsys, path).splitlines()[1] == "  75.00%  red  [5, 9, 15, 19]  keypoints 6,12 0,30"
    document = json.loads(printed(capsys, path, "--json"))
    assert list(document) == ["file", "size", "detections"]
    points = [[6, 12, 0.875], [0, 30, 0.25]]
    first = {"index": 0, "label": "red", "score": 0.75, "box": [5, 9, 15, 19], "keypoints": points}
    assert document["detections"][0] == first
    row = next(csv.DictReader(io.StringIO(printed(capsys, path, "--csv"))))
    assert [float(row[f"keypoint1_{name}"]) for name in ("x", "y", "score")] == points[1]
    assert printed(capsys, path, "--csv", "--threshold=1").splitlines()[0] == ",".join(row)


def test_corners_and_masks_are_in_the_table_and_the_text(tmp_path):
    result = answer(planted(tmp_path, metadata=ORIENTED, y=np.transpose([[16, 16, 8, 4, 0.75, 0, 0, 0]])))
    columns, (row,) = result.to_table()
    assert (columns[7:9], row[7:]) == (("corner0_x", "corner0_y"), [20, 18, 20, 14, 12, 14, 12, 18])
    assert result.to_text()[0].endswith("  corners 20,18 20,14 12,14 12,18")

    result, area = answer(instance_segmenter(tmp_path)), (expected_logits(THINGS[0], SQUARE.size) > 0).sum()
    columns, rows = result.to_table()
    assert (columns[7:], rows[0][7:]) == (("mask_area",), [area])
    assert result.to_text()[0].endswith(f"  mask of {area} pixels")


def test_a_drawing_shows_masks_sure_keypoints_and_turned_outlines(tmp_path):
    photo, colour = painted((640, 640)), ImageColor.getrgb(PALETTE[0])
    drawing = answer(planted(tmp_path, metadata=POSE, y=PEOPLE.T), photo).draw(photo)
    assert (drawing.getpixel((120, 240)), drawing.getpixel((1, 600))) == (colour, (0, 0, 0))

    diamond = np.transpose([[16, 16, 8 * 2**0.5, 8 * 2**0.5, 0.75, 0, 0, np.pi / 4]])
    drawing = answer(planted(tmp_path, metadata=ORIENTED, y=diamond), photo).draw(photo)
    assert (drawing.getpixel((400, 400)), drawing.getpixel((479, 479))) == (colour, (0, 0, 0))

    result = answer(instance_segmenter(tmp_path, THINGS[:1]), photo)
    inside = np.s_[40:-5, 5:-5]  # without the outline and the label
    tinted = np.asarray(result.draw(photo)).any(2)
    np.testing.assert_array_equal(tinted[inside], whole_mask(result.detections[0], photo.size)[inside])


def test_no_label_covers_an_earlier_one():
    painter = BoxPainter(photo := painted((300, 300)))
    painter.label((100, 100, 110, 110), "first", 0.9, PALETTE[0])
    before = np.array(photo)
    for colour in PALETTE[1:]:
        painter.label((100, 100, 110, 110), "later", 0.5, colour)
    was_label = before.any(2)
    assert (np.asarray(photo) == before)[was_label].all()
    assert {ImageColor.getrgb(each) for each in PALETTE[:10]} <= {each for _, each in photo.getcolors(2**16)}


def test_classes_share_no_colour_until_the_palette_is_used_up():
    colours = class_colours([3, 23, 3, *range(100, 119)])
    assert [colours[3], colours[23]] == [PALETTE[3], PALETTE[4]]
    assert sorted(list(colours.values())[:20]) == sorted(PALETTE)
    assert colours[118] == PALETTE[18]
