"""Launches top_k.cu, candidates.cu and mask.cu."""

from collections.abc import Iterator

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import structs
from convserve.engine.cuda.launch import Launch, Region, Scratch, Span, Spec, Work
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Node, Value
from convserve.engine.selections import LEVELS, SPOILT, Candidates, Levels, Mask, TopK


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match span:
        case (Node(TopK() as op, (x,), y),):
            yield _top_k(op, x, y, spec)
        case (Node(Candidates() as op) as node,):
            yield _candidates(op, node, spec)
        case (Node(Mask() as op, (x,), y),):
            yield _mask(op, x, y, spec)


def _capacity(count: int) -> int:
    """How many keys a block sorts. Room to spare saves passes over all the scores."""
    return max(64, 1 << (count - 1).bit_length())


def _lanes(x: Value) -> int:
    return 4 if layout.pitch(x.shape) > 3 else 1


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


def _candidates(op: Candidates, node: Node, spec: Spec) -> Launch:
    boxes, scores, objectness = node.inputs[0], node.inputs[1], node.inputs[-1]
    threads, lanes, (_, classes, anchors) = 512, _lanes(scores), scores.shape
    kernel = Kernel.of(
        "candidates",
        Box=layout.element(boxes),
        Score=layout.element(scores),
        Objectness=layout.element(objectness),
        EVERY_CLASS=op.every_class,
        CAPACITY=_capacity(op.count),
        LANES=lanes,
        THREADS=threads,
    )
    params = {
        "boxes": Region(boxes, op.count * layout.chunk_bytes(boxes)),
        "scores": Region.whole(scores),
        "objectness": Region.whole(objectness) if len(node.inputs) > 2 else None,
        "output": Region.whole(node.output),
        "best": Scratch(8 * spec.batch_size * anchors),
        "arrivals": structs.arrivals(spec.batch_size),
        "classes": structs.divisor(classes),
        "anchors": anchors,
        "count": op.count,
        "box_spacing": layout.spacing(boxes),
        "score_spacing": layout.spacing(scores),
        "objectness_spacing": layout.spacing(objectness),
    }
    work = Work(instructions=5 * classes * threads // lanes, round_trips=4 + 4 * anchors / threads)
    return Launch(
        kernel, params, (layout.ceil_div(anchors * lanes, threads), spec.batch_size), threads, work=work
    )


def _mask(op: Mask, x: Value, y: Value, spec: Spec) -> Launch:
    lanes, pixels = _lanes(x), layout.pixels(x.shape)
    kernel = Kernel.of(
        "mask",
        Element=layout.element(x),
        LANES=lanes,
        LEVELS=LEVELS if isinstance(op, Levels) else 0,
        SIGMOID=op == Levels("sigmoid"),
        SPOILT=SPOILT,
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
