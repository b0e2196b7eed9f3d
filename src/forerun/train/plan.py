"""Sizes a training run to its device, and forecasts what the time will buy."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from forerun.contracts.errors import CapacityError, ModelError
from forerun.contracts.state import Recurrent
from forerun.drafters.dspark.config import DFlash2Spec
from forerun.layers.experts import MixtureSpec
from forerun.layers.transformer import ModelConfig
from forerun.models import Architecture
from forerun.models.common.traffic import weights_read
from forerun.text import Tokenizer
from forerun.train.layers import product_dtype
from forerun.train.network import Network, NetworkConfig
from forerun.train.teacher.layouts import Stepping
from forerun.train.teacher.weights import FP8_SIDE
from forerun.util.memory import available_memory, format_bytes
from forerun.weights.stored import StoredTensor

WRITING_SHARE = 0.35  # of the time
TAP_DEPTHS = (0.07, 0.32, 0.58, 0.8, 1.0)
CONVOLUTIONS = DFlash2Spec(kernel_size=2, group_size=16, rank=0, top_k=0)
TYPICAL_CONTEXT = 260  # tokens that a row has behind it while it writes
PROBE_SECONDS = 0.25  # long enough for an idle GPU to raise its clocks

DRIVER_BYTES = 800 << 20  # of a GPU's memory, which torch does not count
USABLE_SHARE = 0.88  # of the memory beside the teacher's weights; the allocator wastes some
UNPACKED_SHARE = 0.3  # of the memory: a teacher that would take more stays quantized
FP8_COST = 0.7  # of the teacher's time in bfloat16, on an H200
MOST_VISITS = 4  # after these, a lesson's anchors have all been used
FEWEST_LESSONS, MOST_LESSONS = 4, 33


@dataclass(frozen=True)
class TrainingPlan:
    quantized: bool
    """Whether the teacher's matrices stay as the file stores them."""
    fp8: bool
    """Whether it multiplies its large unpacked matrices in FP8."""
    rows: int
    """Conversations written at once."""
    length: int
    """The most tokens in a conversation, after an opening that it shares."""
    tokens: int
    """In a training batch."""
    anchors: int
    """Blocks drafted in a step."""
    visits: int
    """Steps that learn from one pass of the teacher."""
    lessons: int
    """Such passes that are kept. With more, the visits to one lie further apart."""
    columns: int
    """Ids that stand for the vocabulary in a training step."""
    held_out: int
    """The most conversations that are held out."""
    muon: bool
    """Muon learns more from a step than AdamW, but on a CPU costs as much as the step itself."""


class Forecast(NamedTuple):
    """For each second of the phase."""

    written_tokens: float
    steps: float


def choose_shape(
    architecture: Architecture, tokenizer: Tokenizer, layers: int, convolutions: bool = False
) -> NetworkConfig:
    config = architecture.config
    if config.depth < 2:
        raise ModelError(f"{tokenizer.name} has only one layer, and a drafter taps those before the last")
    if convolutions and config.width % CONVOLUTIONS.group_size:
        raise ModelError(
            f"--convolutions needs a width that {CONVOLUTIONS.group_size} divides, not {config.width}"
        )
    if config.attention:
        heads, kv_heads, head_dim = (
            getattr(config.attention[0], key) for key in ("heads", "kv_heads", "head_dim")
        )
    else:  # latent attention has no heads to copy
        head_dim = min(128, config.width // 8 * 2)
        kv_heads = max(1, config.width // (4 * head_dim))
        heads = 4 * kv_heads
    # The mask only needs an embedding that no anchor is likely to have.
    spare = {token for token in tokenizer.control_ids - tokenizer.stop_ids if token < config.vocab_size}
    return NetworkConfig(
        vocab_size=config.vocab_size,
        width=config.width,
        layers=layers,
        ffn=math.ceil(2 * config.width / 256) * 256,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        taps=tuple(
            sorted({min(round(depth * (config.depth - 1)), config.depth - 2) for depth in TAP_DEPTHS})
        ),
        mask_token=max(spare, default=config.vocab_size - 1),
        dflash2=CONVOLUTIONS if convolutions else None,
    )


def free_memory(device: torch.device, limit: int | None) -> int:
    """What torch may allocate, if the process is to stay within `limit` bytes."""
    if device.type != "cuda":
        return min(available_memory(), limit or 1 << 62)
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return min(free - DRIVER_BYTES // 4, (limit or 1 << 62) - DRIVER_BYTES)


def make_plan(
    architecture: Architecture, shape: NetworkConfig, device: torch.device, free: int, prompted: bool = False
) -> TrainingPlan:
    """For `free` bytes of memory, before the teacher is loaded. Writing and training each get them all.

    `prompted` says that the user gives prompts, which may be longer than the target's own.
    """
    config, gpu, value = architecture.config, device.type == "cuda", product_dtype(device).itemsize
    length = min((1024 if prompted else 640) if gpu else 512, config.max_context)
    columns = min(16384 if gpu else 4096, config.vocab_size)
    quantized = gpu and _teacher_bytes(architecture, False) > UNPACKED_SHARE * free
    fp8 = gpu and not quantized and config.width >= FP8_SIDE and _has_fp8(device)
    teacher = (
        _teacher_bytes(architecture, quantized)
        if gpu
        else 4 * sum(map(_count, architecture.weights.values()))
    )
    room = USABLE_SHARE * (free - teacher)

    passing = _passing_bytes(config, value)
    row = Stepping.row_bytes(config.state, length, device) + passing + 12 * config.vocab_size
    visits = min(MOST_VISITS, math.ceil(_teacher_flops(architecture, fp8) / _step_flops(shape, columns)))
    lessons = FEWEST_LESSONS if visits > 1 else 1
    # Weights, gradients, moments, and rounded or narrower copies.
    drafter = 20 * sum(drafter_weights(shape))
    lesson = shape.width * (len(shape.taps) * value + 4 * getattr(config, "streams", 1))
    token = (lessons + 1) * lesson + max(passing + 2 * lesson, _step_bytes(shape, columns, value))
    if room < (least := max(row, drafter + 512 * token)):
        needed = teacher + least / USABLE_SHARE + DRIVER_BYTES * gpu
        raise CapacityError(
            f"training this drafter needs about {format_bytes(int(needed))} of {'GPU ' * gpu}memory, but "
            f"only {format_bytes(max(0, free + DRIVER_BYTES * gpu))} is free or allowed"
        )
    rows, tokens = min(2048 if gpu else 32, int(room / row)), int((room - drafter) / token) // 512 * 512
    tokens = min(16384 if gpu else 512, tokens)
    if gpu and visits > 1:
        lessons = min(MOST_LESSONS, lessons + int(((room - drafter) / tokens - token) / lesson / 2))
    tile = 128 if rows > 1024 else 64 if rows > 256 else 1  # products take rows in tiles
    return TrainingPlan(
        quantized=quantized,
        fp8=fp8,
        rows=rows - rows % tile,
        length=length,
        tokens=tokens,
        anchors=tokens // 4,
        visits=visits,
        lessons=lessons,
        columns=columns,
        held_out=400 if gpu else 12,
        muon=gpu,
    )


def drafter_weights(shape: NetworkConfig) -> tuple[int, int]:
    """Those that every row multiplies, and those in tables with a row for each token."""
    with torch.device("meta"):
        modules = [*Network(shape).modules()]
    tables = sum(module.weight.numel() for module in modules if isinstance(module, torch.nn.Embedding))
    return sum(each.numel() for each in modules[0].parameters()) - tables, tables


def forecast(
    architecture: Architecture, shape: NetworkConfig, plan: TrainingPlan, device: torch.device
) -> Forecast:
    """For one process, from the work to be done and a moment's measurement of the device."""
    gpu, dtype = device.type == "cuda", product_dtype(device)
    side = 4096 if gpu else 512
    square = torch.randn(side, side, device=device, dtype=dtype)
    large = torch.ones(1 << (28 if gpu else 24), device=device, dtype=dtype)
    # Writing and training reach about these shares of a lone product's rate (on an H100, and on one core).
    flops = 2 * side**3 / _seconds(lambda: square @ square, device)
    writing_flops, training_flops = (share * flops for share in ((0.5, 0.45) if gpu else (0.6, 0.6)))
    bandwidth = 0.7 * large.nbytes / _seconds(large.sum, device)

    teacher, dense = _teacher_flops(architecture, plan.fp8), _teacher_bytes(architecture, False)
    state = Stepping.row_bytes(architecture.state, TYPICAL_CONTEXT, device)
    read = dense * (2 if plan.quantized else 1) + plan.rows * state
    writing_step = teacher * plan.rows / writing_flops + read / bandwidth
    training_step = plan.tokens * (teacher / plan.visits + _step_flops(shape, plan.columns)) / training_flops
    return Forecast(plan.rows / writing_step, 1 / training_step)


def _count(tensor: StoredTensor) -> int:
    return math.prod(tensor.shape)


def _has_fp8(device: torch.device) -> bool:
    """Only Hopper's FP8 products have been run."""
    return not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)


def _teacher_flops(architecture: Architecture, fp8: bool) -> float:
    """For one token, counted as they cost in bfloat16."""
    dense, routed = weights_read({name: _count(tensor) for name, tensor in architecture.weights.items()})
    mixture = architecture.config.mixture
    return 2 * (dense * (FP8_COST if fp8 else 1) + routed * (mixture.touched(1) if mixture else 0))


def _teacher_bytes(architecture: Architecture, quantized: bool) -> int:
    """On a GPU, with room to unpack the largest product's weights if they stay quantized."""
    total, largest = 0, 0
    for name, tensor in architecture.weights.items():
        is_table, unpacked = name.endswith("token_embd.weight") or name == "output.weight", 2 * _count(tensor)
        if len(tensor.shape) > 1 and not is_table and (quantized or "_exps" in name):
            total += min(unpacked, round(1.03 * tensor.nbytes))  # packing widens some types' scales
            largest = max(largest, 2 * unpacked * ("_exps" not in name))  # a gate and its up are one product
        else:
            total += unpacked
    return total + largest


def _passing_bytes(config: ModelConfig, value: int) -> int:
    """What a token takes while it passes through the teacher's widest layer."""
    widest = 0
    for layer in config.layers:
        network, summary = layer.feed_forward, layer.mixer.summary()
        widest = max(widest, 4 * network.width, 8 * summary.get("heads", 0) * summary.get("head_dim", 0))
        if isinstance(network, MixtureSpec):
            widest = max(
                widest, network.routing.used * (4 * network.width + config.width) + 4 * network.shared_width
            )
        for spec in layer.mixer.state:
            widest = max(widest, 6 * sum(spec.widths) if isinstance(spec, Recurrent) else 0)
    return value * widest + 24 * config.width * getattr(config, "streams", 1) ** 2


def _step_flops(shape: NetworkConfig, columns: int) -> float:
    """Of a training step, for each token of its batch: that has a block for every four."""
    fusing = len(shape.taps) * shape.width**2
    block_row = 6 * (drafter_weights(shape)[0] - fusing) + columns * (4 * shape.width + 6 * shape.rank)
    return 4 * fusing + 2 * columns * shape.width + shape.block / 4 * block_row


def _step_bytes(shape: NetworkConfig, columns: int, value: int) -> float:
    """As `_step_flops`, of the activations that a step keeps."""
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    layer = 8 * shape.width + value * (
        (7 if shape.dflash2 else 3) * shape.width + 3 * (queries + keys + shape.ffn)
    )
    block_row = (shape.layers + 0.5) * layer + columns * (6 if value == 2 else 48)
    context = value * (shape.layers * (shape.width + 3 * keys) + 4 * shape.width)
    return context + 8 * columns + shape.block / 4 * block_row


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < PROBE_SECONDS:
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)
