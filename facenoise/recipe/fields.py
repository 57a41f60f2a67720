"""The fields of a recipe. docs/recipes.md lists them all."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from facenoise.data.augment import Augment
from facenoise.errors import require
from facenoise.models.backbones import Model
from facenoise.models.logits import Head
from facenoise.plugin import MethodOptions, Schedule


@dataclass(frozen=True, kw_only=True)
class Data:
    path: str | None = None
    source: Literal["files", "noisy-lfw", "synthetic"] = "files"
    validation: float = 0.0  # The share held out, noise and all, to choose between epochs.
    augment: Augment = field(default_factory=Augment)

    # For experiments.
    noise_rate: float = 0.0
    open_fraction: float = 0.0  # The share of the noise that is open-set.
    flip_includes_true: bool = False
    outside: str | None = None  # A data set of people who are not in this one.
    clean_only: bool = False  # The oracle: drop what the injector corrupted.
    exclude: str | None = None  # noisy-lfw: a file of names to leave out.
    identities: int = 200  # synthetic: how many to draw.

    def __post_init__(self) -> None:
        require(0 <= self.validation <= 0.5, "data.validation must be from 0 to 0.5.")
        require(0 <= self.noise_rate < 1, "data.noise_rate must be from 0 to under 1.")
        require(0 <= self.open_fraction <= 1, "data.open_fraction must be from 0 to 1.")
        require(self.identities >= 4, "data.identities must be at least 4.")
        require(not self.exclude or self.source == "noisy-lfw", "data.exclude is for noisy-LFW recipes only.")


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """How to run, not what to run: these may change when a run is resumed."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    loader: Literal["auto", "dali", "opencv"] = "auto"  # auto: DALI, if it is installed and a GPU trains.
    workers: int | None = None  # Decoding processes. Default: up to 8 with a GPU, none on a CPU.
    eval_every: int = 1  # epochs
    checkpoint_minutes: float = 2.0  # Also around every epoch, and on SIGTERM.
    keep_checkpoints: int = 2

    def __post_init__(self) -> None:
        require(self.eval_every >= 1, "runtime.eval_every must be at least 1.")
        require(self.keep_checkpoints >= 2, "runtime.keep_checkpoints must be at least 2, to have one to fall back on.")
        require((self.workers or 0) >= 0, "runtime.workers cannot be negative.")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    method: MethodOptions
    model: Model = field(default_factory=Model)
    head: Head = field(default_factory=Head)
    schedule: Schedule = field(default_factory=Schedule)
    data: Data = field(default_factory=Data)
    eval: tuple[str, ...] = ()  # Benchmarks to verify on during and after training.
    seed: int = 0
    runtime: Runtime = field(default_factory=Runtime)

    def as_dict(self) -> dict[str, Any]:
        """Plain values only, as they come back from JSON."""
        plain = json.loads(json.dumps(asdict(self), default=_name))
        return {**plain, "method": {"class": type(self.method).__name__, **plain["method"]}}


def _name(value: object) -> str:
    """For a plug-in's field that JSON cannot hold. A function's own text would change with its address."""
    return getattr(value, "__qualname__", None) or str(value)
