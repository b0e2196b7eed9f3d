"""Regenerate tests/data/drafters: tiny trained drafters, and what other programs draft with them.

    python -m tools.drafter_fixtures PATH/TO/llama.cpp PATH/TO/ITS/bin [NAME ...]

It needs the `test` extra, and the packages `dflash` and `speculators`. Forerun itself takes no part.
"""

import argparse
import json
import os
import shutil
import tempfile
from itertools import count, islice, takewhile
from operator import eq
from pathlib import Path
from typing import NamedTuple

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch

from tests.support.engines import random_tokens
from tests.support.families import family_folder
from tests.support.logits import auto_class
from tests.support.trained import RECORDS, TARGETS, TRAINED
from tools.drafter_fixtures import makers, peer

PROMPT, REPLY, ENDS = 9, 56, {0, 2}
SELECTOR = {"conv_group_size": 4, "selector_rank": 16, "selector_top_k": 5}


class Case(NamedTuple):
    maker: type
    options: dict
    spec_type: str | None = None
    """llama.cpp's name for it, if its converter takes it."""
    target: str = "qwen3"
    peer_runs: bool = True
    """Whether llama.cpp can run the target."""


def eagle3(layout, family, taps, spec_type=None, **flags):
    return Case(makers.Eagle3, {"layout": layout, "family": family, "taps": taps, **flags}, spec_type)


CASES = {
    "dflash-zlab": Case(makers.ZLab, {"second": False}, "draft-dflash"),
    "dflash2-zlab": Case(makers.ZLab, {"second": True}, "draft-dflash"),
    "dflash-speculators": Case(makers.SpeculatorsBlock, {"kind": "dflash"}),
    "dflash2-speculators": Case(makers.SpeculatorsBlock, {"kind": "dflash2", **SELECTOR}),
    "dspark-speculators": Case(
        makers.SpeculatorsBlock,
        {"kind": "dspark", "markov_rank": 8, "sliding_window_non_causal": True},
        "draft-dspark",
    ),
    "eagle3-specforge": eagle3("SpecForge", "llama", [1, 3, 4], "draft-eagle3"),
    "eagle3-speculators": eagle3(
        "speculators", "llama", [0, 2, 6], "draft-eagle3", norm_before_residual=True, norm_before_fc=True
    ),
    "eagle31-speculators": eagle3("speculators", "qwen3", [-1, 3, 5], fc_norm=True, norm_output=True),
    "eagle3-deepspec": eagle3("DeepSpec", "qwen3", [0, 1, 3, 5, 6]),
    "assistant-e": Case(makers.Assistant, {"kind": "gemma4_assistant"}, "draft-mtp", "gemma4-e", False),
    "assistant-unified": Case(
        makers.Assistant, {"kind": "gemma4_unified_assistant"}, "draft-mtp", "gemma4-unified"
    ),
    "dspark-deepseek4": Case(makers.DeepSeek4, {}, "draft-dspark", "deepseek4"),
}


def load_target(name, path):
    from transformers import AutoConfig

    folder = TARGETS[name](path) if name in TARGETS else family_folder(name, path)
    model = auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=torch.float32)
    return folder, model.requires_grad_(False)


def replies_of(target, name):
    """Greedy ones that never end, and in which no two tokens nearly tie."""
    for seed in count():
        tokens = torch.tensor(random_tokens(PROMPT, seed))
        for _ in range(REPLY):
            best = target(tokens[None], use_cache=False).logits[0, -1].topk(2)
            if int(best.indices[0]) in ENDS or best.values[0] - best.values[1] < 0.005:
                break
            tokens = torch.cat([tokens, best.indices[:1]])
        else:
            shared = {"return_shared_kv_states": True} if name.startswith("gemma4") else {}
            yield makers.Text(
                tokens, PROMPT, target(tokens[None], use_cache=False, output_hidden_states=True, **shared)
            )


def cycles(maker, text):
    """The drafts of each cycle that lies well before the reply's end, and how many of each are accepted."""
    anchor, drafts, accepted = PROMPT, [], []
    while anchor + makers.CHAIN + 2 < len(text.tokens):
        drafts.append(maker.draft(text, anchor))
        right = torch.tensor(drafts[-1]) == text.tokens[anchor + 1 :][: len(drafts[-1])]
        accepted.append(int(right.cumprod(0).sum()))
        anchor += accepted[-1] + 1
    return drafts, accepted


def make(name, case, checkout, binaries, scratch):
    torch.manual_seed(0)
    folder, target = load_target(case.target, scratch / "target")
    texts = [*islice(replies_of(target, case.target), 2)]
    maker, saved = case.maker(target, texts, **case.options), scratch / "drafter"
    maker.train(texts)
    maker.save(saved)
    replies = [
        {
            "prompt": text.tokens[:PROMPT].tolist(),
            "tokens": text.tokens[PROMPT:].tolist(),
            "drafts": {},
            "accepted": {},
        }
        for text in texts
    ]
    if maker.draft:
        shutil.rmtree(TRAINED / name, ignore_errors=True)
        shutil.copytree(saved, TRAINED / name)
        for reply, text in zip(replies, texts, strict=True):
            with torch.no_grad():
                reply["drafts"]["maker"], reply["accepted"]["maker"] = cycles(maker, text)
    if case.spec_type:
        for file in folder.glob("tokenizer*"):
            shutil.copy(file, saved)
        flags = "--target-model-dir", folder, *["--dspark"] * (case.target == "deepseek4")
        peer.convert(checkout, saved, TRAINED / f"{name}.gguf", "bf16", *flags)
    if case.spec_type and case.peer_runs:
        # llama.cpp rounds activations to its weights' type, so it runs the same values as F32.
        if case.target == "deepseek4":  # its converter takes only FP4 experts
            folder = TARGETS[case.target](scratch / "packed", "FP4")
        drafter, model = (
            peer.widen(
                binaries, peer.convert(checkout, source, scratch / f"{source.name}.gguf", "bf16", *own)
            )
            for source, own in ((saved, flags), (folder, ()))
        )
        longest = maker.drafts if case.spec_type.startswith("draft-d") else makers.CHAIN
        for reply, run in zip(
            replies, peer.speculate(binaries, model, drafter, case.spec_type, longest, replies), strict=True
        ):
            _add_peers_run(reply, *run)
    return {"target": case.target, "replies": replies}


def _add_peers_run(reply, tokens, accepted, drafts):
    """The cycles that lie well before the end of what llama.cpp's reply shares with transformers'."""
    shared = sum(takewhile(bool, map(eq, tokens, reply["tokens"])))
    kept = sum(sum(accepted[:n]) + n + makers.CHAIN + 2 < shared for n in range(len(accepted)))
    reply["accepted"]["llama.cpp"] = accepted[:kept]
    if any(drafts):
        reply["drafts"]["llama.cpp"] = drafts[:kept]


def main():
    parser = argparse.ArgumentParser(description="Regenerate tests/data/drafters.")
    parser.add_argument("checkout", type=Path, help="a llama.cpp source tree")
    parser.add_argument("binaries", type=Path, help="the folder of its llama-server")
    parser.add_argument("names", nargs="*", help="only these drafters")
    arguments = parser.parse_args()
    TRAINED.mkdir(exist_ok=True)
    for name in arguments.names or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            record = make(name, CASES[name], arguments.checkout, arguments.binaries, Path(scratch))
        records = (json.loads(RECORDS.read_text()) if RECORDS.exists() else {}) | {name: record}
        lines = (f"{json.dumps(key)}: {json.dumps(records[key], separators=',:')}" for key in sorted(records))
        RECORDS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        print(name, [reply["accepted"] for reply in record["replies"]], flush=True)


if __name__ == "__main__":
    main()
