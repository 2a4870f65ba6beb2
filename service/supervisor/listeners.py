"""Opens the server's ports."""

import socket
from contextlib import suppress

from convserve.service.settings import SettingsError

_UNSENT_BYTES = 2**17


def listen(host: str, port: int) -> socket.socket:
    """Call it before anything slow, so that a port in use is reported at once."""
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        return _open(address, family, dual=host == "::", shared=False)
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"cannot listen on {host} port {port}: {error}") from None


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def share(listener: socket.socket, count: int) -> list[socket.socket]:
    """Exchanges a listener for `count` on its port, among which Linux spreads the connections.

    On one socket, whichever process woke first would take a whole burst of them. The port is first opened unshared,
    as otherwise a second server could join this one's sockets without an error.
    """
    if count == 1:
        return [listener]
    address, family = listener.getsockname(), listener.family
    dual = family == socket.AF_INET6 and not listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
    listener.close()
    return [_open(address, family, dual, shared=True) for _ in range(count)]


def _open(address: tuple[object, ...], family: int, dual: bool, shared: bool) -> socket.socket:
    listener = socket.create_server(address, family=family, reuse_port=shared, dualstack_ipv6=dual)
    # Connections inherit this. Without it, a reply's body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Or the kernel would take megabytes of a reply, which hides them from the budget, and a slow reader's progress.
    with suppress(AttributeError, OSError):  # not on every system
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    return listener
