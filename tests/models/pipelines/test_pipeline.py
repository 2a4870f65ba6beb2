"""Pipelines in Python and on the command line."""

import csv
import io
import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

import convserve
from convserve.models.detector import MAX_REGIONS
from convserve.models.images.decoding import ImageError, ImageTooLarge
from convserve.service.cli import main
from tests.models.accuracy import loaded
from tests.models.pipelines.tiny import PLAIN, blotches, classifier, crop_of, crowd, finder, pipeline
from tests.models.tasks.tiny import ULTRALYTICS, colour_finder, painted, planted, save, turned
from tests.models.tasks.tiny_text import marks, recognizer, stripes, text_detector
from tests.service.servers import encode

BOXES = [(2.1, 3.3, 14.7, 12.2, 0), (16, 1, 31.9, 20.5, 2), (5, 14, 8, 31, 0), (20, 24, 32, 32, 1)]


@pytest.fixture
def both(tmp_path):
    return pipeline(tmp_path, finder(tmp_path, BOXES), classifier(tmp_path))


def upright(file):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(file)))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("settings", [{}, {"channels": "BGR", "resizer": "opencv", "crop": "squash"}])
def test_each_box_gets_the_result_of_its_crop_sent_alone(tmp_path, device, settings):
    second = classifier(tmp_path, **settings)
    path = pipeline(tmp_path, finder(tmp_path, BOXES), second)
    files = [turned(blotches(), "JPEG"), turned(blotches(seed=1)), encode(blotches((90, 90), 2), "JPEG")]
    with loaded(path, device, max_batch_size=4) as model, loaded(second, device, max_batch_size=4) as alone:
        for file, detections in zip(files, model.predict(files, top_k=4), strict=True):
            crops = [crop_of(upright(file), each.box) for each in detections]
            assert len(crops) == 4
            assert [each.then for each in detections] == alone.predict(crops, top_k=4)


def test_the_boxes_are_the_detectors_own_and_only_the_chosen_labels_go_on(tmp_path):
    detector = finder(tmp_path, BOXES)
    path = pipeline(tmp_path, detector, classifier(tmp_path), labels="[red, green]")
    (found,), (own,) = (convserve.load(each, "cpu").predict([blotches()]) for each in (path, detector))
    assert [(x.label, x.score, x.box) for x in found] == [(x.label, x.score, x.box) for x in own]
    assert [bool(each.then) for each in found] == [True, False, True, True]


def test_the_detector_takes_the_threshold_and_the_classifier_top_k(both):
    (found,) = convserve.load(both, "cpu").predict([blotches()], top_k=2, threshold=0.75)
    assert [len(each.then) for each in found] == [2, 2]
    assert convserve.load(both, "cpu").predict([blotches()], threshold=1) == [[]]


@pytest.mark.parametrize("task", ["embedding", "segmentation", "detection", "pipeline", "tiles"])
def test_the_second_model_may_have_any_task(tmp_path, task):
    second = {
        "embedding": lambda: classifier(tmp_path, task="embedding"),
        "segmentation": lambda: save(tmp_path, "y = Relu(x)", {"task": "segmentation", **PLAIN}),
        "detection": lambda: colour_finder(tmp_path, settings={"threshold": 0.01}),
        "tiles": lambda: colour_finder(tmp_path, settings={"threshold": 0.01, "tile": 40}),
        "pipeline": lambda: pipeline(
            tmp_path, finder(tmp_path, BOXES[:2], "inner"), classifier(tmp_path), "inner"
        ),
    }[task]()
    photo = blotches()
    (found,) = convserve.load(pipeline(tmp_path, finder(tmp_path, BOXES), second), "cpu").predict([photo])
    expected = convserve.load(second, "cpu").predict([crop_of(photo, each.box) for each in found])
    assert len(found) == 4
    for each, alone in zip(found, expected, strict=True):
        if task == "segmentation":
            np.testing.assert_array_equal(each.then.pixels, alone.pixels)
        else:
            assert len(alone)
            assert list(each.then) == list(alone)


@pytest.mark.parametrize("degrees", [-30, 20, 70, 110])
def test_an_oriented_box_is_turned_upright_the_short_way_and_not_mirrored(tmp_path, degrees):
    head = np.array([[16, 16, 20, 10, 0.9, 0, 0, np.radians(degrees)]]).T
    detector = planted(tmp_path, None, ULTRALYTICS | {"task": "obb"}, y=head)
    second = save(tmp_path, "y = Relu(x)", {"task": "segmentation", **PLAIN}, name="colours")
    quarters = painted((320, 320), red=(0, 0, 160, 160), green=(160, 0, 320, 160), blue=(0, 160, 320, 320))
    photo = quarters.rotate(-((degrees + 45) % 90 - 45))
    ((found,),) = convserve.load(pipeline(tmp_path, detector, second), "cpu").predict([photo])
    mask = found.then.pixels
    assert mask.shape == pytest.approx((100, 200) if abs(degrees) < 45 else (200, 100), abs=1)
    assert [mask[10, 10], mask[10, -10], mask[-10, 10], mask[-10, -10]] == [0, 1, 2, 2]


def test_a_box_with_no_pixels_has_no_second_result(tmp_path, caplog):
    path = pipeline(tmp_path, finder(tmp_path, [(2, 0, 9, 4, 0), (2, 12, 9, 18, 1)]), classifier(tmp_path))
    (found,) = convserve.load(path, "cpu").predict([blotches((160, 80))])  # the first box lies in the padding
    assert [bool(each.then) for each in found] == [False, True]
    assert "1 of the boxes have no `then`, the first because the region has no pixels" in caplog.text


def test_too_many_regions_are_refused(tmp_path):
    model = convserve.load(pipeline(tmp_path, crowd(tmp_path, MAX_REGIONS + 1), classifier(tmp_path)), "cpu")
    with pytest.raises(ImageTooLarge, match="has 4,097 regions, over the limit of 4,096"):
        model.predict([blotches()])


def test_a_bad_photo_is_named(both):
    with pytest.raises(ImageError, match="image 1: the file is not an image"):
        convserve.load(both, "cpu").predict([blotches(), b"text"])


def test_text_is_in_reading_order_and_what_cannot_be_read_is_dropped(tmp_path):
    # The tiny detector sees any colour as text, and the tiny recogniser reads white as a space.
    detector = text_detector(tmp_path, {"pixel_threshold": 0.05, "threshold": 0.05, "unclip_ratio": 0.01})
    page = marks((800, 736), (40, 300, 200, 348))
    page.paste(stripes("rrrgggbbb"), (400, 100))
    page.paste(stripes("gggbbb"), (40, 104))
    page.paste(stripes("bbbbbrrrrrggggg").rotate(-90, expand=True), (600, 400))  # it runs down the page
    (lines,) = convserve.load(pipeline(tmp_path, detector, recognizer(tmp_path)), "cpu").predict([page])
    assert [each.then.text for each in lines] == ["gb", "rgb", "brg"]


def test_it_has_a_summary_but_no_tensors(both):
    with convserve.load(both, "cpu") as model:
        assert {layer.name.partition("/")[0] for layer in model.summary().layers} == {"detector", "then"}
        for call in model.embed, model.explain, model.run:
            with pytest.raises(convserve.InputError, match="both is a pipeline"):
                call([blotches()])


@pytest.fixture
def command(capsys, tmp_path):
    blotches().save(tmp_path / "photo.png")

    def run(name, model, *flags, photo=True, status=0):
        arguments = [name, model, *[tmp_path / "photo.png"] * photo, *flags]
        assert main([*map(str, arguments), *["--device", "cpu"] * photo]) == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return run


def test_the_command_prints_json_text_and_csv(command, both):
    (expected,) = convserve.load(both, "cpu").predict([blotches()], top_k=2)
    labels = [each.label for found in expected for each in found.then]
    detections = json.loads(command("predict", both, "--json", "--top-k", 2))["detections"]
    assert [each["label"] for found in detections for each in found["then"]["predictions"]] == labels
    assert [
        row["then_label"] for row in csv.DictReader(command("predict", both, "--csv", "--top-k", 2).split())
    ] == labels
    assert command("predict", both, "--top-k", 2).splitlines()[2].split()[-1] == labels[0]
    assert "then_label" in command("predict", both, "--csv", "--threshold", 1)  # even if nothing is found


def test_the_drawing_labels_each_box_with_the_second_result(command, both, tmp_path, monkeypatch):
    texts = []
    monkeypatch.setattr(
        ImageDraw.ImageDraw, "text", lambda pen, place, text, *rest: texts.append(text.split()[0])
    )
    command("predict", both, "--draw", tmp_path / "drawn")
    assert texts == [each.then[0].label for each in convserve.load(both, "cpu").predict([blotches()])[0]]


def test_the_drawing_has_a_second_models_own_inside_each_box(command, tmp_path):
    second = save(tmp_path, "y = Sub(one, x)", {"task": "image", "size": 32, **PLAIN}, one=1.0)
    command(
        "predict",
        pipeline(tmp_path, finder(tmp_path, [(8, 8, 30, 30, 0)]), second),
        "--draw",
        tmp_path / "drawn",
    )
    drawn, photo = np.asarray(Image.open(tmp_path / "drawn/photo.png")).astype(int), np.asarray(blotches())
    assert np.abs(drawn - (255 - photo))[60:130, 60:130].mean() < 20
    np.testing.assert_array_equal(drawn[:, :30], photo[:, :30])


def test_reports_cover_both_networks_and_other_commands_ask_for_one(command, both, tmp_path):
    for name in "summary", "plan", "trace":
        text = command(name, both, photo=name == "trace")
        assert "detector/" in text
        assert "then/" in text
    assert "it is a pipeline, and this takes one network" in command("bench", both, photo=False, status=1)
    assert "use --json" in command("predict", both, "--embeddings", tmp_path / "e.npy", status=1)
