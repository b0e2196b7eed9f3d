"""DeepSeek-V4's ops that keep no state. As in `rowwise.py`, a task is one row."""

from forerun.backends.cpu.kernels.language import Pointer, helper, kernel
from forerun.backends.cpu.kernels.vectors import (
    advance,
    bits_of,
    count_from,
    exp,
    floats_of,
    load,
    load_up_to,
    maximum,
    peak,
    row,
    spread,
    square_root,
    store,
    total,
    where,
)
from forerun.backends.cpu.latent.calls import HyperGates, RopePairs, Round
from forerun.backends.cpu.layout import LANES
from forerun.contracts.latent import FP4, FP8, Minifloat

EXPONENT, FRACTION = 0x7F800000, 0x007FFFFF


@kernel(HyperGates)
def hyper_gates(a: HyperGates, task: int, matrix: Pointer) -> None:
    """There are at most 16 streams, so each row of the matrix is one vector of the scratch."""
    logits, streams = row(a.logits, task), a.pre.width
    store(row(a.pre, task), 0, 1 / (1 + exp(0 - load(logits, 0))) + a.eps)
    store(row(a.post, task), 0, 2 / (1 + exp(0 - load(logits, streams))))
    for i in range(streams):
        given = load_up_to(advance(logits, (2 + i) * streams), 0, streams, -1e30)
        weights = exp(given - peak(given))
        store(matrix, i * LANES, where(count_from(0) < streams, weights / total(weights) + a.eps, 0))
    for turn in range(a.rounds):
        columns = spread(0)
        for i in range(0, streams * LANES, LANES):
            if turn:
                store(matrix, i, load(matrix, i) / (total(load(matrix, i)) + a.eps))
            columns += load(matrix, i)
        for i in range(0, streams * LANES, LANES):
            store(matrix, i, load(matrix, i) / (columns + a.eps))
    for j in range(streams):
        for i in range(streams):
            row(a.carry, task)[j * streams + i] = matrix[i * LANES + j]


@kernel(RopePairs)
def rope_pairs(a: RopePairs, task: int, _scratch: Pointer) -> None:
    out, x, cos_sin, pairs = row(a.out, task), row(a.x, task), row(a.cos_sin, task), a.cos_sin.width // 2
    for i in range(0, a.out.width, LANES):
        store(out, i, load(x, i))
    for head in range(a.out.width // a.head_dim):
        for pair in range(pairs):
            at = (head + 1) * a.head_dim + 2 * (pair - pairs)
            cos, sin = cos_sin[pair], -cos_sin[pairs + pair] if a.backwards else cos_sin[pairs + pair]
            out[at], out[at + 1] = x[at] * cos - x[at + 1] * sin, x[at + 1] * cos + x[at] * sin


@helper
def _round(out: Pointer, x: Pointer, count: int, kind: Minifloat) -> None:
    """Adding a large power of two, and taking it off again, rounds a value to even at the right bit."""
    for block in range(-(-count // kind.block)):
        start, end, largest = block * kind.block, min((block + 1) * kind.block, count), spread(kind.floor)
        for i in range(start, end, LANES):
            largest = maximum(floats_of(bits_of(load_up_to(x, i, end, 0.0)) & (EXPONENT | FRACTION)), largest)
        scale = floats_of(bits_of(spread(peak(largest)) / kind.largest) + FRACTION & EXPONENT)
        for i in range(start, end, LANES):
            power = maximum(floats_of(bits_of(load(x, i)) & EXPONENT), scale * kind.least_normal)
            shift = power * (3 << 22 - kind.fraction_bits)
            store(out, i, load(x, i) + shift - shift)


@kernel(Round)
def round_fp8(a: Round, task: int, _scratch: Pointer) -> None:
    out, x = row(a.out, task), row(a.x, task)
    _round(out, x, a.columns, FP8)
    for i in range(a.columns, a.out.width, LANES):
        store(out, i, load(x, i))


@kernel(Round)
def round_fp4(a: Round, task: int, head: Pointer) -> None:
    size = a.columns
    for number in range(a.out.width // size):
        for i in range(0, size, LANES):
            store(head, i, load(row(a.x, task), number * size + i))
        gap = 1
        while gap < size:
            for i in range(size):
                if not i & gap:
                    head[i], head[i + gap] = head[i] + head[i + gap], head[i] - head[i + gap]
            gap *= 2
        for i in range(0, size, LANES):
            store(head, i, load(head, i) * square_root(1 / size))
        _round(advance(row(a.out, task), number * size), head, size, FP4)
