"""Train a model's drafter on one GPU, and measure its tokens a cycle and its speed-up.

    python tools/train_drafter.py SmolLM3-3B-Q4_K_M.gguf PROMPTS.jsonl
    python tools/train_drafter.py granite-3.1-1b-a400m-instruct-Q4_K_M.gguf PROMPTS.jsonl

It needs no network. PROMPTS.jsonl is only measured on, by "family". With loading and exporting, the default
--minutes come to under 25. Other flags go to `forerun train`: to share a card, give each run its --memory.
After an interruption the same command resumes, and once the drafter exists it only measures.
"""

import argparse
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import forerun
from forerun.bench import FRESH
from tools.acceptance import ALONE, by_family, cycles_of, tokens_a_cycle


def train(model, output, minutes, *flags):
    """In a process of its own, which gives its memory back. Returns the minutes that it took in all."""
    command = ["train", "-m", model, "-o", output, "--minutes", minutes, "--no-store", *flags]
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "forerun", *map(str, command)], check=True)
    return (time.monotonic() - started) / 60


def acceptance(model, drafter, families, tokens, backend="auto", think=None):
    """Greedy tokens a cycle for each family, of whole blocks and no other drafter."""
    with load(model, drafter, tokens, backend, think, **ALONE) as llm:
        return {family: tokens_a_cycle(cycles_of(llm, prompts)) for family, prompts in families.items()}


def speeds(model, drafter, families, tokens, backend, think):
    """Plain and speculative t/s for each family and for "all", one greedy reply at a time, by turns."""
    totals = defaultdict(lambda: np.zeros((2, 2)))  # for each side, tokens and seconds
    with load(model, drafter, tokens, backend, think) as llm:
        llm.generate("Explain how a bicycle's gears work.")  # the scheduler learns this machine's costs
        for family, prompts in families.items():
            for prompt in prompts:
                replies = [llm.generate(prompt, draft=draft) for draft in ("none", "auto")]
                if replies[0].tokens != replies[1].tokens:
                    sys.exit(f"speculation changed the reply to {prompt!r} on {backend}")
                totals[family] += [(len(reply.tokens) - 1, reply.stats.gen_seconds) for reply in replies]
    totals["all"] = sum(totals.values())
    return {family: total[:, 0] / total[:, 1] for family, total in totals.items()}


def load(model, drafter, tokens, backend, think, **more):
    settings = {"mtp": drafter, "backend": backend, "think": think, "tokens": tokens}
    return forerun.load(model, **settings, temp=0, context=8192, **FRESH, **more)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("-o", "--output", type=Path, help="by default, MODEL.dspark.gguf in this folder")
    parser.add_argument("--minutes", type=float, default=23.5)
    parser.add_argument("--tokens", type=int, default=256, help="the most in a measured reply")
    parser.add_argument("--think", action=argparse.BooleanOptionalAction, help="in the measured replies")
    parser.add_argument("--counted", type=int, metavar="N", help="prompts of each family to count cycles on")
    parser.add_argument("--timed", type=int, default=2, metavar="N", help="prompts of each family to time")
    parser.add_argument("--backends", default="cuda,cpu", help="to time on; the first also counts the cycles")
    given, flags = parser.parse_known_args()
    output, families = given.output or Path(f"{Path(given.model).stem}.dspark.gguf"), by_family(given.prompts)
    summary = [f"{output}, for {given.model}:"]

    def note(line):
        summary.append(f"  {line}")
        print(line, flush=True)

    def measure(what, count, backend):
        chosen = {family: prompts[:count] for family, prompts in families.items()}
        return what(given.model, output, chosen, given.tokens, backend, given.think) if count != 0 else {}

    if not output.exists() or Path(f"{output}.checkpoint").exists():
        minutes = train(given.model, output, given.minutes, "--checkpoint-seconds", 180, *flags)
        note(f"trained for {given.minutes:g} minutes; this command's part took {minutes:.1f} in all")
    backends = given.backends.split(",")
    for family, value in measure(acceptance, given.counted, backends[0]).items():
        note(f"{family}: {value:.2f} tokens a cycle on {len(families[family][: given.counted])} prompts")
    for backend in backends:
        for family, (plain, drafted) in measure(speeds, given.timed, backend).items():
            note(f"{backend}, {family}: {drafted / plain:.2f}x plain ({drafted:.1f} and {plain:.1f} t/s)")
    print("", *summary, sep="\n")


if __name__ == "__main__":
    main()
