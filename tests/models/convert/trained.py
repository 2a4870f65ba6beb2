"""Serves three trained models by their hub ids, and compares the replies with transformers. Run it by hand.

python -m tests.models.convert.trained PHOTO...
"""

import io
import socket
import subprocess
import sys
import time

import httpx
import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

DETR, VIT, DINO = "facebook/detr-resnet-50", "google/vit-base-patch16-224", "facebook/dinov2-small"


def detr_error(result, outputs, processor, photo):
    """In pixels. The boxes must be the same in number and class."""
    (expected,) = processor.post_process_object_detection(outputs, 0.5, [photo.size[::-1]])
    order, found = expected["scores"].argsort(descending=True), result["detections"]
    assert [each["index"] for each in found] == expected["labels"][order].tolist() != []
    return np.abs(
        [each["box"] for each in found] - expected["boxes"][order].numpy().clip(0, photo.size * 2)
    ).max()


def vit_error(result, outputs, *_):
    scores = outputs.logits.softmax(1)[0]
    assert result["predictions"][0]["index"] == scores.argmax()
    return max(abs(each["score"] - scores[each["index"]].item()) for each in result["predictions"])


def dino_error(result, outputs, *_):
    """In relative L2."""
    expected = outputs.pooler_output[0].numpy()
    return np.linalg.norm(result["embedding"] - expected) / np.linalg.norm(expected)


CASES = {
    DETR: (transformers.AutoModelForObjectDetection, detr_error, 2),
    VIT: (transformers.AutoModelForImageClassification, vit_error, 0.01),
    DINO: (transformers.AutoModel, dino_error, 0.01),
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


@torch.no_grad()
def compare(client, photos):
    for name, (kind, error, bound) in CASES.items():
        model, processor = kind.from_pretrained(name), transformers.AutoImageProcessor.from_pretrained(name)
        errors = []
        for photo in photos:
            photo.save(file := io.BytesIO(), "PNG")
            reply = client.post(f"/v1/models/{name.partition('/')[2]}/predict", content=file.getvalue())
            (result,) = reply.raise_for_status().json()["results"]
            errors.append(error(result, model(**processor(photo, return_tensors="pt")), processor, photo))
        print(name, *(f"{each:.1e}" for each in errors), flush=True)
        assert np.max(errors) <= bound


def main():
    sizes = (640, 480), (480, 640)  # 4:3, each way up in turn
    photos = [
        ImageOps.fit(Image.open(path).convert("RGB"), sizes[i % 2]) for i, path in enumerate(sys.argv[1:])
    ]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = "--host", "127.0.0.1", "--port", str(port), "--max-batch-size", "1"
    with subprocess.Popen([sys.executable, "-m", "convserve", "serve", *CASES, *flags]) as server:
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client:
                wait_until_ready(client, server)
                compare(client, photos)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
