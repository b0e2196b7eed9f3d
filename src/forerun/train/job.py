"""What a training run is asked to do, and what comes of it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from forerun.train.scripts import Material
from forerun.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Job:
    output: Path
    minutes: float
    """For writing and training together, counting the earlier runs that this one resumes."""
    layers: int = 4
    material: Material = field(default_factory=Material)
    seed: int = 0
    checkpoint_seconds: float = 60
    keep_checkpoint: bool = False
    convolutions: bool = False
    start: Checkpoint | None = None
    """A block drafter to train further. Its shape counts in place of `layers` and `convolutions`."""
    start_is_auto: bool = False
    """Whether `start` is whichever the model finds, so that a run resumes after it has stored its result."""
    recordings: tuple[Path, ...] = ()
    """Folders that `--record` wrote."""
    memory: int | None = None
    """The most bytes of the device to use."""
    store: bool = False
    """Whether to put a useful drafter where its model finds it."""
    incumbent: Checkpoint | None = None
    """The block drafter that the model finds now, which only a better one replaces."""


class Outcome(NamedTuple):
    """Greedy tokens a cycle on the held-out conversations, bonus included."""

    before: float
    """Of the drafter that the run started or resumed with."""
    after: float
    steps: int
    speed_up: float
    """As expected over plain decoding."""
