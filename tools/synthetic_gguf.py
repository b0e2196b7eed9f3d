"""Write a GGUF with a real model's shapes and random weights, for measuring speed. llama.cpp loads it too.

    python tools/synthetic_gguf.py 27b OUT.gguf [--drafter DRAFTER.gguf]
    python tools/synthetic_gguf.py v4-flash OUT.gguf --layers 28 [--drafter SUPPORT.gguf]
    python tools/synthetic_gguf.py gemma4-26b-a4b OUT.gguf

Qwen's, Gemma's and SmolLM3's tensors have the types of llama.cpp's Q4_K_M, SmolLM2's those of Q8_0, gpt-oss's
those of its MXFP4 file, and DeepSeek-V4's those of ds4's 2-bit file. A shape that ends in -cut has the same
share of the layers and of the vocabulary.
There is no tokenizer; the output means nothing, and neither does a drafter's acceptance.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from forerun.util.files import replacing
from forerun.util.memory import format_bytes
from tools.synthetic.contents import Contents
from tools.synthetic.deepseek4 import V4Shape, v4, v4_drafter
from tools.synthetic.gemma4 import GemmaShape, gemma4
from tools.synthetic.gpt_oss import GptOssShape, gpt_oss
from tools.synthetic.llama import LlamaShape, llama
from tools.synthetic.qwen import VOCABULARY, Shape, qwen, qwen_drafter
from tools.synthetic.writer import random_blocks, write_contents, write_header

__all__ = ["SHAPES", "Shape", "V4Shape", "contents_of", "random_blocks", "write", "write_header"]

AnyShape = Shape | V4Shape | GemmaShape | GptOssShape | LlamaShape

MAKERS = {
    Shape: (qwen, qwen_drafter),
    V4Shape: (v4, v4_drafter),
    GemmaShape: (gemma4,),
    GptOssShape: (gpt_oss,),
    LlamaShape: (llama,),
}
"""Of the model, and of its drafter if it has one."""

SHAPES: dict[str, AnyShape] = {
    "0.8b": Shape(24, 1024, 3584, 8, 2, 16, True),
    "27b": Shape(64, 5120, 17408, 24, 4, 48, False),
    "35b-a3b": Shape(40, 2048, 512, 16, 2, 32, False, 256),
    "35b-a3b-cut": Shape(4, 2048, 512, 16, 2, 32, False, 256, VOCABULARY // 10),  # a tenth of Qwen3.6-35B-A3B
    "v4-flash": V4Shape(),
    "v4-narrow": V4Shape(width=256, ffn=256, heads=8, rank=256, vocabulary=4096),  # for rehearsals
    "gemma4-26b-a4b": GemmaShape(30, 2816, 2112, 16, 8, 2, experts=128),
    "gemma4-31b": GemmaShape(60, 5376, 21504, 32, 16, 4),
    "gpt-oss-20b": GptOssShape(),
    "smollm2-360m": LlamaShape(32, 960, 2560, 15, 5, 49152, "Q8_0", "Q8_0"),
    "smollm3-3b": LlamaShape(36, 2048, 11008, 16, 4, 128256, "Q4_K", "Q6_K", "smollm3", 65536),
}
for _name, _layers in ("gemma4-26b-a4b", 3), ("gemma4-31b", 6), ("gpt-oss-20b", 4):
    _whole = SHAPES[_name]
    _tokens = _whole.vocabulary * _layers // _whole.layers // 64 * 64
    SHAPES[f"{_name}-cut"] = _whole._replace(layers=_layers, vocabulary=_tokens)


def contents_of(shape: AnyShape, drafter: bool = False) -> Contents:
    return MAKERS[type(shape)][drafter](shape, np.random.default_rng(0))


def write(shape: AnyShape, path: Path, drafter: bool = False) -> None:
    write_contents(contents_of(shape, drafter), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--drafter", type=Path, metavar="FILE", help="write a DSpark drafter for it too")
    least = {"layers": 2, "experts": 8, "vocabulary": 256}
    for name in least:
        parser.add_argument(f"--{name}", type=int, metavar="N", help="in place of the real number")
    options = parser.parse_args()
    changes = {name: value for name in least if (value := getattr(options, name)) is not None}
    for name, value in changes.items():
        if value < least[name]:
            parser.error(f"--{name} must be at least {least[name]}")
    if "experts" in changes and not SHAPES[options.shape].experts:
        parser.error(f"{options.shape} has no experts")
    if options.drafter and len(MAKERS[type(SHAPES[options.shape])]) < 2:
        parser.error(f"{options.shape} has no drafter")
    if options.drafter and options.drafter.resolve() == options.out.resolve():
        parser.error("the drafter needs a file of its own")
    for drafter, path in enumerate(filter(None, (options.out, options.drafter))):
        started = time.perf_counter()
        try:
            with replacing(path) as temporary:
                write(SHAPES[options.shape]._replace(**changes), temporary, bool(drafter))
        except OSError as error:
            sys.exit(f"cannot write {path}: {error}")
        print(
            f"{path}: {format_bytes(path.stat().st_size)} in {time.perf_counter() - started:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
