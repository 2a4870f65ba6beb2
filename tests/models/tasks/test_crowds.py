"""Photos with more candidates than the device ranks, from detectors whose answers are known."""

import numpy as np
import pytest

import convserve
from tests.models.accuracy import loaded
from tests.models.runners import runner_of
from tests.models.tasks.test_detection import END_TO_END, SPLIT, SQUARE, TAIL, answer, assert_found
from tests.models.tasks.tiny import SIDE, ULTRALYTICS, painted, planted, save

PILE, SMALL = 2100, 40
"""So many of the best anchors have one box. Behind them are small boxes that overlap nothing."""
WHITE = painted((SIDE, SIDE), white=(0, 0, SIDE, SIDE))


def crowd(pile=PILE):
    """Shuffled rows of centre, size and three classes' scores, all exact in fp16, and the detections among them."""
    order = np.arange(SMALL)
    small = np.zeros((SMALL, 7))
    small[:, :4] = np.c_[2 + order % 8 * 4, 2 + order // 8 * 4, np.full((SMALL, 2), 2)]
    small[order, 4 + order % 3] = (127 - order) / 256
    rows = np.r_[np.tile([16, 16, 20, 20, 0.75, 0, 0], (pile, 1)), small]
    found = [
        (s.argmax(), s.max(), x - 1, y - 1, x + 1, y + 1)
        for (x, y), s in zip(small[:, :2], small[:, 4:], strict=True)
    ]
    return np.random.default_rng(0).permutation(rows), [(0, 0.75, 6, 6, 26, 26), *found]


ROWS, FOUND = crowd()


def crowd_in_bright_photos(folder, name="model"):
    """A detector that sees the crowd in a white photo. Its scores fall with the photo's brightness."""
    body = "g = GlobalAveragePool(x) m = ReduceMean<axes=[1], keepdims=0>(g) s = Mul(m, scores) y = Add(s, boxes)"
    is_score = (np.arange(7) >= 4)[:, None]
    parts = {"scores": np.float32([ROWS.T * is_score]), "boxes": np.float32([ROWS.T * ~is_score])}
    return save(folder, body, metadata=ULTRALYTICS, name=name, **parts)


def answer_on(device, path, **options):
    with loaded(path, device, check=False) as model:
        (result,) = runner_of(model).predict_each([SQUARE], runner_of(model).task.options(**options))
    return result


def test_boxes_behind_thousands_of_better_candidates_are_found(tmp_path, device):
    result = answer_on(device, planted(tmp_path, metadata=ULTRALYTICS, y=ROWS.T))
    assert_found(result, FOUND)
    assert result.warnings is None


def test_an_objectness_multiplies_the_scores_of_a_crowd(tmp_path, device):
    head = np.c_[ROWS[:, :4], np.full(len(ROWS), 0.75), ROWS[:, 4:]]
    result = answer_on(device, planted(tmp_path, {"layout": "yolov5"}, y=head), threshold=0.3)
    assert_found(result, [(index, 0.75 * score, *box) for index, score, *box in FOUND if 0.75 * score > 0.3])


@pytest.mark.parametrize("pile", [3, PILE])
def test_a_yolov7_of_one_class_is_scored_by_its_objectness_alone(tmp_path, device, pile):
    rows, found = crowd(pile)
    head = np.c_[rows[:, :4], rows[:, 4:].max(1), np.full(len(rows), 0.5)]
    with loaded(planted(tmp_path, {"layout": "yolov7"}, y=head), device, max_batch_size=1) as model:
        (result,) = runner_of(model).predict_each([SQUARE], runner_of(model).task.options())
    assert_found(result, [(0, *rest) for _, *rest in found])


def test_turned_boxes_of_a_crowd_keep_their_own_angles(tmp_path, device):
    angles = np.where(ROWS[:, 2] == 2, np.pi / 4, 0)
    path = planted(tmp_path, metadata=ULTRALYTICS | {"task": "obb"}, y=np.c_[ROWS, angles].T)
    grown = np.add(FOUND[1:], (2**0.5 - 1) * np.array([0, 0, -1, -1, 1, 1]))
    assert_found(answer_on(device, path), [FOUND[0], *grown], 0.006)


def test_more_detections_than_the_device_ranks_may_be_asked_for(tmp_path):
    result = answer(planted(tmp_path, metadata=ULTRALYTICS, y=ROWS.T), iou=1, max_detections=PILE + 10)
    assert_found(result, FOUND[:1] * PILE + FOUND[1:11])


def test_only_the_best_30000_candidates_compete(tmp_path):
    rows, found = crowd(pile=29_990)
    assert_found(answer(planted(tmp_path, metadata=ULTRALYTICS, y=rows.T), threshold=0), found[:11])


def test_a_file_that_chooses_four_boxes_gives_more_when_asked_with_each_class_of_an_anchor(tmp_path, device):
    scores = np.random.default_rng(0).permutation(18).reshape(6, 3) / 32
    corners = np.arange(6)[:, None] + [0, 0, 9, 9]
    path = planted(tmp_path, None, ULTRALYTICS, f"{SPLIT} {END_TO_END}", TAIL, b=corners.T, s=scores.T)
    pairs = [(index, score, *corners[anchor]) for (anchor, index), score in np.ndenumerate(scores)]
    expected = sorted(pairs, key=lambda pair: -pair[1])[:11]
    assert_found(answer_on(device, path, threshold=0.1, max_detections=11), expected)


@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
def test_detr_gives_more_boxes_than_its_default_when_asked(tmp_path, device, scores):
    logits = np.random.default_rng(0).permutation(36).reshape(9, 4) / 8 - 2
    boxes = np.c_[np.arange(4, 13), np.full((9, 3), 8)]
    settings = {"layout": "detr", "scores": scores, "max_detections": 3}
    path = planted(tmp_path, settings, pred_boxes=boxes / SIDE, logits=logits)
    if scores == "softmax":  # the last class is "no object", and a query has only its best of the others
        table = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True))[:, :3]
        table *= table == table.max(1, keepdims=True)
    else:
        table = 1 / (1 + np.exp(-logits))
    pairs = [(index, score, query, 4, query + 8, 12) for (query, index), score in np.ndenumerate(table)]
    expected = sorted(pairs, key=lambda pair: -pair[1])[:7]
    assert_found(answer_on(device, path, threshold=0, max_detections=7), expected)


def test_a_crowd_is_found_among_other_photos(tmp_path):
    model = convserve.load(crowd_in_bright_photos(tmp_path), "cpu")
    answers = model.predict([SQUARE, WHITE, SQUARE, WHITE])
    assert [len(boxes) for boxes in answers] == [0, len(FOUND), 0, len(FOUND)]


def test_a_crowded_jpeg_that_the_device_gives_up_on_the_second_time_goes_to_the_host(
    tmp_path, gpu, monkeypatch
):
    """The second run may get the other lane, which has no memory for the file and still holds another's crop."""
    from convserve.engine.cuda.device.cropper import Cropper

    def crop(cropper, pictures, to, original=Cropper.crop):
        calls.append(pictures)
        original(cropper, [another] if len(calls) == 2 else pictures, to)

    def decode_failed(cropper, original=Cropper.decode_failed):
        return np.ones(1, bool) if len(calls) == 2 else original(cropper)

    WHITE.save(file := tmp_path / "white.jpg")
    with loaded(crowd_in_bright_photos(tmp_path), "cuda", check=False, jpeg="device") as model:
        calls, another = [], runner_of(model).prepare(SQUARE).picture
        monkeypatch.setattr(Cropper, "crop", crop)
        monkeypatch.setattr(Cropper, "decode_failed", decode_failed)
        (result,) = runner_of(model).predict_each([file], runner_of(model).task.options())
    assert calls[0][0].is_jpeg
    assert_found(result, FOUND)


def test_only_a_crowded_photo_brings_its_head_off_the_device(tmp_path, gpu, monkeypatch):
    from convserve.engine.cuda.device.runtime import Stream

    def download(stream, data, address, original=Stream.download):
        sizes.append(data.nbytes)
        original(stream, data, address)

    sizes, candidates, head = [], 2048 * 7 * 4, len(ROWS) * 8 * 2
    with loaded(crowd_in_bright_photos(tmp_path), "cuda", check=False, jpeg="host") as model:
        monkeypatch.setattr(Stream, "download", download)
        batch = [runner_of(model).prepare(photo) for photo in (SQUARE, WHITE, WHITE)]
        usual, strict = runner_of(model).task.options(), runner_of(model).task.options(threshold=0.8)
        results = runner_of(model).predict_batch(batch, [usual, strict, usual])
        runner_of(model).predict_batch(batch[:1], [usual])
    assert [len(result.detections) for result in results] == [0, 0, len(FOUND)]
    assert sizes == [3 * candidates, head, candidates]


@pytest.mark.matrix
def test_a_crowded_photo_that_overflows_gets_all_its_boxes(tmp_path, gpu, caplog):
    body = """g = GlobalAveragePool(x) huge = Conv(g, up) on = Relu(huge) back = Conv(on, down)
        m = ReduceMean<axes=[1], keepdims=0>(back) s = Mul(m, scores) y = Add(s, boxes)"""
    is_score = (np.arange(7) >= 4)[:, None]
    constants = {
        "up": np.float32([2**15, 2**14, 2**14]).reshape(1, 3, 1, 1),
        "down": np.full((1, 1, 1, 1), 2.0**-16),
        "scores": np.float32([ROWS.T * is_score]),
        "boxes": np.float32([ROWS.T * ~is_score]),
    }
    path = save(tmp_path, body, metadata=ULTRALYTICS, **constants)
    with loaded(path, "cuda in auto", max_batch_size=2) as model:
        runner = runner_of(model)
        dark, white = runner.predict_each([painted((SIDE, SIDE)), WHITE], runner.task.options())
    assert "in fp32, one at a time" in caplog.text
    assert not dark.detections
    assert_found(white, FOUND)
