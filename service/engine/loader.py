"""Loads a model onto the engine's device. This blocks, so the engine calls it on a thread."""

import hashlib
import logging
from time import monotonic

import numpy as np

from convserve.engine.devices import Options
from convserve.engine.errors import DeviceError, ModelError
from convserve.engine.ops import Quantize
from convserve.models.checkpoint import Checkpoint
from convserve.models.formats.readers import read_checkpoint
from convserve.models.formats.settings.sizes import join_sizes, warn_if_resized
from convserve.models.runner import Runner
from convserve.service.settings import Settings
from convserve.service.shared.state import ModelInfo

log = logging.getLogger(__name__)


def load_model(name: str, source: str, settings: Settings, device: str, tune: bool, convert: bool) -> Runner:
    """Returns a model that has been warmed up for every batch size."""
    log.info("loading %s from %s", name, source)
    began = monotonic()
    own = settings.of(name)
    checkpoint = read_checkpoint(source, own.input_size, convert)
    others = [read_checkpoint(source, size, convert) for size in own.other_input_sizes]
    if own.input_size == settings.input_size:
        warn_if_resized(name, checkpoint)
    options = Options(
        device,
        own.max_batch_size,
        tune,
        not own.no_check,
        buckets="all",
        jpeg=own.jpeg,
        precision=own.precision,
    )
    try:
        checkpoint = join_sizes(checkpoint, others) if others else checkpoint
        runner = Runner(name, checkpoint, options)
    except (ModelError, DeviceError) as error:
        raise type(error)(f"cannot load {source}: {error}") from None
    log.info("loaded %s on %s in %.1f s", name, runner.device, monotonic() - began)
    return runner


def describe(runner: Runner) -> ModelInfo:
    checkpoint, backend = runner.checkpoint, runner.backend
    return ModelInfo(
        name=runner.name,
        format=checkpoint.format,
        architecture=checkpoint.architecture,
        preprocessing=checkpoint.preprocessing,
        labels=checkpoint.labels,
        inputs=dict(checkpoint.input_shapes),
        outputs=dict(checkpoint.output_shapes),
        signature=checkpoint.signature,
        metadata=checkpoint.metadata,
        task=runner.task,
        device=runner.device,
        precision=runner.precision,
        max_batch_size=backend.max_batch_size,
        lanes=backend.lanes,
        picture_factory=backend.picture_factory,
        fingerprint=_fingerprint(checkpoint),
    )


def _fingerprint(checkpoint: Checkpoint) -> str:
    """A digest of the layers, weights, task, labels and preprocessing. It is the same in every process."""
    digest = hashlib.sha256(repr((checkpoint.task, checkpoint.labels, checkpoint.preprocessing)).encode())
    for node in checkpoint.graph.nodes:
        kind = node.op if isinstance(node.op, Quantize) else node.op.type  # with its scale
        digest.update(repr((node.name, kind, node.output.shape)).encode())
        for weights in (*node.op.parameters, *node.op.statistics):
            digest.update(np.ascontiguousarray(weights).data)
    return digest.hexdigest()[:16]
