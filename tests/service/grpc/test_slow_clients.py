"""Slow uploads and readers get the same policy as over HTTP, and arriving bytes count in the same budget."""

import os
import threading
from collections import Counter
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from convserve.service.front_end.grpc.protocol import HEALTH, INFERENCE, message
from tests.service.grpc.channels import Client, address_of, outputs, photos, refusal, tensors
from tests.service.grpc.links import Direction, Link
from tests.service.neighbours import Neighbour
from tests.service.servers import PATIENCE, ServerProcess, png, wait_until

pytestmark = pytest.mark.system

MEGABYTE = 2**20
ROWS = np.ones((100_000, 2, 3))
"""Two of these make a request of 4.8 MB, and a reply of as much."""


@pytest.fixture(scope="module")
def hasty(tiny, pair, tmp_path_factory):
    """A server that lets a client lag by 5 s."""
    options = "--grpc-port", 0, "--timeout", 5, "--max-rows", len(ROWS), "--max-batch-size", 4096
    with ServerProcess(tmp_path_factory.mktemp("hasty"), tiny, pair, *options, "--workers", 1) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def small(tiny, pair, tmp_path_factory):
    """A server with 4 MB for each of its two models, whose timeout never passes."""
    options = "--max-inflight-mb", 8, "--max-body-mb", 2, "--timeout", 10 * PATIENCE, "--max-connections", 32
    with ServerProcess(
        tmp_path_factory.mktemp("small"), pair, tiny, "--grpc-port", 0, "--workers", 1, *options
    ) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def connect():
    """Gives a client that reaches a server over a slow link."""
    with ExitStack() as stack:

        def over_link(server, **directions):
            link = stack.enter_context(Link(address_of(server), **directions))
            return stack.enter_context(Client(link.address))

        yield over_link


@pytest.fixture
def silence():
    """Gives the requests of a call that never sends one."""
    ended = threading.Event()
    yield lambda: iter(ended.wait, True)
    ended.set()


def padded_photo(size):
    """A request for a photo with random bytes after its end, which do not compress."""
    return photos(png() + os.urandom(size))


def inflight(server, **labels):
    return server.metric("convserve_inflight_bytes", **labels)


def test_uploads_that_share_a_slow_link_all_succeed_long_after_the_timeout(hasty, connect):
    client = connect(hasty, up=Direction(rate=10**6))
    calls = [client.infer(padded_photo(600_000)) for _ in range(24)]
    assert Counter(call.code().name for call in calls) == {"OK": 24}


def test_a_stalled_upload_ends_as_over_http(hasty, connect):
    before = hasty.metric("convserve_requests_total", model="tiny", status="408")
    call = connect(hasty, up=Direction(allowed=100_000)).infer(padded_photo(600_000))
    assert "did not arrive: it stalled for 5 s" in refusal(call, "DEADLINE_EXCEEDED")
    assert hasty.metric("convserve_requests_total", model="tiny", status="408") == before + 1
    assert inflight(hasty) == 0


def test_other_calls_on_its_connection_do_not_keep_a_stalled_call_alive(hasty, silence):
    with Client(hasty) as client:
        stalled = client.channel.stream_unary(f"/{INFERENCE}/ModelInfer").future(silence(), PATIENCE)
        while not stalled.done():
            assert outputs(client.infer(padded_photo(MEGABYTE)))["logits"].shape == (1, 10)
        assert "it stalled for 5 s" in refusal(stalled, "DEADLINE_EXCEEDED")


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_arriving_bytes_count_against_their_model_until_the_client_leaves(small, connect, compression):
    client = connect(small, up=Direction(allowed=MEGABYTE))
    call = client.infer(padded_photo(3 * MEGABYTE // 2), compression=compression)
    wait_until(lambda: 0.95 * MEGABYTE < inflight(small, model="tiny") < 1.05 * MEGABYTE)
    assert inflight(small, model="pair") == 0
    with Client(small) as other:
        assert other.call("ServerReady").ready
    assert not call.done()


def test_a_request_that_names_its_model_last_is_counted_and_answered(small, connect):
    request, up = message("inference.ModelInferRequest"), Direction(allowed=MEGABYTE)
    fields = padded_photo(3 * MEGABYTE // 2)
    body = b"".join(request(**{name: fields[name]}).SerializeToString() for name in ("inputs", "model_name"))
    wait_until(lambda: inflight(small) == 0)
    call = connect(small, up=up).channel.unary_unary(f"/{INFERENCE}/ModelInfer").future(body, PATIENCE)
    wait_until(lambda: inflight(small) > 0.95 * MEGABYTE)
    up.resume()
    assert call.code().name == "OK"


def test_stalled_uploads_that_fill_the_budget_refuse_both_protocols_and_then_give_way(small, connect):
    wait_until(lambda: inflight(small) == 0)
    request, sent = padded_photo(3 * MEGABYTE // 2), 5 * MEGABYTE // 4
    with Client(small) as client:
        stalled = [connect(small, up=Direction(allowed=sent)).infer(request) for _ in range(3)]
        wait_until(lambda: inflight(small) > 2.9 * sent)
        assert "bytes in flight" in refusal(client.infer(request), "UNAVAILABLE")
        assert small.predict(png() + bytes(3 * MEGABYTE // 2)).status_code == 503
        assert client.call("ServerReady").ready
        first = wait_until(lambda: [call for call in stalled if call.done()])[0]
        assert "it stalled while other requests" in refusal(first, "DEADLINE_EXCEEDED")
        assert client.infer(request).code().name == "OK"


def test_a_request_over_its_limit_is_refused_before_it_has_all_arrived(small, connect):
    check = connect(small, up=Direction(allowed=100_000)).channel.unary_unary(f"/{HEALTH}/Check")
    assert "65,536 bytes" in refusal(check.future(bytes(MEGABYTE), PATIENCE), "RESOURCE_EXHAUSTED")


def test_compressed_requests_inflate_within_the_budget(tiny, tmp_path):
    options = "--grpc-port", 0, "--workers", 1, "--max-inflight-mb", 16, "--max-body-mb", 16
    request = photos(bytes(15 * MEGABYTE))
    with (
        ServerProcess(tmp_path, tiny, *options) as server,
        Neighbour(server, most_gained=150 * MEGABYTE),
        Link(address_of(server)) as link,
        Client(link.address) as client,
    ):
        assert client.call("ServerReady").ready
        link.up.stall()  # so that they arrive together
        calls = [client.infer(request, compression=grpc.Compression.Gzip) for _ in range(20)]
        link.up.resume()
        codes = Counter(call.code().name for call in calls)
        assert codes["UNAVAILABLE"] > 0
        assert codes.keys() <= {"UNAVAILABLE", "INVALID_ARGUMENT"}


def test_a_flood_of_stalled_calls_loses_its_own_oldest_and_holds_up_no_other(small, silence):
    with Client(small) as first, Client(small) as second, Client(small) as neighbour:
        stalled = []
        for greedy in first, second:
            stubs = map(greedy.channel.stream_unary, [f"/{HEALTH}/Check", f"/{INFERENCE}/ModelInfer"] * 12)
            stalled += [stub.future(silence(), PATIENCE) for stub in stubs]
            assert greedy.call("ServerReady").ready  # so those have arrived
        assert "still arriving" in refusal(stalled[0], "UNAVAILABLE")
        health = HealthStub(neighbour.channel).Check(HealthCheckRequest(), PATIENCE)
        assert health.status == HealthCheckResponse.SERVING
        assert neighbour.infer(padded_photo(MEGABYTE)).code().name == "OK"
        assert not any(call.done() for call in stalled[24:])


def test_a_slow_reader_gets_its_reply_long_after_the_timeout(hasty):
    with (
        Link(address_of(hasty), down=Direction(rate=400_000)) as link,
        Client(link.address, reads_ahead=False) as client,
    ):
        found = outputs(client.infer(tensors("pair", a=ROWS, b=ROWS)))
    np.testing.assert_array_equal(found["sum"], 2 * ROWS)


def test_a_client_that_never_reads_loses_its_connection_and_its_share_of_the_budget(hasty):
    request = message("inference.ModelInferRequest")(**tensors("pair", a=ROWS, b=ROWS))
    answered = hasty.metric("convserve_requests_total", route="infer", status="200")
    with Client(hasty) as neighbour, Client(hasty, reads_ahead=False) as client:
        assert neighbour.call("ServerReady").ready
        unread = client.channel.unary_stream(f"/{INFERENCE}/ModelInfer")(request.SerializeToString())
        wait_until(lambda: hasty.metric("convserve_requests_total", route="infer", status="200") > answered)
        assert inflight(hasty) > 0
        wait_until(lambda: inflight(hasty) == 0)
        with pytest.raises(grpc.RpcError):
            next(unread)
        assert unread.code() == grpc.StatusCode.UNAVAILABLE
        assert neighbour.infer(photos(png())).code().name == "OK"
        assert hasty.log.count("did not read a reply") == 1


def test_a_stalled_upload_does_not_hold_up_a_shutdown(tiny, tmp_path, connect):
    options = "--grpc-port", 0, "--workers", 1, "--grace", 0, "--timeout", 10 * PATIENCE
    with ServerProcess(tmp_path, tiny, *options) as server:
        up = Direction(allowed=100_000)
        call = connect(server, up=up).infer(padded_photo(600_000))
        wait_until(lambda: up.carried >= up.allowed)
        server.process.terminate()
        assert "shutdown" in refusal(call, "DEADLINE_EXCEEDED")
        assert server.exit_status() == 0
