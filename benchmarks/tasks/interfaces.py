"""The interfaces that are timed (Python, command, HTTP, gRPC), for convserve and for its rival.

Every call ends with the answer as `Predictor.predict` returns it: a mask, for one, is an array.
"""

import io
import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from math import ceil, floor
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from PIL import Image

import convserve
from benchmarks.predictors import Predictor, Size
from benchmarks.region_predictors import DETECTOR, SECOND
from benchmarks.server.load import HOST, PATIENCE, Server, free_port, serving
from benchmarks.tasks import rival_server
from convserve.engine.backend import Precision
from convserve.service.front_end.grpc.protocol import INFERENCE, message


@dataclass(frozen=True)
class Photo:
    path: Path
    file: bytes
    size: Size


class Sides(NamedTuple):
    ours: Callable[[Photo], Any]
    theirs: Callable[[Photo], Any]


@dataclass(frozen=True)
class Contenders:
    """One model on both sides. Whatever an interface needs is started on first use, and ends with `stack`."""

    model: Path
    device: str
    precision: Precision
    rival_type: type[Predictor]
    rival_device: str
    stack: ExitStack

    def load_ours(self) -> convserve.Model:
        return convserve.load(self.model, self.device, precision=self.precision)

    def load_rival(self) -> Predictor:
        return self.rival_type(self.model, self.rival_device)

    @property
    def our_flags(self) -> list[str]:
        return ["--device", self.device, "--precision", self.precision]

    @cached_property
    def rival(self) -> Predictor:
        return self.load_rival()

    @cached_property
    def our_server(self) -> tuple[Server, grpc.Channel]:
        return self._serve(["convserve", "serve", f"model={self.model}", *self.our_flags], "/v2/health/ready")

    @cached_property
    def rival_server(self) -> tuple[Server, grpc.Channel]:
        arguments = [
            f"{self.rival_type.__module__}:{self.rival_type.__name__}",
            self.model,
            "--device",
            self.rival_device,
        ]
        return self._serve([rival_server.__name__, *arguments], "/health")

    def _serve(self, arguments: list[object], ready: str) -> tuple[Server, grpc.Channel]:
        port = free_port()
        server = self.stack.enter_context(serving(["-m", *arguments, "--grpc-port", port], ready))
        options = [*rival_server.UNLIMITED_MESSAGES, ("grpc.enable_http_proxy", 0)]
        return server, self.stack.enter_context(grpc.insecure_channel(f"{HOST}:{port}", options))


def in_python(contenders: Contenders) -> Sides:
    model, rival = contenders.stack.enter_context(closing(contenders.load_ours())), contenders.rival

    return Sides(
        lambda photo: rival.from_python(model.predict([photo.file])[0]),
        lambda photo: rival.predict(photo.file),
    )


def by_command(contenders: Contenders) -> Sides:
    """A new process for each photo, so most of the time goes on starting Python and loading the model."""
    model, rival = contenders.model, contenders.rival
    # An installed package has its bytecode. Without it, a checkout would be compiled anew for every photo.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}

    def run(*arguments: object) -> Any:
        done = subprocess.run(
            [sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True, env=environment
        )
        if done.returncode:
            raise SystemExit(f"{' '.join(done.args)} failed:\n{done.stderr}")
        return rival.from_json(json.loads(done.stdout))

    return Sides(
        lambda photo: run("convserve", "predict", model, photo.path, "--json", *contenders.our_flags),
        lambda photo: run(
            type(rival).__module__, type(rival).__name__, model, photo.path, contenders.rival_device
        ),
    )


def over_http(contenders: Contenders) -> Sides:
    (ours, _), (theirs, _), rival = contenders.our_server, contenders.rival_server, contenders.rival

    return Sides(
        lambda photo: rival.from_json(_post(ours, "/v1/models/model/predict", photo.file)["results"][0]),
        lambda photo: rival.from_json(_post(theirs, "/predict", photo.file)),
    )


def over_grpc(contenders: Contenders) -> Sides:
    (_, our_channel), (_, their_channel) = contenders.our_server, contenders.rival_server
    request, reply = message("inference.ModelInferRequest"), message("inference.ModelInferResponse")
    infer = our_channel.unary_unary(f"/{INFERENCE}/ModelInfer", request.SerializeToString, reply.FromString)
    predict = their_channel.unary_unary(f"/{rival_server.SERVICE}/{rival_server.METHOD}")
    rival = contenders.rival

    def ours(photo: Photo) -> Any:
        image = {
            "name": "image",
            "datatype": "BYTES",
            "shape": [1],
            "contents": {"bytes_contents": [photo.file]},
        }
        answer = infer(request(model_name="model", inputs=[image], outputs=[{"name": "result"}]), PATIENCE)
        return rival.from_json(json.loads(answer.raw_output_contents[0][4:]))  # its length comes first

    return Sides(ours, lambda photo: rival.from_json(json.loads(predict(photo.file, PATIENCE))))


def beside_two_calls(contenders: Contenders) -> Sides:
    """A pipeline, and a client of the same server that asks for the boxes, crops them, and sends all the crops at once.

    It sends them as BMP, which is exact and, on loopback, no slower than JPEG.
    """
    parts = (contenders.model.with_name(name) for name in (DETECTOR, SECOND))
    arguments = ["-m", "convserve", "serve", f"model={contenders.model}", *parts, *contenders.our_flags]
    server = contenders.stack.enter_context(serving(arguments))

    def results(model: str, body: bytes, kind: str = "image/jpeg") -> Any:
        return _post(server, f"/v1/models/{model}/predict", body, kind)["results"]

    def two_calls(photo: Photo) -> Any:
        detections = results(Path(DETECTOR).stem, photo.file)[0]["detections"]
        image, form = Image.open(io.BytesIO(photo.file)), io.BytesIO()
        for left, top, right, bottom in (each["box"] for each in detections):
            form.write(
                b'--crops-boundary\r\nContent-Disposition: form-data; name="file"; filename="crop"\r\n\r\n'
            )
            image.crop((floor(left), floor(top), ceil(right), ceil(bottom))).save(form, "BMP")
            form.write(b"\r\n")
        form.write(b"--crops-boundary--\r\n")
        found = results(Path(SECOND).stem, form.getvalue(), "multipart/form-data; boundary=crops-boundary")
        return [each | {"then": then} for each, then in zip(detections, found, strict=True)]

    return Sides(lambda photo: results("model", photo.file)[0]["detections"], two_calls)


def _post(server: Server, path: str, body: bytes, kind: str = "image/jpeg") -> Any:
    status, reply = server.call("POST", path, body, kind)
    if status != 200:
        raise SystemExit(f"{path} answered {status}: {reply.decode()}")
    return json.loads(reply)


INTERFACES: dict[str, Callable[[Contenders], Sides]] = {
    "Python": in_python,
    "command": by_command,
    "HTTP": over_http,
    "gRPC": over_grpc,
}
