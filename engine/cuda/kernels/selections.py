"""Launches top_k.cu, best_classes.cu, candidates.cu and mask.cu."""

from collections.abc import Iterator

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import structs
from convserve.engine.cuda.launch import Launch, Region, Span, Spec, Work
from convserve.engine.cuda.ops import BestClasses, RankAnchors
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Node, Value
from convserve.engine.selections import INVALID_PIXEL, LEVELS, Levels, Mask, TopK

ROWS_PER_BLOCK = 256
"""Of a detector's candidates. Fewer are quicker to sort, but every block passes over all the anchors' scores."""


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match span:
        case (Node(TopK() as op, (x,), y),):
            yield _top_k(op, x, y, spec)
        case (Node(BestClasses() as op) as node,):
            yield _best_classes(op, node, spec)
        case (Node(RankAnchors() as op) as node,):
            yield _candidates(op, node, spec)
        case (Node(Mask() as op, (x,), y),):
            yield _mask(op, x, y, spec)


def _capacity(count: int) -> int:
    """How many keys a block sorts. Spare capacity saves passes over all the scores."""
    return max(64, 1 << (count - 1).bit_length())


def _lanes(x: Value) -> int:
    """How many threads share a pixel. A whole warp does if it has thousands of channels, as an alphabet may."""
    pitch = layout.pitch(x.shape)
    return 32 if pitch > 256 else 4 if pitch > 3 else 1


def _top_k(op: TopK, x: Value, y: Value, spec: Spec) -> Launch:
    threads = 256
    kernel = Kernel.of(
        "top_k",
        Element=layout.element(x),
        SCORES=f"Scores::{op.scores}",
        CAPACITY=_capacity(op.count),
        THREADS=threads,
    )
    params = {
        "logits": Region.whole(x),
        "output": Region.whole(y),
        "classes": layout.channels(x.shape),
        "spacing": layout.spacing(x),
        "count": op.count,
    }
    work = Work(instructions=80 * layout.channels(x.shape), round_trips=6)
    return Launch(kernel, params, (spec.batch_size,), threads, work=work)


def _best_classes(op: BestClasses, node: Node, spec: Spec) -> Launch:
    scores, objectness = node.inputs[0], node.inputs[-1]
    lanes, anchors = _lanes(scores), layout.pixels(scores.shape)
    kernel = Kernel.of(
        "best_classes", Score=layout.element(scores), Objectness=layout.element(objectness), LANES=lanes
    )
    params = {
        "scores": Region.whole(scores),
        "objectness": None if op.objectness is None else Region.whole(objectness),
        "best": Region.whole(node.output),
        "anchors": anchors,
        "first_class": op.classes.start,
        "classes": len(op.classes),
        "score_spacing": layout.spacing(scores),
        "objectness_channel": op.objectness,
        "objectness_spacing": layout.spacing(objectness),
    }
    reads = layout.ceil_div(len(op.classes), lanes * layout.CHUNK)
    return structs.flat_launch(kernel, params, anchors * lanes, spec.batch_size, reads=reads)


def _candidates(op: RankAnchors, node: Node, spec: Spec) -> Launch:
    best, boxes, scores = node.inputs[0], node.inputs[1], node.inputs[-1]
    threads, anchors = 512, layout.pixels(boxes.shape)
    rows = op.count if op.every_class else min(op.count, ROWS_PER_BLOCK)
    kernel = Kernel.of(
        "candidates",
        Box=layout.element(boxes),
        Score=layout.element(scores),
        EVERY_CLASS=op.every_class,
        CAPACITY=_capacity(rows if op.every_class else 2 * rows),
        THREADS=threads,
    )
    params = {
        "best": Region.whole(best),
        "boxes": Region(boxes, op.count * layout.chunk_bytes(boxes)),
        "scores": Region(scores, layout.image_bytes(scores) // anchors * op.count)
        if op.every_class
        else None,
        "output": Region.whole(node.output),
        "classes": structs.divisor(len(op.classes)),
        "anchors": anchors,
        "count": op.count,
        "rows_per_block": rows,
        "first_coordinate": op.first_coordinate,
        "box_spacing": layout.spacing(boxes),
        "first_class": op.classes.start,
        "score_spacing": layout.spacing(scores),
    }
    keys = anchors + op.every_class * op.count * len(op.classes)
    work = Work(instructions=80 * keys + 1000 * rows, round_trips=6 + keys / threads / 4)
    return Launch(kernel, params, (layout.ceil_div(op.count, rows), spec.batch_size), threads, work=work)


def _mask(op: Mask, x: Value, y: Value, spec: Spec) -> Launch:
    lanes, pixels = _lanes(x), layout.pixels(x.shape)
    kernel = Kernel.of(
        "mask",
        Element=layout.element(x),
        LANES=lanes,
        LEVELS=LEVELS if isinstance(op, Levels) else 0,
        SIGMOID=op == Levels("sigmoid"),
        INVALID_PIXEL=INVALID_PIXEL,
    )
    params = {
        "input": Region.whole(x),
        "output": Region.whole(y),
        "pixels": pixels,
        "channels": layout.channels(x.shape),
        "spacing": layout.spacing(x),
    }
    reads = layout.ceil_div(layout.pitch(x.shape), lanes)
    return structs.flat_launch(kernel, params, pixels * lanes, spec.batch_size, reads=reads)
