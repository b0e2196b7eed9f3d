"""From a block drafter's file, of any layout, to a network that drafts alike."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.contracts.errors import ModelError
from forerun.drafters.dspark.files import DSparkFile, read_dspark
from forerun.drafters.dspark.heads import GATES
from forerun.drafters.dspark.network import MASK_EMBEDDING
from forerun.drafters.tensors import HEAD, TABLE
from forerun.drafters.vocabulary import is_copy, rows_of_head
from forerun.layers.feed_forward import FeedForwardSpec
from forerun.models import Architecture
from forerun.train.export import Calibration, Export, load_tensors
from forerun.train.network import Network, NetworkConfig
from forerun.weights.checkpoint import Checkpoint

_SHORTLIST = "forerun.drafter.vocabulary"
_BY_TOKEN = ("markov_w1.weight", "selector_predecessor.weight", "selector_successor.weight")


def read_whole(checkpoint: Checkpoint, target: Architecture) -> DSparkFile:
    """With the rows that a shortlist leaves out, since further training may choose another."""
    keys = {key: value for key, value in checkpoint.metadata.items() if key != _SHORTLIST}
    return read_dspark(replace(checkpoint, metadata=keys), target)


def known_tokens(checkpoint: Checkpoint, target: Architecture) -> NDArray[np.int32]:
    """Those that it drafts from."""
    ids = read_dspark(checkpoint, target).vocabulary
    return np.arange(target.vocab_size, dtype=np.int32) if ids is None else ids


def obstacle(file: DSparkFile) -> str | None:
    """What it has that the trainer's network lacks."""
    if file.stages:
        return "layers of DeepSeek-V4's own kind"
    trunk = file.config.trunk
    attention, network = trunk.attention[0], trunk.layers[0].feed_forward
    assert attention.rope
    lacked = {
        "biases": attention.biases or network.biases,
        "attention sinks": attention.sinks,
        "a cap on its attention's scores": attention.softcap,
        "no norms on its queries and keys": not attention.qk_norm,
        "LongRoPE": attention.rope.long_frequencies,
    }
    return next((name for name, present in lacked.items() if present), None)


def shape_of(file: DSparkFile, target: Architecture, name: str) -> NetworkConfig:
    if problem := obstacle(file):
        raise ModelError(f"{name} cannot be trained further, since it has {problem}")
    config, trunk = file.config, file.config.trunk
    attention, network = trunk.attention[0], trunk.layers[0].feed_forward
    assert attention.rope and isinstance(network, FeedForwardSpec)
    is_plain = attention.rope.scaling == "none" and 2 * len(attention.rope.frequencies) == attention.head_dim
    return NetworkConfig(
        vocab_size=target.vocab_size,
        layers=trunk.depth,
        ffn=network.width,
        activation=network.activation,
        windows=tuple(layer.window for layer in trunk.attention),
        attention_scale=attention.scale,
        theta=attention.rope.base,
        frequencies=() if is_plain else attention.rope.frequencies,
        rope_magnitude=attention.rope.magnitude,
        **{key: getattr(attention, key) for key in ("heads", "kv_heads", "head_dim")},
        **{
            key: getattr(trunk, key)
            for key in ("width", "eps", "embedding_scale", "logit_scale", "logit_softcap")
        },
        **{key: value for key, value in vars(config).items() if key not in ("trunk", "calibration")},
    )


def import_drafter(file: DSparkFile, target: Architecture, name: str) -> Export:
    """Dequantized, on the CPU, with a row of each table for each of the target's tokens."""
    network, ids, size = Network(shape_of(file, target, name)), file.vocabulary, target.vocab_size
    values = {key: tensor.floats() for key, tensor in file.weights.items() if key not in (TABLE, HEAD)}
    for key in values.keys() & {*_BY_TOKEN, "markov_w2.weight"}:
        blank = np.zeros((size, values[key].shape[1]), np.float32)
        values[key] = _placed(values[key], None if key in _BY_TOKEN else ids, blank)
    if network.shape.markov == "rnn":
        for part in "weight", "bias":
            values[f"markov_joint.{part}"] = np.concatenate(
                [values[f"{gate}.{part}"] for gate in GATES["rnn"]]
            )
    values.setdefault("conf_proj.bias", np.zeros(1, np.float32))
    load_tensors(network, values)

    tables = {}
    if TABLE in file.weights or MASK_EMBEDDING in values:
        tables[TABLE] = target.weights[TABLE].floats()
        if TABLE in file.weights:
            _placed(file.weights[TABLE].floats(), None, tables[TABLE])
        if MASK_EMBEDDING in values:
            tables[TABLE][network.shape.mask_token] = values[MASK_EMBEDDING]
    if HEAD in file.weights and not is_copy(file.weights[HEAD], rows_of_head(target, ids)[HEAD]):
        tables[HEAD] = _placed(file.weights[HEAD].floats(), ids, rows_of_head(target, None)[HEAD].floats())
    return Export(
        network,
        Calibration(*np.array(file.config.calibration).T),
        None if ids is None else torch.from_numpy(ids).long(),
        {key: torch.from_numpy(table) for key, table in tables.items()},
    )


def _placed(
    rows: NDArray[np.float32], ids: NDArray[np.int32] | None, whole: NDArray[np.float32]
) -> NDArray[np.float32]:
    """`whole`, with these rows for those tokens, or else for the first."""
    whole[slice(len(rows)) if ids is None else ids] = rows[: len(whole)]
    return whole
