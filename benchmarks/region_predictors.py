"""What someone would use in place of a pipeline or of tiles. Like `predictors.py`, it is their command too."""

import io
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image

from benchmarks.predictors import Predictor, run_as_command

DETECTOR, SECOND = "detector.onnx", "second.onnx"


class RapidOcr(Predictor):
    """RapidOCR with its defaults, but without its third network, which we don't run: it flips upside-down lines."""

    field = "detections"

    def __init__(self, model: Path, device: str = "cpu") -> None:
        from rapidocr import RapidOCR

        self.read = RapidOCR(
            params={
                "Det.model_path": str(model.with_name(DETECTOR)),
                "Rec.model_path": str(model.with_name(SECOND)),
                "Global.use_cls": False,
                "Global.log_level": "error",
                "EngineConfig.onnxruntime.use_cuda": device != "cpu",
            }
        )
        self.read._load_det_model(), self.read._load_rec_model()  # or it would load them at the first page

    def predict(self, file: bytes) -> list[dict[str, Any]]:
        page = self.read(file)
        lines = zip(page.boxes.tolist(), page.txts, strict=True)
        return [{"polygon": corners, "then": {"text": text}} for corners, text in lines]

    def from_python(self, result: Any) -> list[dict[str, Any]]:
        return [{"polygon": each.polygon, "then": {"text": each.then.text}} for each in result]


class TiledYolox(Predictor):
    """A loop over tiles and the whole photo, with OpenCV's NMS. A box that a larger half covers is dropped."""

    field = "detections"
    TILE, OVERLAP, THRESHOLD = 416, 0.2, 0.25

    def __init__(self, model: Path, device: str = "cpu") -> None:
        providers = ["CPUExecutionProvider" if device == "cpu" else "CUDAExecutionProvider"]
        self.session = onnxruntime.InferenceSession(model, providers=providers)
        grids = [(x, y, step) for step in (8, 16, 32) for y, x in np.ndindex(*[self.TILE // step] * 2)]
        self.cells, self.strides = np.split(np.float32(grids), [2], 1)

    def predict(self, file: bytes) -> list[dict[str, Any]]:
        import cv2

        photo = np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))[..., ::-1]
        gain = self.TILE / max(photo.shape)
        found = [self.detect(cv2.resize(photo, None, fx=gain, fy=gain)) / gain]
        step = int((1 - self.OVERLAP) * self.TILE)
        starts = ([*range(0, side - self.TILE, step), max(side - self.TILE, 0)] for side in photo.shape[:2])
        for top, left in product(*starts):
            tile = photo[top : top + self.TILE, left : left + self.TILE]
            found.append(self.detect(tile) + np.array([left, top, left, top]))
        boxes = np.concatenate(found)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        sides = np.minimum(boxes[:, None, 2:], boxes[:, 2:]) - np.maximum(boxes[:, None, :2], boxes[:, :2])
        is_covered = (sides.clip(0).prod(2) > areas[:, None] / 2) & (areas > areas[:, None])
        return [{"box": box} for box in boxes[~is_covered.any(1)].tolist()]

    def detect(self, pixels: np.ndarray) -> np.ndarray:
        import cv2

        batch = np.full((1, 3, self.TILE, self.TILE), 114, np.float32)
        batch[0, :, : pixels.shape[0], : pixels.shape[1]] = pixels.transpose(2, 0, 1)
        rows = self.session.run(None, {self.session.get_inputs()[0].name: batch})[0][0]
        scores = rows[:, 4] * rows[:, 5:].max(1)
        rows, cells, strides, scores = (
            x[scores > self.THRESHOLD] for x in (rows, self.cells, self.strides, scores)
        )
        sides = np.exp(rows[:, 2:4]) * strides
        corners = (rows[:, :2] + cells) * strides - sides / 2
        kept = list(cv2.dnn.NMSBoxes(np.hstack([corners, sides]), scores, self.THRESHOLD, 0.45))
        return np.hstack([corners, corners + sides])[kept]


if __name__ == "__main__":
    run_as_command(globals())
