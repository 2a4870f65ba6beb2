"""Why the relay exists, and that it leaves HTTP/2 intact."""

import asyncio
import socket
from functools import partial

import grpc
import psutil
import pytest

from convserve.service.front_end.grpc.frames import GOAWAY, FrameParser
from convserve.service.front_end.grpc.relay import STREAM_HEADER, Connection, Relay
from tests.service.grpc.channels import Client, address_of, outputs, photos, refusal
from tests.service.grpc.links import Direction, Link
from tests.service.servers import PATIENCE, ServerProcess, ServerThread, png, wait_until


def frame(kind, flags, payload):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + (1).to_bytes(4) + payload


SETTINGS, DATA = frame(4, 0, b""), frame(0, 0, GOAWAY * 20)
HEADER_BLOCK = frame(1, 0, b"abc") + frame(9, 0, b"de") + frame(9, 4, b"f")
UNITS = [SETTINGS, frame(1, 4, b"whole"), DATA, HEADER_BLOCK, frame(0, 1, b"")]
STREAM = b"".join(UNITS)


def call_as_the_server_stops(address, stop):
    """The status of a call that is sent after the server has begun to stop, but before its client hears of that."""
    with Link(address) as link, Client(link.address) as client:
        assert client.begin("ServerLive").code().name == "OK"
        link.down.stall()
        stop()
        wait_until(lambda: GOAWAY[3:] in link.down.held)  # whatever its length
        carried, call = link.up.carried, client.begin("ServerLive")
        wait_until(lambda: link.up.carried > carried)
        link.down.resume()
        return call.code().name


def test_grpcio_alone_cancels_a_call_that_crosses_its_goaway():
    """If this fails, grpcio has learnt to drain, and the relay need no longer send the GOAWAY."""

    async def live(request, context):
        return b""

    async def check():
        methods = {"ServerLive": grpc.unary_unary_rpc_method_handler(live)}
        handler = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)
        server, loop = grpc.aio.server(handlers=[handler]), asyncio.get_running_loop()
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        status = await asyncio.to_thread(
            call_as_the_server_stops,
            address,
            lambda: asyncio.run_coroutine_threadsafe(server.stop(PATIENCE), loop),
        )
        await server.wait_for_termination()
        return status

    assert asyncio.run(check()) == "CANCELLED"


@pytest.mark.system
def test_the_server_answers_a_call_that_crosses_its_goaway(tmp_path, pair):
    with ServerProcess(tmp_path, pair, "--grpc-port", 0, "--workers", 1, "--grace", 0) as server:
        assert call_as_the_server_stops(address_of(server), server.process.terminate) == "OK"
        assert server.exit_status() == 0


def test_calls_get_through_in_small_pieces_and_with_headers_of_several_frames(tiny):
    with (
        ServerThread(tiny, grpc_port=0) as server,
        Link(address_of(server), up=Direction(step=5, rate=20_000)) as link,
        Client(link.address) as client,
    ):
        forged = [(STREAM_HEADER, "0 1")]
        for metadata in [], forged:
            assert outputs(client.infer(photos(png()), metadata=metadata))["logits"].shape == (1, 10)
        link.up.step, link.up.rate = 1000, 10**6
        too_long = client.begin("ServerLive", metadata=[("padding", "~" * 20_000)])
        assert "metadata size" in refusal(too_long, "RESOURCE_EXHAUSTED")
        assert client.call("ServerLive").live


@pytest.mark.system
def test_grpcios_private_port_serves_no_call_that_bypasses_the_relay(tmp_path, pair):
    with ServerProcess(tmp_path, pair, "--grpc-port", 0, "--workers", 1) as server:
        pids = {child.pid for child in psutil.Process(server.process.pid).children(recursive=True)}
        listening = [one for one in psutil.net_connections() if one.pid in pids and one.status == "LISTEN"]
        ports = {one.laddr.port for one in listening}
        (private,) = ports - {server.port, int(address_of(server).rpartition(":")[2])}
        with Client(f"127.0.0.1:{private}") as client:
            assert client.begin("ServerLive").code().name == "CANCELLED"


@pytest.mark.parametrize("step", [1, 7, len(STREAM)])
def test_a_frame_may_be_inserted_only_between_frames_and_outside_header_blocks(step):
    parser, forwarded, boundaries = FrameParser(), b"", []
    assert not parser.at_boundary
    for start in range(0, len(STREAM), step):
        for header, payload in parser.feed(STREAM[start : start + step]):
            forwarded += header + payload
            if parser.at_boundary:
                boundaries.append(len(forwarded))
    assert forwarded == STREAM
    assert boundaries == [len(b"".join(UNITS[: count + 1])) for count in range(len(UNITS))]


def test_a_connection_is_busy_while_the_kernel_still_has_some_of_a_reply():
    """Closed then, the socket would answer the client's next frame with a reset, and drop the rest."""
    reply = frame(0, 1, bytes(30_000))

    async def until(condition):
        while not condition():
            await asyncio.sleep(0.01)

    async def check(upstream, listener, client):
        loop, relay = asyncio.get_running_loop(), Relay(upstream.getsockname()[1], 1)
        async with (
            asyncio.timeout(PATIENCE),
            await loop.create_server(partial(Connection, relay), sock=listener),
        ):
            with (await loop.sock_accept(upstream))[0] as server:
                (connection,) = relay.connections.values()
                await loop.sock_sendall(server, reply)
                await until(lambda: relay.last_active and not connection.transport.get_write_buffer_size())
                busy, received = connection.busy, b""
                while len(received) < len(reply):
                    received += await loop.sock_recv(client, len(reply))
                await until(lambda: not connection.busy)
                connection.transport.abort()
                assert await loop.sock_recv(server, 1) == b""
        assert busy
        assert received == reply

    address = "127.0.0.1", 0
    with (
        socket.create_server(address) as upstream,
        socket.create_server(address) as listener,
        socket.socket() as client,
    ):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**17)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(listener.getsockname())
        for each in upstream, client:
            each.setblocking(False)
        asyncio.run(check(upstream, listener, client))
