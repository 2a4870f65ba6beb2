"""A short name for what a checkpoint holds, by which a client can tell that a model has been replaced."""

import hashlib

import numpy as np

from convserve.models.checkpoint import Checkpoint


def fingerprint(checkpoint: Checkpoint) -> str:
    """A digest of the layers, weights, task, labels and preprocessing. It is the same in every process."""
    digest = hashlib.sha256(repr((checkpoint.task, checkpoint.labels, checkpoint.preprocessing)).encode())
    for node in checkpoint.graph.nodes:
        digest.update(repr((node.name, node.op.type, node.output.shape)).encode())
        for weights in (*node.op.parameters, *node.op.statistics):
            digest.update(np.ascontiguousarray(weights).data)
    return digest.hexdigest()[:16]
