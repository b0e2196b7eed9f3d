"""llama-bench's figures, under the names that Forerun's have."""

import json
import re
import shlex
import subprocess
import tempfile
import threading
from argparse import Namespace
from collections.abc import Iterator

from tools.gpu_figures.record import THEIRS, Figure
from tools.gpu_figures.worker import PartError

STEPS = 64
"""Tokens in a timed run of decoding."""


def decode_name(depth: int) -> str:
    return f"decode at {depth}" if depth else "decode"


def prefill_name(tokens: int, depth: int = 0) -> str:
    return f"prefill of {tokens}" + f" at {depth}" * bool(depth)


def llama_bench(path: str, depths: list[int], options: Namespace) -> Iterator[Figure]:
    """In one load. Its log is read for where the layers ran, and for the cause of a failure."""
    flags = "-p", options.prompt, "-n", STEPS, "-d", ",".join(map(str, depths)), "-r", options.rounds
    command = [options.llama_bench, "-m", path, *map(str, flags), "-o", "jsonl", "-v"]
    with tempfile.NamedTemporaryFile("a") as log, open(log.name, errors="replace") as reader:  # noqa: PTH123
        process = subprocess.Popen(
            command + shlex.split(options.peer_flags), stdout=subprocess.PIPE, stderr=log
        )
        timer, logged = threading.Timer(options.limit, process.kill), ""
        timer.start()
        try:
            for test in (json.loads(line) for line in process.stdout if line.startswith(b"{")):
                logged += reader.read()
                depth, placed = test["n_depth"], re.findall(r"offloaded \S+ layers|graph splits = .*", logged)
                name = decode_name(depth) if test["n_gen"] else prefill_name(test["n_prompt"], depth)
                note = ", ".join([test["backends"], *dict.fromkeys(placed)])
                yield Figure.of_runs(name, test["samples_ts"], "t/s", note, THEIRS)
            if process.wait():
                raise PartError(f"{reader.read()[-4000:]}llama-bench ended with status {process.returncode}")
        finally:
            timer.cancel()
            process.kill()
            process.communicate()
