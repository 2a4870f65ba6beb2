"""Detectors and image-to-image models with each sizing of their processors, against transformers' post-processing.

The tests run some of these cases. To run them all, on the CPU or on the emulated kernels:

    python -m tests.models.convert.transformers_cases [CASE...]
    python -m tests.emulator -m tests.models.convert.transformers_cases --device cuda [CASE...]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import convserve
from tests.models.convert import tiny_transformers as tiny
from tests.models.convert.serving import convert, photo

PHOTOS = photo(128, 72), photo(47, 141), photo(80, 80)
_PADDED = {"do_pad": True, "pad_size": {"height": 64, "width": 96}}
_SIZINGS = {
    "fixed": {"size": {"height": 64, "width": 96}},
    "edges": {"size": {"shortest_edge": 48, "longest_edge": 96}},
    "inside": {"size": {"max_height": 64, "max_width": 96}},
    "padded": {"size": {"max_height": 64, "max_width": 96}, **_PADDED},
}
_DETECTORS = {
    "Detr": tiny.detr,
    "ConditionalDetr": tiny.conditional_detr,
    "RTDetr": tiny.rt_detr,
    "Yolos": tiny.yolos,
}
_KEEPING = {"size": 56, "keep_aspect_ratio": True, "ensure_multiple_of": 14}
CASES = {
    f"{kind}-{name}": (build, kind, fields)
    for kind, build in _DETECTORS.items()
    for name, fields in _SIZINGS.items()
    if kind != "RTDetr" or name in ("fixed", "padded")  # it runs only on multiples of 32
} | {
    "DepthAnything": (tiny.depth_anything, "DPT", _KEEPING),
    "DepthAnything-padded": (
        tiny.depth_anything,
        "DPT",
        {"do_resize": False, "do_pad": True, "size_divisor": 14},
    ),
    "DPT": (tiny.dpt, "DPT", {"size": 32}),
    "GLPN": (tiny.glpn, "GLPN", {}),
    "Swin2SR": (tiny.swin2sr, "Swin2SR", {}),
    "Sapiens2": (tiny.sapiens2, "Sapiens2", {"size": 32}),
}
"""Each case's model, its processor's class, and that processor's fields."""


def check(case, folder, device="cpu", photos=PHOTOS):
    """Converts and serves a case. Returns its largest errors: of a box and a score, or of an image in grey levels."""
    build, kind, fields = CASES[case]
    backend = "" if kind == "Sapiens2" else "Pil"  # which has only torchvision's
    network, processor = build(), getattr(transformers, f"{kind}ImageProcessor{backend}")(**fields)
    assert convert(tiny.save(folder / "source", network, processor), folder / "out") == 0
    errors = []
    with convserve.load(folder / "out", device, max_batch_size=1, tune=False) as model, torch.no_grad():
        for image in photos:
            inputs = processor(image, return_tensors="pt")
            if kind == "Yolos":  # which takes no mask
                del inputs["pixel_mask"]
            compare = _box_errors if kind in _DETECTORS else _image_error
            errors.append(compare(model, image, processor, network(**inputs)))
    return np.max(errors, axis=0)


def _box_errors(model, image, processor, outputs):
    (expected,) = processor.post_process_object_detection(outputs, 0, [image.size[::-1]])
    (found,) = model.predict([image], threshold=0)
    assert len(found) == len(expected["scores"])
    boxes = expected["boxes"].numpy().clip(0, image.size * 2)
    errors = [
        min((np.abs(each.box - box).max(), abs(each.score - score)) for each in found if each.index == label)
        for box, score, label in zip(
            boxes, expected["scores"].tolist(), expected["labels"].tolist(), strict=True
        )
    ]
    return np.max(errors, axis=0)


def _image_error(model, image, processor, outputs):
    (result,) = model.predict([image])
    if "reconstruction" in outputs:
        colours = outputs.reconstruction[0, :, : 2 * image.height, : 2 * image.width].permute(1, 2, 0)
        expected, actual = (colours.clamp(0, 1) * 255).round().numpy(), result.pixels
    elif "alphas" in outputs:
        (matte,) = processor.post_process_image_matting(outputs, [image.size[::-1]])
        expected, actual = matte["alpha"][0].numpy() * 255, result.values * 255
    else:
        (depth,) = processor.post_process_depth_estimation(outputs, [image.size[::-1]])
        depth = depth["predicted_depth"].numpy()
        expected, actual = ((each - depth.min()) * 255 / np.ptp(depth) for each in (depth, result.values))
    assert actual.shape == expected.shape
    assert expected.std() > 10
    return np.abs(actual - expected).max()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES))
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    for case in args.cases:
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcome = check(case, Path(folder), args.device)
            except Exception as error:
                outcome = f"failed: {error!r}"
        print(f"{case}: {outcome}", flush=True)
