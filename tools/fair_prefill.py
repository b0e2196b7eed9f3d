"""How long a short request takes while a long prompt is being read, and what sharing costs that prompt.

    python tools/fair_prefill.py [MODEL] [--tokens 3000]

The long prompt is read alone, and then a second one of the same length with a greeting sent at intervals.
"""

import argparse
import random
import time

import forerun

GREETINGS = ("Hi", "Hello", "Hey")
FIRST, INTERVAL = 0.1, 0.2
"""When the first greeting is sent, and the pause after each reply, as shares of the long prompt's time."""


def timed(llm: forerun.LLM, prompt: str | list[int], **options: int) -> tuple[float, forerun.Completion]:
    start = time.perf_counter()
    reply = llm.generate(prompt, **options)
    return time.perf_counter() - start, reply


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?")
    parser.add_argument("--tokens", type=int, default=3000)
    options = parser.parse_args()
    with forerun.load(options.model, context=options.tokens + 1024, temperature=0, lookup_history=0) as llm:
        rolls = random.Random(0)
        first, second = (rolls.choices(range(llm.tokenizer.size), k=options.tokens) for _ in range(2))
        llm.generate("Good morning")  # the first reply touches new memory
        alone, _ = timed(llm, first, max_tokens=1)
        print(f"{options.tokens} tokens alone: {alone:.2f} s, {options.tokens / alone:.0f} tokens a second")

        start, long = time.perf_counter(), llm.stream(second, max_tokens=1)
        beside = {}
        for number, greeting in enumerate(GREETINGS):
            time.sleep(alone * (INTERVAL if number else FIRST))
            beside[greeting], _ = timed(llm, greeting)
        long.result()
        print(f"{options.tokens} tokens beside them: {time.perf_counter() - start:.2f} s")
        for greeting, seconds in beside.items():
            own, reply = timed(llm, greeting)
            print(
                f"{greeting}: {len(reply.tokens)} tokens in {seconds:.2f} s ({own:.2f} s alone), "
                f"{seconds / alone:.3f} of the long prompt's time"
            )


if __name__ == "__main__":
    main()
