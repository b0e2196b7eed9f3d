"""The trained drafters in tests/data/drafters, and what other programs draft with them.

tools/drafter_fixtures makes them. Each is a folder, a GGUF that llama.cpp converted from it, or both.
"""

import json
from functools import cache

from tests.support.converted import DATA
from tests.support.deepseek import deepseek_folder, deepseek_weights
from tests.support.tiny import fill_vocabulary, tiny_folder

TRAINED = DATA / "drafters"
RECORDS = TRAINED / "records.json"

QWEN3 = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "head_dim": 8,
    "num_hidden_layers": 8,
    "tie_word_embeddings": False,
}

WIDE_WINDOW = {"sliding_window": 128}
"""It covers the replies, since llama.cpp counts a window from each row, and DeepSeek from the block."""


def target_folder(path):
    folder = tiny_folder("qwen3", path, **QWEN3)
    fill_vocabulary(folder)
    return folder


def deepseek4_folder(path, stored="F32"):
    """Its indexer is as wide as the real one, as llama.cpp needs, and keeps every group."""
    weights = deepseek_weights()
    for name, values in weights.items():
        if "indexer" in name and "weights_proj" not in name:
            weights[name] = values.repeat(8, axis=-1 if name.endswith("ape") else 0)
    folder = deepseek_folder(path, stored, weights, index_head_dim=128, index_topk=512, **WIDE_WINDOW)
    fill_vocabulary(folder)
    return folder


TARGETS = {"qwen3": target_folder, "deepseek4": deepseek4_folder}
"""What writes each one's folder. The others are among the converted models."""


@cache
def records():
    """By drafter: its `target`, and `replies`. Each reply has a `prompt`, its `tokens`, and by program the
    `drafts` of its first cycles or how many of each were `accepted`."""
    return json.loads(RECORDS.read_text())


def files_of(name):
    return [path for path in (TRAINED / name, TRAINED / f"{name}.gguf") if path.exists()]
