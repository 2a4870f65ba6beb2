"""What someone would write in Python in place of convserve, for each task. None of it imports convserve.

As a script, it is their command: `python -m benchmarks.predictors Classifier MODEL.onnx PHOTO cpu` prints JSON.
"""

import base64
import io
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import ceil, floor
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnxruntime
from PIL import Image

Size = tuple[int, int]
"""Width and height."""


class Predictor(ABC):
    field: str
    """The key under which convserve's JSON has this task's answer."""

    @abstractmethod
    def __init__(self, model: Path, device: str = "cpu") -> None:
        """Loads the ONNX file, and runs nothing."""

    @abstractmethod
    def predict(self, file: bytes) -> Any:
        """The answer for a photo: a list of dictionaries, or an array."""

    def to_json(self, answer: Any) -> dict[str, Any]:
        return {self.field: answer}

    def from_json(self, result: dict[str, Any]) -> Any:
        """What a client makes of `to_json`, or of one of convserve's results."""
        return result[self.field]

    def from_python(self, result: Any) -> Any:
        """The answer in what convserve's `Model.predict` returns for a photo."""
        return [vars(entry) for entry in result]


class PillowPredictor(Predictor):
    """Pillow, NumPy and onnxruntime. The constants that its author would type come from the model's settings file."""

    def __init__(
        self, model: Path, device: str = "cpu", options: onnxruntime.SessionOptions | None = None
    ) -> None:
        self.settings = json.loads(model.with_suffix(".convserve.json").read_text())
        self.labels = self.settings.get("labels")
        self.filter = Image.Resampling[self.settings["interpolation"].upper()]
        self.mean, self.std = (np.float32(self.settings[key])[:, None, None] for key in ("mean", "std"))
        self.open(model, device, options)

    def open(self, model: Path, device: str, options: onnxruntime.SessionOptions | None) -> None:
        gpu = "CUDAExecutionProvider", {"device_id": int(device.partition(":")[2] or 0)}
        self.session = onnxruntime.InferenceSession(
            model, options, ["CPUExecutionProvider" if device == "cpu" else gpu]
        )
        self.input = self.session.get_inputs()[0].name

    def predict(self, file: bytes) -> Any:
        batch, size = self.preprocess(file)
        return self.postprocess(self.run(batch), size)

    @abstractmethod
    def postprocess(self, outputs: Sequence[np.ndarray], size: Size) -> Any:
        """The answer, from the network's outputs for a batch of one photo of this size."""

    def preprocess(self, file: bytes) -> tuple[np.ndarray, Size]:
        """The network's input, and the photo's size."""
        image = Image.open(io.BytesIO(file)).convert("RGB")
        planes = np.asarray(self.fit(image)).transpose(2, 0, 1).astype(np.float32, order="C")
        return ((planes / 255 - self.mean) / self.std)[None], image.size

    def fit(self, image: Image.Image) -> Image.Image:
        """Stretches the photo to the input's size, or resizes its shorter side and cuts a square from the centre."""
        if self.settings.get("crop") == "squash":
            return image.resize(self.settings["size"][::-1], self.filter)
        side, whole = (
            self.settings["size"][0],
            int if self.settings.get("rounding") == "transformers" else round,
        )
        width, height = _with_shorter_side(image.size, self.settings["resize"][0])
        left, top = whole((width - side) / 2), whole((height - side) / 2)
        return image.resize((width, height), self.filter).crop((left, top, left + side, top + side))

    def run(self, batch: np.ndarray) -> list[np.ndarray]:
        return self.session.run(None, {self.input: batch})

    def entry(self, index: int, score: float) -> dict[str, Any]:
        return {"index": index, "label": self.labels[index], "score": float(score)}


class Classifier(PillowPredictor):
    field = "predictions"

    def postprocess(self, outputs: Sequence[np.ndarray], size: Size) -> list[dict[str, Any]]:
        scores = _softmax(outputs[0][0])
        return [self.entry(index, scores[index]) for index in np.argsort(-scores)[:5].tolist()]


class Tagger(PillowPredictor):
    """Scores each label on its own, as SigLIP does."""

    field = "predictions"

    def postprocess(self, outputs: Sequence[np.ndarray], size: Size) -> list[dict[str, Any]]:
        scores = 1 / (1 + np.exp(-outputs[0][0]))
        return [self.entry(index, scores[index]) for index in np.argsort(-scores)[:5].tolist()]


class OpenVinoClassifier(Classifier):
    """The same with OpenVINO's defaults on the CPU, which compute in bfloat16 where the processor has it."""

    def open(self, model: Path, device: str, options: onnxruntime.SessionOptions | None) -> None:
        import openvino

        self.compiled = openvino.Core().compile_model(model, "CPU")

    def run(self, batch: np.ndarray) -> list[np.ndarray]:
        return list(self.compiled(batch).to_tuple())


class Regressor(PillowPredictor):
    field = "predictions"

    def postprocess(self, outputs: Sequence[np.ndarray], size: Size) -> list[dict[str, Any]]:
        return [self.entry(index, value) for index, value in enumerate(outputs[0][0])]


class Embedder(PillowPredictor):
    field = "embedding"

    def postprocess(self, outputs: Sequence[np.ndarray], size: Size) -> np.ndarray:
        return outputs[0][0]

    def to_json(self, answer: np.ndarray) -> dict[str, Any]:
        return {self.field: answer.tolist()}

    def from_python(self, result: np.ndarray) -> np.ndarray:
        return result


class PixelPredictor(PillowPredictor):
    """One whose answer is an array of pixels, which its JSON has as a PNG."""

    def to_json(self, answer: np.ndarray) -> dict[str, Any]:
        return {self.field: _to_png(answer)}

    def from_json(self, result: dict[str, Any]) -> np.ndarray:
        return _from_png(result[self.field])

    def from_python(self, result: Any) -> np.ndarray:
        return result.pixels


class Segmenter(PixelPredictor):
    field = "mask"

    def fit(self, image: Image.Image) -> Image.Image:
        return image.resize(self.settings["size"][::-1], self.filter)

    def postprocess(self, outputs: Sequence[np.ndarray], size: Size) -> np.ndarray:
        classes = Image.fromarray(outputs[0][0].argmax(0).astype(np.uint8))
        return np.asarray(classes.resize(size, Image.Resampling.NEAREST))


class SuperResolution(PixelPredictor):
    field = "image"

    def fit(self, image: Image.Image) -> Image.Image:
        return image

    def postprocess(self, outputs: Sequence[np.ndarray], size: Size) -> np.ndarray:
        return (outputs[0][0].clip(0, 1) * 255).round().astype(np.uint8).transpose(1, 2, 0)


class Depth(PillowPredictor):
    """Its answer is the depths at the photo's size. OpenCV's cubic is the one that transformers resizes them with."""

    field = "image"

    def postprocess(self, outputs: Sequence[np.ndarray], size: Size) -> np.ndarray:
        import cv2

        return cv2.resize(outputs[0][0], size, interpolation=cv2.INTER_CUBIC)

    def to_json(self, answer: np.ndarray) -> dict[str, Any]:
        black, white = float(answer.min()), float(answer.max())
        levels = ((answer - black) * (65535 / (white - black))).round().astype(np.uint16)
        return {self.field: _to_png(levels), "range": [black, white]}

    def from_json(self, result: dict[str, Any]) -> np.ndarray:
        black, white = result["range"]
        return _from_png(result[self.field]) * np.float32((white - black) / 65535) + np.float32(black)

    def from_python(self, result: Any) -> np.ndarray:
        return result.values


class Detr(PillowPredictor):
    field = "detections"
    SHORTER_SIDE, THRESHOLD = 800, 0.5

    def fit(self, image: Image.Image) -> Image.Image:
        return image.resize(_with_shorter_side(image.size, self.SHORTER_SIDE), self.filter)

    def postprocess(self, outputs: Sequence[np.ndarray], size: Size) -> list[dict[str, Any]]:
        (logits,), (boxes,) = outputs
        scores, centres, sides = _softmax(logits)[:, :-1], boxes[:, :2], boxes[:, 2:]
        corners = np.hstack([centres - sides / 2, centres + sides / 2]).clip(0, 1) * (size * 2)
        return [
            self.entry(int(scores[query].argmax()), scores[query].max()) | {"box": corners[query].tolist()}
            for query in np.flatnonzero(scores.max(1) > self.THRESHOLD)
        ]


class Ultralytics(Predictor):
    """Ultralytics' own predictor with its defaults, on a photo that OpenCV decodes, as its loader would."""

    field = "detections"
    TASK = "detect"
    OPTIONS: ClassVar[dict[str, Any]] = {}

    def __init__(self, model: Path, device: str = "cpu") -> None:
        from tests.models.tasks.yolo import library  # which keeps it offline

        self.yolo, self.device = library().YOLO(model, task=self.TASK), device
        # Its first call opens the file. Nothing reads this stream, so the network doesn't run.
        self.yolo(np.zeros((1, 1, 3), np.uint8), device=device, stream=True)
        self.labels = self.yolo.names

    def predict(self, file: bytes) -> list[dict[str, Any]]:
        import cv2

        image = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR)
        return self.entries(self.yolo(image, device=self.device, verbose=False, **self.OPTIONS)[0])

    def entries(self, result: Any) -> list[dict[str, Any]]:
        return [self.entry(*row) for row in result.boxes.data.tolist()]

    def entry(self, *row: float) -> dict[str, Any]:
        *box, score, index = row
        return {"index": int(index), "label": self.labels[int(index)], "score": score, "box": box}


class UltralyticsPose(Ultralytics):
    TASK = "pose"

    def entries(self, result: Any) -> list[dict[str, Any]]:
        pairs = zip(super().entries(result), result.keypoints.data.tolist(), strict=True)
        return [entry | {"keypoints": keypoints} for entry, keypoints in pairs]


class UltralyticsOriented(Ultralytics):
    TASK = "obb"

    def entries(self, result: Any) -> list[dict[str, Any]]:
        found, (height, width) = result.obb, result.orig_shape
        upright = found.xyxy.cpu().numpy().clip(0, (width, height) * 2)  # as convserve's `box` is
        rows = zip(upright.tolist(), found.data.tolist(), found.xyxyxyxy.tolist(), strict=True)
        return [self.entry(*box, *row[-2:]) | {"polygon": corners} for box, row, corners in rows]


class UltralyticsMasks(Ultralytics):
    """With `retina_masks`, which gives masks at the photo's size as we do. Each is then cut to its box."""

    TASK = "segment"
    MAX_DETECTIONS = 20
    """For both sides. Ultralytics takes about 50 MB for each mask of a 12 MP photo."""
    OPTIONS: ClassVar[dict[str, Any]] = {"retina_masks": True, "max_det": MAX_DETECTIONS}

    def entries(self, result: Any) -> list[dict[str, Any]]:
        entries = super().entries(result)
        for index, entry in enumerate(entries):
            left, top, right, bottom = entry["box"]
            cut = result.masks.data[index, floor(top) : ceil(bottom), floor(left) : ceil(right)]
            entry["mask"] = cut.cpu().numpy().astype(bool)
        return entries

    def to_json(self, answer: list[dict[str, Any]]) -> dict[str, Any]:
        return {self.field: [entry | {"mask": _to_png(entry["mask"])} for entry in answer]}

    def from_json(self, result: dict[str, Any]) -> list[dict[str, Any]]:
        return [entry | {"mask": _from_png(entry["mask"])} for entry in result[self.field]]

    def from_python(self, result: Any) -> list[dict[str, Any]]:
        return self.from_json({self.field: super().from_python(result)})


def _to_png(pixels: np.ndarray) -> str:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()


def _from_png(text: str) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(text))))


def _with_shorter_side(size: Size, side: int) -> Size:
    return int(side * size[0] / min(size)), int(side * size[1] / min(size))


def _softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def run_as_command(predictors: dict[str, Any]) -> None:
    name, model, photo, device = sys.argv[1:]
    predictor = predictors[name](Path(model), device)
    print(json.dumps(predictor.to_json(predictor.predict(Path(photo).read_bytes()))))


if __name__ == "__main__":
    run_as_command(globals())
