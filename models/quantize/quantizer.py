"""The steps of `convserve quantize`, from a checkpoint and photos to a folder validated on held-out photos."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from convserve.engine.atomic import atomic_folder
from convserve.engine.backend import Options
from convserve.engine.cut import require_uncut
from convserve.engine.errors import InputError, ModelError, require
from convserve.engine.graph import Graph, Node
from convserve.engine.ops import Conv, DynamicQuantize, Linear, Op, Quantize
from convserve.models.checkpoint import Checkpoint
from convserve.models.images.photos import Prepared
from convserve.models.quantize.agreement import Agreement, agreement_for, lower_bound
from convserve.models.quantize.calibration import Calibration
from convserve.models.quantize.folder import write_folder
from convserve.models.quantize.folding import fold_into_convolutions
from convserve.models.quantize.photos import MIN_PROOF, samples_needed, split_photos
from convserve.models.quantize.placement import always_float, int8_candidates, weighted_layers
from convserve.models.quantize.progress import progress
from convserve.models.quantize.report import SENSITIVE, Proof, Report, percent
from convserve.models.quantize.search import choices_of_layers
from convserve.models.quantize.speed import compare_speed
from convserve.models.runner import Runner
from convserve.models.tasks import choose_task

MIN_INT8_SHARE = 0.25
"""With a smaller share of the MACs in int8, a model would be hardly faster."""
_RANKING_PHOTOS = 8
_ON_CPU = Options("cpu", max_batch_size=1, buckets="on demand")


def quantize(
    name: str,
    original: Checkpoint,
    files: Sequence[str],
    output: Path,
    *,
    required: float,
    device: str,
    force: bool,
) -> Report:
    """Writes the int8 model to `output` if its agreement with the original is at least `required`.

    Otherwise it writes nothing, and raises ModelError or InputError with the reason. `device` is where it is timed.
    """
    if (recipe := original.preprocessing) and recipe.keep_shape and recipe.fit == "letterbox":
        # An int8 file has one size, and padding to it keeps a photo's shape.
        original = original.at(recipe.size)
    _require_supported(original)
    task, _ = choose_task(name, original)
    agreement, preprocessing = agreement_for(original, task), task.require_preprocessing()
    original = replace(original, warnings=())  # which every Runner would log again
    graph = fold_into_convolutions(original.graph)
    _require_enough_int8(graph, int8_candidates(graph), "most of its work is in layers that stay in float")

    photos = split_photos(files, preprocessing, required)
    pictures = [photo.picture for photo in photos.tuning]
    expected = _predict(name, original, photos.tuning, agreement, "Running the original")

    def disagreement(trial: Graph) -> float:
        actual = _predict(name, replace(original, graph=trial), photos.tuning, agreement, "Trying int8")
        return 1 - agreement.estimate(expected, actual)

    # Only half of the tuning photos calibrate the ranges, so that the search sees how new photos are clipped.
    calibration = Calibration(graph, preprocessing.normalization, pictures[: len(pictures) // 2])
    choices = choices_of_layers(calibration, pictures[-_RANKING_PHOTOS:], disagreement, 1 - required)
    held_out = _predict(name, original, photos.proof, agreement, "Running the original on held-out photos")

    proofs: list[Proof] = []
    with atomic_folder(output, force) as draft:
        for layers in choices:
            if proofs and _share_of_macs(graph, layers) < MIN_INT8_SHARE:
                break
            _require_enough_int8(
                graph, layers, f"the others change its answers too much for --agreement {required:g}"
            )
            written = replace(write_folder(original, calibration.quantized(layers), draft), warnings=())
            actual = _predict(name, written, photos.proof, agreement, "Proving")
            proofs.append(_prove(agreement, held_out, actual, required))
            if proofs[-1].holds:
                break
        require(
            proofs[-1].holds,
            f"int8 reaches an agreement of only {proofs[-1]}, where {percent(required)} is required. "
            "Give it more photos, or accept a lower --agreement",
        )
        speed = compare_speed(name, original, written, pictures, device)

    reasons = always_float(calibration.graph)
    in_float = (layer for layer in weighted_layers(calibration.graph) if layer not in layers)
    return Report(
        agreement=proofs[-1],
        rejected=proofs[0].value if len(proofs) > 1 else None,
        int8_share=_share_of_macs(graph, layers),
        int8_layers=len(layers),
        float_layers={layer.name: reasons.get(layer, SENSITIVE) for layer in in_float},
        speed=speed,
        tuning_photos=len(pictures),
        copies=photos.copies,
        unreadable=photos.unreadable,
    )


def _prove(
    agreement: Agreement[Any], expected: Sequence[Any], actual: Sequence[Any], required: float
) -> Proof:
    value, samples, photos = agreement.score(expected, actual)
    if samples < samples_needed(required):
        raise InputError(
            f"too few {agreement.unit} to tell whether int8 keeps an agreement of {required:g}: that takes "
            f"{samples_needed(required):,}, and the model finds {samples:,} in the {len(expected):,} held-out photos"
        )
    if photos < MIN_PROOF:
        raise InputError(
            f"too few photos with {agreement.unit} to tell whether int8 keeps its answers: that takes {MIN_PROOF}, "
            f"and the model finds something in only {photos} of the {len(expected):,} held-out photos"
        )
    bound = lower_bound(value, samples) if agreement.is_share_of_photos else None
    return Proof(agreement.measure, value, required, samples, agreement.unit, len(expected), bound)


def _predict(
    name: str, checkpoint: Checkpoint, photos: Sequence[Prepared | str], agreement: Agreement[Any], step: str
) -> list[Any]:
    """Each photo's result on the CPU, as a server would give it."""
    results = []
    with closing(Runner(name, checkpoint, _ON_CPU)) as runner:
        for photo in progress(photos, step, "photo"):
            prepared = photo if isinstance(photo, Prepared) else runner.prepare_source(photo)
            (result,) = runner.predict_batch([prepared], [agreement.options])
            if isinstance(result, Exception):
                raise result
            results.append(agreement.keep(result))
    return results


def _require_supported(checkpoint: Checkpoint) -> None:
    require(
        not any(_is_quantized(node.op) for node in checkpoint.graph.nodes),
        "it is quantised already: serve it as it is, or quantise the float model that it was made from",
    )
    require(
        checkpoint.task != "text" and not (checkpoint.detector and checkpoint.detector.finds_text),
        "text detectors and recognisers are not quantised: their input's size follows each photo, "
        "and an int8 file has one size",
    )
    if (recipe := checkpoint.preprocessing) and (recipe.sizes or recipe.keep_shape):
        size = ",".join(map(str, checkpoint.graph.inputs[0].shape[1:]))
        raise ModelError(
            f"it has several input sizes, and an int8 file has one: choose it, as in --input-size {size}"
        )
    require_uncut(checkpoint.graph, "quantising")
    require(
        checkpoint.tail is None,
        "its file ends by choosing boxes or classes (NMS, TopK or ArgMax), which the int8 file would lack. "
        "Export it without that step, which convserve does itself for photos",
    )


def _is_quantized(op: Op) -> bool:
    if isinstance(op, Conv | Linear):
        return op.weight_scales is not None or op.uint8_weight_scales is not None
    return isinstance(op, Quantize | DynamicQuantize)


def _require_enough_int8(graph: Graph, layers: Iterable[Node], reason: str) -> None:
    share = _share_of_macs(graph, layers)
    require(share >= MIN_INT8_SHARE, f"only {share:.0%} of its MACs can run in int8, because {reason}")


def _share_of_macs(graph: Graph, layers: Iterable[Node]) -> float:
    return sum(layer.macs for layer in layers) / max(sum(node.macs for node in graph.nodes), 1)
