"""A loaded embedding model, which Python and the server both use."""

import threading
import weakref
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.errors import ContextError, ForerunError, PromptError, SettingsError
from forerun.contracts.progress import Progress
from forerun.engine.embedder import Embedder
from forerun.generation.prompts import check_ids
from forerun.generation.worker import CLOSED
from forerun.loading.embedding import EmbeddingPlan
from forerun.text import Tokenizer

Input: TypeAlias = str | Sequence[int]
"""A text, which gets the model's own tokens around it, such as [CLS] and [SEP]; or ids, used as they are."""

EXAMPLE = "sentence-transformers/all-MiniLM-L6-v2"

INPUTS_A_TURN = 256
"""So many inputs are embedded before another thread's get their turn."""


class Embeddings(NamedTuple):
    vectors: NDArray[np.float32]
    """`[inputs, dimensions]`"""
    tokens: int
    """Of all the inputs together."""


class InputTooLongError(ContextError):
    def __init__(self, tokens: int, context: int, number: int = 0) -> None:
        super().__init__(tokens, context)
        self.number = number

    def __str__(self) -> str:
        return (
            f"input {self.number} has {self.tokens} tokens, but the model takes at most {self.context}; "
            "split it, or set truncate to embed only its start"
        )


class EmbeddingModel:
    """Safe to use from several threads."""

    def __init__(self, plan: EmbeddingPlan, progress: Progress | None = None) -> None:
        self.plan, self.settings, self.name = plan, plan.settings, plan.source.name
        self.context, self.width = plan.context, plan.source.architecture.width
        self._embedder: Embedder | None = plan.load(progress)
        self._turn = threading.Lock()
        self._close_backend = weakref.finalize(self, self._embedder.backend.close)

    @property
    def has_tokenizer(self) -> bool:
        return self.plan.source.has_tokenizer

    @property
    def tokenizer(self) -> Tokenizer:
        return self.plan.source.tokenizer

    def encode(self, inputs: Iterable[Input], truncate: bool = False) -> list[list[int]]:
        """The ids that `embed` feeds. An error names its input, counting from 0."""
        encoded = []
        for number, given in enumerate(inputs):
            try:
                encoded.append(self._ids(given, truncate))
            except ContextError as error:
                raise InputTooLongError(error.tokens, error.context, number) from None
            except PromptError as error:
                raise PromptError(f"input {number}: {error}") from None
        return encoded

    def count(self, given: Any) -> int:
        """Far beyond the context, an estimate."""
        try:
            return len(self._ids(given, truncate=False))
        except ContextError as error:
            return error.tokens

    def embed(
        self, inputs: Iterable[Input], *, truncate: bool = False, dimensions: int | None = None
    ) -> Embeddings:
        """`dimensions` keeps only so many of the first, before any scaling to length 1."""
        if dimensions is not None and (type(dimensions) is not int or not 1 <= dimensions <= self.width):
            raise SettingsError(
                f"dimensions must be from 1 to {self.width} for {self.name}, not {dimensions!r}"
            )
        encoded = self.encode(inputs, truncate)
        vectors = np.empty((len(encoded), dimensions or self.width), np.float32)
        for start in range(0, len(encoded), INPUTS_A_TURN):
            with self._turn:
                if self._embedder is None:
                    raise ForerunError(CLOSED)
                pooled = self._embedder.pool(encoded[start : start + INPUTS_A_TURN], self.width)
            vectors[start : start + INPUTS_A_TURN] = pooled[:, :dimensions]
        if self.plan.source.pipeline.normalised:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return Embeddings(vectors, sum(map(len, encoded)))

    def close(self) -> None:
        with self._turn:
            self._close_backend()
            self._embedder = None

    def _ids(self, given: Input, truncate: bool) -> list[int]:
        source = self.plan.source
        if isinstance(given, str):
            text = source.pipeline.prompt + given
            text = text.lower() if source.pipeline.lower_case else text
            ids = self.tokenizer.encode_for_embedding(text, self.context, truncate)
        elif isinstance(given, list | tuple | np.ndarray) and all(isinstance(n, Integral) for n in given):
            if len(given) > self.context and not truncate:
                raise ContextError(len(given), self.context)
            ids = [int(token) for token in given[: self.context]]
        else:
            raise PromptError(f"it must be a text or a list of token ids, not {given!r:.60}")
        check_ids(ids, "it", self.name, source.architecture.vocab_size)
        return ids
