"""Measures how far fp16 moves a YOLO's keypoints, corners and masks: on our kernels, and in PyTorch.

    python -m tests.emulator -m tests.models.tasks.fp16_errors [--sizes 160 640]

The reference is Ultralytics' predictor in fp32, on its two photos at their full size, and the weights are random.
For keypoints it then rounds one part of the network at a time in PyTorch, to show where the error comes from.
"""

import argparse
import tempfile
from copy import deepcopy

import numpy as np
import torch

import convserve
from tests.models.tasks import yolo
from tests.models.tasks.test_instances import whole_mask

ARCHITECTURES = "yolov8n-pose", "yolov8n-obb", "yolov8n-seg"
HEAD = 22
"""The index of the last block of these networks."""


def in_torch(architecture, size, photos, change=None):
    """Each photo's boxes, and their points or masks. `change` makes the function to run from the fused network."""
    model = yolo.build(architecture, size)
    network = model.model.fuse(verbose=False)
    if change:
        forward = change(deepcopy(network))
        network.forward = lambda x, *_, **__: forward(x)
    answers = []
    for result in model(photos, imgsz=size, rect=False, retina_masks=True, verbose=False):
        found = result.boxes if result.obb is None else result.obb
        if result.masks is not None:
            parts = result.masks.data > 0
        else:
            parts = result.keypoints.data[..., :2] if result.obb is None else result.obb.xyxyxyxy
        answers.append((np.clip(found.xyxy.numpy(), 0, result.orig_shape[::-1] * 2), parts.numpy()))
    return answers


def on_kernels(path, photos, precision):
    with convserve.load(path, "cuda", tune=False, max_batch_size=1, precision=precision) as model:
        results = model.predict(photos)
    return [
        (
            np.array([each.box for each in found]),
            [
                whole_mask(each, photo.size) if each.mask else np.array(each.polygon or each.keypoints)[:, :2]
                for each in found
            ],
        )
        for photo, found in zip(photos, results, strict=True)
    ]


def halved(network):
    """What Ultralytics runs on a GPU with `half=True`, but with the suppression and the masks' scaling in fp32."""

    def widened(x):
        return x.float() if torch.is_tensor(x) else tuple(map(widened, x))

    network.half()
    return lambda x: widened(network(x.half())[0])


def rounding(blocks):
    """Rounds the weights and the activated outputs of these blocks' convolutions to fp16, as the kernels do."""

    def change(network):
        for name, module in network.model.named_modules():
            if not name or "dfl" in name or int(name.split(".")[0]) not in blocks:
                continue
            if is_convolution := isinstance(module, torch.nn.Conv2d):
                module.weight.data = module.weight.data.half().float()
            if hasattr(module, "act") or (is_convolution and not name.endswith("conv")):
                module.register_forward_hook(lambda module, x, y: y.half().float())
        return network

    return change


def pairs(expected, actual):
    """The points or masks of each two boxes that are each other's nearest."""
    for (boxes, parts), (other_boxes, other_parts) in zip(expected, actual, strict=True):
        distances = np.abs(boxes[:, None] - other_boxes).max(2)
        for index, other in enumerate(distances.argmin(1)):
            if distances[:, other].argmin() == index:
                yield parts[index], other_parts[other]


def describe(expected, actual):
    if expected[0][1].dtype == bool:
        ious, areas = np.array(
            [((a & b).sum() / (a | b).sum(), a.sum()) for a, b in pairs(expected, actual)]
        ).T
        missed = areas[ious < 0.95]
        return (
            f"{len(missed)} of {len(ious)} under 0.95, of up to {missed.max(initial=0):.0f} pixels; "
            f"the worst {ious.min():.3f}, the median {np.median(ious):.3f}"
        )
    errors = np.array([np.abs(a - b).max() for a, b in pairs(expected, actual)])
    return (
        f"{(errors > 2).sum()} of {len(errors)} over 2 px; "
        f"the worst {errors.max():.2f}, the median {np.median(errors):.2f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[160, 640])
    args = parser.parse_args()
    # The predictor sets this count too. The calibrated weights depend on it, and every build must have the same ones.
    torch.set_num_threads(yolo.library().utils.NUM_THREADS)
    photos = [yolo.photo(name) for name in ("bus", "zidane")]
    for size in args.sizes:
        for architecture in ARCHITECTURES:
            print(f"{architecture} at {size}")
            expected = in_torch(architecture, size, photos)
            with tempfile.TemporaryDirectory() as folder:
                path = yolo.export(folder, architecture, size)
                for precision in "fp16", "fp32":
                    figures = describe(expected, on_kernels(path, photos, precision))
                    print(f"  the kernels with {precision}: {figures}", flush=True)
            changes = {"PyTorch in fp16": halved}
            if architecture.endswith("pose"):
                changes["only the input rounded"] = lambda network: lambda x: network(x.half().float())
                changes["only the layers before the head rounded"] = rounding(range(HEAD))
                changes["only the head rounded"] = rounding([HEAD])
            for name, change in changes.items():
                print(f"  {name}: {describe(expected, in_torch(architecture, size, photos, change))}")


if __name__ == "__main__":
    main()
