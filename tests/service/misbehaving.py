"""Faults for a sandbox's processes to act out. They import this module, so it imports little."""

import os
import signal
import sys
import time
import traceback


def send(data):
    """Writes to the caller in place of a reply, as a process with damaged memory might."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    next(frame for frame in frames if frame.f_code.co_name == "_answer_calls").f_locals["end"].sendall(data)
    signal.pause()


def kill_the_nursery():
    os.kill(os.getppid(), signal.SIGKILL)
    signal.pause()


def die_before_a_child_is_bound():
    """A nursery's warm-up."""
    module, nursery = sys.modules["__main__"], os.getpid()
    bind = module.bind_to_parent

    def bind_late():
        time.sleep(0.2)  # the nursery has answered by then
        os.kill(nursery, signal.SIGKILL)
        while os.getppid() == nursery:
            time.sleep(0.01)
        bind()

    module.bind_to_parent = bind_late


def keep_40_mb():
    """A nursery's warm-up: each decoder seems to have kept so much from earlier files, and is seen with a file open."""
    from convserve.service.decoder import decoding

    decoding.warm_up()
    open_image, kept = decoding.open_image, []

    def open_late(*arguments):
        kept[:] = kept or [b"x" * (40 << 20)]
        image = open_image(*arguments)
        time.sleep(0.1)
        return image

    decoding.open_image = open_late
