"""Serves trained models by their hub ids, and compares the replies with transformers. Run it by hand.

SigLIP is served twice: by its id, and as a classifier of `TAGS`.

python -m tests.models.convert.trained PHOTO...
"""

import io
import socket
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import httpx
import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

DETR, VIT, DINO = "facebook/detr-resnet-50", "google/vit-base-patch16-224", "facebook/dinov2-small"
SIGLIP = "google/siglip-base-patch16-224"
TAGS = [
    "a cat",
    "a dog",
    "a bus",
    "people in a street",
    "two men in suits",
    "an astronaut",
    "a cup of coffee",
]
SIZES = (640, 360), (900, 300), (480, 480), (480, 640)
"""The photos are cropped to these shapes in turn."""


def detr_error(result, outputs, processor, photo):
    """In pixels. The boxes must be the same in number and class."""
    (expected,) = processor.post_process_object_detection(outputs, 0.5, [photo.size[::-1]])
    order, found = expected["scores"].argsort(descending=True), result["detections"]
    assert [each["index"] for each in found] == expected["labels"][order].tolist() != []
    np.testing.assert_allclose([each["score"] for each in found], expected["scores"][order], atol=0.01)
    return np.abs(
        [each["box"] for each in found] - expected["boxes"][order].numpy().clip(0, photo.size * 2)
    ).max()


def vit_error(result, outputs, *_):
    scores = outputs.logits.softmax(1)[0]
    assert result["predictions"][0]["index"] == scores.argmax()
    return max(abs(each["score"] - scores[each["index"]].item()) for each in result["predictions"])


def embedding_error(result, outputs, *_):
    """In relative L2."""
    expected = outputs.pooler_output[0].numpy()
    return np.linalg.norm(result["embedding"] - expected) / np.linalg.norm(expected)


CASES = {
    DETR: (transformers.AutoModelForObjectDetection, detr_error, 1),
    VIT: (transformers.AutoModelForImageClassification, vit_error, 0.01),
    DINO: (transformers.AutoModel, embedding_error, 0.01),
    SIGLIP: (transformers.SiglipVisionModel, embedding_error, 0.01),
}


def wait_until_ready(client, server):
    while server.poll() is None:
        time.sleep(1)
        try:
            if client.get("/v2/health/ready").is_success:
                return
        except httpx.ConnectError:
            continue
    sys.exit("the server ended")


def predict(client, name, photo, **options):
    photo.save(file := io.BytesIO(), "PNG")
    reply = client.post(f"/v1/models/{name}/predict", content=file.getvalue(), params=options)
    (result,) = reply.raise_for_status().json()["results"]
    return result


def report(name, errors, bound):
    print(name, *(f"{each:.1e}" for each in errors), flush=True)
    assert np.max(errors) <= bound


def pillow_processor(name):
    return transformers.AutoImageProcessor.from_pretrained(name, backend="pil")


@torch.no_grad()
def compare(client, photos):
    for name, (kind, error, bound) in CASES.items():
        model, processor = kind.from_pretrained(name), pillow_processor(name)
        errors = []
        for photo in photos:
            result = predict(client, name.partition("/")[2], photo)
            errors.append(error(result, model(**processor(photo, return_tensors="pt")), processor, photo))
        report(name, errors, bound)


def compare_tags(client, photos):
    pipeline = transformers.pipeline(
        "zero-shot-image-classification", SIGLIP, image_processor=pillow_processor(SIGLIP)
    )
    errors = []
    for photo in photos:
        expected = {each["label"]: each["score"] for each in pipeline(photo, TAGS)}
        found = predict(client, "tags", photo, top_k=len(TAGS))["predictions"]
        assert len(found) == len(TAGS)
        print(f"  {found[0]['label']}: {found[0]['score']:.4f}")
        errors.append(max(abs(each["score"] - expected[each["label"]]) for each in found))
    report("tags", errors, 1e-3)


def main(folder):
    photos = [
        ImageOps.fit(Image.open(path).convert("RGB"), size) for path, size in zip(sys.argv[1:], cycle(SIZES))
    ]
    command = sys.executable, "-m", "convserve"
    (folder / "tags.txt").write_text("\n".join(TAGS))
    flags = "--labels", folder / "tags.txt", "--output", folder / "tags"
    subprocess.run([*command, "convert", SIGLIP, *flags], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = "--host", "127.0.0.1", "--port", str(port), "--max-batch-size", "1"
    with subprocess.Popen([*command, "serve", *CASES, folder / "tags", *flags]) as server:
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client:
                wait_until_ready(client, server)
                compare(client, photos)
                compare_tags(client, photos)
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
