"""Compares the trained DETR with transformers and its Pillow processor, on a photo cut to 16:9, 3:1 and a square.

    python -m tests.models.convert.trained_detr PHOTO [--device cpu] [--model facebook/detr-resnet-50]

It also prints the time that each shape's first photo takes beyond its second. It exits with 1 unless the boxes are
the same, within 1 px and 0.01 on the CPU, and twice that on a GPU.
"""

import argparse
import sys
from time import perf_counter

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

import convserve

SOURCE = "facebook/detr-resnet-50"
SIZES = [(1280, 720), (1500, 500), (720, 720), (720, 1280)]


def reference(network, processor, photo):
    """Rows of class, score and clipped box, the best first."""
    with torch.no_grad():
        outputs = network(**processor(photo, return_tensors="pt"))
    (found,) = processor.post_process_object_detection(outputs, 0.5, [photo.size[::-1]])
    rows = np.column_stack([found["labels"], found["scores"], found["boxes"].numpy().clip(0, photo.size * 2)])
    return rows[np.argsort(-rows[:, 1])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default=SOURCE, help="or a folder that it has been converted into")
    args = parser.parse_args()
    network = transformers.DetrForObjectDetection.from_pretrained(SOURCE).eval()
    processor = transformers.DetrImageProcessorPil.from_pretrained(SOURCE)
    model, agrees, slack = convserve.load(args.model, args.device), True, 1 if args.device == "cpu" else 2
    for size in SIZES:
        photo, seconds = ImageOps.fit(Image.open(args.photo).convert("RGB"), size), []
        for _ in range(2):
            started = perf_counter()
            (found,) = model.predict(photo)
            seconds.append(perf_counter() - started)
        ours, theirs = (
            np.array([[x.index, x.score, *x.box] for x in found]),
            reference(network, processor, photo),
        )
        print(
            f"{size}: {len(ours)} boxes for {len(theirs)}; the first photo took {seconds[0] - seconds[1]:.2f} s more"
        )
        if not len(ours) == len(theirs) > 0:
            agrees = False
            continue
        # Nearly equal scores may come in either order.
        errors = np.abs(ours[:, None] - theirs)
        errors = errors[errors.sum(2).argmin(0), np.arange(len(theirs))]
        wrong_class, score, box = errors[:, 0].any(), errors[:, 1].max(), errors[:, 2:].max()
        print(f"    scores within {score:.1e}, boxes within {box:.3f} px")
        agrees &= not wrong_class and score <= 0.01 * slack and box <= slack
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
