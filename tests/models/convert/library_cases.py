"""Ultralytics' checkpoints and torchvision's detectors and segmenters, each against its own library.

The tests run a few cases. To run all, or those that are named, and print their largest errors:

    python -m tests.models.convert.library_cases [NAME...]
    python -m tests.emulator -m tests.models.convert.library_cases --device cuda [NAME...]
"""

import argparse
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.models.accuracy import loaded
from tests.models.convert.serving import convert
from tests.models.tasks import torchvision_models, yolo

SIZE, THRESHOLD = 128, 0.25
TOLERANCES = {"cpu": (1, 0.01), "cuda": (2, 0.02)}
"""In the photo's pixels, and of a score."""
SMALL = {"min_size": 128, "max_size": 200}
FEW_PROPOSALS = SMALL | {"rpn_post_nms_top_n_test": 30}


def photos(longer=311, shorter=196):
    """Wide, tall and square. Scaled to 200 and to 128, these two sides differ between float32 and float64."""
    wide, tall = yolo.photo("zidane"), yolo.photo("bus")
    square = tall.crop((0, 200, 810, 1010))
    return [wide.resize((longer, 175)), tall.resize((shorter, 259)), square.resize((150, 150))]


class Case(NamedTuple):
    model: Path
    expected: Callable
    """From a photo to the library's answer: rows of box, score, class and any keypoints, or a map or scores."""
    compare: Callable
    """Takes our answer, the library's and the device. It asserts that they agree, and returns the errors."""
    photos: Callable = photos


def rows_of(detections):
    return [
        (*each.box, each.score, each.index, *np.reshape(each.keypoints or [], (-1, 3))[:, :2].ravel())
        for each in detections
    ]


def compare_boxes(detections, expected, device):
    """Each box has a match on the other side, unless its score is so near the threshold that the match may be cut."""
    pixels, score = TOLERANCES[device]
    assert (expected[:, 4] > THRESHOLD + 0.02).sum() >= 2, "the photo has too few boxes to test"
    actual = np.array(rows_of(detections))
    allowed = np.array([pixels] * 4 + [score, 1e-9] + [pixels] * (expected.shape[1] - 6))
    errors = []
    for rows, others in (expected, actual), (actual, expected):
        for row in rows[rows[:, 4] > THRESHOLD + score]:
            errors.append(min(np.abs(others - row), key=lambda error: (error / allowed).max()))
            assert (errors[-1] <= allowed).all(), f"the nearest to {row} differs by {errors[-1]}"
    largest = np.max(errors, 0)
    return {"boxes": len(errors) / 2, "pixels": np.delete(largest, [4, 5]).max(), "score": largest[4]}


def compare_masks(segmented, probabilities, device):
    """A pixel may have another class only if the library's scores for the two are within the tolerance."""
    expected = probabilities.argmax(0)
    assert np.bincount(expected.ravel()).max() < 0.95 * expected.size, "one class covers the photo"
    ours = np.take_along_axis(probabilities, np.asarray(segmented.pixels, int)[None], 0)[0]
    error = (probabilities.max(0) - ours).max()
    assert error <= TOLERANCES[device][1], error
    return {"differing pixels": np.mean(segmented.pixels != expected), "score": error}


def compare_depths(image, expected, device):
    error = np.abs(np.squeeze(image.values) - expected).max() / np.ptp(expected)
    assert error <= TOLERANCES[device][1], error
    return {"of the range": error}


def compare_scores(predictions, expected, device):
    error = max(abs(each.score - expected[each.index]) for each in predictions)
    assert error <= TOLERANCES[device][1], error
    return {"score": error}


def save_best(folder, architecture, edit=lambda network: None):
    """A best.pt as Ultralytics' trainer leaves it: the whole network, pickled in fp16."""
    import torch

    model = yolo.build(architecture, SIZE, high_share=0.03)
    edit(model.model)
    arguments = {"imgsz": SIZE, "task": model.task, "data": "pets.yaml"}
    torch.save({"model": model.model.half(), "train_args": arguments}, folder / "best.pt")
    return folder / "best.pt"


def spread_rtdetr(network):
    """Untrained, its boxes are the anchors' own, and its scores are all about 0.01."""
    import torch

    head = network.model[-1]
    for layer in (*head.dec_bbox_head, head.enc_bbox_head):
        torch.nn.init.normal_(layer.layers[-1].weight, std=0.05)
    torch.nn.init.normal_(head.dec_score_head[-1].weight, std=0.1)
    with torch.no_grad():
        logits = network(torchvision_models.as_tensor(photos()[0].resize((SIZE, SIZE)))[None])[1][1]
        head.dec_score_head[-1].bias -= 1 + logits.flatten(0, 2).quantile(0.97, 0)


def with_own_statistics(network):
    """A classifier's checkpoint holds its transform, which the predictor uses."""
    from ultralytics.data.augment import classify_transforms

    network.transforms = classify_transforms(SIZE, (0.5, 0.4, 0.3), (0.2, 0.3, 0.4))


def semantic_probabilities(predictor, photo):
    """What the predictor chooses its classes from."""
    import torch
    from ultralytics.utils.ops import scale_masks

    with torch.no_grad():
        x = predictor.preprocess([np.array(photo)[..., ::-1]])
        logits = torch.nn.functional.interpolate(predictor.model(x), x.shape[2:], mode="bilinear")
    return scale_masks(logits, photo.size[::-1])[0].softmax(0).numpy()


def ultralytics(architecture, folder, edit=lambda network: None):
    best = save_best(folder, architecture, edit)
    assert convert(best, folder / "converted") == 0
    model = yolo.library().YOLO(best)

    def expected(photo):
        (result,) = model(photo, conf=THRESHOLD, retina_masks=True, verbose=False)
        if model.task == "classify":
            return result.probs.data.numpy()
        if model.task == "depth":
            return result.depth.data.numpy()
        if model.task == "semantic":
            probabilities = semantic_probabilities(model.predictor, photo)
            assert (probabilities.argmax(0) == result.semantic_mask.data.numpy()).mean() > 0.9999
            return probabilities
        found = result.boxes if result.obb is None else result.obb
        keypoints = [result.keypoints.xy.flatten(1)] if model.task == "pose" else []
        return np.column_stack(
            [np.clip(found.xyxy.numpy(), 0, photo.size * 2), found.conf, found.cls, *keypoints]
        )

    compare = {"classify": compare_scores, "semantic": compare_masks, "depth": compare_depths}
    return Case(folder / "converted", expected, compare.get(model.task, compare_boxes))


def detections_by(network, photo):
    import torch

    with torch.no_grad():
        (found,) = network([torchvision_models.as_tensor(photo)])
    keypoints = [found["keypoints"][..., :2].flatten(1)] if "keypoints" in found else []
    return np.column_stack([found["boxes"], found["scores"], found["labels"], *keypoints])


def detector(name, folder, **arguments):
    """From a state dict, or from the whole model if it has arguments that a state dict would lose."""
    import torch

    network = torchvision_models.build(name, **arguments)
    torch.save(network if arguments else network.state_dict(), folder / "model.pth")
    assert convert(folder / "model.pth", folder / "converted", "--arch", f"torchvision/{name}") == 0
    return Case(folder / "converted", partial(detections_by, network), compare_boxes)


def exported_detector(name, folder, **arguments):
    """As torchvision's manual exports it, from a list of photos, but with open sides. It has no settings file."""
    network, example = torchvision_models.build(name, **arguments), torchvision_models.as_tensor(photos()[0])
    options = {"opset_version": 11, "input_names": ["photo"], "dynamic_axes": {"photo": [1, 2]}}
    path = torchvision_models.export(network, folder / "model.onnx", [example], **options)
    # The file computes its sizes in float32, so on the usual photos it differs from torchvision in any runtime.
    return Case(path, partial(detections_by, network), compare_boxes, partial(photos, 310, 195))


def segmenter(name, folder, size=None):
    import torch
    import torchvision

    network = torchvision_models.build(
        name, size or (520, 520), **{} if "lraspp" in name else {"aux_loss": True}
    )
    torch.save({"model": network.state_dict()}, folder / "model.pth")
    flags = ["stretch", "--input-size", f"3,{size[0]},{size[1]}"] if size else ["pretrained"]
    source = folder / "model.pth", folder / "converted"
    assert convert(*source, "--arch", f"torchvision/{name}", "--preprocess", *flags) == 0
    transform = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    transform.resize_size = list(size or transform.resize_size)

    def expected(photo):
        with torch.no_grad():
            logits = network(transform(photo)[None])["out"]
        return (
            torch.nn.functional.interpolate(logits, photo.size[::-1], mode="bilinear")[0].softmax(0).numpy()
        )

    return Case(folder / "converted", expected, compare_masks)


CASES = {
    **{
        name: partial(ultralytics, name)
        for name in (
            "yolo11n",
            "yolo26n",
            "yolov8n-pose",
            "yolov8n-seg",
            "yolov8n-obb",
            "yolo26n-sem",
            "yolo26n-depth",
        )
    },
    "yolov8n-cls": partial(ultralytics, "yolov8n-cls", edit=with_own_statistics),
    "yolov8n-rtdetr": partial(ultralytics, "yolov8n-rtdetr", edit=spread_rtdetr),
    "rtdetr-l": partial(ultralytics, "rtdetr-l", edit=spread_rtdetr),
    "fasterrcnn-320": partial(detector, "fasterrcnn_mobilenet_v3_large_320_fpn"),
    "fasterrcnn-mobilenet": partial(detector, "fasterrcnn_mobilenet_v3_large_fpn", **FEW_PROPOSALS),
    "fasterrcnn": partial(detector, "fasterrcnn_resnet50_fpn", **FEW_PROPOSALS),
    "fasterrcnn-v2": partial(detector, "fasterrcnn_resnet50_fpn_v2", **FEW_PROPOSALS),
    "maskrcnn": partial(detector, "maskrcnn_resnet50_fpn", **FEW_PROPOSALS),
    "keypointrcnn": partial(detector, "keypointrcnn_resnet50_fpn", **FEW_PROPOSALS, num_keypoints=5),
    "retinanet": partial(detector, "retinanet_resnet50_fpn", **SMALL),
    "retinanet-v2": partial(detector, "retinanet_resnet50_fpn_v2", **SMALL),
    "fcos": partial(detector, "fcos_resnet50_fpn", **SMALL),
    "ssd": partial(detector, "ssd300_vgg16"),
    "ssdlite": partial(detector, "ssdlite320_mobilenet_v3_large"),
    "fasterrcnn.onnx": partial(exported_detector, "fasterrcnn_mobilenet_v3_large_fpn", **FEW_PROPOSALS),
    "maskrcnn.onnx": partial(exported_detector, "maskrcnn_resnet50_fpn", **FEW_PROPOSALS),
    "keypointrcnn.onnx": partial(exported_detector, "keypointrcnn_resnet50_fpn", **FEW_PROPOSALS),
    "retinanet.onnx": partial(exported_detector, "retinanet_resnet50_fpn", **SMALL),
    "ssdlite.onnx": partial(exported_detector, "ssdlite320_mobilenet_v3_large"),
    "fcn": partial(segmenter, "fcn_resnet50", size=(96, 128)),
    "deeplabv3": partial(segmenter, "deeplabv3_mobilenet_v3_large"),
    "lraspp": partial(segmenter, "lraspp_mobilenet_v3_large"),
}


def check(case, device, precision="auto"):
    """Asserts that the served model agrees with its library on every photo. Returns the largest errors."""
    options = {"threshold": THRESHOLD} if case.compare is compare_boxes else {}
    pictures = case.photos()
    with loaded(case.model, f"{device} in {precision}", check=False, max_batch_size=1) as model:
        answers = model.predict(pictures, **options)
    errors = [
        case.compare(ours, case.expected(photo), device)
        for ours, photo in zip(answers, pictures, strict=True)
    ]
    return {key: float(f"{max(each[key] for each in errors):.2g}") for key in errors[0]}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=CASES)
    parser.add_argument("--device", default="cpu", choices=TOLERANCES)
    parser.add_argument("--precision", default="auto")
    args, failures = parser.parse_args(), 0
    warnings.simplefilter("ignore")
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                errors = check(CASES[name](Path(folder)), args.device, args.precision)
                print(f"PASSED {name}: {errors}", flush=True)
            except Exception as error:
                print(f"FAILED {name}: {error!r}", flush=True)
                failures += 1
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
