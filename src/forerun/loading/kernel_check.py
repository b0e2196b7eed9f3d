"""On a card or a compiler that the tests have never run on, compares the kernels with the reference, once.

One check runs a tiny model, and one more for each type of weights runs a product. Each also asks for the same
bits at every row count, on which the identity of speculation rests.
"""

from collections.abc import Callable, Iterable, Sequence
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
Check = Callable[[Backend], Sequence[Floats]]
"""Gives the same rows several times, from steps of different sizes."""

CHECKING, LAYERS = "Checking the kernels on this card", "a small model"
LAYERS_TOLERANCE, PRODUCT_TOLERANCE = 0.005, 0.004
"""As shares of the largest result. Rounding to F16 accounts for about a fifth of each."""
LONGEST_VERDICT = 1000

ROW_COUNTS = 128, 64, 32, 16, 1
OUTPUTS, COLUMNS = 128, 1024
TOKENS, TOP = 12, 4

TINY = ModelConfig(
    vocab_size=256,
    max_context=64,
    width=256,
    eps=1e-6,
    tied=True,
    layers=(
        LayerSpec(
            mixer=DeltaNetSpec(Recurrent(1, 2, 128, 128, 4, True)), feed_forward=FeedForwardSpec(width=256)
        ),
        LayerSpec(
            mixer=AttentionSpec(
                heads=2, kv_heads=1, head_dim=128, rope=Rope(1e4, "none", tuple(np.geomspace(1, 1e-4, 64)))
            ),
            feed_forward=MixtureSpec(experts=4, width=256, routing=Routing(2)),
        ),
    ),
)


def _tiny_tensor(name: str, shape: tuple[int, ...], random: np.random.Generator) -> StoredTensor:
    values = random.standard_normal(shape, np.float32)
    if len(shape) == 1:
        return StoredTensor.from_floats(name, (1 + values / 8) * (-1 if name.endswith("ssm_a") else 1))
    rows = values.reshape(-1, shape[-1]) / np.float32(shape[-1] ** 0.5)
    kind = "F32" if "conv1d" in name else "Q8_0"
    return StoredTensor.from_bytes(name, kind, shape, quant.quantize(kind, rows))


def _logprobs(backend: Backend) -> list[Floats]:
    """The highest at each position: from one step, and from a step for each."""
    random = np.random.default_rng(0)
    weights = {name: _tiny_tensor(name, shape, random) for name, _, shape in transformer_tensors(TINY)}
    model, tokens = Transformer(backend, TINY, weights, TINY.max_context), [*range(3, 3 + TOKENS)]
    backend.load()
    runner = Runner(backend, model, context=TINY.max_context, sequences=1, rows=TOKENS, draws=TOKENS)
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
    return results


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


def _products(kind: str, backend: Backend) -> list[Floats]:
    random = np.random.default_rng(0)
    matrix = backend.matrix(_random_matrix(kind, random))
    x = random.standard_normal((ROW_COUNTS[0], COLUMNS), np.float32)
    backend.load()
    multiply = backend.compile(lambda ops, inputs: [ops.linear(inputs[0], matrix)], (x,))
    return [np.array(multiply((x[:rows],))[0]) for rows in ROW_COUNTS]


def _fault(new_backend: Callable[[], Backend], check: Check, tolerance: float) -> str:
    """What went wrong, if anything did."""
    expected = check(ReferenceBackend())[0]
    try:
        with closing(new_backend()) as backend:
            whole, *others = check(backend)
    except (CapacityError, OSError):  # these are the machine's state, and no verdict on the kernels
        raise
    except Exception as error:  # a compiler and a driver that we have not met may raise anything
        return f"fail with {type(error).__name__}: {' '.join(str(error).split())[-300:]}"
    difference = np.abs(whole - expected).max() / np.abs(expected).max()
    if not difference <= tolerance:
        return f"differ from the reference by {difference:.1%}, where {tolerance:.1%} is allowed"
    if any(not np.array_equal(other, whole[: len(other)]) for other in others):
        return "give a row other bits in a step of another size"
    return ""


def _verdict_file(setup: str, subject: str) -> Path:
    key = xxhash.xxh3_128_hexdigest(f"{version('forerun')}\n{setup}\n{subject}".encode())
    return cache_folder() / "kernel-checks" / f"{key}.verdict"


def disagreement(
    new_backend: Callable[[], Backend], setup: str, kinds: Iterable[str], progress: Progress | None = None
) -> str | None:
    """Why this setup's kernels cannot be trusted with weights of these types. Verdicts are cached."""
    held = {kind if quant.TYPES[kind].unpack else "F16" for kind in kinds}
    checks: dict[str, tuple[Check, float]] = {LAYERS: (_logprobs, LAYERS_TOLERANCE)}
    checks |= {f"{kind} weights": (partial(_products, kind), PRODUCT_TOLERANCE) for kind in sorted(held)}
    for done, (subject, check) in enumerate(checks.items()):
        file = _verdict_file(setup, subject)
        if (fault := checksummed.read(file, LONGEST_VERDICT)) is None:
            if progress:
                progress(CHECKING, done, len(checks))
            checksummed.write(file, fault := _fault(new_backend, *check).encode()[:LONGEST_VERDICT])
            if progress:
                progress(CHECKING, done + 1, len(checks))
        if fault:
            return (
                f"on {setup.splitlines()[0]}, the kernels for {subject} {fault.decode(errors='replace')}. "
                f"Please report this. To check again, delete {file}"
            )
    return None
