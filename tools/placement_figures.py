"""A model that is larger than a cap on the card's memory: Forerun beside llama.cpp, with each one's peak.

    python tools/placement_figures.py MODEL.gguf GIB [--peer LLAMA_BIN] [--set n_cpu_moe=30] [--profile]

Both sides take one sequence of random tokens, so that rows choose varied experts even with random weights.
llama.cpp gets as many feed-forward weights on the card as fit, with a batch that suits each test. A peak is
the card's, less what was in use before, so nothing else may run on it. It needs nvidia-ml-py.
"""

import argparse
import json
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import mean, median

import numpy as np
import pynvml

from forerun.backends.cpu import cores
from forerun.backends.split.placement import part_of
from forerun.config.settings import Settings
from forerun.contracts.drafter import Draft, Drafter
from forerun.contracts.policy import Policy
from forerun.contracts.sampling import Path as TokenPath
from forerun.contracts.sampling import Sampling
from forerun.engine import Engine
from forerun.engine.runner import Span
from forerun.loading.plan import LoadPlan
from forerun.models.source import Source

GIB = 2**30
PROMPT, CONTEXT = 2048, 2304
SHORT_CONTEXT = 256
"""Without the test of prefill. It is what llama-bench takes for decoding."""

RANDOM = np.random.default_rng(0)
VARIED = Sampling(temperature=1000, seed=1)

PEER_RESERVE = {"decoding": 0.9, "prefill": 2.9}
"""GiB that llama.cpp is first assumed to need beside its weights. Its measured peak corrects this."""


@contextmanager
def card_peak() -> Iterator[list[float]]:
    """Gives a list that holds the most GiB so far."""
    card, done, most = pynvml.nvmlDeviceGetHandleByIndex(0), threading.Event(), [0.0]
    before = pynvml.nvmlDeviceGetMemoryInfo(card).used

    def watch() -> None:
        while not done.wait(0.05):
            most[0] = max(most[0], (pynvml.nvmlDeviceGetMemoryInfo(card).used - before) / GIB)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield most
    finally:
        done.set()
        watcher.join()


def llama_bench(options: argparse.Namespace, test: str, on_cpu: str) -> tuple[float, float]:
    """The speed of its best variant, and its peak."""
    threads = cores.default_threads()
    flags = ["-m", options.model, "-fa", "on", "-r", 2, "-o", "json", "-ot", f"{on_cpu}=CPU"]
    if test == "decoding":
        flags += ["-p", 0, "-n", options.peer_tokens, "-t", threads]
        flags += options.peer_decoding.split()
    else:
        flags += ["-p", PROMPT, "-n", 0, "-ub", PROMPT, "-t", threads, "-lm", "none"]
    with card_peak() as most:
        done = subprocess.run(
            [options.peer / "llama-bench", *map(str, flags)], capture_output=True, text=True
        )
    if done.returncode:
        sys.exit(f"llama-bench failed:\n{done.stderr[-2000:]}")
    variants = json.loads(done.stdout)
    for each in variants:
        named = ", ".join(f"{key} {each.get(key)}" for key in ("n_threads", "no_host", "load_mode"))
        print(f"  {named}: {max(each['samples_ts']):.1f} t/s")
    return max(max(each["samples_ts"]) for each in variants), most[0]


def peer(options: argparse.Namespace, test: str) -> float:
    """It runs again if its peak shows that it was over the cap, or had room for another layer."""
    weights, sizes = Source(str(options.model)).architecture.weights, Counter()
    for name, tensor in weights.items():
        part = part_of(name, weights)
        sizes[part.layer if part.feed_forward else None] += (
            tensor.nbytes / GIB * (name != "token_embd.weight")
        )
    kept = [sum(sizes.values()) - sum(sizes[n] for n in range(count)) for count in range(len(sizes))]
    suffix = "_exps" * any("_exps" in name for name in weights)
    reserve, tried = getattr(options, f"{test}_reserve"), {}
    while (count := next(n for n, size in enumerate(kept) if size + reserve <= options.gib)) not in tried:
        started, layers = time.perf_counter(), "|".join(map(str, range(count)))
        speed, peak = llama_bench(options, test, rf"blk\.({layers})\.ffn_(up|down|gate){suffix}\.weight")
        reserve, tried[count] = peak - kept[count], speed if peak <= options.gib else 0
        print(f"llama.cpp, {count} layers on the CPU: {test} {speed:.1f} t/s", end="; ")
        print(
            f"peak {peak:.2f} GiB, {reserve:.2f} beside weights; took {time.perf_counter() - started:.0f} s"
        )
        if options.once:
            return speed
    return max(tried.values())


def tokens(engine: Engine, count: int) -> list[int]:
    return RANDOM.integers(engine.runner.vocab_size, size=count).tolist()


def reply(engine: Engine, prompt: int, length: int, policy: Policy) -> tuple[float, float]:
    """The tokens a second of prefill, and of decoding."""
    started = time.perf_counter()
    request = engine.submit(tokens(engine, prompt), VARIED, length, policy=policy)
    while not request.output:
        engine.step()
    first = time.perf_counter()
    while not engine.idle:
        engine.step()
    return prompt / (first - started), (length - 1) / (time.perf_counter() - first)


def step_seconds(engine: Engine, rows: int) -> float:
    runner, fed = engine.runner, tokens(engine, rows)
    slot = runner.pool.open(fed[:1])
    runner.pool.reserve(slot, rows)
    started = time.perf_counter()
    runner.run([Span(slot, fed, TokenPath(Sampling(), fed[:1], 0, fed[1:], rows))])
    seconds = time.perf_counter() - started
    runner.pool.close(slot, fed)
    return seconds


class Useless(Drafter):
    """Sure of its guesses, which are random."""

    name, pace = "useless", "free"

    def propose(self, sequences, limits, floor):
        drafts = [RANDOM.integers(256, size=min(limit, 7)).tolist() for limit in limits]
        return [Draft(each, [0.9] * len(each), [self.name] * len(each), [0.9] * len(each)) for each in drafts]


def ours(options: argparse.Namespace) -> dict[str, float]:
    context = CONTEXT if "prefill" in options.tests else SHORT_CONTEXT
    given = {"model": options.model, "gpu_memory": options.gib, "context": context, "sequences": 1}
    given |= {"draft": "none", "snapshot_mb": 0} | dict(each.split("=") for each in options.set)
    started, plain, ends = time.perf_counter(), Policy(drafters=()), {}
    with card_peak() as most:
        plan = LoadPlan(Settings.resolve(given))
        backend, engine = plan.load(
            lambda label, *_: ends.update({label: time.perf_counter() - started}), [Useless()]
        )
        print(f"{backend.describe()}; chunk {plan.chunk}; loaded in {time.perf_counter() - started:.0f} s")
        print("; ".join(f"{label.lower()} ended at {seconds:.0f} s" for label, seconds in ends.items()))
        print(f"planned on the card: {plan.needs(context)}")
        with closing(backend):
            reply(engine, 8, 8, plain)
            speeds = {"decoding": max(reply(engine, 1, options.tokens + 1, plain)[1] for _ in range(2))}
            print(f"Forerun: decoding {speeds['decoding']:.1f} t/s")
            if "prefill" in options.tests:
                speeds["prefill"] = max(reply(engine, PROMPT, 1, plain)[0] for _ in range(2))
                print(f"Forerun: prefill {speeds['prefill']:.0f} t/s")
            rounds = np.array([[step_seconds(engine, rows) for rows in (1, 2, 4, 8)] for _ in range(15)])
            print("2, 4 and 8 rows, in steps:", np.median(rounds[:, 1:] / rounds[:, :1], axis=0).round(2))
            if options.useless:
                policies = plain, Policy(drafters=("useless",))
                pairs = [
                    [1 / reply(engine, 1, options.useless, each)[1] for each in policies] for _ in range(3)
                ]
                print(
                    f"a useless drafter: {mean(p[0] for p in pairs) / mean(p[1] for p in pairs):.3f} of plain"
                )
            if cache := plan.split and getattr(backend.experts[0], "cache", None):
                print(f"the cache of experts: {cache.hits} hits and {cache.misses} misses")
            print(f"Forerun's peak: {most[0]:.2f} GiB")
            for rows in (1, PROMPT)[: options.profile * (1 + ("prefill" in options.tests))]:
                profile(backend, engine, rows)
    return speeds


def profile(backend, engine: Engine, rows: int) -> None:
    timings = []
    backend.profile(timings.append)
    for _ in range(2):
        timings.clear()
        reply(engine, rows, 5 if rows == 1 else 1, Policy(drafters=()))
    backend.profile(None)
    totals = Counter()
    for cost in (cost for timing in timings for cost in timing.ops):
        totals[cost.op] += 1000 * cost.seconds / len(timings)
    print(f"{rows} rows: {median(1000 * (t.finished - t.started) for t in timings):.2f} ms a step, of which")
    print(*(f"  {ms:8.3f} {op}" for op, ms in totals.most_common(22)), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("gib", type=float)
    parser.add_argument("--tests", nargs="+", choices=PEER_RESERVE, default=[*PEER_RESERVE])
    parser.add_argument("--tokens", type=int, default=48, help="to decode")
    parser.add_argument("--useless", type=int, default=0, metavar="N", help="replies of N tokens with one")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="Forerun's settings")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--peer", type=Path, metavar="LLAMA_BIN")
    parser.add_argument("--peer-decoding", default="-lm mmap --no-host 0,1", help="llama-bench's variants")
    parser.add_argument("--peer-tokens", type=int, default=24)
    parser.add_argument("--peer-only", action="store_true")
    for test, reserve in PEER_RESERVE.items():
        parser.add_argument(f"--{test}-reserve", type=float, default=reserve, help="GiB beside its weights")
    parser.add_argument("--once", action="store_true", help="do not correct that by running it again")
    options = parser.parse_args()
    pynvml.nvmlInit()
    theirs = {test: peer(options, test) for test in options.tests} if options.peer else {}
    if not options.peer_only:
        speeds = ours(options)
        for test, speed in theirs.items():
            print(f"{test}: {speeds[test]:.1f} against {speed:.1f} t/s; ratio {speeds[test] / speed:.2f}")


if __name__ == "__main__":
    main()
