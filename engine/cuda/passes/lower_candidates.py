"""Splits a detector's selection into its two steps: each anchor's best class, and the ranking of the anchors.

If boxes and scores are concatenated into an output, it reads them there, so `fuse_yolo_heads` stores them only once.
"""

from convserve.engine.cuda.ops import BestClasses, RankAnchors
from convserve.engine.graph import Node, Value
from convserve.engine.rewriter import Rewriter, graph_pass
from convserve.engine.selections import Candidates


@graph_pass
def lower_candidates(node: Node, rewriter: Rewriter) -> Value | None:
    if not isinstance(op := node.op, Candidates):
        return None

    def place(x: Value) -> tuple[Value, range]:
        found = rewriter.original.output_holding(x)
        return found if found and rewriter.producer(found[0]) else (x, range(x.shape[1]))

    (boxes, *scored), (coordinates, classes, *objectness) = zip(*map(place, node.inputs), strict=True)
    best = rewriter.emit(
        BestClasses(classes, objectness[0].start if objectness else None),
        *scored,
        layers=node.layers,
        name=f"{node.name}:best",
    )
    ranking = RankAnchors(op.count, coordinates.start, classes, op.every_class)
    return rewriter.emit(ranking, best, boxes, *scored[: op.every_class], layers=node.layers)
