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
from pathlib import Path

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


def acceptance(model, drafter, families, tokens, backend="auto"):
    """Greedy tokens a cycle for each family, of whole blocks and no other drafter."""
    settings = {"mtp": drafter, "backend": backend, "temp": 0, "tokens": tokens, "context": 8192}
    with forerun.load(model, **settings, **ALONE, **FRESH) as llm:
        return {family: tokens_a_cycle(cycles_of(llm, prompts)) for family, prompts in families.items()}


def speeds(model, drafter, prompts, tokens, backend):
    """Plain and speculative t/s, one greedy reply at a time, by turns."""
    counts, seconds = [0, 0], [0.0, 0.0]
    with forerun.load(
        model, mtp=drafter, backend=backend, temp=0, tokens=tokens, context=8192, **FRESH
    ) as llm:
        llm.generate("Explain how a bicycle's gears work.")  # the scheduler learns this machine's costs
        for prompt in prompts:
            replies = [llm.generate(prompt, draft=draft) for draft in ("none", "auto")]
            if replies[0].tokens != replies[1].tokens:
                sys.exit(f"speculation changed the reply to {prompt!r} on {backend}")
            for side, reply in enumerate(replies):
                counts[side] += len(reply.tokens) - 1
                seconds[side] += reply.stats.gen_seconds
    return [count / time for count, time in zip(counts, seconds, strict=True)]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("-o", "--output", type=Path, help="by default, MODEL.dspark.gguf in this folder")
    parser.add_argument("--minutes", type=float, default=23.5)
    parser.add_argument("--tokens", type=int, default=256, help="the most in a measured reply")
    parser.add_argument("--timed", type=int, default=2, metavar="N", help="prompts of each family to time")
    parser.add_argument("--backends", default="cuda,cpu", help="to time on; the first also counts the cycles")
    given, flags = parser.parse_known_args()
    output, families = given.output or Path(f"{Path(given.model).stem}.dspark.gguf"), by_family(given.prompts)
    summary = [f"{output}, for {given.model}:"]

    def note(line):
        summary.append(f"  {line}")
        print(line, flush=True)

    if not output.exists() or Path(f"{output}.checkpoint").exists():
        minutes = train(given.model, output, given.minutes, "--checkpoint-seconds", 180, *flags)
        note(f"trained for {given.minutes:g} minutes; this command's part took {minutes:.1f} in all")
    backends = given.backends.split(",")
    for family, value in acceptance(given.model, output, families, given.tokens, backends[0]).items():
        note(f"{family}: {value:.2f} tokens a cycle on {len(families[family])} prompts")
    timed = [prompt for prompts in families.values() for prompt in prompts[: given.timed]]
    for backend in backends if timed else ():
        plain, drafted = speeds(given.model, output, timed, given.tokens, backend)
        note(f"{backend}: {drafted / plain:.2f} times the plain speed ({drafted:.1f} and {plain:.1f} t/s)")
    print("", *summary, sep="\n")


if __name__ == "__main__":
    main()
