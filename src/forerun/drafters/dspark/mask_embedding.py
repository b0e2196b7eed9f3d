"""Reads `mask_embedding.pt`: a vector that a drafter has learnt in place of its mask token's embedding.

It is a PyTorch archive, whose index is a pickle. Loading that could run code, so it is only scanned.
"""

import pickletools
import zipfile
import zlib
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from forerun.contracts.errors import ModelError
from forerun.weights.disk import quoted
from forerun.weights.quant import TYPES
from forerun.weights.stored import StoredTensor

FILE = "mask_embedding.pt"
MAX_INDEX_BYTES = 1 << 16

_KINDS = {"torch FloatStorage": "F32", "torch HalfStorage": "F16", "torch BFloat16Storage": "BF16"}


def read_mask_embedding(path: Path, width: int, mask_token: int) -> StoredTensor:
    """The file holds the vector, alone or in a dictionary with `mask_token_id`."""
    try:
        with zipfile.ZipFile(path) as archive:
            arguments = _index(archive)
            [kind] = [_KINDS[each] for each in arguments if isinstance(each, str) and each in _KINDS]
            [storage] = [each for each in archive.infolist() if Path(each.filename).parent.name == "data"]
            if storage.file_size != TYPES[kind].row_bytes(width):
                raise ValueError
            data = np.frombuffer(archive.read(storage), np.uint8)
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
        raise ModelError(
            f"{path}: this is not one vector of {width} floats, as torch.save writes it"
        ) from None
    stated = next((value for key, value in pairwise(arguments) if key == "mask_token_id"), mask_token)
    if stated != mask_token:
        raise ModelError(f"{path}: it is for token {quoted(stated)}, but the mask token is {mask_token}")
    return StoredTensor.from_bytes(FILE, kind, (width,), data)


def _index(archive: zipfile.ZipFile) -> list[Any]:
    """The names and numbers in the pickle, in order."""
    [index] = [each for each in archive.infolist() if Path(each.filename).name == "data.pkl"]
    if index.file_size > MAX_INDEX_BYTES:
        raise ValueError
    steps = pickletools.genops(archive.read(index))
    return [argument for step, argument, _ in steps if argument is not None and "PUT" not in step.name]
