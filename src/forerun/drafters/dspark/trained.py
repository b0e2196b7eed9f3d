"""The drafters that `forerun train` has stored, where any quantization of their models finds them."""

import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import xxhash

from forerun.contracts.errors import ModelError
from forerun.drafters.dspark.files import made_for, signature
from forerun.models import Architecture
from forerun.util.files import replacing
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.source import open_checkpoint

_log = logging.getLogger(__name__)


def trained_folder() -> Path:
    """Not in the cache, since they cannot be rebuilt without cost."""
    return platformdirs.user_data_path("forerun") / "drafters"


def _named(target: Architecture, mark: str) -> str:
    """The sizes spare a model the opening of most other models' files."""
    return f"{target.name}-{target.config.depth}x{target.config.width}-{mark}.dspark.gguf"


def trained_for(target: Architecture) -> Iterator[Checkpoint]:
    """A damaged file costs a notice."""
    for path in sorted(trained_folder().glob(_named(target, "*"))):
        try:
            checkpoint = open_checkpoint(path)
            fits = made_for(checkpoint, target)
        except ModelError as error:
            _log.warning("the drafter %s is not used: %s", path, error)
            continue
        if fits:
            yield checkpoint


def store_trained(drafter: Path, target: Architecture) -> Path:
    """Copy it there, in place of the model's last one."""
    mark = xxhash.xxh32_hexdigest(ascii(signature(target)).encode())
    path = next((each.path for each in trained_for(target)), trained_folder() / _named(target, mark))
    with replacing(path) as temporary:
        shutil.copyfile(drafter, temporary)
    return path
