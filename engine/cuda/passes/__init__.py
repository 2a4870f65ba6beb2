"""Graph → Graph functions that turn a model's layers into one node for each kernel.

These fusions are always faster. Fusions across convolutions may not be, so the planner chooses those instead.
"""

from collections.abc import Callable, Collection
from functools import partial

from convserve.engine.cuda.passes.anchor_constants import anchor_constants
from convserve.engine.cuda.passes.assign_types import Assignment, assign_types, insert_casts
from convserve.engine.cuda.passes.fold_affines import fold_affines
from convserve.engine.cuda.passes.fold_input_scales import fold_input_scales
from convserve.engine.cuda.passes.fuse_epilogues import fuse_epilogues
from convserve.engine.cuda.passes.fuse_gates import fuse_gates
from convserve.engine.cuda.passes.fuse_residuals import fuse_residuals
from convserve.engine.cuda.passes.fuse_yolo_heads import fuse_yolo_heads
from convserve.engine.cuda.passes.hoist_roundings import hoist_roundings
from convserve.engine.cuda.passes.ingest_inputs import ingest_inputs
from convserve.engine.cuda.passes.ingest_patches import ingest_patches
from convserve.engine.cuda.passes.lower_batch_norms import lower_batch_norms
from convserve.engine.cuda.passes.lower_candidates import lower_candidates
from convserve.engine.cuda.passes.lower_integer_units import lower_integer_units
from convserve.engine.cuda.passes.lower_moves import lower_moves
from convserve.engine.cuda.passes.lower_ops import lower_fp32_transposed, lower_ops
from convserve.engine.cuda.passes.lower_products import lower_products
from convserve.engine.cuda.passes.move_to_channels import move_to_channels
from convserve.engine.cuda.passes.place_views import place_views
from convserve.engine.cuda.passes.sink_transposes import sink_transposes
from convserve.engine.cuda.passes.split_phases import split_phases
from convserve.engine.cuda.passes.store_bytes import store_bytes
from convserve.engine.cuda.passes.widen_values import widen_values
from convserve.engine.cuda.passes.zero_relu_offsets import zero_relu_offsets
from convserve.engine.dynamic_quantization import expand_dynamic_quantization
from convserve.engine.graph import FloatType, Graph


def fuse(graph: Graph, precision: FloatType = "fp16", fp32_layers: Collection[str] = ()) -> Graph:
    """The graph as the kernels run it. Its float layers compute in `precision`, except for `fp32_layers`."""
    assignment = Assignment(precision, fp32_layers)
    passes: tuple[Callable[[Graph], Graph], ...] = (
        expand_dynamic_quantization,
        lower_candidates,
        ingest_inputs,
        hoist_roundings,  # before moves are merged, since a Quantize between two moves would block that
        zero_relu_offsets,
        ingest_patches,
        move_to_channels,  # adds transposes, which in a channels-last block cancel the model's own ...
        sink_transposes,  # ... when this brings them together
        anchor_constants,
        lower_products,  # after the transposes around linear layers exist, so that it can look through them
        fuse_yolo_heads,  # after the various forms of their softmax have been normalised
        lower_batch_norms,  # only those that use their batch's statistics; lower_ops takes the rest
        fold_input_scales,
        lower_ops,
        partial(lower_fp32_transposed, assignment=assignment),
        lower_moves,
        fold_affines,  # before residuals, which must not be scaled along with the convolution
        fuse_residuals,  # before epilogues, which come after the addition
        fuse_epilogues,
        split_phases,  # after epilogues, which could not be fused across the gather that it adds
        fuse_gates,  # after the other fusions: a multiplication that has absorbed anything stays a node
        partial(assign_types, assignment=assignment),  # after fusion, as a fused node has one type
        widen_values,
        lower_integer_units,  # only those that were not assigned fp32
        insert_casts,
        store_bytes,
        place_views,  # last, once the set of values and their types is final
    )
    for apply in passes:
        graph = apply(graph)
    return graph
