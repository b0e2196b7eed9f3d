"""How near a product of 8 rows comes to what AVX2 can do, on one core of this machine.

    python tools/avx2_peak.py [--rounds N]

The peak is a loop of just the arithmetic that the product needs, on registers, with nothing to wait for and
no memory to read. The product's weights fit in the second-level cache. The two take turns.
"""

import argparse
import ctypes
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from statistics import median
from timeit import timeit

import llvmlite.binding as llvm
import numpy as np

from forerun.backends.cpu import CpuBackend, isa
from forerun.backends.cpu.library import target_machine
from forerun.contracts.profile import Timing
from forerun.weights.quant import TYPES
from forerun.weights.stored import StoredTensor

ROWS, OUTPUTS, COLUMNS, MATRICES = 8, 1024, 1024, 8
BLOCKS = MATRICES * OUTPUTS // 8 * COLUMNS // 32
"""Of 8 outputs and 32 columns, which fill 8 registers."""

SCALE = {"vcvtdq2ps": 1, "vmulps": 1, "vfmadd231ps": 1}
TWO_SUBSCALES = {"vpshufb": 2, "vcvtdq2ps": 2, "vmulps": 2}
ARITHMETIC = {  # for each block: to unpack it, and for each row
    "Q4_K": (
        {"vpand": 8, "vpsrld $$4,": 4, **TWO_SUBSCALES},
        {"vpmaddubsw": 8, "vpaddw": 7, "vpmaddwd": 1, **SCALE, "vfmadd231ps": 2},
    ),
    "Q6_K": (
        {"vpand": 16, "vpsrld $$4,": 10, "vpor": 8, **TWO_SUBSCALES},
        {"vpmaddubsw": 8, "vpaddw": 8, "vpmaddwd": 2, **dict.fromkeys(SCALE, 2)},
    ),
    "Q8_0": (
        {"vpxor": 8, "vpabsb": 8},
        {"vpsignb": 8, "vpmaddubsw": 8, "vpmaddwd": 8, "vpaddd": 7, **SCALE},
    ),
}
ONE_SOURCE = "vcvtdq2ps", "vpabsb", "vpsrld $$4,"


def peak(kind: str) -> Callable[[], float]:
    once, each_row = ARITHMETIC[kind]
    counts = Counter(once) + Counter({name: ROWS * count for name, count in each_row.items()})
    evenly = sorted(((i + 0.5) / count, name) for name, count in counts.items() for i in range(count))
    body = [
        f"{name} {'%ymm5' if name in ONE_SOURCE else '%ymm4, %ymm5'}, %ymm{i % 4}"
        for i, (_, name) in enumerate(evenly)
    ]
    text = "\\0A".join(["vzeroall", f"mov $${BLOCKS}, %eax", "1:", *body, "dec %eax", "jnz 1b", "vzeroupper"])
    module = llvm.parse_assembly(
        f'define void @peak() {{ call void asm sideeffect "{text}", "~{{eax}}"()\n ret void }}'
    )
    linker = llvm.create_mcjit_compiler(module, target_machine(isa.choose("avx2")))
    linker.finalize_object()
    return lambda: timeit(ctypes.CFUNCTYPE(None)(linker.get_function_address("peak")), number=1)


def product(backend: CpuBackend, kind: str) -> Callable[[], float]:
    data = np.full(OUTPUTS * TYPES[kind].row_bytes(COLUMNS), 0x21, np.uint8)
    matrix = backend.matrix(StoredTensor.from_bytes(kind, kind, (OUTPUTS, COLUMNS), data))
    backend.load()
    x = np.random.default_rng(0).standard_normal((ROWS, COLUMNS), np.float32)
    program = backend.compile(lambda ops, x: tuple(ops.linear(x, matrix) for _ in range(MATRICES)), x)

    def seconds() -> float:
        timings: list[Timing] = []
        backend.profile(timings.append)
        program(x)
        return sum(cost.seconds for cost in timings[0].ops if cost.nbytes)  # leaves out rounding `x`

    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=200, metavar="N")
    rounds = parser.parse_args().rounds
    with closing(CpuBackend(1, "avx2")) as backend:
        for kind in ARITHMETIC:
            sides = product(backend, kind), peak(kind)
            ours, best = np.array([[side() for side in sides] for _ in range(rounds)]).T
            print(
                f"{kind}: {1000 * median(ours):.2f} ms against {1000 * median(best):.2f}; "
                f"ratio {median(ours / best):.2f}, and {ours.min() / best.min():.2f} for the fastest rounds"
            )


if __name__ == "__main__":
    main()
