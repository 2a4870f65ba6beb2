"""A model in a process that forks, as multiprocessing, a DataLoader and gunicorn's --preload do."""

import pytest

from tests.engine.cuda.test_devices import output_of
from tests.models.onnx.files import normal, save

PROGRAM = """
import gc, os, signal, sys, threading, warnings
import numpy as np
import convserve
from convserve.engine import devices

os.sched_getaffinity = lambda _: {0, 1}  # with one core, onnxruntime would start no thread
warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
os.dup2(1, 2)  # a destructor's complaints count too
model = convserve.load(sys.argv[1], sys.argv[2], tune=False, max_batch_size=1)
x = {"x": np.ones((1, 4, 6, 5))}
expected = model.run(x)["y"]

def use():
    try:
        print("same" if np.array_equal(model.run(x)["y"], expected) else "different")
    except RuntimeError as error:
        print(error)

def drop():
    global model
    del model
    gc.collect()

def in_a_fork(name, action):
    sys.stdout.flush()
    if not (pid := os.fork()):
        signal.alarm(20)  # ends a hang
        action()
        sys.exit()
    print(name, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

in_a_fork("close", lambda: model.close())
in_a_fork("drop", drop)
in_a_fork("exit", lambda: None)
in_a_fork("use", use)

# Another thread is inside a call on the model at the moment of the fork.
inside, leave, open_backend = threading.Event(), threading.Event(), devices.open_backend
devices.open_backend = lambda *arguments: (inside.set(), leave.wait(), open_backend(*arguments))[-1]
(thread := threading.Thread(target=lambda: model.run(x, ["y"]))).start()
inside.wait()
in_a_fork("close during a call", lambda: model.close())
leave.set()
thread.join()
use()
"""


def lines(tmp_path, device):
    return output_of(PROGRAM, save(tmp_path, "y = Conv(x, w)", w=normal(32, 4, 3, 3)), device)


def test_a_forked_child_may_use_close_or_drop_a_cpu_model(tmp_path):
    expected = ["close 0", "drop 0", "exit 0", "same", "use 0", "close during a call 0", "same"]
    assert lines(tmp_path, "cpu") == expected


@pytest.mark.matrix
def test_a_forked_child_leaves_its_parents_gpu_alone_and_is_told_why(tmp_path, gpu):
    printed = lines(tmp_path, "cuda")
    assert "CUDA does not survive a fork" in printed.pop(3)
    assert printed == ["close 0", "drop 0", "exit 0", "use 0", "close during a call 0", "same"]
