"""What one run of the report works on."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    scratch: Path
    """A temporary folder for checkpoints and caches, so that the user's caches neither help nor change."""
    quick: bool
    emulated: bool
    photos: Path | None
    weights: str | None
    """The ResNet that photos go through, if not one with random weights."""

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        return (1, 4) if self.quick else (1, 8, 64, 256)

    @property
    def size(self) -> int:
        """The height and width of random images."""
        return 32 if self.quick else 224

    @property
    def tune(self) -> bool:
        """False on the emulator, whose timings are made up."""
        return not self.emulated

    @property
    def random_models(self) -> Path:
        """A folder of checkpoints with random weights, each named for its network."""
        return self.scratch / "models"

    @property
    def resnet(self) -> str | Path:
        return self.weights or min(
            self.random_models.glob("*resnet*"), default=self.random_models / "resnet50"
        )

    def caches(self, name: str) -> dict[str, str]:
        """The environment of a process whose caches are in this folder of the scratch, and start empty."""
        folder = self.scratch / name
        return {
            "XDG_CACHE_HOME": str(folder),
            "CUPY_CACHE_DIR": str(folder / "kernels"),
            "CUDA_CACHE_PATH": str(folder / "driver"),  # NVRTC keeps its results there too
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        }
