"""Time whole steps and prefill on several CPU paths or checkouts, which take turns round by round.

    python tools/compare_cpu_paths.py MODEL.gguf avx2 avx-vnni [--rows 1,8] [--prefill 512] [--rounds 9]
    python tools/compare_cpu_paths.py MODEL.gguf avx512-vnni@../release amx

A side is a value of FORERUN_CPU_PATH, with the folder of another checkout after an `@`. Each is a process
that keeps the model loaded. A ratio is the median of the rounds' times over the first side's.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

DEPTH = 128
SETTLE_SECONDS = 0.02
"""For the threads of the side before to stop spinning."""


def serve(options: argparse.Namespace) -> None:
    """Answer each line, `rows N` or `prefill N`, with milliseconds."""
    import forerun
    from forerun.bench.rows import row_steps

    try:
        from forerun.config.settings import Settings
        from forerun.loading.plan import LoadPlan
    except ImportError:  # release 0.1.0
        from forerun.api.plan import Plan as LoadPlan
        from forerun.core.settings import Settings

    widest, random = max(options.rows), np.random.default_rng(0)
    given = {"backend": "cpu", "draft": "none", "context": max(DEPTH + widest, options.prefill) + 64}
    backend, engine = LoadPlan(Settings.resolve({**given, "model": options.model})).load()
    with closing(backend), row_steps(engine, widest, DEPTH, lambda *_: None) as step, ExitStack() as stack:
        llm = options.prefill and stack.enter_context(forerun.load(options.model, **given))
        for line in sys.stdin:
            work, count = line.split()
            if work == "prefill":
                stats = llm.generate(random.integers(99, 9999, int(count)).tolist(), max_tokens=1).stats
                print(1000 * int(count) / stats.prefill_tps, flush=True)
            else:
                print(step(int(count)), flush=True)


def start(side: str) -> subprocess.Popen[str]:
    path, _, checkout = side.partition("@")
    source = Path(checkout or Path(__file__).parents[1]).resolve() / "src"
    if not (source / "forerun").is_dir():
        sys.exit(f"{checkout} is not a checkout of Forerun")
    environment = os.environ | {"FORERUN_CPU_PATH": path, "PYTHONPATH": str(source)}
    command, pipe = [sys.executable, *sys.argv, "--child"], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True)


def ask(side: subprocess.Popen[str], work: str) -> float:
    assert side.stdin and side.stdout
    time.sleep(SETTLE_SECONDS)
    print(work, file=side.stdin, flush=True)
    return float(side.stdout.readline() or sys.exit("a side has failed"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("sides", nargs="+", metavar="SIDE")
    parser.add_argument("--rows", type=lambda text: [*map(int, text.split(","))], default=[1, 8])
    parser.add_argument("--prefill", type=int, default=0, metavar="TOKENS")
    parser.add_argument("--rounds", type=int, default=9, metavar="N")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return serve(options)
    works = [f"rows {count}" for count in options.rows] + [f"prefill {options.prefill}"] * bool(
        options.prefill
    )
    with ExitStack() as stack:
        sides = [stack.enter_context(start(side)) for side in options.sides]
        for side in sides:
            ask(side, works[0])
        for work in works if options.rounds else ():
            times = np.array([[ask(side, work) for side in sides] for _ in range(options.rounds)])
            for name, own, ratios in zip(options.sides, times.T, (times / times[:, :1]).T, strict=True):
                spread = f"{ratios.min():.2f} to {ratios.max():.2f}"
                ratio = f"ratio {np.median(ratios):.2f} ({spread})"
                print(f"{work:13}{name:26}{np.median(own):9.1f} ms; {ratio}", flush=True)


if __name__ == "__main__":
    main()
