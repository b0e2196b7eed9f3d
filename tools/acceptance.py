"""How much of a DSpark drafter's whole blocks is accepted, and how true its confidences are.

    python tools/acceptance.py PROMPTS.jsonl [-m MODEL] [--mtp DRAFTER] [--temp 0.7] [--after BOOK.txt]

Prints tokens a cycle for each "family" of prompts, and the expected calibration error over ten bins.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

import forerun
from forerun.bench import FRESH
from forerun.cli.prompts import read_prompts

ALONE = {"draft": "dspark", "dspark_confidence": 0, "pauses": False, "verbose": True}


def by_family(path, every=1):
    families = defaultdict(list)
    for entry in read_prompts(path)[::every]:
        if not isinstance(entry.prompt, str):
            sys.exit(f"{entry.place}: the prompt must be text")
        families[entry.family].append(entry.prompt)
    return families


def cycles_of(llm, prompts, earlier=()):
    replies = llm.generate_many([*earlier, {"role": "user", "content": each}] for each in prompts)
    return [cycle for reply in replies for cycle in reply.cycles]


def tokens_a_cycle(cycles):
    return sum(len(cycle.tokens) for cycle in cycles) / len(cycles)


def calibration_error(cycles):
    """Over the guesses that were judged: the accepted ones, and the first that was not."""
    judged = [
        (confidence, k < cycle.accepted)
        for cycle in cycles
        for k, confidence in enumerate(cycle.proposal.draft.confidences[: cycle.proposal.length])
        if k < len(cycle.tokens)
    ]
    if not judged:
        return float("nan")
    confidences, right = np.array(judged).T
    return np.abs(np.bincount((10 * confidences).astype(int).clip(max=9), confidences - right)).sum() / len(
        right
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompts", type=Path)
    parser.add_argument("-m", "--model")
    parser.add_argument("--mtp")
    parser.add_argument("--temp", type=float, default=0.0)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--every", type=int, default=1, help="take every Nth prompt")
    parser.add_argument(
        "--after", type=Path, help="a text whose start is an earlier turn of each conversation"
    )
    parser.add_argument("--depth", type=int, default=4096, help="tokens of that text")
    given = parser.parse_args()

    families = by_family(given.prompts, given.every)
    with forerun.load(
        given.model, mtp=given.mtp, temp=given.temp, tokens=given.tokens, seed=0, **ALONE, **FRESH
    ) as llm:
        earlier = []
        if given.after:
            text = llm.tokenizer.decode(llm.tokenizer.encode(given.after.read_text("utf-8"))[: given.depth])
            earlier = [{"role": "user", "content": text}, {"role": "assistant", "content": "I have read it."}]
        everything = []
        for family, prompts in families.items():
            cycles = cycles_of(llm, prompts, earlier)
            everything += cycles
            print(
                f"{family}: {len(prompts)} prompts, {tokens_a_cycle(cycles):.2f} tokens a cycle, "
                f"calibration error {calibration_error(cycles):.3f}",
                flush=True,
            )
        print(f"all: calibration error {calibration_error(everything):.3f}")


if __name__ == "__main__":
    main()
