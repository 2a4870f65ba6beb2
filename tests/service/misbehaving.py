"""Faults for decoders to act out. They import this module, so it imports little."""

import gc
import os
import signal
import socket
import time
from pathlib import Path


def send(data):
    """Writes to the front end in place of a reply, as a process with damaged memory might."""
    (connection,) = (each for each in gc.get_objects() if isinstance(each, socket.socket))
    connection.sendall(data)
    signal.pause()


def kill_the_fork_server():
    os.kill(os.getppid(), signal.SIGKILL)
    signal.pause()


def at_startup(fault, folder):
    """Returns `folder`. A fork server that has it on its path calls `fault`, one of those below, as it starts."""
    (folder / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'convserve.service.decoder.fork_server' in sys.orig_argv:\n"
        f"    from {__name__} import {fault.__name__}\n"
        f"    {fault.__name__}()\n"
    )
    return folder


def die_before_a_decoder_is_bound():
    fork_server = os.getpid()

    def kill_the_parent():
        time.sleep(0.2)  # the fork server has replied by then
        os.kill(fork_server, signal.SIGKILL)
        while os.getppid() == fork_server:
            time.sleep(0.01)

    os.register_at_fork(after_in_child=kill_the_parent)


def keep_40_mb():
    """Each decoder seems to have kept so much from earlier files, and is measured with a file open."""
    from convserve.service.decoder import decoding

    open_image, kept = decoding.open_image, []

    def open_late(*arguments):
        kept[:] = kept or [b"x" * (40 << 20)]
        image = open_image(*arguments)
        time.sleep(0.1)
        return image

    decoding.open_image = open_late


def wait_for_permission():
    """The fork server starts only once the file that `PERMISSION` names exists."""
    while not Path(os.environ["PERMISSION"]).exists():
        time.sleep(0.01)
