"""What every task offers, so that a caller can serve any of them without naming it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from math import prod
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from convserve.engine.backend import Precision
from convserve.engine.cuda.checking.overflow import likely_cause
from convserve.engine.errors import InputError
from convserve.engine.graph import Graph
from convserve.engine.ops import Array
from convserve.engine.selections import SPOILT
from convserve.models.checkpoint import Checkpoint, TaskName
from convserve.models.images.preprocessing import Geometry, Preprocessing


@dataclass(frozen=True, kw_only=True)
class Result:
    """What the result of every task has."""

    size: tuple[int, int]
    """The upright photo's width and height."""
    warnings: tuple[str, ...] | None = None
    """What was assumed or left out, if anything was."""

    def to_json(self) -> dict[str, Any]:
        """The fields that a reply has: all that are not None."""
        return {name: part for name, part in vars(self).items() if part is not None}

    def to_python(self) -> Any:
        """What `Model.predict` returns for the photo."""
        return self


OptionsType = TypeVar("OptionsType")
ResultType = TypeVar("ResultType", bound=Result)
Outputs = Mapping[str, Array]
"""A batch's results by their names in the graph, each with a row for every photo. Some are `ragged`."""
Cutoff = tuple[float, int]
"""Which of a photo's candidates an answer depends on: those that exceed this score, up to this many of the best."""
RunAgain = Callable[[Sequence[int], Collection[str]], Outputs]
"""Runs some rows of a batch once more, for the named results."""

NUMBER_BYTES = 48
"""What a number of a vector takes on its way to a client: as a float, as JSON, and as a socket's copy of that."""
_ENTRY_BYTES = 384
"""The same for an object with an index, a score and a label, without the label's own letters."""


class OutputError(RuntimeError):
    """The model's answer holds NaN or infinity."""

    outputs: Outputs | None = None
    """From `Model.run`, the whole batch's. Only the samples that the message lists are spoilt."""


class Task(ABC, Generic[OptionsType, ResultType]):
    """One kind of answer about a photo. It keeps no graph or weights, so it pickles small for another process."""

    name: ClassVar[TaskName]
    postprocess_is_slow: ClassVar[bool] = False
    """Whether `postprocess` makes an image of the photo's size, which is slow however small the outputs are."""
    reduces_in_place = False
    """Whether `reduce` gets borrowed arrays, since it keeps little of a large result. It must copy what it keeps."""
    max_output_bytes = 0
    """An upper estimate of one photo's outputs before `postprocess`, if `result_bytes` doesn't count them."""
    options_type: type[OptionsType]
    """A frozen dataclass of what a request may ask for. Each field has a default."""
    result_type: type[ResultType]
    """A dataclass of one photo's answer. A field that was not asked for is None."""
    labels: tuple[str, ...] = ()
    """The name of each index that a result can have."""

    def __init__(self, model_name: str, checkpoint: Checkpoint) -> None:
        self.model_name = model_name
        self.output = checkpoint.scored
        """The name of the model's output from which answers are made."""
        graphs = checkpoint.graph, *checkpoint.other_sizes
        largest = max(graphs, key=lambda graph: prod(graph.inputs[0].shape))
        self.layer_sizes = {name: prod(value.shape) for name, value in largest.values.items()}
        """How many numbers each layer gives for one photo, at most."""
        self.warnings = checkpoint.warnings if checkpoint.preprocessing else ()
        self._preprocessing, self._why_no_images = checkpoint.preprocessing, checkpoint.why_no_images

    @property
    def classes(self) -> int:
        return len(self.labels)

    @staticmethod
    def graph_for(checkpoint: Checkpoint) -> Graph:
        """The checkpoint's graph, with what this task reads beside its outputs as extras."""
        return checkpoint.graph

    def options(self, top_k: int | None = None, **asked: object) -> OptionsType:
        """Checked options, for a caller that has those of every task. One that is None or False is not asked for."""
        asked = {name: value for name, value in asked.items() if value is not None and value is not False}
        known = [field.name for field in fields(self.options_type)]  # type: ignore[arg-type]
        if unknown := [name for name in asked if name not in known]:
            raise InputError(f"{self.model_name} has no {unknown[0]}: its task is {self.name}")
        if "top_k" in known and top_k is not None:
            asked["top_k"] = min(top_k, self.classes)
        return self.check_options(self.options_type(**asked))

    @abstractmethod
    def check_options(self, options: OptionsType) -> OptionsType:
        """The options with this model's defaults filled in. Raises InputError if it cannot meet them."""

    @abstractmethod
    def needed_outputs(self, options: OptionsType) -> tuple[str, ...]:
        """The names of the graph's results from which an answer with these options is made."""

    def cutoff(self, options: OptionsType) -> Cutoff | None:
        """What `complete_candidates` must deliver for these options, or None if one run always gives enough."""
        return None

    def result_bytes(self, options: OptionsType) -> int:
        """About the most memory that one photo's answer takes to make and send, as far as the options tell."""
        return _ENTRY_BYTES + 2 * sum(map(len, self.warnings))

    def extra_result_bytes(self, result: object) -> int:
        """What a result takes beyond `result_bytes`, for a task that `postprocess_is_slow`."""
        return 0

    @cached_property
    def _entry_bytes(self) -> int:
        """The most that one labelled entry of a result takes."""
        return _ENTRY_BYTES + 2 * max(map(len, map(json.dumps, self.labels)), default=0)

    def describe(self) -> dict[str, object]:
        """What a client may want to know of this model before it chooses options."""
        return {"task": self.name, "classes": self.classes, "warnings": self.warnings}

    def reduce(self, graph: Graph, outputs: Outputs) -> Outputs:
        """Does any step after a run that needs the graph's weights, or that leaves less to send to `postprocess`."""
        return outputs

    def complete_candidates(
        self, outputs: Outputs, cutoffs: Sequence[Cutoff | None], run_again: RunAgain
    ) -> Outputs:
        """Adds what the device's selection left out, for each photo whose cutoff reaches beyond it."""
        return outputs

    def postprocess(
        self,
        outputs: Outputs,
        geometries: Sequence[Geometry],
        options: Sequence[OptionsType],
        precision: Precision,
    ) -> list[ResultType | OutputError]:
        """Each photo's answer to its checked options, or an error for it alone if its outputs are not finite."""
        errors = {}
        for name, array in outputs.items():
            for row in _spoilt_rows(array):
                if name in self.needed_outputs(options[row]):
                    message = f"{self.model_name} gave a non-finite output (NaN or infinity)"
                    found = np.full(1, np.nan, np.float32) if array.dtype == np.uint8 else array[row]
                    errors[row] = OutputError(message + likely_cause(precision, found))
        if not errors:
            return list(self._results(outputs, geometries, options))
        return [
            errors.get(row)
            or self._results({name: x[[row]] for name, x in outputs.items()}, [geometry], [asked])[0]
            for row, (geometry, asked) in enumerate(zip(geometries, options, strict=True))
        ]

    def photo_warnings(self, result: ResultType) -> tuple[str, ...]:
        """The warnings that are about one photo, without the model's, which every result has."""
        return (result.warnings or ())[len(self.warnings) :]

    def require_preprocessing(self) -> Preprocessing:
        """How photos become the model's input. Raises InputError, saying what is missing, if nothing tells."""
        if self._preprocessing is None:
            raise InputError(f"{self.model_name} takes tensors but no images: {self._why_no_images}")
        return self._preprocessing

    @abstractmethod
    def _results(
        self, outputs: Outputs, geometries: Sequence[Geometry], options: Sequence[OptionsType]
    ) -> list[ResultType]:
        """Each photo's answer, from outputs that are finite wherever its options need them."""

    def common_fields(self, geometry: Geometry, *warnings: str) -> dict[str, Any]:
        """The fields of `Result` for one photo, with any warnings of its own."""
        return {"size": geometry.size, "warnings": self.warnings + warnings or None}


def ragged(rows: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """An output whose rows differ in length, as an array of arrays. No photo is padded to the size of another."""
    return np.fromiter(rows, object, len(rows))


def _spoilt_rows(array: NDArray[Any]) -> list[int]:
    if array.dtype == object:
        return [row for row, values in enumerate(array) if not np.isfinite(values).all()]
    spoilt = array == SPOILT if array.dtype == np.uint8 else ~np.isfinite(array)
    return list(np.flatnonzero(spoilt.reshape(len(array), -1).any(1)).tolist())


def fraction(name: str, asked: float | None, default: float) -> float:
    """An option that runs from 0 to 1, or its default."""
    if asked is not None and not 0 <= asked <= 1:
        raise InputError(f"{name} must be from 0 to 1, not {asked}")
    return default if asked is None else asked
