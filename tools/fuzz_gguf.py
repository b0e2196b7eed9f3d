"""Mutates GGUF headers, and checks that each file opens or is refused in one line, quickly.

    python tools/fuzz_gguf.py --seconds 600 [--seed N] [FILE.gguf ...]

Without files it starts from the tests' small models. An input that fails is saved, and the exit status is 1.
"""

import argparse
import faulthandler
import itertools
import logging
import random
import shutil
import struct
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from forerun.contracts.errors import ModelError
from forerun.models import read_architecture
from forerun.text import Tokenizer
from forerun.weights import catalogue, store
from forerun.weights.disk import WeightFile
from forerun.weights.gguf_files import shard_names
from forerun.weights.gguf_header import read_listing
from forerun.weights.source import open_checkpoint
from forerun.weights.store_others import Found

DATA = Path(__file__).parents[1] / "tests" / "data"
HANG_SECONDS = 30
COUNTS = (
    0,
    1,
    2,
    3,
    7,
    8,
    9,
    12,
    31,
    32,
    41,
    42,
    255,
    256,
    1 << 16,
    1 << 23,
    1 << 26,
    (1 << 31) - 1,
    1 << 31,
)
VALUES = (
    *(struct.pack(code, count) for code in ("<I", "<Q") for count in (*COUNTS, (1 << 32) - 1)),
    *(struct.pack("<Q", count) for count in (1 << 32, 1 << 62, 1 << 63, (1 << 64) - 1)),
    *(struct.pack("<f", value) for value in (float("nan"), float("inf"), -1.0, 1e-45, 3e38)),
)


class Sample(NamedTuple):
    data: bytes
    header_bytes: int
    fields: list[int]
    """Where the counts, types, values, dimensions and offsets start."""

    @classmethod
    def of(cls, path: Path) -> "Sample":
        data, (metadata, entries) = path.read_bytes(), read_listing(WeightFile.at(path))
        fields, at = [4, 8, 16], 24
        for name in [*metadata, *(entry.name for entry in entries)]:
            start = data.index(struct.pack("<Q", len(name.encode())) + name.encode(), at)
            at = start + 8 + len(name.encode())
            after = (0, 4, 4, 4, 8, 16) if name in metadata else (0, 4, 12, 16, 20, 24)
            fields += [start, *(at + offset for offset in after)]
        return cls(data, min(entry.offset for entry in entries), fields)

    def mutated(self, chance: random.Random) -> bytes:
        data = bytearray(self.data)
        for _ in range(chance.choice((1, 1, 1, 2, 4))):
            at, kind = chance.choice(self.fields), chance.random()
            if kind < 0.6:
                value = chance.choice(VALUES)
                data[at : at + len(value)] = value
            elif kind < 0.9:
                at = chance.choice((at, chance.randrange(self.header_bytes)))
                data[at : at + 1] = chance.randbytes(1)
            elif kind < 0.98:
                other = chance.choice(self.fields)
                data[at : at + chance.randrange(64)] = self.data[other : other + chance.randrange(64)]
            else:
                del data[at:]
        return bytes(data)


def exercise(path: Path) -> None:
    """All that listing and loading do with a header."""
    store.describe(Found("mtp", path, "llama.cpp"))
    checkpoint = open_checkpoint(path)
    catalogue.entry_for(checkpoint)
    for tensor in read_architecture(checkpoint).weights.values():
        assert tensor.read(tensor.rows - 1, tensor.rows).nbytes == tensor.nbytes // tensor.rows
    if "tokenizer.ggml.tokens" in checkpoint.metadata:
        Tokenizer.from_gguf(checkpoint.metadata, checkpoint.name)


def outcomes(paths: Sequence[Path], seed: int, case: Path) -> Iterator[str]:
    """Without end: `opened`, `refused`, or a traceback. `case` holds the latest input."""
    chance, samples = random.Random(seed), [*map(Sample.of, paths)]
    while True:
        case.write_bytes(chance.choice(samples).mutated(chance))
        try:
            exercise(case)
            yield "opened"
        except ModelError as error:
            yield "refused" if str(error).isprintable() else traceback.format_exc()
        except Exception:
            yield traceback.format_exc()


def small_models() -> list[Path]:
    return [path for path in sorted(DATA.glob("*.gguf")) if len(shard_names(path.name)) == 1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    case, counts = Path(tempfile.mkdtemp(prefix="fuzz-gguf-"), "case.gguf"), Counter[str]()
    print(f"If this process dies, its last input is {case}", flush=True)
    deadline, results = (
        time.monotonic() + arguments.seconds,
        outcomes(arguments.files or small_models(), arguments.seed, case),
    )
    faulthandler.enable()
    for number in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count()):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        if (outcome := next(results)) not in ("opened", "refused"):
            print(outcome, "Saved as", shutil.copy(case, case.with_name(f"{number}.gguf")), flush=True)
            outcome = "failed"
        counts[outcome] += 1
    faulthandler.cancel_dump_traceback_later()
    print(", ".join(f"{counts[outcome]:,} {outcome}" for outcome in ("opened", "refused", "failed")))
    if not counts["failed"]:
        shutil.rmtree(case.parent)
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
