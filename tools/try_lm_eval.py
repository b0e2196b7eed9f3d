"""Score a small multiple-choice task with lm-eval twice: through the server, and with transformers.

    pip install 'lm-eval[api]' accelerate
    python -m tools.try_lm_eval [MODEL]

MODEL is a repository or a folder of safetensors. The questions are model-written, and measure only whether
the two agree. Exits with 1 if they choose differently, or if a log-likelihood differs by more than 0.1.
"""

import json
import sys
import tempfile
from pathlib import Path

import lm_eval

from tests.support.serving import Served

TOLERANCE = 0.1
QUESTIONS = [  # the first choice is the right one
    ("What is the capital of France?", "Paris", "Madrid", "Rome", "Oslo"),
    ("Which animal barks?", "a dog", "a cat", "a goldfish", "a sparrow"),
    ("What is 7 times 8?", "56", "54", "64", "48"),
    ("Which gas do plants take in to make sugar?", "carbon dioxide", "helium", "neon", "hydrogen"),
    ("What melts to give water?", "ice", "sand", "iron", "wax"),
    ("Which keyword defines a function in Python?", "def", "func", "fn", "sub"),
    ("Which planet is nearest to the Sun?", "Mercury", "Venus", "Mars", "Saturn"),
    ("What is the opposite of scarce?", "plentiful", "rare", "frightened", "thin"),
    ("How many sides has a hexagon?", "six", "five", "seven", "eight"),
    ("Which word is French for summer?", "été", "hiver", "forêt", "château"),
    (
        "Why do we see lightning before we hear thunder?",
        "Light is faster than sound.",
        "Thunder starts later.",
    ),
    ("Which month follows September?", "October", "August", "November", "June"),
]


def task(folder):
    file = Path(folder, "questions.jsonl")
    rows = (
        {"question": question, "choices": sorted(choices), "label": sorted(choices).index(choices[0])}
        for question, *choices in QUESTIONS
    )
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(file)}, "cache_dir": folder},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }


def score(folder, backend, **arguments):
    """The accuracy, and by question each choice's log-likelihood and whether it is the greedy one."""
    done = lm_eval.simple_evaluate(
        backend, arguments, [task(folder)], batch_size=4, device="cpu", bootstrap_iters=0
    )
    samples = sorted(done["samples"]["questions"], key=lambda sample: sample["doc_id"])
    return done["results"]["questions"]["acc,none"], [sample["filtered_resps"] for sample in samples]


def main():
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    with tempfile.TemporaryDirectory() as folder:
        with Served("-m", model, "--quant", "none", "-c", 2048) as served:
            url = f"{served.url}/v1/completions"
            accuracy, ours = score(folder, "local-completions", model=model, base_url=url, max_retries=1)
        expected, theirs = score(folder, "hf", pretrained=model, dtype="float32")
    pairs = [pair for both in zip(ours, theirs, strict=True) for pair in zip(*both, strict=True)]
    worst = max(abs(a[0] - b[0]) for a, b in pairs)
    same = [each.index(max(each)) for each in ours] == [each.index(max(each)) for each in theirs]
    greedy = all(a[1] == b[1] for a, b in pairs)
    print(f"accuracy {accuracy:.3f} through the server, {expected:.3f} with transformers")
    print(f"the same choices: {same}; the same greedy flags: {greedy}")
    print(f"the largest of {len(pairs)} differences: {worst:.4f}")
    sys.exit(not (same and greedy and worst <= TOLERANCE))


if __name__ == "__main__":
    main()
