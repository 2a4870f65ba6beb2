"""Damaged requests are read or refused, and nothing else. FUZZ_ROUNDS makes a longer run."""

import base64
import json
import random
import struct
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from convserve.engine.jpeg import read_jpeg
from convserve.models.images.jpeg import orientation_of
from convserve.models.tensors import Signature, TensorType
from convserve.service.front_end.http.uploads import read_uploads
from convserve.service.front_end.http.v2 import arrays, wire
from convserve.service.front_end.reception import status_of
from tests.models.fuzzing import ROUNDS, damage_bytes, damage_tree
from tests.service.scenes import turned_photo
from tests.service.servers import encode, picture

SIGNATURE = Signature({"e": TensorType(np.dtype(object), (1, 2))}, {})
MODEL = SimpleNamespace(
    signature=SIGNATURE, inputs={"a": (1, 2, 3)}, outputs={"y": (1, 2)}, preprocessing=True
)
TAIL = bytes(12) + struct.pack("<I", 2) + b"hi"
REQUEST = {
    "id": "1",
    "parameters": {"timeout": 5, "binary_data_output": True},
    "inputs": [
        {"name": "a", "datatype": "UINT8", "shape": [1, 2, 3], "data": [[[1, 2, 3], [4, 5, 6]]]},
        {"name": "b", "datatype": "FP16", "shape": [2, 3], "parameters": {"binary_data_size": 12}},
        {"name": "c", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 6}},
        {"name": "d", "datatype": "BYTES", "shape": [1], "data": ["aGk="]},
        {"name": "e", "datatype": "BYTES", "shape": [1, 2], "data": [["h", "i"]]},
        {"name": "f", "datatype": "INT64", "shape": [1, 2], "data": [[2**63 - 1, -1]]},
    ],
    "outputs": [{"name": "y", "parameters": {"classification": 2, "binary_data": False}}],
}


def damaged(data, rng):
    for _ in range(rng.randint(1, 3)):
        data = damage_bytes(data, rng) or b"?"
    return data


def refused(attempt):
    """How many seeds `attempt` refuses with a 4xx. Any other exception fails the test."""
    count = 0
    for seed in range(5 * ROUNDS):
        try:
            attempt(random.Random(seed))
        except Exception as error:
            if not 400 <= (status_of(error) or 500) < 500:
                raise AssertionError(f"seed {seed} raised {error!r}") from error
            count += 1
    return count


def form():
    files = [("file", ("é.png", b"\x89PNG\0")), ("other", ("b.jpg", b"\r\n--"))]
    headers = {"Content-Type": "multipart/form-data; boundary=edge"}
    return httpx.Request("POST", "http://127.0.0.1", files=files, headers=headers).read()


@pytest.mark.parametrize("kind", ["multipart", "json", "utf-16"])
def test_damaged_uploads(kind):
    text = json.dumps(
        {"images": ["data:image/png;base64,aGk=", base64.urlsafe_b64encode(b"\xff" * 9).decode()]}
    )
    body = {"multipart": form(), "json": text.encode(), "utf-16": text.encode("utf-16")}[kind]
    assert len(read_uploads(body, 4)) == 2
    assert refused(lambda rng: read_uploads(damaged(body, rng), 4))


@pytest.mark.parametrize("kind", ["structure", "bytes"])
def test_damaged_infer_requests(kind):
    def read(text, tail=TAIL):
        request = wire.read_request(MODEL, str(len(text)), text + tail)
        return [each.strings() if each.datatype == "BYTES" else each.numbers() for each in request.inputs]

    def attempt(rng):
        if kind == "structure":
            read(json.dumps(damage_tree(REQUEST, rng)).encode())
        else:
            read(*rng.choice([(damaged(whole, rng), TAIL), (whole, damaged(TAIL, rng))]))

    whole = json.dumps(REQUEST).encode()
    assert read(whole)[2:5] == [[b"hi"], [b"hi"], [b"h", b"i"]]
    assert refused(attempt)


def test_an_array_that_is_read_in_steps_means_what_it_does_to_a_json_parser(monkeypatch):
    monkeypatch.setattr(arrays, "_STEP_BYTES", 7)
    values = np.arange(12).reshape(2, 2, 3) * -2.5e-7

    def attempt(rng):
        text = bytearray(json.dumps(rng.choice([values, values.ravel()]).tolist()).encode())
        for _ in range(rng.randint(1, 2)):
            moved = (
                text.pop(rng.randrange(1, len(text) - 1)) if rng.random() < 0.7 else rng.choice(b"[], -.e1")
            )
            text.insert(rng.randrange(1, len(text)), moved)
        found = arrays.read_numbers("x", "FP64", bytes(text), values.shape)
        parsed = np.array(json.loads(text), float)
        assert parsed.shape in (values.shape, (12,))
        np.testing.assert_array_equal(found, parsed.ravel())

    assert 0 < refused(attempt) < 5 * ROUNDS


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, about damaged EXIF
@pytest.mark.parametrize(
    "file", [turned_photo(), encode(picture(), "JPEG", restart_marker_blocks=1)], ids="ab"
)
def test_damaged_jpeg_markers_are_read_or_left_to_the_host(file):
    scan, outcomes = file.index(b"\xff\xda") + 16, set()

    def attempt(rng):
        data = damaged(file[:scan], rng) + file[scan:]
        jpeg = read_jpeg(data)
        outcomes.add(jpeg and orientation_of(jpeg, data, 10**8))

    assert not refused(attempt)
    assert {None} < outcomes <= {None, *range(1, 9)}
