"""Try launch shapes on this card, and print the best as an entry for backends/gpu/tuning.py.

    python -m tools.gpu_tune LARGE.gguf [--layers 8] [--share 0/8]

It times whole steps of the model's first layers, and changes one thing at a time. With `--share` it only
compiles that share of the kernels, so that several processes can fill Triton's cache first.
Run `make test-gpu` with the new entry: it checks that the shapes give the same bits.
"""

import argparse
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from statistics import median
from timeit import repeat

from forerun.backends.gpu.backend import GpuBackend
from forerun.backends.gpu.device import Device
from forerun.backends.gpu.tuning import Tiling
from forerun.contracts.errors import BackendError
from forerun.contracts.sampling import Path, Sampling
from forerun.engine.runner import Runner, Span
from forerun.models import read_architecture
from forerun.weights.source import open_checkpoint

DEEP = 32768
SHAPES = (
    (64, 4, 1, 3),
    (64, 4, 1, 4),
    (64, 4, 1, 2),
    (64, 4, 4, 3),
    (128, 8, 1, 3),
    (128, 8, 4, 3),
    (128, 4, 1, 2),
)
"""Outputs, warps, slices and stages."""
PROGRAMS = 2, 3, 4, 5
LAUNCHES = {"chained": True}, {"chained": False}
ATTENTION = [
    {"cells": cells, "attention_stages": stages, "splits": splits}
    for cells, stages, splits in ((64, 3, 32), (32, 5, 32), (32, 3, 64))
]
EXPERTS = [
    {"expert_programs": programs, "experts": Tiling(16, *shape)}
    for programs in (3, 6, 12)
    for shape in (SHAPES[0], SHAPES[5])
]
RECURRENCE = {"delta_stages": 3}, {"delta_stages": 6}


class Bench:
    def __init__(self, path, layers):
        architecture, self.backend = read_architecture(open_checkpoint(path)), GpuBackend()
        config = architecture.config
        config = replace(config, layers=config.layers[:layers])
        self.model = replace(architecture, config=config).build(self.backend, DEEP + 256)
        self.backend.load()

    def runner(self, tuning, rows):
        self.backend.device = Device(self.backend.device.card, tuning)
        return Runner(self.backend, self.model, context=DEEP + 256, sequences=1, rows=rows, draws=16)

    def steps(self, tuning, counts, depth=128):
        """A call for each row count. The context is not filled, which changes no time."""
        runner, tokens = self.runner(tuning, max(counts)), list(range(depth + max(counts)))
        slot = runner.pool.open(tokens)
        runner.pool.reserve(slot, len(tokens))
        slot.length = depth

        def step(rows):
            path = Path(Sampling(), tokens[:1], 1, tokens[1:rows], rows) if rows <= 16 else None
            return lambda: runner.run([Span(slot, tokens[:rows], path)])

        return {rows: step(rows) for rows in counts}

    def times(self, label, tuning, counts, depth=128):
        """Milliseconds by row count; infinite if the kernels do not fit."""
        times = dict.fromkeys(counts, float("inf"))
        with suppress(BackendError):
            steps = self.steps(tuning, counts, depth)
            times = {rows: 1000 * median(repeat(step, number=1, repeat=15)) for rows, step in steps.items()}
        print(label, *(f"{rows}: {ms:.3f}" for rows, ms in times.items()), sep="  ", flush=True)
        return times

    def profile(self, tuning, counts, depth):
        for rows, step in self.steps(tuning, counts, depth).items():
            timings = []
            self.backend.profile(timings.append)
            repeat(step, number=1, repeat=3)
            self.backend.profile(None)
            calls, seconds, nbytes = Counter(), Counter(), Counter()
            for cost in timings[-1].ops:
                calls[cost.op] += 1
                seconds[cost.op] += cost.seconds
                nbytes[cost.op] += cost.nbytes
            print(f"{rows} rows after {depth}, each launch alone")
            for op, total in seconds.most_common():
                micros, rate = 1e6 * total / calls[op], nbytes[op] / total / 1e9
                print(f"  {calls[op]:3} x {micros:7.1f} us {rate:5.0f} GB/s  {op}")


def with_shape(tuning, shape):
    return tuning._replace(tilings=tuple(Tiling(each.rows, *shape) for each in tuning.tilings))


def tune(bench, tuning):
    counts = [each.rows for each in tuning.tilings]
    narrow = [rows for rows in counts if rows <= 16]
    table = {
        (programs, shape): bench.times(
            f"{programs} programs, {shape}", with_shape(tuning, shape)._replace(programs=programs), counts
        )
        for programs in PROGRAMS
        for shape in SHAPES
    }

    def best(programs, rows):
        return min((table[programs, shape][rows], shape) for shape in SHAPES)

    programs = min(PROGRAMS, key=lambda programs: sum(best(programs, rows)[0] for rows in narrow))
    tilings = tuple(Tiling(rows, *best(programs, rows)[1]) for rows in counts)
    tuning = tuning._replace(programs=programs, tilings=tilings)
    shallow = LAUNCHES * tuning.chained, RECURRENCE, EXPERTS * bool(bench.model.config.mixture)
    for changes, depth in (ATTENTION, DEEP), *((each, 128) for each in shallow):
        totals = [
            sum(bench.times(each, tuning._replace(**each), [1, *narrow], depth).values()) for each in changes
        ]
        tuning = tuning._replace(**changes[totals.index(min(totals))]) if changes else tuning
    return tuning


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--share", metavar="I/N")
    options = parser.parse_args()
    bench = Bench(options.model, options.layers)
    tuning = bench.backend.device.tuning
    if options.share:
        index, count = map(int, options.share.split("/"))
        others = [*({"programs": each} for each in PROGRAMS), *LAUNCHES, *ATTENTION, *RECURRENCE, *EXPERTS]
        work = [(with_shape(tuning, shape), tuning.tilings[-1].rows) for shape in SHAPES]
        for variant, rows in [*work, *((tuning._replace(**each), 16) for each in others)][index::count]:
            with suppress(BackendError):
                bench.runner(variant, rows)
        return
    print(bench.backend.describe(), "milliseconds by rows")
    tuning = tune(bench, tuning)
    print(tuning, flush=True)
    bench.profile(tuning, [1, 16, tuning.tilings[-1].rows], 128)
    bench.profile(tuning, [1], DEEP)


if __name__ == "__main__":
    main()
