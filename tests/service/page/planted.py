"""Tiny models whose answers are planted, or follow simply from the photo."""

import json

import numpy as np
import onnx

from tests.models.onnx.files import model

SIDE = 128
"""The height and width of a planted detector's input."""
CROWD_LABELS = [f"{colour} {thing}" for colour in ("red", "tall", "parked") for thing in "ABCDEF"]


def _save(folder, name, graph, **settings):
    onnx.save(graph, folder / f"{name}.onnx")
    (folder / f"{name}.convserve.json").write_text(json.dumps({"mean": 0, "std": 1, **settings}))
    return folder / f"{name}.onnx"


def _constant(**outputs):
    """A graph that gives these outputs, without their batch axis, for any photo."""
    body, constants = "pooled = GlobalAveragePool(x) ", {}
    for name, values in outputs.items():
        body += f"{name}_zeros = Conv(pooled, {name}_weights) "
        body += (
            f"{name}_shaped = Reshape({name}_zeros, {name}_shape) {name} = Add({name}_shaped, {name}_values) "
        )
        constants[f"{name}_weights"] = np.zeros((len(values), 3, 1, 1))
        constants[f"{name}_shape"] = [0, len(values)] + [1] * (values.ndim - 1)
        constants[f"{name}_values"] = values
    return model(body, f"float[N,3,{SIDE},{SIDE}] x", " ".join(outputs), **constants)


def save_crowd(folder):
    """Like a street: 60 overlapping boxes of 18 classes score over 0.25, and 40 more under it.

    Each has a weaker twin, which suppression drops. Every score is a value of the page's slider.
    """
    random, count = np.random.default_rng(0), 100
    centres = random.normal((64, 70), (26, 12), (count, 2)).clip(8, 120)
    boxes = np.hstack([centres, random.uniform((4, 6), (20, 36), (count, 2))])
    percents = np.concatenate([random.integers(26, 100, 60), random.integers(2, 25, 40)])
    classes = np.eye(len(CROWD_LABELS))[np.arange(count) % len(CROWD_LABELS)]
    anchors = [np.hstack([boxes, classes * (percents[:, None] - less) / 100]) for less in (0, 1)]
    graph = _constant(y=np.vstack(anchors).T)
    return _save(folder, "crowd", graph, layout="yolov8", labels=CROWD_LABELS, crop="squash")


def _save_yolo(folder, task, outputs, **metadata):
    """Files of Ultralytics' other tasks are known by their metadata."""
    graph = _constant(**outputs)
    metadata |= {"task": task, "names": {0: "thing"}, "imgsz": [SIDE, SIDE], "stride": 32}
    onnx.helper.set_model_props(graph, {key: str(value) for key, value in metadata.items()})
    onnx.save(graph, folder / f"{task}.onnx")
    return folder / f"{task}.onnx"


def _one_object(*columns):
    """A head whose first anchor has these values, and whose other anchors find nothing."""
    return np.pad(np.array(columns, float)[:, None], [(0, 0), (0, 335)])


def save_pose(folder):
    """A person whose right ankle, the last of COCO's 17 keypoints, is hidden."""
    keypoints = [(44 + 10 * (index % 5), 20 + 5 * index, 0.9 if index < 16 else 0.2) for index in range(17)]
    head = _one_object(64, 64, 56, 100, 0.9, *np.ravel(keypoints))
    return _save_yolo(folder, "pose", {"output0": head}, kpt_shape=[17, 3])


def save_oriented(folder):
    return _save_yolo(folder, "obb", {"output0": _one_object(64, 64, 50, 20, 0.9, 0.6)})


def save_instances(folder):
    """An object whose mask is the part of its box above the input's diagonal."""
    prototypes = np.zeros((32, SIDE // 4, SIDE // 4))
    prototypes[0] = 1 - 2 * np.tri(SIDE // 4)
    head = _one_object(64.3, 60.6, 48, 60, 0.9, *np.eye(32)[0])
    return _save_yolo(folder, "segment", {"output0": head, "output1": prototypes})


def save_ink_finder(folder):
    """A segmenter of one channel, whose class is what is dark."""
    graph = model(
        "y = Conv(x, dark, bias)", "float[N,3,32,32] x", dark=np.full((1, 3, 1, 1), -2.0), bias=[3.0]
    )
    settings = {"task": "segmentation", "scores": "sigmoid", "labels": ["ink"], "interpolation": "nearest"}
    return _save(folder, "ink", graph, crop="squash", **settings)


def save_depth(folder):
    """Its depth is 3 where the photo has no red, and 13 where it has most."""
    graph = model("y = Conv(x, red, bias)", "float[N,3,128,64] x", red=[[[[10.0]], [[0]], [[0]]]], bias=[3.0])
    return _save(folder, "depth", graph, task="image", crop="squash")


def save_enlarger(folder):
    """It doubles the photo's size, and swaps its red and blue."""
    body = 'swapped = Conv(x, swap) y = Resize<mode="nearest">(swapped, , twice)'
    graph = model(body, "float[N,3,128,64] x", swap=np.eye(3)[::-1, :, None, None], twice=[1.0, 1, 2, 2])
    return _save(folder, "enlarger", graph, task="image", crop="squash")


def save_tagger(folder):
    """Like SigLIP, it has tiny sigmoid scores: logits of -8 and -11 for white, and 3 less for black."""
    graph = model(
        "pooled = GlobalAveragePool(x) logits = Conv(pooled, weights, bias) y = Flatten(logits)",
        "float[N,3,32,32] x",
        weights=np.ones((2, 3, 1, 1)),
        bias=[-11.0, -14],
    )
    return _save(folder, "tags", graph, task="classification", scores="sigmoid", labels=["a hen", "a car"])


def save_cut(folder):
    """A classifier that is cut at CumSum, which we lack. A third of its MACs come before that."""
    body = """
        first = Conv(x, three) summed = CumSum(first, axis) second = Conv(summed, six)
        pooled = GlobalAveragePool(second) y = Flatten(pooled)
    """
    graph = model(
        body, "float[N,3,32,32] x", three=np.ones((3, 3, 1, 1)), six=np.eye(6, 3)[..., None, None], axis=3
    )
    return _save(folder, "cut", graph, task="classification")


def save_any_size(folder):
    """A classifier whose input has the photo's shape, with a shorter side of 32."""
    body = "first = Conv(x, weights) pooled = GlobalAveragePool(first) y = Flatten(pooled)"
    graph = model(body, "float[N,3,H,W] x", weights=np.eye(3)[..., None, None])
    return _save(folder, "any-size", graph, task="classification", keep_shape={"shorter": 32})


MODELS = (
    save_crowd,
    save_pose,
    save_oriented,
    save_instances,
    save_ink_finder,
    save_depth,
    save_enlarger,
    save_tagger,
    save_cut,
    save_any_size,
)
