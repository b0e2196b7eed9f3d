"""Kernels in which a task is one row, and reads nothing of any other row but constants."""

from forerun.backends.cpu.calls import Clip, Copy, Glu, Map, Mix, Norm, Pair, Pick, Rope, Scale, Scatter, Take
from forerun.backends.cpu.kernels.language import Pointer, kernel
from forerun.backends.cpu.kernels.vectors import (
    exp,
    fma,
    load,
    load_up_to,
    maximum,
    minimum,
    row,
    softplus,
    spread,
    square_root,
    store,
    total,
    where,
)
from forerun.backends.cpu.layout import LANES


@kernel(Copy)
def copy(a: Copy, task: int, _scratch: Pointer) -> None:
    out, x = row(a.out, task), row(a.x, task)
    for i in range(a.x.width):
        out[i] = x[i]


@kernel(Take)
def take(a: Take, task: int, _scratch: Pointer) -> None:
    out, x = row(a.out, task), row(a.x, row(a.rows, task)[0])
    for i in range(a.x.width):
        out[i] = x[i]


@kernel(Pick)
def pick(a: Pick, task: int, _scratch: Pointer) -> None:
    out, x = row(a.out, task), row(a.x, task)
    for i in range(a.out.width):
        out[i] = x[a.columns.data[i]]


@kernel(Scatter)
def scatter(a: Scatter, task: int, _scratch: Pointer) -> None:
    out, x = row(a.buffer, row(a.rows, task)[0] if a.rows.width else task), row(a.x, task)
    for i in range(0, a.x.width, LANES):
        store(out, i, load(x, i))


@kernel(Scale)
def scale(a: Scale, task: int, _scratch: Pointer) -> None:
    out, x = row(a.out, task), row(a.x, task)
    for i in range(0, a.out.width, LANES):
        store(out, i, load(x, i) * a.factor)


@kernel(Pair)
def add(a: Pair, task: int, _scratch: Pointer) -> None:
    out, x, y = row(a.out, task), row(a.x, task), row(a.y, task)
    for i in range(0, a.out.width, LANES):
        store(out, i, load(x, i) + load(y, i))


@kernel(Pair)
def multiply(a: Pair, task: int, _scratch: Pointer) -> None:
    out, x, y = row(a.out, task), row(a.x, task), row(a.y, task)
    for i in range(0, a.out.width, LANES):
        store(out, i, load(x, i) * load(y, i))


@kernel(Map)
def sigmoid(a: Map, task: int, _scratch: Pointer) -> None:
    out, x = row(a.out, task), row(a.x, task)
    for i in range(0, a.out.width, LANES):
        store(out, i, 1 / (1 + exp(0 - load(x, i))))


@kernel(Map)
def tanh(a: Map, task: int, _scratch: Pointer) -> None:
    out, x = row(a.out, task), row(a.x, task)
    for i in range(0, a.out.width, LANES):
        store(out, i, 1 - 2 / (1 + exp(2 * load(x, i))))


@kernel(Pair)
def decay(a: Pair, task: int, _scratch: Pointer) -> None:
    out, inputs, rates = row(a.out, task), row(a.x, task), row(a.y, task)
    for i in range(0, a.out.width, LANES):
        store(out, i, exp(load(rates, i) * softplus(load(inputs, i))))


@kernel(Clip)
def clip(a: Clip, task: int, _scratch: Pointer) -> None:
    out, x = row(a.out, task), row(a.x, task)
    for i in range(0, a.out.width, LANES):
        store(out, i, minimum(a.high, maximum(a.low, load(x, i))))


@kernel(Mix)
def mix(a: Mix, task: int, _scratch: Pointer) -> None:
    out, x, weights, width = row(a.out, task), row(a.x, task), row(a.weights, task), a.x.width // a.parts
    for result in range(a.weights.width // a.parts):
        for i in range(0, width, LANES):  # what spills past this result, the next one overwrites
            summed = spread(0)
            for part in range(a.parts):
                summed = fma(load(x, part * width + i), weights[result * a.parts + part], summed)
            store(out, result * width + i, summed)


@kernel(Pair)
def swiglu(a: Pair, task: int, _scratch: Pointer) -> None:
    out, gates, ups = row(a.out, task), row(a.x, task), row(a.y, task)
    for i in range(0, a.out.width, LANES):
        gate = load(gates, i)
        store(out, i, gate / (1 + exp(0 - gate)) * load(ups, i))


@kernel(Glu)
def glu(a: Glu, task: int, _scratch: Pointer) -> None:
    out, gates, ups = row(a.out, task), row(a.gates, task), row(a.ups, task)
    for i in range(0, a.out.width, LANES):
        gate = load(gates, i)
        logit = gate * fma(gate * a.cubic, gate, a.slope)
        store(out, i, gate / (1 + exp(0 - logit)) * (load(ups, i) + a.shift))


@kernel(Map)
def gelu(a: Map, task: int, _scratch: Pointer) -> None:
    """The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, good to 1e-7."""
    out, inputs = row(a.out, task), row(a.x, task)
    for i in range(0, a.out.width, LANES):
        x = load(inputs, i)
        t = 1 / fma(maximum(x, 0 - x), 0.3275911 * 0.5**0.5, 1)
        series = fma(
            fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592
        )
        tail = 0.5 * t * series * exp(-0.5 * x * x)
        store(out, i, x * where(x < 0, tail, 1 - tail))


@kernel(Map)
def center(a: Map, task: int, _scratch: Pointer) -> None:
    out, x, width, sums = row(a.out, task), row(a.x, task), a.out.width, spread(0)
    for i in range(0, width, LANES):
        sums += load_up_to(x, i, width, 0.0)
    mean = spread(total(sums)) / width
    for i in range(0, width, LANES):
        store(out, i, load(x, i) - mean)


@kernel(Norm)
def rms_norm(a: Norm, task: int, _scratch: Pointer) -> None:
    out, x, size = row(a.out, task), row(a.x, task), a.weight.width
    for run in range(a.out.width // size):
        start, squares = run * size, spread(0)
        for i in range(start, start + size, LANES):
            values = load_up_to(x, i, start + size, 0.0)
            squares = fma(values, values, squares)
        factor = 1 / square_root(total(squares) / size + a.eps)
        for i in range(0, size, LANES):  # what spills past this run, the next one overwrites
            store(out, start + i, load(x, start + i) * factor * load(a.weight.data, i))


@kernel(Rope)
def rope(a: Rope, task: int, _scratch: Pointer) -> None:
    out, x, cos_sin = row(a.out, task), row(a.x, task), row(a.cos_sin, task)
    half = a.cos_sin.width // 2
    for number in range(a.out.width // a.head_dim):
        head = number * a.head_dim
        # Left to right, so that each pass overwrites what the last one spilled.
        for i in range(0, half, LANES):
            cos, sin = load(cos_sin, i), load(cos_sin, half + i)
            store(out, head + i, load(x, head + i) * cos - load(x, head + half + i) * sin)
        for i in range(0, half, LANES):
            cos, sin = load(cos_sin, i), load(cos_sin, half + i)
            store(out, head + half + i, load(x, head + half + i) * cos + load(x, head + i) * sin)
        for i in range(head + 2 * half, head + a.head_dim, LANES):
            store(out, i, load(x, i))
