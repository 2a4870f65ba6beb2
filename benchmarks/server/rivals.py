"""What someone would write in place of convserve: Pillow and onnxruntime behind FastAPI or LitServe.

Both get the same preprocessing and the same ONNX graph as convserve's CPU backend, and give the same reply.
"""

import argparse
import io
import json
from pathlib import Path
from typing import Any

import litserve
import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from PIL import Image

from benchmarks.server.load import HOST


def export_for_rivals(source: str | Path, folder: Path) -> Path:
    """Writes the model.onnx and recipe.json that `Classifier` reads."""
    from convserve.engine.cores import available_cores  # here, to keep convserve out of the rivals' processes
    from convserve.engine.cpu.onnx_export import export
    from convserve.models.formats.readers import read_checkpoint

    checkpoint = read_checkpoint(source)
    steps = checkpoint.preprocessing
    recipe = {"resize": steps.resize[0], "size": steps.size[0], "mean": steps.mean, "std": steps.std}
    recipe |= {"labels": checkpoint.labels, "cores": available_cores()}
    folder.mkdir()
    (folder / "recipe.json").write_text(json.dumps(recipe))
    (folder / "model.onnx").write_bytes(export(checkpoint.graph).SerializeToString())
    return folder


class Classifier:
    def __init__(self, folder: Path, spin: bool = False) -> None:
        recipe = json.loads((folder / "recipe.json").read_text())
        self.resize, self.size, self.labels = recipe["resize"], recipe["size"], recipe["labels"]
        self.mean, self.std = (np.array(recipe[key], np.float32)[:, None, None] for key in ("mean", "std"))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = recipe["cores"]
        options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
        self.input = self.session.get_inputs()[0].name

    def preprocess(self, file: bytes) -> np.ndarray:
        image = Image.open(io.BytesIO(file)).convert("RGB")
        width, height = (int(self.resize * side / min(image.size)) for side in image.size)
        left, top = round((width - self.size) / 2), round((height - self.size) / 2)
        image = image.resize((width, height), Image.Resampling.BICUBIC)
        pixels = np.asarray(image.crop((left, top, left + self.size, top + self.size)))
        planes = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
        return ((planes / 255 - self.mean) / self.std)[None]

    def run(self, batch: np.ndarray) -> np.ndarray:
        return self.session.run(None, {self.input: batch})[0][0]

    def postprocess(self, logits: np.ndarray) -> dict[str, Any]:
        scores = np.exp(logits - logits.max())
        scores /= scores.sum()
        best = np.argsort(-scores)[:5].tolist()
        return {
            "results": [
                {
                    "predictions": [
                        {"index": i, "label": self.labels[i], "score": float(scores[i])} for i in best
                    ]
                }
            ]
        }


def serve_fastapi(folder: Path, port: int, spin: bool, replay: bool = False) -> None:
    """The image is the body, which spares it form parsing, and the work is done off the event loop."""
    app, model = FastAPI(), Classifier(folder, spin)
    if replay:
        logits = model.run(np.ones((1, 3, model.size, model.size), np.float32))
        model.run = lambda batch: logits

    @app.get("/health")
    async def health() -> str:
        return "ok"

    @app.post("/predict")
    async def predict(request: Request) -> dict[str, Any]:
        file = await request.body()
        return await run_in_threadpool(lambda: model.postprocess(model.run(model.preprocess(file))))

    uvicorn.run(app, host=HOST, port=port)  # with uvloop and httptools, which the `clients` extra brings


class Api(litserve.LitAPI):
    def __init__(self, folder: Path, spin: bool) -> None:
        super().__init__()
        self.folder, self.spin = folder, spin

    def setup(self, device: str) -> None:
        self.model = Classifier(self.folder, self.spin)

    def decode_request(self, request: Request) -> np.ndarray:
        return self.model.preprocess(request["file"].file.read())  # it takes forms or JSON, but no bare image

    def predict(self, batch: np.ndarray) -> np.ndarray:
        return self.model.run(batch)

    def encode_response(self, logits: np.ndarray) -> dict[str, Any]:
        return self.model.postprocess(logits)


def serve_litserve(folder: Path, port: int, spin: bool) -> None:
    """A worker process for each core. No batching, which gains nothing on a CPU and would add its timer."""
    cores = json.loads((folder / "recipe.json").read_text())["cores"]
    server = litserve.LitServer(Api(folder, spin), accelerator="cpu", workers_per_device=cores)
    server.run(host=HOST, port=port, generate_client_file=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["fastapi", "litserve"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument(
        "--spin", action="store_true", help="let idle threads spin, as onnxruntime does by default"
    )
    parser.add_argument(
        "--replay", action="store_true", help="for FastAPI: leave the network out, as a GPU would"
    )
    args = parser.parse_args()
    if args.framework == "fastapi":
        serve_fastapi(args.folder, args.port, args.spin, args.replay)
    else:
        serve_litserve(args.folder, args.port, args.spin)
