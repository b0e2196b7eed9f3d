"""What loading needs of a kind of drafter: to recognise its files, to know its size, and to build it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple, Self

from forerun.backends.common.memory import round_up
from forerun.cache.windows import PoolSize, longest_window, window_of
from forerun.contracts.backend import Backend, StepSize
from forerun.contracts.drafter import Drafter
from forerun.contracts.errors import ModelError
from forerun.contracts.policy import DEFAULT_ROLLBACK
from forerun.contracts.state import StateSpec
from forerun.layers.latent_attention import LatentAttentionSpec
from forerun.layers.transformer import ModelConfig, Transformer
from forerun.models.source import Source, drafter_kind
from forerun.text import Tokenizer
from forerun.weights.checkpoint import Checkpoint


def step_size(config: ModelConfig, rows: int, draws: int, vocabulary: int | None = None) -> StepSize:
    queries = max((layer.heads * layer.head_dim for layer in config.attention), default=0)
    experts = config.mixture.routing.used if config.mixture else 1
    return StepSize(rows, draws, vocabulary or config.vocab_size, queries, experts)


def check_vocabulary(checkpoint: Checkpoint, target: Source) -> None:
    """A drafter needs no tokenizer, and many carry none or part of one. A whole one must be the target's."""
    difference = None
    if checkpoint.format == "gguf" and target.has_tokenizer:
        with suppress(ModelError):
            difference = target.tokenizer.difference(
                Tokenizer.from_gguf(checkpoint.metadata, checkpoint.name)
            )
    if difference:
        raise ModelError(f"the drafter has another vocabulary than the model: {difference}")


class Footprint(NamedTuple):
    """What a model or a drafter takes on a backend, in bytes."""

    weights: int = 0
    scratch: int = 0
    page: int = 0
    window_page: int = 0
    """Of the layers that keep only a `window`. `page` is of the rest."""
    window: int = 0
    position: int = 0
    """For each position in the context: a row of each RoPE table, and the like."""
    recurrent: int = 0
    longest: int | None = None
    """Its own context, if it has a pool apart from the model's."""

    @classmethod
    def of_model(cls, backend: Backend, config: ModelConfig, rows: int, draws: int) -> "Footprint":
        """With all that `backend` has declared as its weights."""
        window, state = longest_window(config.state), config.state
        windowed: StateSpec = tuple(filter(window_of, state)) if window else ()
        widest = max(layer.mixer.summary().get("head_dim", 0) for layer in config.layers)
        # On a card, latent attention keeps a score for each row, head and position.
        latent = [
            layer.mixer.heads for layer in config.layers if isinstance(layer.mixer, LatentAttentionSpec)
        ]
        scores = 4 * round_up(max(latent), 16) + 8 if latent and backend.capabilities.own_memory else 0
        return cls(
            weights=backend.weight_bytes(),
            scratch=backend.scratch_bytes(step_size(config, rows, draws)),
            page=backend.page_bytes(state) - backend.page_bytes(windowed),
            window_page=backend.page_bytes(windowed),
            window=window,
            position=4 * widest * len(config.ropes) + rows * scores,
        )

    def with_recurrent_state(self, backend: Backend, state: StateSpec, sequences: int) -> "Footprint":
        return self._replace(recurrent=backend.recurrent_bytes(state, DEFAULT_ROLLBACK.storage(sequences)))

    def key_values(self, size: PoolSize) -> int:
        return self.page * size.pages + self.window_page * size.window_pages(self.window)

    def total(self, context: int, size: PoolSize) -> int:
        if self.longest:
            context = min(context, self.longest)
            size = size._replace(tokens=context)
        return self.weights + self.scratch + self.recurrent + self.position * context + self.key_values(size)


class DrafterSource(ABC):
    """A drafter that is known to fit its target, and is on no device yet."""

    name: ClassVar[str]
    """As `--draft` takes it."""
    needs: ClassVar[str] = ""
    """What someone who asks for this kind must provide, if the target has none."""
    rates_drafts = True
    """Whether it gives confidences, for a threshold to cut at."""

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        """Whether a file that was given as a drafter is of this kind, even if it does not fit."""
        return drafter_kind(checkpoint.metadata) == cls.name

    @classmethod  # noqa: B027
    def vet(cls, settings: Mapping[str, Any], source: str) -> None:
        """Given a `config.json` or a GGUF's keys of this kind, refuse a form that cannot run."""

    @classmethod
    def from_file(cls, checkpoint: Checkpoint, target: Source) -> "DrafterSource":
        """For a file that it recognises. Raises `ModelError` if the two do not fit."""
        raise NotImplementedError

    @classmethod
    def at_hand(cls, target: Source) -> Self | None:
        """The one that needs no file: it is in the target's own, comes with Forerun, or has no weights."""
        return None

    def describe(self) -> str | None:
        """A line for the start-up notice."""
        return None

    @abstractmethod
    def footprint(self, backend: Backend, target: Transformer, sequences: int) -> Footprint:
        """What it adds. `backend` is for measuring only, and has the `target` declared and nothing else."""

    @abstractmethod
    def declare(
        self, backend: Backend, target: Transformer, context: int, sequences: int
    ) -> Callable[[], Drafter]:
        """Declare its weights. Once the backend has loaded them, the result builds the drafter."""
