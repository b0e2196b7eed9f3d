"""Sizes a training run to its device, and forecasts what the time will buy."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from forerun.contracts.errors import CapacityError, ModelError
from forerun.contracts.state import KeyValues, Recurrent
from forerun.models import Architecture
from forerun.text import Tokenizer
from forerun.train.layers import TILE
from forerun.train.network import NetworkConfig
from forerun.train.teacher import Teacher
from forerun.util.memory import available_memory

WRITING_SHARE = 0.3  # of the time
TAP_DEPTHS = (0.07, 0.32, 0.58, 0.8, 1.0)
TYPICAL_CONTEXT = 220  # tokens that a row has behind it while it writes
PROBE_SECONDS = 0.25  # long enough for an idle GPU to raise its clocks


@dataclass(frozen=True)
class TrainingPlan:
    rows: int
    """Conversations written at once."""
    length: int
    """The most tokens in a conversation."""
    scripts: int
    tokens: int
    """In a training batch."""
    anchors: int
    """Blocks drafted in a training batch."""
    columns: int
    """Ids that stand for the vocabulary in a training step."""
    held_out: int
    """The most conversations that are held out."""
    muon: bool
    """Muon learns more from a step than AdamW, but on a CPU costs as much as the step itself."""


class Forecast(NamedTuple):
    written_tokens: float
    steps: float


def choose_shape(architecture: Architecture, tokenizer: Tokenizer, layers: int) -> NetworkConfig:
    config = architecture.config
    if config.mixture:
        raise ModelError(f"{tokenizer.name} is a mixture of experts, for which training is not supported")
    if config.depth < 2:
        raise ModelError(f"{tokenizer.name} has only one layer, and a drafter taps those before the last")
    if not Teacher.computes(config):
        raise ModelError(
            f"{tokenizer.name} is a {architecture.name} model, for which training is not supported"
        )
    attention = config.attention[0]
    # The mask only needs an embedding that no anchor is likely to have.
    spare = {token for token in tokenizer.control_ids - tokenizer.stop_ids if token < config.vocab_size}
    return NetworkConfig(
        vocab_size=config.vocab_size,
        width=config.width,
        layers=layers,
        ffn=math.ceil(2 * config.width / 256) * 256,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_dim=attention.head_dim,
        taps=tuple(
            sorted({min(round(depth * (config.depth - 1)), config.depth - 2) for depth in TAP_DEPTHS})
        ),
        mask_token=max(spare, default=config.vocab_size - 1),
    )


def make_plan(architecture: Architecture, shape: NetworkConfig, device: torch.device) -> TrainingPlan:
    """Call it before the teacher is loaded."""
    config, gpu = architecture.config, device.type == "cuda"
    free, value = (torch.cuda.mem_get_info(device)[0], 2) if gpu else (available_memory(), 4)
    length, columns = min(1024 if gpu else 512, config.max_context), 16384 if gpu else 4096
    # The drafter has weights, gradients, two moments and a spare copy, all in float32.
    fixed = value * _teacher_weights(architecture) + 20 * drafter_weights(shape)
    row = _row_bytes(architecture, length, value) + 4 * value * config.vocab_size  # with its logits
    # A block row's activations; a batch has about two such rows a token.
    token = 2 * value * (shape.layers * (16 * shape.width + 4 * shape.ffn) + (6 if gpu else 12) * columns)
    token = max(token, _delta_bytes(architecture))
    room, least = 0.8 * free - fixed, 1024 if gpu else 512
    if room < max(row, least * token):
        raise CapacityError(
            f"training this drafter needs about {(fixed + max(row, least * token)) / 0.8e9:.1f} GB of "
            f"{'GPU ' if gpu else ''}memory, but {free / 1e9:.1f} GB is free"
        )
    tokens = min(16384 if gpu else 512, int(room / token) // (4 * TILE) * 4 * TILE)
    return TrainingPlan(
        rows=min(2048 if gpu else 32, int(room / row)),
        length=length,
        scripts=60000 if gpu else 2000,
        tokens=tokens,
        anchors=tokens // 4,
        columns=columns,
        held_out=1500 if gpu else 12,
        muon=gpu,
    )


def drafter_weights(shape: NetworkConfig) -> int:
    layer = shape.width * (2 * (shape.heads + shape.kv_heads) * shape.head_dim + 3 * shape.ffn)
    return shape.layers * layer + len(shape.taps) * shape.width**2 + 2 * shape.vocab_size * shape.rank


def forecast(
    architecture: Architecture, shape: NetworkConfig, plan: TrainingPlan, device: torch.device, seconds: float
) -> Forecast:
    """For one process, from the work to be done and a moment's measurement of the device."""
    gpu = device.type == "cuda"
    dtype, side = (torch.bfloat16, 4096) if gpu else (torch.float32, 512)
    square = torch.randn(side, side, device=device, dtype=dtype)
    large = torch.ones(1 << (28 if gpu else 24), device=device, dtype=dtype)
    # Writing and training reach about these shares of a lone product's rate (on an H200, and on one core).
    flops = 2 * side**3 / _seconds(lambda: square @ square, device)
    writing_flops, training_flops = (share * flops for share in ((0.45, 0.27) if gpu else (0.6, 0.6)))
    bandwidth = 0.7 * large.nbytes / _seconds(large.sum, device)

    teacher, columns = _teacher_weights(architecture), min(plan.columns, shape.vocab_size)
    read = teacher * dtype.itemsize + plan.rows * _row_bytes(architecture, TYPICAL_CONTEXT, dtype.itemsize)
    writing_step = 2 * teacher * plan.rows / writing_flops + read / bandwidth
    trunk = drafter_weights(shape) - 2 * shape.vocab_size * shape.rank
    block_row = 6 * trunk + columns * (4 * shape.width + 6 * shape.rank)
    training_step = (2 * teacher * plan.tokens + block_row * plan.anchors * shape.block) / training_flops
    return Forecast(
        WRITING_SHARE * seconds / writing_step * plan.rows, (1 - WRITING_SHARE) * seconds / training_step
    )


def _teacher_weights(architecture: Architecture) -> int:
    return sum(math.prod(tensor.shape) for tensor in architecture.weights.values())


def _row_bytes(architecture: Architecture, length: int, value: int) -> int:
    """The state of one conversation of `length` tokens, where a key's number takes `value` bytes."""
    return sum(
        4 * (layer.taps * sum(layer.widths) + layer.value_heads * layer.key_dim * layer.value_dim)
        if isinstance(layer, Recurrent)
        else value * length * 2 * layer.heads * layer.head_dim
        for layer in architecture.state
        if isinstance(layer, Recurrent | KeyValues)
    )


def _delta_bytes(architecture: Architecture) -> int:
    """What a token takes while it passes through a DeltaNet layer: about 16 float32 copies of its heads."""
    layers = (layer for layer in architecture.state if isinstance(layer, Recurrent))
    return max((64 * layer.value_heads * (layer.key_dim + layer.value_dim) for layer in layers), default=0)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < PROBE_SECONDS:
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)
