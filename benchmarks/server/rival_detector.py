"""What someone would write to serve a YOLO export: Pillow, NumPy and FastAPI. It leaves the network out.

It letterboxes each frame into a float tensor, and finds the boxes in the output that onnxruntime gave at start-up.
"""

import argparse
import io
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from PIL import Image

from benchmarks.server.load import HOST

SIDE, THRESHOLD, IOU = 640, 0.25, 0.7


def letterbox(image: Image.Image) -> tuple[np.ndarray, float, tuple[int, int]]:
    """The input tensor, the scale, and the photo's corner in it."""
    scale = SIDE / max(image.size)
    width, height = (round(side * scale) for side in image.size)
    canvas, corner = Image.new("RGB", (SIDE, SIDE), (114,) * 3), ((SIDE - width) // 2, (SIDE - height) // 2)
    canvas.paste(image.resize((width, height), Image.Resampling.BILINEAR), corner)
    planes = np.asarray(canvas).transpose(2, 0, 1).astype(np.float32, order="C")
    planes *= 1 / 255
    return planes[None], scale, corner


def find_boxes(
    output: np.ndarray, scale: float, corner: tuple[int, int], size: tuple[int, int]
) -> list[dict[str, Any]]:
    candidates = output[:, output[4:].max(0) > THRESHOLD].T
    scores, classes = candidates[:, 4:].max(1), candidates[:, 4:].argmax(1)
    centres, sides = candidates[:, :2], candidates[:, 2:4]
    starts, ends, areas = centres - sides / 2, centres + sides / 2, sides.prod(1)
    found, left = [], np.argsort(-scores)
    while len(left):
        best, left = left[0], left[1:]
        shared = (np.minimum(ends[best], ends[left]) - np.maximum(starts[best], starts[left])).clip(0).prod(1)
        left = left[(shared <= IOU * (areas[best] + areas[left] - shared)) | (classes[left] != classes[best])]
        box = ((np.array([starts[best], ends[best]]) - corner) / scale).clip(0, size).ravel().tolist()
        index = int(classes[best])
        found.append({"index": index, "label": str(index), "score": float(scores[best]), "box": box})
    return found


def serve(model: Path, port: int) -> None:
    app, session = FastAPI(), onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    ((output,),) = session.run(None, {"input": np.full((1, 3, SIDE, SIDE), 0.5, np.float32)})

    def detect(file: bytes) -> dict[str, Any]:
        image = Image.open(io.BytesIO(file)).convert("RGB")
        _, scale, corner = letterbox(image)
        return {"results": [{"detections": find_boxes(output, scale, corner, image.size)}]}

    @app.get("/health")
    async def health() -> str:
        return "ok"

    @app.post("/predict")
    async def predict(request: Request) -> dict[str, Any]:
        return await run_in_threadpool(detect, await request.body())

    uvicorn.run(app, host=HOST, port=port)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    serve(args.model, args.port)
