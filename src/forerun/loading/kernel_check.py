"""On a card or a compiler that the tests have never run on, compares the kernels with the reference, once.

One check runs a tiny model with the kinds of layer that the user's has, and one a product for each type
of its weights. Both also ask for the same bits at every row count, on which the identity of speculation
rests. Their time goes to compiling, and the kernels of one step compile side by side, so each is one step.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun.backends.reference import ReferenceBackend
from forerun.contracts import sampling
from forerun.contracts.backend import Backend
from forerun.contracts.errors import CapacityError
from forerun.contracts.kv_types import F16, KeyValueTypes
from forerun.contracts.ops import Routing
from forerun.contracts.progress import Progress
from forerun.contracts.state import Recurrent
from forerun.engine.runner import Runner, Span
from forerun.layers.attention import AttentionSpec
from forerun.layers.block import LayerSpec
from forerun.layers.deltanet import DeltaNetSpec
from forerun.layers.experts import MixtureSpec
from forerun.layers.feed_forward import FeedForwardSpec
from forerun.layers.rope import Rope
from forerun.layers.transformer import ModelConfig, Transformer, transformer_tensors
from forerun.util import checksummed
from forerun.util.files import cache_folder
from forerun.weights import quant
from forerun.weights.stored import StoredTensor

Floats = NDArray[np.float32]
Check = Callable[[Backend], Mapping[str, Sequence[Floats]]]
"""For each of its subjects, it gives the same rows several times, from steps of different sizes."""

CHECKING, LAYERS = "Checking the kernels on this card", "a small model"
PRODUCT_TOLERANCE = 0.004
"""As a share of the largest result. Rounding to F16 accounts for about a fifth of it."""
LAYERS_TOLERANCES = {"f16": 0.005, "q8_0": 0.015, "q4_0": 0.05}
"""Likewise, by the type of K/V. The least difference in a key or a value can tip it to the next code."""
LONGEST_VERDICT = 1000

ROW_COUNTS = 128, 64, 32, 16, 1
OUTPUTS, COLUMNS = 128, 1024
CONTEXT, TOKENS, TOP = 64, 12, 4

ATTENTION = AttentionSpec(
    heads=2, kv_heads=1, head_dim=128, rope=Rope(1e4, "none", tuple(np.geomspace(1, 1e-4, 64)))
)
DELTANET = DeltaNetSpec(Recurrent(1, 2, 128, 128, 4, True))
DENSE, MIXTURE = FeedForwardSpec(width=256), MixtureSpec(experts=4, width=256, routing=Routing(2))


def _tiny_model(recurrent: bool, experts: bool) -> ModelConfig:
    layers = (
        LayerSpec(mixer=DELTANET if recurrent else ATTENTION, feed_forward=DENSE),
        LayerSpec(mixer=ATTENTION, feed_forward=MIXTURE if experts else DENSE),
    )
    return ModelConfig(vocab_size=256, max_context=CONTEXT, width=256, eps=1e-6, tied=True, layers=layers)


def _tiny_tensor(name: str, shape: tuple[int, ...], random: np.random.Generator) -> StoredTensor:
    values = random.standard_normal(shape, np.float32)
    if len(shape) == 1:
        return StoredTensor.from_floats(name, (1 + values / 8) * (-1 if name.endswith("ssm_a") else 1))
    rows = values.reshape(-1, shape[-1]) / np.float32(shape[-1] ** 0.5)
    kind = "F32" if "conv1d" in name else "Q8_0"
    return StoredTensor.from_bytes(name, kind, shape, quant.quantize(kind, rows))


def _logprobs(config: ModelConfig, backend: Backend) -> dict[str, list[Floats]]:
    """The highest at each position: from one step, and from a step for each."""
    random = np.random.default_rng(0)
    weights = {name: _tiny_tensor(name, shape, random) for name, _, shape in transformer_tensors(config)}
    model, tokens = Transformer(backend, config, weights, CONTEXT), [*range(3, 3 + TOKENS)]
    backend.load()
    runner = Runner(backend, model, context=CONTEXT, sequences=1, rows=TOKENS, draws=TOKENS)
    results = []
    for rows in TOKENS, 1:
        slot, drawn = runner.pool.open(tokens[:1]), []
        assert slot and runner.pool.reserve(slot, TOKENS)
        for start in range(0, TOKENS, rows):
            fed = tokens[start : start + rows]
            path = sampling.Path(sampling.Sampling(logprobs=TOP), tokens[: start + 1], 1, fed[1:], rows)
            drawn.append(np.array(runner.run([Span(slot, fed, path)]).logprobs[:, : 1 + TOP]))
            runner.pool.commit(slot, tokens, start + 1)
        runner.pool.close(slot, tokens)
        results.append(np.concatenate(drawn))
    return {LAYERS: results}


def _random_matrix(kind: str, random: np.random.Generator) -> StoredTensor:
    """Random bytes, so that every code occurs, less the blocks whose scales are wild."""
    layout = quant.TYPES[kind]
    if not layout.unpack:
        data = quant.quantize(kind, random.standard_normal((OUTPUTS, COLUMNS), np.float32))
    else:
        blocks = random.integers(0, 256, (4096, layout.block_bytes), np.uint8)
        with np.errstate(all="ignore"):
            peaks = np.abs(quant.dequantize(kind, blocks)).max(axis=1)
        data = random.choice(blocks[(peaks > 2**-3) & (peaks < 2**8)], OUTPUTS * COLUMNS // layout.block)
    return StoredTensor.from_bytes(kind, kind, (OUTPUTS, COLUMNS), data)


def _products(kinds: Sequence[str], backend: Backend) -> dict[str, list[Floats]]:
    random = np.random.default_rng(0)
    matrices = [backend.matrix(_random_matrix(kind, random)) for kind in kinds]
    x = random.standard_normal((ROW_COUNTS[0], COLUMNS), np.float32)
    backend.load()
    multiply = backend.compile(lambda ops, inputs: [ops.linear(inputs[0], each) for each in matrices], (x,))
    steps = [[*map(np.array, multiply((x[:rows],)))] for rows in ROW_COUNTS]
    return {f"{kind} weights": own for kind, *own in zip(kinds, *steps, strict=True)}


def _fault(
    new_backend: Callable[[], Backend], kv_types: KeyValueTypes, name: str, check: Check, tolerance: float
) -> str:
    """Whose kernels went wrong and how, if any did."""
    references = check(ReferenceBackend(kv_types))
    try:
        with closing(new_backend()) as backend:
            results = check(backend)
    except (CapacityError, OSError):  # these are the machine's state, and no verdict on the kernels
        raise
    except Exception as error:  # a compiler and a driver that we have not met may raise anything
        return f"{name} fail with {type(error).__name__}: {' '.join(str(error).split())[-300:]}"
    for subject, (whole, *others) in results.items():
        expected = references[subject][0]
        difference = np.abs(whole - expected).max() / np.abs(expected).max()
        if not difference <= tolerance:
            return (
                f"{subject} differ from the reference by {difference:.1%}, where {tolerance:.1%} is allowed"
            )
        if any(not np.array_equal(other, whole[: len(other)]) for other in others):
            return f"{subject} give a row other bits in a step of another size"
    return ""


def _verdict_file(setup: str, check: object) -> Path:
    key = xxhash.xxh3_128_hexdigest(f"{version('forerun')}\n{setup}\n{check}".encode())
    return cache_folder() / "kernel-checks" / f"{key}.verdict"


def disagreement(
    new_backend: Callable[[], Backend],
    setup: str,
    weights: Mapping[str, StoredTensor],
    progress: Progress | None = None,
    kv_types: KeyValueTypes = F16,
) -> str | None:
    """Why this setup's kernels cannot be trusted with a model of these weights. Verdicts are cached.

    `kv_types` are those of the backends that `new_backend` makes.
    """
    matrices = [tensor for tensor in weights.values() if len(tensor.shape) > 1]
    kinds = sorted({each.kind if quant.TYPES[each.kind].unpack else "F16" for each in matrices})
    recurrent, experts = (any(part in name for name in weights) for part in (".ssm_", "_exps."))
    layers = partial(_logprobs, _tiny_model(recurrent, experts))
    checks = [
        (LAYERS, (recurrent, experts, kv_types), layers, max(LAYERS_TOLERANCES[kind] for kind in kv_types)),
        (f"{' or '.join(kinds)} weights", tuple(kinds), partial(_products, kinds), PRODUCT_TOLERANCE),
    ]
    for done, (name, key, check, tolerance) in enumerate(checks):
        file = _verdict_file(setup, key)
        if (fault := checksummed.read(file, LONGEST_VERDICT)) is None:
            if progress:
                progress(CHECKING, done, len(checks))
            fault = _fault(new_backend, kv_types, name, check, tolerance).encode()[:LONGEST_VERDICT]
            checksummed.write(file, fault)
            if progress:
                progress(CHECKING, done + 1, len(checks))
        if fault:
            return (
                f"on {setup.splitlines()[0]}, the kernels for {fault.decode(errors='replace')}. "
                f"Please report this. To check again, delete {file}"
            )
    return None
