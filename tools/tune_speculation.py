"""Fit the cost scheduler's weights, and try schedulers without running a model.

    python -m tools.tune_speculation record RUN.json [-m MODEL] [--mtp DRAFTER]
    python -m tools.tune_speculation fit RUN.json
    python -m tools.tune_speculation replay RUN.json --ms 1:8.0,4:9.1,8:11.6,16:20,32:39 --draft-ms 1.2

`record` keeps the replies to tools/tuning_prompts.jsonl, greedy and sampled, with the drafter's block at
every token. `fit` prints the weights for the block drafter and blend.py. `replay` runs the real loop on
the recording, with a clock that goes by the step times of `forerun bench rows`. It needs the `test` extra.
"""

import argparse
import json
import math
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from scipy.optimize import minimize

import forerun
from forerun.cli.prompts import read_prompts
from forerun.contracts.drafter import Decoding, Draft, Drafter
from forerun.contracts.policy import DEFAULT_RULES, Policy
from forerun.drafters.dspark import drafter
from forerun.drafters.lookup import LookupDrafter
from forerun.scheduling.odds import log_odds
from tests.support.engines import GREEDY, Clock, ScriptedEngine, answer

PROMPTS = Path(__file__).with_name("tuning_prompts.jsonl")


def record(given):
    entries, replies = read_prompts(PROMPTS), []
    drafter.CHANCE = 0, 0, 1  # a chance is then the drawn token's own probability
    never = {"draft": "dspark", "dspark_confidence": 1, "pauses": False, "verbose": True}
    with forerun.load(given.model, mtp=given.mtp, tokens=256, seed=1, lookup_history=0, **never) as llm:
        prompts = [llm.tokenizer.encode_chat([{"role": "user", "content": each.prompt}]) for each in entries]
        for temperature in (0, 0.7):
            for entry, ids, reply in zip(
                entries, prompts, llm.generate_many(prompts, temp=temperature), strict=True
            ):
                drafts = [cycle.proposal.draft for cycle in reply.cycles for _ in cycle.tokens]
                blocks = [[draft.tokens, draft.confidences, draft.chances] for draft in drafts]
                own = {"family": entry.family, "sampled": temperature > 0, "prompt": len(ids)}
                replies.append(own | {"text": ids + reply.tokens, "blocks": blocks})
    given.run.write_text(json.dumps(replies))


def recorded_draft(reply, length):
    tokens, confidences, own = reply["blocks"][length - reply["prompt"] - 1]
    chances = drafter.chances([*map(log_odds, confidences)], own)
    return Draft(tokens, chances, ["dspark"] * len(tokens), confidences)


def regression(rows):
    """Each row is the features, then the outcome."""
    *features, right = np.array(rows, float).T
    x = np.array([np.ones_like(right), *features]).T
    best = minimize(lambda w: np.mean(np.logaddexp(0, x @ w) - right * (x @ w)), np.zeros(x.shape[1]))
    return f"{tuple(best.x.round(2).tolist())}  # {len(rows)} guesses, log loss {best.fun:.3f}"


def fit(given):
    """The blend's weights depend on the block's, so run it again after changing those."""
    rows, lookup = defaultdict(list), LookupDrafter()
    for reply in json.loads(given.run.read_text()):
        text, start = reply["text"], reply["prompt"]
        sequence = Decoding(text[:start], start, GREEDY, len(text), Policy(), [lookup])
        for length in range(start + 1, len(text)):
            sequence.tokens.append(text[length - 1])
            lookup.observe(sequence)
            hint, draft = lookup.hint(sequence), recorded_draft(reply, length)
            guesses = zip(*reply["blocks"][length - start - 1], draft.chances, text[length:], strict=False)
            for token, confidence, own, chance, actual in guesses:
                rows["CHANCE"].append((log_odds(confidence), log_odds(own), token == actual))
                odds = log_odds(chance), log_odds(hint.chance)
                if hint.token == token:
                    rows["AGREED"].append((*odds, token == actual))
                elif hint.token is not None:
                    rows["DOUBTED"].append((*odds, token == actual))
                    rows["DISSENT"].append((*odds, hint.token == actual))
                if token != actual:
                    break
                hint = hint.after(token)
        lookup.forget(sequence)
    for name, found in rows.items():
        print(f"{name} = {regression(found)}")


class Recorded(Drafter):
    name, pace = "dspark", "block"

    def __init__(self, clock, seconds):
        self.clock, self.seconds, self.reply = clock, seconds, None

    def propose(self, sequences, limits, floor):
        self.clock.now += self.seconds
        return [recorded_draft(self.reply, len(sequence.tokens)) for sequence in sequences]


def speed_ups(replies, policy, seconds, draft_seconds, spread):
    clock, families = Clock(), defaultdict(list)
    recorded = Recorded(clock, draft_seconds)
    engine = ScriptedEngine([], lambda rows: seconds(rows, spread), clock, [recorded, LookupDrafter()])
    for reply in replies:
        recorded.reply, engine.text = reply, reply["text"] + [0] * 32
        length = len(reply["text"]) - reply["prompt"]
        stats = answer(engine, reply["text"][: reply["prompt"]], max_tokens=length, policy=policy).stats
        if stats.cycles:
            families[reply["family"]].append(stats.gen_tps * seconds(1))
    return {family: geometric_mean(found) for family, found in families.items()}


def replay(given):
    counts, times = np.array([pair.split(":") for pair in given.ms.split(",")], float).T
    noise = np.random.default_rng(0)

    def seconds(rows, spread=0.0):
        ms = np.interp(rows, counts, times) * max(1, rows / counts[-1])
        return ms / 1000 * math.exp(noise.normal(-(spread**2) / 2, spread))

    policies = {
        "cost": Policy(),
        **{f"cost, {name}": Policy(drafters=(name,)) for name in ("dspark", "lookup")},
    }
    for confidence in given.thresholds:
        for pauses in ("cpu", "cuda", "metal") if given.pauses else ("cpu",):
            rules = DEFAULT_RULES[pauses]._replace(dspark_confidence=confidence)
            policies[f"{confidence}, {pauses}"] = Policy(
                drafters=("dspark",), scheduler="threshold", rules=rules
            )
    replies = json.loads(given.run.read_text())
    for sampled in (False, True):
        print("sampled" if sampled else "greedy")
        for name, policy in policies.items():
            chosen = [reply for reply in replies if reply["sampled"] == sampled]
            found = speed_ups(chosen, policy, seconds, given.draft_ms / 1000, given.noise)
            each = "  ".join(f"{family} {speed:.2f}" for family, speed in found.items())
            print(f"  {name:14}{geometric_mean(found.values()):.3f}   {each}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["record", "fit", "replay"])
    parser.add_argument("run", type=Path)
    parser.add_argument("-m", "--model")
    parser.add_argument("--mtp")
    parser.add_argument("--ms", default="1:8,8:12,16:21,32:40", help="ROWS:MS pairs")
    parser.add_argument("--draft-ms", type=float, default=1.2)
    parser.add_argument("--noise", type=float, default=0.05, help="the relative spread of a step's time")
    parser.add_argument("--thresholds", type=float, nargs="*", default=[0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7])
    parser.add_argument("--pauses", action="store_true", help="also try the other backends' pauses")
    given = parser.parse_args()
    {"record": record, "fit": fit, "replay": replay}[given.action](given)


if __name__ == "__main__":
    main()
