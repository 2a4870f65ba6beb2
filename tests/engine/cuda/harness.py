"""Runs each candidate launch for a small graph, and compares the results with the float64 reference."""

import re
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from convserve.engine.cuda import layout
from convserve.engine.cuda.launch import Scratch, Spec
from convserve.engine.cuda.passes import fuse
from convserve.engine.cuda.planning.problems import find_problems
from convserve.engine.cuda.source import Kernel
from tests.engine.cuda.reference import evaluate

TOLERANCE = 5e-3
"""For each element, of its own size plus the tensor's typical size. One fp16 rounding is 5e-4 of the former."""
FP32_TOLERANCE = 2e-5
"""The same in fp32, where a single rounding to fp16 must fail."""


def assert_close(actual, expected, what="", tolerance=TOLERANCE):
    assert actual.shape == expected.shape
    allowed = tolerance * (np.abs(expected) + np.sqrt(np.mean(expected**2)))
    wrong = np.argwhere(~(np.abs(actual - expected) <= allowed))  # NaN is wrong
    first = tuple(wrong[0]) if len(wrong) else None
    assert first is None, f"{what}: {len(wrong)} wrong, first {first}: {actual[first]}, not {expected[first]}"


def random_inputs(graph, batch_size, seed=1, exact_in=np.float16):
    random = np.random.default_rng(seed)
    return {
        value.name: random.normal(size=(batch_size, *value.shape[1:])).astype(exact_in).astype(np.float32)
        for value in graph.inputs
    }


def open_gpu(index):
    from convserve.engine.cuda.device.runtime import Gpu

    return closing(Gpu(index))


def config(launch):
    return dict(launch.kernel.config)


@dataclass(frozen=True)
class Planted(Kernel):
    """A kernel with a mistake in its source."""

    right: str
    wrong: str

    @classmethod
    def into(cls, kernel, right, wrong):
        return cls(kernel.name, kernel.config, right, wrong)

    @property
    def source(self):
        assert self.right in super().source
        return super().source.replace(self.right, self.wrong)


def check_candidates(
    index,
    graph,
    kernel=None,
    batch_size=2,
    normalization=None,
    inputs=None,
    precision="fp16",
    where=lambda launch: True,
    multiprocessors=None,
    exact=False,
):
    """Checks every candidate whose kernel's name matches `kernel` (by default, any), and returns them.

    `where` narrows them down. With `multiprocessors`, they are those for a card that has only so many.
    """
    stored, tolerance = (np.float16, TOLERANCE) if precision == "fp16" else (np.float32, FP32_TOLERANCE)
    tolerance = 0 if exact else tolerance
    if normalization:
        ((name, (_, channels, *size)),) = ((value.name, value.shape) for value in graph.inputs)
        sent = {name: np.random.default_rng(1).integers(0, 256, (batch_size, *size, channels), np.uint8)}
        inputs = {name: ((sent[name] / 255 - normalization.mean) / normalization.std).transpose(0, 3, 1, 2)}
    else:
        sent = inputs = inputs or random_inputs(graph, batch_size, exact_in=stored)
    expected = evaluate(graph, inputs)

    with open_gpu(index) as gpu:
        target = replace(gpu.target, multiprocessors=multiprocessors or gpu.target.multiprocessors)
        runner = Runner(gpu, graph, Spec(target, batch_size, normalization), sent, precision)
        candidates = [
            (problem, launch)
            for problem in runner.problems
            for launch in problem.estimates
            if (kernel is None or re.fullmatch(kernel, launch.kernel.name)) and where(launch)
        ]
        assert candidates, f"nothing uses {kernel}"
        with gpu.compiling(launch.kernel for _, launch in candidates):
            for problem, launch in candidates:
                for name, actual in runner.run(problem, launch).items():
                    assert_close(actual, expected[name], f"{launch.label}, {name}", tolerance)
    return [launch for _, launch in candidates]


class Runner:
    """Gives every buffer an allocation of its own and of its exact size, so that a stray access faults."""

    def __init__(self, gpu, graph, spec, inputs, precision="fp16", fp32_layers=()):
        self.gpu, self.spec, self.inputs = gpu, spec, inputs
        self.graph = fuse(graph, precision, fp32_layers)
        self.problems = find_problems(self.graph, spec)

    def run(self, chosen, launch):
        """The results, with `launch` for its span and each other node launched alone."""
        launches = [
            launch if problem is chosen else problem.established[0]
            for problem in self.problems
            if problem is chosen or (len(problem.span) == 1 and problem.span[0] not in chosen.span)
        ]
        gpu = self.gpu
        with gpu.active():
            addresses = {
                v: gpu.put(self.inputs[v.name].reshape(-1).view(np.uint8)) for v in self.graph.inputs
            }

            def locate(buffer):
                if getattr(buffer, "buffer", None):
                    return locate(buffer.buffer) + layout.offset(buffer)
                if buffer not in addresses:
                    addresses[buffer] = gpu.allocate(self._size(buffer))
                    gpu.stream.fill(addresses[buffer], 0xFF, self._size(buffer))  # NaN, on a real GPU too
                return addresses[buffer]

            for each in launches:
                gpu.stream.run(gpu.call(each, locate))
            stored = {
                name: gpu.stream.read(locate(value), self._size(value))
                for name, value in self.graph.results.items()
            }
            for address in addresses.values():
                gpu.free(address)
        return {name: layout.from_storage(data, self.graph.results[name]) for name, data in stored.items()}

    def _size(self, buffer):
        return (
            buffer.size if isinstance(buffer, Scratch) else self.spec.batch_size * layout.image_bytes(buffer)
        )
