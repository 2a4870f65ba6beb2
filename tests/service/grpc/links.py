"""A slow network between a client and a server, on loopback."""

import math
import select
import socket
import threading
import time
from contextlib import suppress


class Direction:
    """Carries `step` bytes at a time at `rate` bytes a second. Beyond `allowed` bytes, it holds back what it reads."""

    def __init__(self, rate=math.inf, allowed=math.inf, step=2**14):
        self.rate, self.allowed, self.step = rate, allowed, step
        self.carried, self.held = 0, bytearray()

    def stall(self):
        self.allowed = self.carried

    def resume(self):
        self.allowed = math.inf

    def carry(self, source, target):
        with suppress(OSError, ValueError):  # the link has closed
            while True:
                if self.held and self.carried < self.allowed:
                    piece = self.held[: min(self.step, self.allowed - self.carried)]
                    del self.held[: len(piece)]
                    self.carried += len(piece)
                    target.sendall(piece)
                    time.sleep(len(piece) / self.rate)
                elif select.select([source], [], [], 0.01)[0]:
                    if data := source.recv(2**14):
                        self.held += data
                    elif self.held:
                        time.sleep(0.01)
                    else:
                        target.shutdown(socket.SHUT_WR)
                        return


class Link:
    """Carries one connection from its `address` to the server's."""

    def __init__(self, server_address, up=None, down=None):
        self.up, self.down = up or Direction(), down or Direction()
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.address = f"127.0.0.1:{self._sockets[0].getsockname()[1]}"
        port = int(server_address.rpartition(":")[2])
        threading.Thread(target=self._connect, args=[port], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _connect(self, port):
        client, server = self._sockets[0].accept()[0], socket.socket()
        self._sockets += client, server
        server.setsockopt(
            socket.SOL_SOCKET, socket.SO_RCVBUF, 2**15
        )  # or the kernel would read megabytes ahead
        server.connect(("127.0.0.1", port))
        for each in client, server:
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=self.down.carry, args=[server, client], daemon=True).start()
        self.up.carry(client, server)
