"""Steps one request through an idle engine, for the benchmarks that time single steps."""

from dataclasses import replace

import numpy as np

from forerun.config.settings import Settings
from forerun.contracts.policy import Policy
from forerun.contracts.progress import Progress
from forerun.engine import Engine, Request

PLAIN = Policy(drafters=())


def without_drafters(settings: Settings) -> Settings:
    return replace(settings, draft=("none",), draft_model=None, dspark=False)


def random_tokens(count: int, vocab_size: int) -> list[int]:
    """The same ones each time."""
    return list(np.random.default_rng(0).integers(vocab_size, size=count).tolist())


def byte_tokens(text: str, vocab_size: int) -> list[int]:
    """For a model without a tokenizer."""
    return [byte % vocab_size for byte in text.encode(errors="replace")]


def prefill(engine: Engine, request: Request, label: str, progress: Progress | None) -> None:
    """Up to the request's first token."""
    while not request.output:
        if progress:
            progress(label, request.stats.prefill_tokens, request.prompt_length - request.stats.cached_tokens)
        engine.step()
