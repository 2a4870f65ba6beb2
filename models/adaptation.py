"""Re-estimates a model's batch-norm statistics on unlabelled photos, and saves the result as a new model."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from convserve.engine import devices
from convserve.engine.atomic import atomic_folder
from convserve.engine.backend import Backend
from convserve.engine.batch_statistics import MovingStatistics, batch_norms, measuring, smallest_batch
from convserve.engine.cut import require_uncut
from convserve.engine.errors import InputError, require
from convserve.engine.graph import Graph
from convserve.engine.ops import BatchNorm, Conv
from convserve.engine.pictures import Picture
from convserve.models.checkpoint import Checkpoint, InputSize
from convserve.models.formats.output_folder import require_no_other_model
from convserve.models.formats.readers import read_checkpoint
from convserve.models.formats.statistics import copy_with_statistics, names_read_with, source_files
from convserve.models.images.decoding import MAX_PIXELS, ImageError, open_image
from convserve.models.images.photos import Photo, Prepared, prepare_ahead

log = logging.getLogger(__name__)

_FOLDED_ADVICE = (
    "adapt the checkpoint that it came from, or export that with `convserve convert`, which keeps them"
)


class Adaptation:
    """One run of batch-norm adaptation. Raises ModelError if the model has no batch norms or takes no photos."""

    def __init__(self, checkpoint: Checkpoint, momentum: float) -> None:
        self._checkpoint = checkpoint = checkpoint.at_each_size()[0]
        require_uncut(checkpoint.graph, "adapting")
        _require_batch_norms(checkpoint)
        require(bool(checkpoint.preprocessing), f"the model takes no photos: {checkpoint.why_no_images}")
        self._graph = measuring(checkpoint.graph)
        self.statistics = MovingStatistics(checkpoint.graph, momentum)

    def run(self, files: Iterable[str], options: devices.Options) -> Iterator[ImageError | None]:
        """Measures the photos in batches of `max_batch_size`. Yields each file's error, or None if it had none."""
        recipe, size, least = (
            self._checkpoint.preprocessing,
            options.max_batch_size,
            smallest_batch(self._checkpoint.graph),
        )
        assert recipe
        if size < least:
            raise InputError(
                "a layer has one value for each photo, so a variance takes batches of two or more"
            )
        with closing(devices.open_backend(self._graph, recipe.normalization, options)) as backend:
            photos = prepare_ahead(
                files, lambda file: Photo(open_image(file), recipe, MAX_PIXELS).prepare(backend.prepare), size
            )
            batch: list[Picture] = []
            for photo in photos:
                if isinstance(photo, Prepared):
                    batch.append(photo.picture)
                if len(batch) == size:
                    self._update(backend, batch)
                    batch = []
                yield None if isinstance(photo, Prepared) else photo
            if len(batch) >= least:
                self._update(backend, batch)
            elif batch:
                log.warning("left out the last photo: a batch of one has no variance")

    def _update(self, backend: Backend, batch: list[Picture]) -> None:
        outputs = backend.run_pictures(batch)
        for layer, moments in outputs.items():
            advice = "" if backend.device == "cpu" else "; if fp16 overflowed, use --device cpu"
            require(bool(np.isfinite(moments).all()), f"the input of {layer} is not finite{advice}")
        self.statistics.update(self._graph, outputs)

    def check_output(self, folder: Path) -> None:
        """Raises InputError if saving there would replace the source model, or mix the new one with another's files.

        It downloads any file that saving needs, so call it before the slow work.
        """
        assert self._checkpoint.origin
        copies = source_files(self._checkpoint.origin)
        sources = [file for files in copies.values() for file in files]
        for replaced in filter(Path.exists, map(folder.joinpath, copies)):
            if any(map(replaced.samefile, sources)):
                raise InputError(
                    f"{replaced} belongs to the model that is being adapted: name another folder"
                )
        require_no_other_model(folder, copies, names_read_with(self._checkpoint.origin))

    def save(self, folder: Path, input_size: InputSize | None, force: bool = False) -> None:
        """Saves the adapted model, after checking that it reads back. `folder` must be new or empty, unless forced."""
        assert self._checkpoint.origin
        norms = batch_norms(self._checkpoint.graph)
        updates = {op.stored_as: self.statistics[name].astype(np.float32) for name, op in norms.items()}
        with atomic_folder(folder, force) as draft:
            self.check_output(folder)
            copy_with_statistics(self._checkpoint.origin, updates, draft)
            saved = read_checkpoint(draft, input_size).graph
            require(
                _same_weights(saved, self._checkpoint.graph),
                "the model's files changed while it was being adapted: run the command again",
            )
            for layer, op in batch_norms(saved).items():
                # The file may hold them in fp16.
                kept = np.allclose(op.statistics, self.statistics[layer], 1e-3, 1e-7)
                require(kept, f"the model's file has no place for the new statistics of {layer}")


def _same_weights(first: Graph, second: Graph) -> bool:
    ours, theirs = ([x for node in graph.nodes for x in node.op.parameters] for graph in (first, second))
    return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))


def _require_batch_norms(checkpoint: Checkpoint) -> None:
    graph, exported = checkpoint.graph, isinstance(checkpoint.origin, Path)
    norms = batch_norms(graph)
    folded = f"; if it had any, they were folded into its convolutions at export: {_FOLDED_ADVICE}"
    require(bool(norms), f"the model has no batch norm to adapt{folded if exported else ''}")
    for layer, op in norms.items():
        require(
            bool(op.stored_as), f"{layer} cannot be adapted, because the file folds windows into its batch"
        )
    convolved = [node.output for node in graph.nodes if isinstance(node.op, Conv)]
    if exported and 2 * len(norms) < len(convolved):
        bare = sum(not any(isinstance(node.op, BatchNorm) for node in graph.readers[x]) for x in convolved)
        log.warning(
            "%d of %d convolutions have no batch norm after them. Any that were folded at export stay as they are",
            *(bare, len(convolved)),
        )
