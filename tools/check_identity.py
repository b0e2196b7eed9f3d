"""Checks on a real model that drafts, batching and cache hits change no token and no log-probability.

    python tools/check_identity.py MODEL [--tokens 48]

Each prompt is first answered alone, with no drafts, by a model whose cache does not hold it. The last prompt
is longer than Gemma 3's smallest window. Exits with 1 if a reply differs, or if a feature never took effect.
"""

import argparse
import sys
from typing import Any

import forerun
from forerun.bench import FRESH

TABLE = "\n".join(f"row {n}: the value is {n * 37 % 101}" for n in range(64))
PROMPTS = [
    "Why is the sky blue?",
    "Add a docstring, and repeat all of it:\n\ndef mean(values):\n    return sum(values) / len(values)\n" * 3,
    f"Copy this table, from its first row on.\n\n{TABLE}\n\nrow 0: the value is 0\nrow 1:",
]
SAMPLINGS: list[dict[str, Any]] = [{"temperature": 0}, {"temperature": 0.8, "seed": 7}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=48)
    options = parser.parse_args()
    settings = FRESH | {"context": 2048, "sequences": 4, "max_tokens": options.tokens, "logprobs": 0}
    problems = []
    for sampling in SAMPLINGS:
        with forerun.load(options.model, **settings, **sampling) as llm:
            expected = [llm.generate(prompt, speculate=False) for prompt in PROMPTS]
            runs = {"cache hits": [llm.generate(prompt, speculate=False) for prompt in PROMPTS]}
            runs["drafts"] = [llm.generate(prompt) for prompt in PROMPTS]
        with forerun.load(options.model, **settings, **sampling) as llm:
            runs["batching"] = llm.generate_many(PROMPTS)
        for name, replies in runs.items():
            same = [
                (a.tokens, a.logprobs) == (b.tokens, b.logprobs)
                for a, b in zip(replies, expected, strict=True)
            ]
            cached = sum(reply.stats.cached_tokens for reply in replies)
            proposed = sum(reply.stats.proposed for reply in replies)
            accepted = sum(reply.stats.accepted_by.total() for reply in replies)
            print(
                f"{sampling}, {name}: {sum(same)} of {len(same)} the same; "
                f"{cached} tokens cached, {accepted} of {proposed} drafts accepted",
                flush=True,
            )
            if not all(same):
                problems.append(f"{name} changed a reply")
            if not {"cache hits": cached, "drafts": proposed}.get(name, True):
                problems.append(f"there were no {name}")
    sys.exit("; ".join(problems) or None)


if __name__ == "__main__":
    main()
