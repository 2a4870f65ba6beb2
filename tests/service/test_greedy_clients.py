"""Clients that ask for much, read nothing or stall cannot take a server from its neighbours."""

import gzip
import json
import resource
import shutil
import socket
import time
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from tests.models.onnx.files import save
from tests.service.neighbours import Neighbour
from tests.service.servers import PATIENCE, ServerProcess, png, refusal, wait_until
from tests.service.test_names import FORGED, HUGE, LATIN_1

pytestmark = pytest.mark.system

MEGABYTE = 2**20
INFER, WIDE_INFER = "/v2/models/tiny/infer", "/v2/models/wide/infer"
ZEROS = {"name": "input", "datatype": "FP32", "shape": [1, 3, 32, 32], "data": [0] * 3072}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model that makes 21×128×128 values of one."""
    ramp = np.random.default_rng(0).random((1, 21, 128, 128))
    return f"wide={save(tmp_path_factory.mktemp('wide'), 'y = Mul(x, ramp)', 'float[N,1,1,1] x', ramp=ramp)}"


@pytest.fixture
def sockets():
    with ExitStack() as stack:
        yield stack.enter_context


def rows(count, **more):
    return {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [count, 1, 1, 1], "data": [1] * count}],
        **more,
    }


def read_to_end(connection):
    """What the server sends before it closes the connection. It fails if that takes longer than `PATIENCE`."""
    received = b""
    with suppress(ConnectionResetError):
        while piece := connection.recv(MEGABYTE):
            received += piece
    return received


def test_a_huge_reply_is_refused_and_a_large_one_is_made_aside(tiny, wide, tmp_path):
    classes = [{"name": "y", "parameters": {"classification": 10**9}}]
    with ServerProcess(tmp_path, tiny, wide) as server, Neighbour(server):
        for request in (rows(340), rows(16, outputs=classes)):
            assert "limit of 256 MB" in refusal(server.post(WIDE_INFER, json=request), 413)
        for request in (rows(13), rows(3, outputs=classes)):
            with server.http.stream("POST", WIDE_INFER, json=request) as reply:
                assert reply.status_code == 200
                assert sum(map(len, reply.iter_raw())) > 5 * MEGABYTE


@pytest.mark.parametrize("bulk", ["outputs", "id"])
def test_replies_that_are_never_read_are_counted_and_dropped(tiny, wide, tmp_path, sockets, bulk):
    path, request = (
        (WIDE_INFER, rows(3)) if bulk == "outputs" else (INFER, {"inputs": [ZEROS], "id": "x" * 8 * MEGABYTE})
    )
    body = json.dumps(request).encode()
    with (
        ServerProcess(tmp_path, tiny, wide, "--max-inflight-mb", 64, "--timeout", 5) as server,
        Neighbour(server, most_gained=300 * MEGABYTE),
    ):
        sockets(
            server.begin_request(path, len(body), body)
        )  # first, as a reply over the share fits only alone
        wait_until(lambda: server.metric("convserve_inflight_bytes") > 8 * MEGABYTE)
        for _ in range(19):
            with suppress(ConnectionError):  # refused before it was all sent
                sockets(server.begin_request(path, len(body), body))
        wait_until(lambda: server.metric("convserve_inflight_bytes") < MEGABYTE)


def test_uploads_that_stop_short_hold_up_neither_neighbours_nor_a_reload(tiny, tmp_path, sockets):
    body = gzip.compress(bytes(31 * 10**6))
    with ServerProcess(tmp_path, tiny, "--allow-load") as server, Neighbour(server):
        stalled = [
            sockets(server.begin_request(INFER, len(body), body[:-8], "Content-Encoding: gzip\r\n"))
            for _ in range(16)
        ]
        wait_until(lambda: server.metric("convserve_inflight_bytes") >= 16 * (len(body) - 8))
        assert (
            server.post("/v2/repository/models/tiny/load", timeout=20).status_code == 200
        )  # --timeout is 30
        assert {read_to_end(connection)[:12] for connection in stalled} == {b"HTTP/1.1 408"}


def test_an_unfinished_body_is_closed_on_any_route(tiny, tmp_path, sockets):
    with ServerProcess(tmp_path, tiny, "--timeout", 2) as server, Neighbour(server):
        unfinished = sockets(server.begin_request("/v2/repository/index", 100, b"{"))
        trickling = sockets(server.begin_request("/v1/models/other/predict", MEGABYTE))
        assert trickling.recv(12) == b"HTTP/1.1 404"

        def trickle():
            for _ in range(10 * PATIENCE):
                trickling.sendall(b"x")
                time.sleep(0.1)

        with pytest.raises(ConnectionError):
            trickle()
        assert read_to_end(unfinished).startswith(b"HTTP/1.1 408")


def test_a_slow_upload_that_keeps_moving_outlasts_the_timeout(tiny, tmp_path):
    body = png().ljust(60_000, b"\0")
    with (
        ServerProcess(tmp_path, tiny, "--timeout", 2) as server,
        server.begin_request("/v1/models/tiny/predict", len(body)) as connection,
    ):
        for start in range(0, len(body), 1200):  # 12 KB a second, as on the slowest mobile networks
            connection.sendall(body[start : start + 1200])
            time.sleep(0.1)
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_idle_connections_give_way_when_descriptors_run_out(tiny, tmp_path, sockets):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    capped = "import resource, runpy; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024)); "
    launcher = "-c", capped + "runpy.run_module('convserve', run_name='__main__')"
    with ServerProcess(tmp_path, tiny, "--workers", 1, launcher=launcher) as server, Neighbour(server):
        idle = [sockets(socket.create_connection(("127.0.0.1", server.port), PATIENCE)) for _ in range(1100)]
        assert read_to_end(idle[0]) == b""
    assert "Traceback" not in server.log


def test_bodies_that_are_costly_to_parse_are_refused_first(tiny, tmp_path):
    def filled(request, value):
        return json.dumps(request).replace(
            '"FILL"', f"[{f'{value},' * (31 * 10**6 // (len(value) + 1))}{value}]"
        )

    members = gzip.compress(b"") * 50_000
    with ServerProcess(tmp_path, tiny) as server, Neighbour(server):
        for body, status, complaint in [
            (filled({"inputs": [ZEROS | {"data": "FILL"}]}, "0"), 400, "takes 3072 values"),
            (filled({"inputs": [ZEROS | {"data": "FILL"}]}, "[]"), 400, "takes 3072 values"),
            (filled({"inputs": [ZEROS | {"data": "FILL"}]}, "null"), 413, "1,000,000 values"),
            (filled({"inputs": [ZEROS], "other": "FILL"}, "0"), 413, "1,000,000 values"),
        ]:
            assert complaint in refusal(server.post(INFER, content=body), status)
        assert "members" in refusal(
            server.post(INFER, content=members, headers={"Content-Encoding": "gzip"}), 413
        )
        most = ZEROS | {"shape": [1024, 3, 32, 32], "data": np.zeros((1024, 3, 32, 32), int).tolist()}
        assert server.post(INFER, json={"inputs": [most]}).status_code == 200


def test_odd_and_huge_models_in_the_folder_are_refused(tiny, tmp_path):
    (folder := tmp_path / "models").mkdir()
    (folder / "loop.onnx").symlink_to("loop.onnx")
    for name in (LATIN_1, FORGED):
        shutil.copytree(tiny, folder / name)
    for index, (body, inputs, constants) in enumerate(HUGE.values()):
        save(folder, body, inputs, **constants).rename(folder / f"{index}.onnx")
    with ServerProcess(tmp_path, tiny, "--model-dir", folder, "--allow-load") as server, Neighbour(server):
        names = [entry["name"] for entry in server.post("/v2/repository/index").json()]
        assert names == [*map(str, range(len(HUGE))), "tiny"]
        for name in names[:-1]:
            assert "268,435,456" in refusal(server.post(f"/v2/repository/models/{name}/load"), 400)
