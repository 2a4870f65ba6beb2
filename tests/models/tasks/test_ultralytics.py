"""Ultralytics' exports, with no settings file, against its own predictor on the same files."""

from functools import cache

import numpy as np
import onnx
import pytest
from PIL import Image, ImageOps

import convserve
from convserve.engine import devices
from convserve.models.formats.readers import read_checkpoint
from convserve.models.tasks import choose_task
from tests.models.accuracy import loaded
from tests.models.onnx.files import original_outputs
from tests.models.tasks import yolo
from tests.models.tasks.test_instances import whole_mask
from tests.models.tasks.tiny import turned

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore")]
pytest.importorskip("torch")

SIZE, THRESHOLD = 96, 0.25
TOLERANCES = {"cpu": (1, 0.01), "cuda": (2, 0.02), "cuda in auto": (2, 0.02), "cuda in fp32": (1, 0.01)}
"""In the photo's pixels, and of the score."""
MASK_IOUS = {"cpu": 0.98, "cuda in auto": 0.95}
EXPORTS = {
    "v5 of any size": ("yolov5n", {"dynamic": True}),
    "v8": ("yolov8n", {}),
    "v8 in opset 12": ("yolov8n", {"opset": 12}),
    "11": ("yolo11n", {}),
    "26": ("yolo26n", {"nms": False}),
    "v8 with suppression": ("yolov8n", {"nms": True, "iou": 0.4, "batch": 2}),
    "pose": ("yolov8n-pose", {}),
    "masks": ("yolov8n-seg", {"nms": True}),
    "oriented": ("yolov8n-obb", {}),
    "pose, end to end": ("yolo26n-pose", {"nms": False}),
    "masks of any size": ("yolov8n-seg", {"dynamic": True}),
    "oriented, end to end": ("yolo26n-obb", {"nms": False}),
    "semantic": ("yolo26n-sem", {}),
    "classes": ("yolov8n-cls", {}),
}
INSTANCES = [name for name in EXPORTS if name.startswith(("pose", "masks", "oriented"))]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def export(name, size=SIZE):
        if name == "original v5":
            return in_the_original_layout(export("v8", size), tmp_path_factory.mktemp("v5") / "v5.onnx")
        architecture, options = EXPORTS[name]
        return yolo.export(tmp_path_factory.mktemp("yolo"), architecture, size, **options)

    return export


def in_the_original_layout(source, path):
    """The same boxes and scores as the first YOLOv5 would give them, with an objectness, and with its metadata."""
    tail = onnx.parser.parse_graph(
        """tail () => (float y) { rows = Transpose<perm=[0,2,1]>(output0) parts = Constant<value_ints=[4,4]>()
        boxes, scores = Split<axis=2>(rows, parts) axes = Constant<value_ints=[2]>() best = ReduceMax(scores, axes)
        object = Sqrt(best) given = Div(scores, object) y = Concat<axis=2>(boxes, object, given) }"""
    )
    model = onnx.load(source)
    model.graph.node.extend(tail.node)
    model.graph.output[0].CopyFrom(tail.output[0])
    onnx.helper.set_model_props(model, {"names": str(list(yolo.NAMES)), "stride": "32"})
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A wide one, a tall one, and a JPEG that is stored on its side, at sizes whose scales leave remainders."""
    folder = tmp_path_factory.mktemp("photos")
    yolo.photo("zidane").resize((413, 233)).save(folder / "wide.png")
    yolo.photo("bus").resize((271, 359)).save(folder / "tall.jpg")
    (folder / "turned.jpg").write_bytes(turned(yolo.photo("bus").resize((215, 330)), "JPEG"))
    return sorted(folder.iterdir())


def predicted(path, photo, threshold, size, iou=0.7):
    (result,) = _predictor(path)([photo], conf=threshold, iou=iou, imgsz=size, verbose=False)
    return rows_of(result)


def rows_of(result):
    """Ultralytics' rows of box, score and class. Of an oriented box, it is the upright one around it, clipped."""
    found = result.boxes if result.obb is None else result.obb
    return np.c_[np.clip(found.xyxy.numpy(), 0, result.orig_shape[::-1] * 2), found.conf, found.cls]


_predictor = cache(lambda path: yolo.library().YOLO(path))


def assert_all_among(rows, others, pixels, score):
    """Each row has a match of its class, unless its score is so near the threshold that the match may be cut."""
    for row in rows[rows[:, 4] > THRESHOLD + score]:
        assert (np.abs(others - row) <= [pixels] * 4 + [score, 0]).all(1).any(), f"nothing matches {row}"


@pytest.mark.parametrize(
    ("name", "device", "size"),
    [
        (name, "cpu", SIZE)
        for name in (*EXPORTS, "original v5")
        if name not in (*INSTANCES, "semantic", "classes")
    ]
    + [
        (name, device, SIZE)
        for name in ("v8", "original v5", "11", "26", "v8 with suppression")
        for device in ("cuda", "cuda in fp32")
        if (name, device) != ("11", "cuda")  # it has a test of its own
    ]
    + [("11", "cuda", 640)],
)
def test_the_boxes_are_those_of_ultralytics(exported, photos, name, device, size):
    with loaded(exported(name, size), device, check=False) as model:
        answers = [model.predict([photo])[0] for photo in photos]
    for photo, found in zip(photos, answers, strict=True):
        source, iou = ("v8", 0.45) if name == "original v5" else (name, 0.7)
        expected = predicted(exported(source, size), photo, THRESHOLD, size, iou)
        assert (expected[:, 4] > THRESHOLD + 0.02).sum() >= 2
        assert [each.label for each in found] == [yolo.NAMES[each.index] for each in found]
        actual = np.array([(*each.box, each.score, each.index) for each in found])
        assert_all_among(expected, actual, *TOLERANCES[device])
        assert_all_among(actual, expected, *TOLERANCES[device])


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in INSTANCES]
    + [(name, "cuda in auto") for name in ("pose", "masks", "oriented")]
    + [("oriented", "cuda in fp32")],
)
def test_keypoints_corners_and_masks_are_those_of_ultralytics(exported, photos, name, device):
    path, (pixels, score) = exported(name, SIZE), TOLERANCES[device]
    with loaded(path, device, check=False, max_batch_size=1) as model:
        answers = model.predict(photos)
    for photo, found in zip(photos, answers, strict=True):
        (result,) = _predictor(path)([photo], imgsz=SIZE, retina_masks=True, verbose=False)
        expected, actual = rows_of(result), np.array([(*each.box, each.score, each.index) for each in found])
        assert (expected[:, 4] > THRESHOLD + 0.02).sum() >= 2
        assert_all_among(expected, actual, pixels, score)
        assert_all_among(actual, expected, pixels, score)
        for index in np.flatnonzero(expected[:, 4] > THRESHOLD + score):
            distances = np.abs(actual - expected[index]) / ([pixels] * 4 + [score, 1e-3])
            ours = found[distances.max(1).argmin()]
            if result.keypoints is not None:
                errors = np.abs(np.array(ours.keypoints) - result.keypoints.data[index].numpy())
                assert (errors <= [pixels, pixels, score]).all()
            elif result.obb is not None:
                np.testing.assert_allclose(ours.polygon, result.obb.xyxyxyxy[index], 0, pixels)
            else:
                mask, theirs = whole_mask(ours, result.orig_shape[::-1]), result.masks.data[index].numpy() > 0
                assert (mask & theirs).sum() / (mask | theirs).sum() >= MASK_IOUS[device]


@pytest.mark.parametrize(("device", "share"), [("cpu", 0.9999), ("cuda", 0.99)])
def test_a_semantic_mask_is_that_of_ultralytics(exported, photos, device, share):
    with loaded(exported("semantic"), device, check=False, max_batch_size=1) as model:
        answers = model.predict(photos)
    for photo, found in zip(photos, answers, strict=True):
        (result,) = _predictor(exported("semantic"))([photo], imgsz=SIZE, verbose=False)
        assert len(found.segments) == len(yolo.NAMES)
        assert (found.pixels == result.semantic_mask.data.numpy()).mean() >= share


def test_a_detector_with_near_ties_is_within_twice_the_error_of_torch_in_fp16(exported, photos):
    """In one photo an anchor's two best classes are 0.004 apart, which is less than any fp16 can tell."""
    import torch

    network = yolo.build("yolo11n", SIZE).model.fuse(verbose=False)
    from ultralytics.data.augment import LetterBox  # only now, once the library has been set offline

    letterbox = LetterBox((SIZE, SIZE))
    pixels = [letterbox(image=np.asarray(ImageOps.exif_transpose(Image.open(photo)))) for photo in photos]
    batch = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        exact, halved = network(batch)[0].numpy(), network.half()(batch.half())[0].float().numpy()

    with loaded(exported("11"), "cuda", check=False) as model:
        ours, answers = model.run({"images": batch.numpy()})["output0"], model.predict(photos)
    for rows in slice(4), slice(4, None):  # every anchor's box, and then its score for every class
        assert np.abs(ours - exact)[:, rows].max() <= 2 * np.abs(halved - exact)[:, rows].max()
    for photo, found in zip(photos, answers, strict=True):
        expected = predicted(exported("11"), photo, THRESHOLD, SIZE)
        actual = np.array([(*each.box, each.score, 0) for each in found])
        expected[:, 5] = 0  # the scores above settle the classes, as far as fp16 can
        assert_all_among(expected, actual, *TOLERANCES["cuda"])
        assert_all_among(actual, expected, *TOLERANCES["cuda"])


def kernels_to_candidates(path):
    """The launches of the served graph at batch 1, from a picture's bytes."""
    checkpoint = read_checkpoint(path)
    graph = choose_task(path.stem, checkpoint)[1]
    return [
        launch.kernel for launch in devices.plan(graph, checkpoint.preprocessing.normalization, 1).launches
    ]


def test_yolov8n_takes_at_most_72_launches_from_bytes_to_candidates(tmp_path):
    kernels = kernels_to_candidates(yolo.export(tmp_path, "yolov8n", 640, tuple(map(str, range(80)))))
    assert len(kernels) <= 72
    assert kernels[-2:] == ["yolo_head", "candidates"]


@pytest.mark.parametrize("name", ["11", "26", "v8 with suppression", "v8 in opset 12"])
def test_other_heads_are_one_launch_too(exported, name):
    assert kernels_to_candidates(exported(name))[-2:] == ["yolo_head", "candidates"]


def test_the_head_from_torchs_newer_exporter_is_one_launch(tmp_path, monkeypatch):
    import torch

    def export(*args, original=torch.onnx.export, **options):
        return original(*args, **options | {"dynamo": True, "external_data": False})

    monkeypatch.setattr(torch.onnx, "export", export)
    path = yolo.export(tmp_path, "yolov8n", SIZE, opset=18, simplify=False)
    assert kernels_to_candidates(path)[-2:] == ["yolo_head", "candidates"]


@pytest.mark.parametrize("name", ["26", "masks"])
def test_tensors_get_the_files_own_outputs(exported, photos, name):
    batch = {"images": np.float32([yolo.photo("bus").resize((SIZE, SIZE))] * 2).transpose(0, 3, 1, 2) / 255}
    outputs = convserve.load(exported(name), "cpu").run(batch)
    for actual, expected in zip(outputs.values(), original_outputs(exported(name), batch), strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual[:, :10], expected[:, :10], atol=1e-2)  # later rows nearly tie


@pytest.mark.parametrize("size", [(SIZE, SIZE), (64, 128)], ids=["cropped", "stretched"])
def test_a_classifier_gives_the_scores_of_ultralytics(exported, photos, size):
    path = exported("classes", size)
    for photo, found in zip(photos, convserve.load(path, "cpu").predict(photos), strict=True):
        (result,) = _predictor(path)([photo], imgsz=size, verbose=False)
        expected = dict(zip(yolo.NAMES, result.probs.data.tolist(), strict=True))
        assert {each.label: each.score for each in found} == pytest.approx(expected, abs=1e-5)


def without_metadata(source, folder):
    model = onnx.load(source)
    del model.metadata_props[:]
    onnx.save(model, folder / "bare.onnx")
    (folder / "bare.convserve.json").write_text('{"task": "detection"}')
    return convserve.load(folder / "bare.onnx", "cpu")


@pytest.mark.parametrize("name", ["v8", "11", "26"])
def test_a_file_that_has_lost_its_metadata_is_recognised_by_its_values(exported, photos, tmp_path, name):
    def boxes(model):
        return [[(each.index, each.score, each.box) for each in found] for found in model.predict(photos)]

    assert boxes(without_metadata(exported(name), tmp_path)) == boxes(convserve.load(exported(name), "cpu"))


@pytest.mark.parametrize("name", ["pose", "oriented", "masks"])
def test_without_metadata_keypoints_angles_and_masks_are_not_taken_for_classes(
    exported, photos, tmp_path, name
):
    with pytest.raises(convserve.InputError, match='add "layout"'):
        without_metadata(exported(name), tmp_path).predict(photos)
