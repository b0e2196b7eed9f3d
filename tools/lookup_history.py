"""What lookup gains from earlier replies, in tokens a cycle.

    python tools/lookup_history.py [MODEL] [--tokens 160]

The model answers pairs of similar requests, each in a conversation of its own. Its replies are then replayed
through the engine with and without a history, against a fixed table of step times, so the figures repeat.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import forerun
from forerun.drafters.lookup import LookupDrafter
from forerun.engine.statistics import Stats
from tests.support.engines import Clock, ScriptedEngine, answer

PAIRS = (
    ("Write a Python class for a stack of numbers.", "Write a Python class for a queue of numbers."),
    ("Write a Flask route that lists users as JSON.", "Write a Flask route that lists orders as JSON."),
    ("Write an email asking to move Monday's meeting.", "Write an email asking to move Friday's interview."),
    ("Solve 3x + 5 = 20 step by step.", "Solve 4x + 7 = 31 step by step."),
    ("How do I make a cup of green tea?", "How do I make a pot of black tea?"),
    ("Write SQL that creates a table of books.", "Write SQL that creates a table of films."),
)


def step_seconds(rows: int) -> float:
    """As on a processor with VNNI."""
    return 0.01 * (1 + 0.07 * (rows - 1))


def replay(texts: list[tuple[list[int], list[int]]], history: int) -> list[Stats]:
    engine = ScriptedEngine([], step_seconds, Clock(), [LookupDrafter(history)])
    replies = []
    for prompt, reply in texts:
        engine.text = prompt + reply
        replies.append(answer(engine, prompt, max_tokens=len(reply)).stats)
    return replies


def tokens_a_cycle(replies: list[Stats]) -> float:
    return sum(each.cycle_tokens for each in replies) / sum(each.cycles for each in replies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?")
    parser.add_argument("--tokens", type=int, default=160)
    options = parser.parse_args()
    requests = [pair[turn] for turn in (0, 1) for pair in PAIRS]
    with forerun.load(options.model, context=4096, temperature=0, max_tokens=options.tokens) as llm:
        prompts = [llm.tokenizer.encode_chat([{"role": "user", "content": each}]) for each in requests]
        texts = [(ids, reply.tokens) for ids, reply in zip(prompts, llm.generate_many(prompts), strict=True)]
    without, with_history = replay(texts, 0), replay(texts, 1 << 16)
    count = len(PAIRS)
    rows = {requests[at]: slice(at, at + 1) for at in range(count, 2 * count)}
    rows |= {"All that resemble an earlier one": slice(count, None), "All that do not": slice(count)}
    for label, part in rows.items():
        print(f"{tokens_a_cycle(without[part]):.2f} -> {tokens_a_cycle(with_history[part]):.2f}  {label}")


if __name__ == "__main__":
    main()
