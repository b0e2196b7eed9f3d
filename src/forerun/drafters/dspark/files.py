"""From a drafter's file to a network for one target, or to the reason why the two do not fit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.backend import Backend, require
from forerun.contracts.model import Model
from forerun.drafters.dspark import ds4
from forerun.drafters.dspark.layouts import Layout, read_layout
from forerun.drafters.dspark.network import GATES, DSpark, DSparkConfig, MarkovKind
from forerun.layers.drafter_trunk import DrafterTrunkSpec
from forerun.models import Architecture
from forerun.models.common.fields import Fields
from forerun.models.common.inventory import Inventory, rounded
from forerun.weights import quant
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.stored import StoredTensor

VERSION = 1
"""Of the `forerun.drafter.*` keys, which only Forerun's own exports have."""

MAX_PADDING = 1024
"""Ids by which two vocabularies may differ in length and still be one."""

_TABLE, _HEAD = "token_embd.weight", "output.weight"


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

    def build(self, backend: Backend, target: Model, context: int) -> DSpark:
        """Declare the weights. The caller then calls `backend.load()`."""
        require(backend, self.weights.values())
        return DSpark(backend, self.config, self.weights, self.vocabulary, target, context, self.stages)


class _Tensors:
    """Takes a file's tensors by llama.cpp's names."""

    def __init__(self, checkpoint: Checkpoint, layout: Layout) -> None:
        self.inventory, self._all, self._names = Inventory(checkpoint), checkpoint.tensors, dict(layout.names)
        self.taken: dict[str, StoredTensor] = {}
        if checkpoint.format == "safetensors":
            self._names |= {
                f"blk.{index}.{ours}": f"layers.{index}.{theirs}"
                for index, layer in enumerate(layout.trunk.layers)
                for ours, theirs, _ in layer.tensors(layout.trunk.width)
            }

    def peek(self, name: str) -> StoredTensor | None:
        return self._all.get(self._names.get(name, name))

    def take(self, name: str, *shape: int) -> StoredTensor:
        self.taken[name] = self.inventory.take(self._names.get(name, name), *shape)
        return self.taken[name]


def read_dspark(checkpoint: Checkpoint, target: Architecture) -> DSparkFile:
    """Check the settings, every tensor's name and shape, and the fit. No large tensor is read."""
    if checkpoint.metadata.get("general.architecture") == ds4.ARCHITECTURE:
        config, tensors_of_stages, stages = ds4.read_support_file(checkpoint, target)
        return DSparkFile("ds4", config, tensors_of_stages, None, stages)
    layout, keys = read_layout(checkpoint), _own_keys(checkpoint)
    if keys.get("version", VERSION) != VERSION:
        raise keys.bad("version", f"{VERSION}; a later one needs a later Forerun")
    tensors = _Tensors(checkpoint, layout)
    tables = (tensors.peek(name) for name in ("markov_w1.weight", _TABLE, _HEAD))
    stated = layout.trunk.vocab_size if layout.trunk.vocab_size > 1 else target.vocab_size
    size = next((table.rows for table in tables if table), stated)
    trunk = replace(layout.trunk, vocab_size=min(size, target.vocab_size))
    taps = layout.taps if isinstance(layout.taps, tuple) else _usual_taps(layout.taps, target.config.depth)
    if reason := _misfit(layout, taps, size, target):
        raise keys.error(f"this drafter does not fit the model: {reason}")
    if layout.block <= layout.first_row:
        raise keys.error("a block of one row, which is the anchor's, drafts nothing")

    width = trunk.width
    tensors.take("fc.weight", width, len(taps) * width)
    for name in ("enc.output_norm.weight", "output_norm.weight"):
        tensors.take(name, width)
    for index, layer in enumerate(trunk.layers):
        for name, _, shape in layer.tensors(width):
            tensors.take(f"blk.{index}.{name}", *shape)
    for name in (_TABLE, _HEAD):
        if tensors.peek(name):
            tensors.take(name, size, width)
    markov, rank = _take_markov(tensors, size, width)
    reads_markov = _take_confidence(tensors, width, rank)
    tensors.inventory.finish("rotary_emb.inv_freq", "rope_freqs.weight")

    weights = tensors.taken
    vocabulary = _vocabulary(keys, size, target.vocab_size)
    _share_and_shorten(weights, target, vocabulary)
    if checkpoint.quant:
        # The taps' channels differ greatly in size, so `fc` keeps eight bits.
        kinds = {"fc.weight": "Q8_0", "conf_proj.weight": "F32"}
        weights = {
            name: rounded(tensor, kinds.get(name, checkpoint.quant.upper()))
            if tensor.kind in ("F32", "F16", "BF16")
            else tensor
            for name, tensor in weights.items()
        }
    config = DSparkConfig(
        trunk=trunk,
        taps=taps,
        block=layout.block,
        mask_token=layout.mask_token,
        first_row=int(layout.first_row),
        causal=tuple(
            layer.window > 0 if layout.causal is None else layout.causal for layer in trunk.attention
        ),
        markov=markov,
        rank=rank,
        confident="conf_proj.weight" in weights,
        confidence_reads_markov=reads_markov,
        calibration=_calibration(keys, layout.block - layout.first_row),
    )
    return DSparkFile(layout.name, config, weights, vocabulary)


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


def _misfit(layout: Layout, taps: tuple[int, ...], size: int, target: Architecture) -> str | None:
    width, layers = target.config.width, target.config.depth
    if layout.trunk.width != width:
        return f"it reads states of width {layout.trunk.width}, and the model's have {width}"
    if layout.target_layers not in (None, layers):
        return f"it was made for one with {layout.target_layers} layers, not {layers}"
    if outside := [tap for tap in taps if not -1 <= tap < layers]:
        return f"it taps layer {outside[0]}, and the model has layers 0 to {layers - 1}"
    if abs(size - target.vocab_size) > MAX_PADDING:
        return f"its vocabulary has {size} ids, and the model's {target.vocab_size}"
    if layout.mask_token >= min(size, target.vocab_size):
        return f"its mask token, {layout.mask_token}, is outside the vocabulary"
    return None


def _take_markov(tensors: _Tensors, size: int, width: int) -> tuple[MarkovKind, int]:
    if not (first := tensors.peek("markov_w1.weight")):
        return "none", 0
    rank = first.columns
    for name in ("markov_w1.weight", "markov_w2.weight"):
        tensors.take(name, size, rank)
    if tensors.peek("markov_gate.weight"):
        tensors.take("markov_gate.weight", rank, width + rank)
        tensors.take("markov_gate.bias", rank)
        return "gated", rank
    if tensors.peek("markov_joint.weight"):
        for suffix, columns in (("weight", [2 * rank + width]), ("bias", [])):
            joint = tensors.take(f"markov_joint.{suffix}", 3 * rank, *columns)
            del tensors.taken[f"markov_joint.{suffix}"]
            for name, part in zip(GATES["rnn"], np.split(joint.floats(), 3), strict=True):
                tensors.taken[f"{name}.{suffix}"] = StoredTensor.from_floats(f"{name}.{suffix}", part)
        return "rnn", rank
    return "vanilla", rank


def _take_confidence(tensors: _Tensors, width: int, rank: int) -> bool:
    """Whether there is a head that reads the Markov embedding beside the state."""
    if not (head := tensors.peek("conf_proj.weight")):
        return False
    columns = width if head.columns == width else width + rank
    row = (1,) if len(head.shape) > 1 else ()  # GGUF writers may drop an axis of one
    weight = tensors.take("conf_proj.weight", *row, columns).floats().reshape(1, columns)
    tensors.taken["conf_proj.weight"] = StoredTensor.from_floats("conf_proj.weight", weight)
    if tensors.peek("conf_proj.bias"):
        tensors.take("conf_proj.bias", 1)
    return columns > width


def _vocabulary(keys: Fields, size: int, target_size: int) -> NDArray[np.int32] | None:
    """The ids that may be drafted: the file's shortlist, or what both vocabularies have. None is all."""
    shared = min(size, target_size)
    if keys.get("vocabulary") is None:
        return None if size == target_size else np.arange(shared, dtype=np.int32)
    ids = np.array(_numbers(keys, "vocabulary"), np.float64)
    if not len(ids) or ids[0] < 0 or ids[-1] >= shared or np.any(np.diff(ids) < 1):
        raise keys.bad("vocabulary", f"ascending ids below {shared}")
    return ids.astype(np.int32)


def _share_and_shorten(
    weights: dict[str, StoredTensor], target: Architecture, vocabulary: NDArray[np.int32] | None
) -> None:
    """Drop copies of the target's tables, and keep only the vocabulary's rows of what gives logits."""
    theirs = {_TABLE: target.weights[_TABLE], _HEAD: target.weights.get(_HEAD, target.weights[_TABLE])}
    for name, original in theirs.items():
        if name in weights and _is_copy(weights[name], original):
            del weights[name]
    if vocabulary is not None:
        weights.setdefault(_HEAD, theirs[_HEAD])
        for name in weights.keys() & {_HEAD, "markov_w2.weight"}:
            weights[name] = weights[name].take_rows(vocabulary)


def _is_copy(copy: StoredTensor, original: StoredTensor) -> bool:
    """But for rounding, going by a few rows."""
    rows = np.linspace(0, min(copy.rows, original.rows) - 1, 16, dtype=int).tolist()
    ours, theirs = (
        np.concatenate([quant.dequantize(tensor.kind, tensor.read(row, row + 1)) for row in rows])
        for tensor in (copy, original)
    )
    return bool(np.linalg.norm(ours - theirs) <= 0.15 * np.linalg.norm(theirs))


def _calibration(keys: Fields, drafts: int) -> tuple[tuple[float, float], ...]:
    temperatures = _numbers(keys, "confidence_temperatures", [1.0] * drafts)
    biases = _numbers(keys, "confidence_biases", [0.0] * drafts)
    if len(temperatures) != drafts or len(biases) != drafts or min(temperatures) <= 0:
        raise keys.bad("confidence_temperatures", f"{drafts} positive numbers, with as many biases")
    return tuple(zip(temperatures, biases, strict=True))
