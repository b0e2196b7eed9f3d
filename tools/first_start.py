"""Time a model's start, up to its first token: on first use, with an empty cache, and then warm.

    python tools/first_start.py MODEL [--mtp DRAFTER] [--threads N] [--warm RUNS]

Each start is a new process. Stages may overlap, so each is shown with its beginning and its end. The cache is
made in the folder for temporary files (TMPDIR), which needs room for a copy of the model. The model must be
on disk already, and is read from the system's file cache if it is there.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

Stages = dict[str, tuple[float, float]]

PROMPT = "Why is the sky blue?"
FIRST_TOKEN = "Reading the prompt"


def start(arguments: argparse.Namespace) -> Stages:
    """Start the model in this process, as `forerun run` does."""
    stages: Stages = {}

    def progress(label: str, _done: int = 0, _total: int = 0) -> None:
        now = time.time()
        stages[label] = stages.get(label, (now,))[0], now

    @contextmanager
    def stage(label: str) -> Iterator[None]:
        progress(label)
        yield
        progress(label)

    with stage("Importing"):
        from forerun.config.settings import Settings
        from forerun.llm import LLM
        from forerun.loading.plan import LoadPlan
    with stage("Opening the model"):
        given = {name: getattr(arguments, name) for name in ("model", "mtp", "threads")}
        plan = LoadPlan(Settings.resolve({**given, "sequences": 1}), progress)
    with stage("Loading"):
        llm = LLM(plan, progress)
    with llm, stage(FIRST_TOKEN):
        llm.generate(PROMPT if llm.has_tokenizer else list(range(1, 33)), max_tokens=1)
    return stages


def report(title: str, cache: str) -> None:
    began = time.time()
    child = subprocess.run(
        [sys.executable, *sys.argv, "--child"],
        stdout=subprocess.PIPE,
        env=os.environ | {"FORERUN_CACHE_DIR": cache},
    )
    if child.returncode:
        sys.exit(child.returncode)
    ended, stages = time.time(), json.loads(child.stdout)
    print(f"{title}: the first token after {stages[FIRST_TOKEN][1] - began:.2f} s")
    stages["Writing the cache, and exiting"] = stages[FIRST_TOKEN][1], ended
    for label, (first, last) in stages.items():
        print(f"  {label:32}{first - began:7.2f} to {last - began:6.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--mtp", metavar="DRAFTER")
    parser.add_argument("--threads", type=int, metavar="N")
    parser.add_argument("--warm", type=int, default=2, metavar="RUNS")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(start(arguments)))
        return
    with tempfile.TemporaryDirectory(prefix="forerun-first-start-") as cache:
        for title in "First use", *["Warm"] * arguments.warm:
            report(title, cache)


if __name__ == "__main__":
    main()
