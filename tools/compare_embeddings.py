"""Forerun's embeddings beside sentence-transformers' and llama.cpp's, on the same CPU threads, in turns.

    python tools/compare_embeddings.py LLAMA_BIN MODEL MODEL.gguf TEXT

MODEL is a folder or a repository, and MODEL.gguf is the same model. Forerun runs both. TEXT is cut into
sentences of 8 to 24 words, and into passages of 60 to 100.
"""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

import forerun

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tools.compare_llama_cpp import post, report, serving

KINDS = {"sentences": (256, 8, 24), "passages": (48, 60, 100)}
"""How many texts, and their fewest and most words."""


def cut(words: list[str], count: int, fewest: int, most: int) -> list[str]:
    ends = np.random.default_rng(0).integers(fewest, most + 1, count).cumsum()
    return [" ".join(words[start:end]) for start, end in zip([0, *ends], ends, strict=False)]


def served(url: str, texts: list[str]) -> Any:
    return np.array([each["embedding"] for each in post(f"{url}/v1/embeddings", {"input": texts})["data"]])


def compare(engines: dict[str, Callable[[list[str]], Any]], texts: list[str], rounds: int) -> None:
    vectors = {name: embed(texts) for name, embed in engines.items()}
    expected = vectors.pop("sentence-transformers")
    for name, found in vectors.items():
        cosines = (found * expected).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)
        print(f"  {name} to sentence-transformers: least cosine {cosines.min():.5f}")
    speeds = defaultdict(list)
    for _ in range(rounds):
        for name, embed in engines.items():
            time.sleep(0.3)  # until the last one's threads have stopped spinning
            start = time.perf_counter()
            embed(texts)
            speeds[name].append(len(texts) / (time.perf_counter() - start))
    report("  texts/s, against sentence-transformers", speeds["Forerun"], speeds["sentence-transformers"])
    report("  texts/s of the GGUF, against llama.cpp", speeds["Forerun's GGUF"], speeds["llama.cpp"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bin", type=Path)
    parser.add_argument("folder")
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    words = options.text.read_text(encoding="utf-8").split()
    with ExitStack() as stack:
        load = partial(forerun.load, backend="cpu", threads=options.threads)
        url = stack.enter_context(
            serving(options, "--embeddings", "-np", 8, "-c", 4096, "-b", 512, "-ub", 512)
        )
        engines: dict[str, Callable[[list[str]], Any]] = {
            "Forerun": stack.enter_context(load(options.folder)).embed,
            "sentence-transformers": SentenceTransformer(options.folder, device="cpu").encode,
            "Forerun's GGUF": stack.enter_context(load(options.model)).embed,
            "llama.cpp": partial(served, url),
        }
        for kind, sizes in KINDS.items():
            print(kind)
            compare(engines, cut(words, *sizes), options.rounds)


if __name__ == "__main__":
    main()
