"""The parts that run another program: llama-bench, and `forerun bench sweep` as a user would."""

import json
import re
import shlex
import subprocess
import sys
import tempfile
import threading
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tools.gpu_figures.record import THEIRS, Figure
from tools.gpu_figures.worker import PartError

STEPS = 64
"""Tokens in a timed run of decoding."""


def decode_name(depth: int) -> str:
    return f"decode at {depth}" if depth else "decode"


def prefill_name(tokens: int, depth: int = 0) -> str:
    return f"prefill of {tokens}" + f" at {depth}" * bool(depth)


def _records(command: list[object], limit: int) -> Iterator[tuple[dict[str, Any], str]]:
    """Each line of JSON as it is printed, with the log so far."""
    with tempfile.NamedTemporaryFile("a") as log:
        process = subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, stderr=log)
        timer = threading.Timer(limit, process.kill)
        timer.start()
        try:
            for line in (line for line in process.stdout if line.startswith(b"{")):
                yield json.loads(line), Path(log.name).read_text(errors="replace")
            if process.wait():
                ending = f"took more than {limit} s (--limit)" if timer.finished.is_set() else "failed"
                logged = Path(log.name).read_text(errors="replace")
                raise PartError(f"{logged[-4000:]}it {ending}, with status {process.returncode}")
        finally:
            timer.cancel()
            process.kill()
            process.communicate()


def llama_bench(path: str, depths: list[int], options: Namespace) -> Iterator[Figure]:
    """In one load, under the names of Forerun's figures. Its log tells where the layers ran."""
    flags = "-p", options.prompt, "-n", STEPS, "-d", ",".join(map(str, depths)), "-r", options.rounds
    command = [options.llama_bench, "-m", path, *flags, "-o", "jsonl", "-v", *shlex.split(options.peer_flags)]
    for test, logged in _records(command, options.limit):
        depth, placed = test["n_depth"], re.findall(r"offloaded \S+ layers|splits = [^,]*", logged)
        name = decode_name(depth) if test["n_gen"] else prefill_name(test["n_prompt"], depth)
        note = ", ".join([test["backends"], *dict.fromkeys(placed)])
        yield Figure.of_runs(name, test["samples_ts"], "t/s", note, THEIRS)


def sweep(path: str, options: Namespace) -> Iterator[Figure]:
    flags = "--ctx-start", options.longest // 32, "--step-mul", 2, "--ctx-max", options.longest
    command = [sys.executable, "-m", "forerun", "bench", "sweep", "-m", path, *flags, "--gen-tokens", STEPS]
    command += ["--json", *(["--prompt-file", options.text] if options.text else [])]
    for row, _ in _records(command, options.limit):
        note = f"prefill of the last {row['prefill_tokens']}: {row['prefill_tps']:.0f} t/s"
        yield Figure(f"sweep at {row['ctx_tokens']}", row["gen_tps"], "t/s", note, data=row)
