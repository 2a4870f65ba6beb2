"""What `convserve quantize` found, as text and as JSON."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from math import floor
from typing import Any

from convserve.models.quantize.speed import Speed

SENSITIVE = "sensitive"
"""Why the search left a layer in float."""
_NAMES_SHOWN = 4


@dataclass(frozen=True)
class Proof:
    """The agreement of the written model with the original, on photos that played no part in making it."""

    measure: str
    value: float
    required: float
    samples: int
    unit: str
    """What `samples` counts: photos, boxes or mask pixels."""
    photos: int
    at_least: float | None
    """The agreement on further photos of the same kind, with 95% confidence. Only a share of photos has this bound."""

    @property
    def holds(self) -> bool:
        return self.value >= self.required

    def __str__(self) -> str:
        within = "" if self.unit == "photos" else f"{self.samples:,} {self.unit} in "
        return f"{percent(self.value)} ({self.measure}) on {within}{self.photos:,} held-out photos"


@dataclass(frozen=True)
class Report:
    agreement: Proof
    rejected: float | None
    """The agreement of a first attempt with more layers in int8, if there was one that fell short."""
    int8_share: float
    """Of the network's MACs."""
    int8_layers: int
    float_layers: Mapping[str, str]
    """Why each convolution or linear layer was left in float, by its name."""
    speed: Speed
    tuning_photos: int
    copies: int
    unreadable: int

    def to_json(self) -> dict[str, Any]:
        derived = {"speedup": self.speed.speedup, "is_faster": self.speed.is_faster}
        return asdict(self) | {"speed": asdict(self.speed) | derived}

    def __str__(self) -> str:
        speed, layers = self.speed, self.int8_layers + len(self.float_layers)
        lines = [
            f"Agreement: {self.agreement}; {percent(self.agreement.required)} required",
            f"Tuned on:  {self.tuning_photos:,} other photos",
            f"In int8:   {percent(self.int8_share)} of the MACs, in {self.int8_layers} of {layers} layers",
            *(f"In float:  {line}" for line in self._float_layers_by_reason()),
            f"Speed:     {speed.speedup:.2f}× on {speed.device}, from {speed.float_ms:.3g} to {speed.int8_ms:.3g} ms "
            f"a photo (the network alone, at batch {speed.batch_size})",
        ]
        if self.copies or self.unreadable:
            lines.insert(
                2, f"Skipped:   {self.copies:,} copies of other photos, {self.unreadable:,} unreadable files"
            )
        if (bound := self.agreement.at_least) is not None:
            lines.insert(1, f"           At least {percent(bound)} on other such photos, with 95% confidence")
        if self.rejected is not None:
            lines.append(
                f"A first attempt with more layers in int8 reached {percent(self.rejected)} on the same photos."
            )
        if not speed.is_faster:
            lines.append("int8 is no faster on this machine: serve the original here.")
        return "\n".join(lines)

    def _float_layers_by_reason(self) -> list[str]:
        """Every layer that the search left out is named, and the first few of each other kind."""
        by_reason = defaultdict(list)
        for name, reason in self.float_layers.items():
            by_reason[reason].append(name)
        lines = []
        for reason, names in by_reason.items():
            shown = names if reason == SENSITIVE else names[:_NAMES_SHOWN]
            more = f" and {len(names) - len(shown)} more" if len(shown) < len(names) else ""
            lines.append(f"{', '.join(shown)}{more} ({reason})")
        return lines


def percent(share: float) -> str:
    """Rounded down, so that a share just under a bound does not seem to reach it."""
    return f"{floor(round(share * 10_000, 6)) / 100:g}%"
