import asyncio
import socket

import pytest

from convserve.service.front_end.grpc.relay import GOAWAY, Frames, Relay
from tests.service.servers import PATIENCE


def frame(kind, flags, payload):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + (1).to_bytes(4) + payload


SETTINGS, DATA = frame(4, 0, b""), frame(0, 0, GOAWAY * 20)
HEADER_BLOCK = frame(1, 0, b"abc") + frame(9, 0, b"de") + frame(9, 4, b"f")
UNITS = [SETTINGS, frame(1, 4, b"whole"), DATA, HEADER_BLOCK, frame(0, 1, b"")]
STREAM = b"".join(UNITS)


@pytest.mark.parametrize("step", [1, 7, len(STREAM)])
def test_a_goaway_comes_at_the_first_place_where_a_frame_may(step):
    def forward(frames, data):
        return b"".join(frames.forward(data[at : at + step]) for at in range(0, len(data), step))

    places = [len(b"".join(UNITS[: count + 1])) for count in range(len(UNITS))]
    for asked in range(len(STREAM) + 1):
        frames, place = Frames(), min(place for place in places if place >= asked)
        sent = forward(frames, STREAM[:asked]) + frames.go_away() + forward(frames, STREAM[asked:])
        assert sent == STREAM[:place] + GOAWAY + STREAM[place:]


def test_a_reply_is_unsent_while_the_kernel_still_has_some():
    """Closed then, the socket would answer the client's next frame with a reset, and drop the rest."""
    reply = frame(0, 1, bytes(30_000))

    async def until(condition):
        while not condition():
            await asyncio.sleep(0.01)

    async def check(upstream, listener, client):
        loop, relay = asyncio.get_running_loop(), Relay(upstream.getsockname()[1], 1)
        async with asyncio.timeout(PATIENCE), await relay.listen(listener):
            with (await loop.sock_accept(upstream))[0] as server:
                await loop.sock_sendall(server, reply)
                await until(lambda: relay.moved_at)
                await until(lambda: not any(each.transport.get_write_buffer_size() for each in relay.clients))
                unsent, received = relay.unsent, b""
                while len(received) < len(reply):
                    received += await loop.sock_recv(client, len(reply))
                await until(lambda: not relay.unsent)
                relay.close()
        assert unsent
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
