"""From a drafter's file to a network for one target, or to the reason why the two do not fit."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.backend import Backend, require
from forerun.drafters.dspark import mask_embedding
from forerun.drafters.dspark.config import CODEBOOKS, DSparkConfig, Layout
from forerun.drafters.dspark.deepseek4 import read_stages, stages_layout
from forerun.drafters.dspark.folder_layouts import layout_from_json
from forerun.drafters.dspark.gguf_layouts import layout_from_gguf
from forerun.drafters.dspark.heads import take_confidence, take_markov
from forerun.drafters.dspark.network import MASK_EMBEDDING, DSpark
from forerun.drafters.tensors import HEAD, TABLE, DrafterTensors, misfit, round_drafter
from forerun.drafters.vocabulary import (
    DraftVocabulary,
    differs_in_row,
    row_of,
    share_and_shorten,
    shared_vocabulary,
    take_d2t,
)
from forerun.layers.drafter_trunk import DrafterTrunkSpec
from forerun.layers.transformer import Transformer
from forerun.layers.weights import prefixed
from forerun.models import Architecture
from forerun.models.common.fields import Fields
from forerun.models.common.inventory import rounded
from forerun.weights import quant
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.disk import quoted
from forerun.weights.stored import StoredTensor

VERSION = 1
"""Of the `forerun.drafter.*` keys, which only Forerun's own exports have."""

_log = logging.getLogger(__name__)


def signature(architecture: Architecture) -> list[float]:
    """Values that tell a model from its relatives, and that no quantization changes."""
    names = ("output_norm", f"blk.{architecture.config.depth - 1}.ffn_norm", "blk.0.attn_norm")
    return [float(value) for name in names for value in architecture.weights[f"{name}.weight"].floats()[:64]]


def made_for(checkpoint: Checkpoint, target: Architecture) -> bool | None:
    """Whether the drafter was trained on this very model. None if its file does not say."""
    keys = _own_keys(checkpoint)
    if keys.get("target_signature") is None:
        return None
    recorded, actual = _numbers(keys, "target_signature"), signature(target)
    return len(recorded) == len(actual) and np.allclose(recorded, actual, rtol=1e-3, atol=1e-6)


@dataclass(frozen=True)
class DSparkFile:
    """A drafter that is known to be whole and to fit its target, and is on no device yet."""

    layout: str
    config: DSparkConfig
    weights: Mapping[str, StoredTensor] = field(repr=False)
    vocabulary: NDArray[np.int32] | None = field(repr=False)
    stages: DrafterTrunkSpec | None = None

    def build(self, backend: Backend, target: Transformer, context: int) -> DSpark:
        """Declare the weights. The caller then calls `backend.load()`."""
        require(backend, (tensor for name, tensor in self.weights.items() if name not in CODEBOOKS))
        return DSpark(backend, self.config, self.weights, self.vocabulary, target, context, self.stages)


def read_dspark(checkpoint: Checkpoint, target: Architecture) -> DSparkFile:
    """Check the settings, every tensor's name and shape, and the fit. No large tensor is read."""
    if name := stages_layout(checkpoint.metadata):
        config, tensors_of_stages, stages = read_stages(checkpoint, target, name)
        return DSparkFile(name, config, tensors_of_stages, None, stages)
    layout, keys = _read_layout(checkpoint), _own_keys(checkpoint)
    if keys.get("version", VERSION) != VERSION:
        raise keys.bad("version", f"{VERSION}; a later one needs a later Forerun")
    tensors, width = DrafterTensors(checkpoint, layout.names), layout.trunk.width
    size = _vocabulary_size(tensors, layout, target)
    trunk = replace(layout.trunk, vocab_size=min(size, target.vocab_size))
    taps = layout.taps if isinstance(layout.taps, tuple) else _usual_taps(layout.taps, target.config.depth)
    reason = misfit(target, width=width, depth=layout.target_layers, taps=taps, vocab_size=size)
    if not reason and layout.mask_token >= trunk.vocab_size:
        reason = f"its mask token, {layout.mask_token}, is outside the vocabulary"
    if reason:
        raise keys.error(f"this drafter does not fit the model: {reason}")

    d2t = take_d2t(tensors, checkpoint, trunk.vocab_size)
    vocabulary = d2t or _listed_vocabulary(keys, trunk.vocab_size) or shared_vocabulary(size, target)
    columns = len(d2t.ids) if d2t else size
    if problem := _problem(layout, len(vocabulary.ids) if vocabulary else size):
        raise keys.error(problem)
    _take_trunk(tensors, layout, len(taps), size, columns)
    markov, rank = take_markov(tensors, size, columns, width)
    reads_markov, weights = take_confidence(tensors, width, rank), tensors.finish()
    if layout.dflash2 and layout.dflash2.top_k and (rank or "conf_proj.weight" in weights):
        raise keys.error("a drafter with both DFlash2's selector and DSpark's heads is not supported")

    if own_mask := _mask_embedding(checkpoint, layout, weights.get(TABLE), target):
        weights[MASK_EMBEDDING] = own_mask
    share_and_shorten(weights, target, vocabulary)
    if layout.value_scale != 1:
        weights |= {
            name: _times(each, layout.value_scale) for name, each in weights.items() if ".attn_v." in name
        }
    codebooks = {name: weights[name] for name in CODEBOOKS if name in weights}
    config = DSparkConfig(
        trunk=trunk,
        taps=taps,
        block=layout.block,
        mask_token=layout.mask_token,
        first_row=int(layout.first_row),
        causal=layout.causal,
        markov=markov,
        rank=rank,
        confident="conf_proj.weight" in weights,
        confidence_reads_markov=reads_markov,
        calibration=_calibration(keys, layout.block - layout.first_row),
        dflash2=layout.dflash2,
    )
    weights = round_drafter(weights, checkpoint.quant) | codebooks
    return DSparkFile(layout.name, config, weights, vocabulary.ids if vocabulary else None)


def _read_layout(checkpoint: Checkpoint) -> Layout:
    if checkpoint.format == "gguf":
        return layout_from_gguf(checkpoint)
    layout = layout_from_json(checkpoint.metadata, str(checkpoint.path / "config.json"))
    if layout.unknown:
        unknown = ", ".join(map(quoted, layout.unknown[:5]))
        _log.warning(
            "the drafter has options that Forerun does not know (%s), so it may guess poorly", unknown
        )
    return layout


def _vocabulary_size(tensors: DrafterTensors, layout: Layout, target: Architecture) -> int:
    """Of the target that it was made for."""
    whole = ("markov_w1.weight", CODEBOOKS[0], TABLE, *[HEAD] * (not tensors.peek("d2t")))
    stated = layout.trunk.vocab_size if layout.trunk.vocab_size > 1 else target.vocab_size
    return next((table.rows for table in map(tensors.peek, whole) if table), stated)


def _problem(layout: Layout, tokens: int) -> str | None:
    """With the settings, for a drafter that can guess so many tokens."""
    if layout.block <= layout.first_row:
        return "a block of one row, which is the anchor's, drafts nothing"
    layers = zip(layout.trunk.attention, layout.causal, strict=True)
    if any(0 < layer.window < layout.block and not causal for layer, causal in layers):
        return "a window that is shorter than the block, and looks ahead too, is not supported"
    if layout.dflash2 and layout.dflash2.top_k > tokens:
        return f"its selector weighs {layout.dflash2.top_k} tokens, and its vocabulary has {tokens}"
    return None


def _take_trunk(tensors: DrafterTensors, layout: Layout, taps: int, size: int, columns: int) -> None:
    """All but DSpark's heads. The vocabulary has `size` tokens, and the logits have `columns`."""
    trunk, width = layout.trunk, layout.trunk.width
    tensors.take("fc.weight", width, taps * width)
    for name in ("enc.output_norm.weight", "output_norm.weight"):
        tensors.take(name, width)
    for index, layer in enumerate(trunk.layers):
        tensors.take_all(prefixed(layer.tensors(width), f"blk.{index}.", ""))
    for name, rows in (TABLE, size), (HEAD, columns):
        if tensors.peek(name):
            tensors.take(name, rows, width)
    if layout.dflash2:
        tensors.take_all(layout.dflash2.tensors(trunk, size))


def _mask_embedding(
    checkpoint: Checkpoint, layout: Layout, table: StoredTensor | None, target: Architecture
) -> StoredTensor | None:
    """A folder has it as a file. llama.cpp writes it into a copy of the target's table, which is dropped."""
    path, token = checkpoint.path / mask_embedding.FILE, layout.mask_token
    if checkpoint.format == "safetensors" and path.exists():
        return mask_embedding.read_mask_embedding(path, layout.trunk.width, token)
    if table and differs_in_row(table, target.weights[TABLE], token):
        return StoredTensor.from_floats(MASK_EMBEDDING, row_of(table, token))
    return None


def _times(tensor: StoredTensor, factor: float) -> StoredTensor:
    def read(start: int, stop: int) -> NDArray[np.uint8]:
        return (quant.dequantize(tensor.kind, tensor.read(start, stop)) * np.float32(factor)).view(np.uint8)

    product = replace(tensor, kind="F32", origin=f"{tensor.origin}|times {factor}", read=read)
    return rounded(product, "Q8_0") if quant.TYPES[tensor.kind].unpack else product


def _own_keys(checkpoint: Checkpoint) -> Fields:
    return Fields(checkpoint.metadata, str(checkpoint.path), "forerun.drafter.")


def _numbers(keys: Fields, key: str, default: list[float] | None = None) -> list[Any]:
    values = keys.get(key, default)
    if not isinstance(values, list) or not all(type(x) in (int, float) and math.isfinite(x) for x in values):
        raise keys.bad(key, "a list of numbers")
    return values


def _usual_taps(count: int, layers: int) -> tuple[int, ...]:
    """z-lab's choice, for files that list none."""
    if count == 1:
        return (layers // 2,)
    return tuple(round(1 + i * (layers - 4) / (count - 1)) for i in range(count))


def _listed_vocabulary(keys: Fields, limit: int) -> DraftVocabulary | None:
    """The shortlist of a drafter that Forerun trained."""
    if keys.get("vocabulary") is None:
        return None
    ids = np.array(_numbers(keys, "vocabulary"), np.float64)
    if not len(ids) or ids[0] < 0 or ids[-1] >= limit or np.any(np.diff(ids) < 1):
        raise keys.bad("vocabulary", f"ascending ids below {limit}")
    return DraftVocabulary(ids.astype(np.int32), ids.astype(np.int32))


def _calibration(keys: Fields, drafts: int) -> tuple[tuple[float, float], ...]:
    temperatures = _numbers(keys, "confidence_temperatures", [1.0] * drafts)
    biases = _numbers(keys, "confidence_biases", [0.0] * drafts)
    if len(temperatures) != drafts or len(biases) != drafts or min(temperatures) <= 0:
        raise keys.bad("confidence_temperatures", f"{drafts} positive numbers, with as many biases")
    return tuple(zip(temperatures, biases, strict=True))
