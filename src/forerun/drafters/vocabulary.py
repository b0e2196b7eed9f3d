"""The tokens that a drafter can guess, and the tables that it shares with its target."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.errors import ModelError
from forerun.drafters.tensors import HEAD, TABLE, DrafterTensors
from forerun.models import Architecture
from forerun.models.common.inventory import scale_name
from forerun.weights import quant
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.stored import StoredTensor


class DraftVocabulary(NamedTuple):
    """For a drafter that can guess only some of its target's tokens."""

    ids: NDArray[np.int32]
    """Ascending, as `Ops.sample` takes them."""
    rows: NDArray[np.int32]
    """For each, its row in the head as the file has it."""
    reduced: bool = False
    """Whether that head lacks the other tokens' rows."""


def shared_vocabulary(size: int, target: Architecture) -> DraftVocabulary | None:
    """The ids that both have, if the two are padded to different lengths."""
    ids = np.arange(min(size, target.vocab_size), dtype=np.int32)
    return None if size == target.vocab_size else DraftVocabulary(ids, ids)


def take_d2t(tensors: DrafterTensors, checkpoint: Checkpoint, limit: int) -> DraftVocabulary | None:
    """The `d2t` table names each row of the head. GGUF stores the id; safetensors, the id less the row."""
    if not (table := tensors.peek("d2t")):
        return None
    damaged = ModelError(f"{checkpoint.path}: damaged: d2t must name distinct tokens below {limit}")
    if table.columns > limit:
        raise damaged
    ids = tensors.take("d2t", table.columns).floats().astype(np.float64)
    del tensors.taken["d2t"]
    ids += np.arange(len(ids)) * (checkpoint.format == "safetensors")
    if not np.all((ids >= 0) & (ids < limit) & (ids == np.floor(ids))) or len(np.unique(ids)) < len(ids):
        raise damaged
    rows = np.argsort(ids).astype(np.int32)
    return DraftVocabulary(ids[rows].astype(np.int32), rows, reduced=True)


def rows_of_head(target: Architecture, ids: NDArray[np.int32] | None) -> dict[str, StoredTensor]:
    """The target's head, or some rows of it, with its factor if it has one."""
    head = target.weights.get(HEAD, target.weights[TABLE])
    factor = {name: tensor for name, tensor in target.weights.items() if name == scale_name(HEAD)}
    return factor | {HEAD: head if ids is None else head.take_rows(ids)}


def share_and_shorten(
    weights: dict[str, StoredTensor], target: Architecture, vocabulary: DraftVocabulary | None
) -> None:
    """Drop copies of the target's tables, and keep only the vocabulary's rows of what gives logits."""
    originals = {TABLE: target.weights[TABLE]}
    if not (vocabulary and vocabulary.reduced):
        originals[HEAD] = rows_of_head(target, None)[HEAD]
    for name, original in originals.items():
        if name in weights and is_copy(weights[name], original):
            del weights[name]
    if vocabulary:
        for name in weights.keys() & {HEAD, "markov_w2.weight"}:
            weights[name] = weights[name].take_rows(vocabulary.rows)
        if HEAD not in weights:
            weights |= rows_of_head(target, vocabulary.ids)


def is_copy(copy: StoredTensor, original: StoredTensor) -> bool:
    """But for rounding, going by a few rows."""
    if copy.columns != original.columns:
        return False
    rows = np.linspace(0, min(copy.rows, original.rows) - 1, 16, dtype=int).tolist()
    ours, theirs = (np.concatenate([row_of(tensor, row) for row in rows]) for tensor in (copy, original))
    return _alike(ours, theirs)


def differs_in_row(table: StoredTensor, original: StoredTensor, row: int) -> bool:
    return not _alike(row_of(table, row), row_of(original, row))


def row_of(tensor: StoredTensor, row: int) -> NDArray[np.float32]:
    return quant.dequantize(tensor.kind, tensor.read(row, row + 1)).ravel()


def _alike(ours: NDArray[np.float32], theirs: NDArray[np.float32]) -> bool:
    return bool(np.linalg.norm(ours - theirs) <= 0.15 * np.linalg.norm(theirs))
