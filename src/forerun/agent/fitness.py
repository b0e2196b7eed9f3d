"""Whether a model is large enough to be trusted with the job."""

import math
from collections.abc import Iterator

from forerun.generation.chat import ChatModel

MIN_PARAMETERS = 6.5e9
"""Just under what is sold as 7B. docs/performance.md has the trials of smaller models."""
MIN_CONTEXT = 4096


def _parameters(model: ChatModel) -> int:
    return sum(math.prod(tensor.shape) for tensor in model.plan.source.architecture.weights.values())


def is_small(model: ChatModel) -> bool:
    return _parameters(model) < MIN_PARAMETERS


def warnings(model: ChatModel) -> Iterator[str]:
    if is_small(model):
        count = _parameters(model)
        size = f"{count / 1e9:.1f} billion" if count >= 1e9 else f"{count / 1e6:.0f} million"
        yield (
            f"{model.name} is small for this job, with {size} parameters. It may make a wrong edit and say "
            "that it is done, so read each diff; forerun list --suggest names larger models"
        )
    if model.context < MIN_CONTEXT:
        yield f"a context of {model.context} tokens holds little of a project (--ctx)"
