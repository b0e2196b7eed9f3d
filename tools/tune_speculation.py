"""Fit the cost scheduler's weights, and try schedulers without running a model.

    python -m tools.tune_speculation record RUN.json [-m MODEL] [--mtp DRAFTER]
    python -m tools.tune_speculation fit RUN.json
    python -m tools.tune_speculation replay RUN.json --ms 1:8.0,4:9.1,8:11.6,16:20,32:39 --draft-ms 1.2

`record` keeps the replies to tools/tuning_prompts.jsonl, greedy and sampled, with the drafter's block at
every token. `fit` prints the weights for the block drafter, blend.py and contracts/loop.py. `replay` runs the
host's loop on the recording, with a clock that goes by the step times of `forerun bench rows`. It needs the
`test` extra.
"""

import argparse
import json
import math
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

import forerun
from forerun.backends.reference.loop.trees import find_voters, vote, voters_after
from forerun.cli.prompts import read_prompts
from forerun.contracts.drafter import Decoding, Draft, Drafter
from forerun.contracts.loop import CANDIDATES, END, HEAD, HINT
from forerun.contracts.policy import DEFAULT_RULES, Policy
from forerun.contracts.sampling import SHARPNESS, Sampling
from forerun.drafters.dspark import drafter
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.siblings import with_siblings
from forerun.scheduling.odds import log_odds
from tests.support.engines import GREEDY, Clock, ScriptedEngine, answer

PROMPTS = Path(__file__).with_name("tuning_prompts.jsonl")


def record(given):
    entries, replies, seen = read_prompts(PROMPTS), [], defaultdict(dict)
    drafter.CHANCE = 0, 0, 1  # a chance is then the drawn token's own probability

    def note(chain, sequence, top, logprobs, floor):
        prompt = tuple(sequence.tokens[: sequence.prompt_length])
        lines = [line[:CANDIDATES] for line in top], [line[: 1 + CANDIDATES] for line in logprobs]
        seen[prompt][len(sequence.tokens)] = [chain.tokens, chain.confidences, chain.chances, *lines]
        return chain

    drafter.top_logprobs, drafter.with_siblings = lambda sequence: CANDIDATES, note
    never = {"draft": "dspark", "dspark_confidence": 1, "pauses": False}
    with forerun.load(
        given.model, mtp=given.mtp, tokens=given.tokens, seed=1, lookup_history=0, **never
    ) as llm:
        prompts = [llm.tokenizer.encode_chat([{"role": "user", "content": each.prompt}]) for each in entries]
        for temperature in (0, 0.7):
            for entry, ids, reply in zip(
                entries, prompts, llm.generate_many(prompts, temp=temperature), strict=True
            ):
                found = seen.pop(tuple(ids), {})
                blocks = [found.get(len(ids) + count, [[]] * 5) for count in range(1, len(reply.tokens))]
                own = {"family": entry.family, "temperature": temperature, "seed": 1, "prompt": len(ids)}
                replies.append(own | {"text": ids + reply.tokens, "blocks": blocks})
    given.run.write_text(json.dumps(replies))


def recorded_draft(reply, length):
    tokens, confidences, own, *_ = reply["blocks"][length - reply["prompt"] - 1]
    chances = drafter.chances([*map(log_odds, confidences)], own)
    return Draft(tokens, chances, ["dspark"] * len(tokens), confidences)


def regression(rows):
    """Each row is the features, then the outcome."""
    *features, right = np.array(rows, float).T
    x = np.array([np.ones_like(right), *features]).T
    best = minimize(lambda w: np.mean(np.logaddexp(0, x @ w) - right * (x @ w)), np.zeros(x.shape[1]))
    return f"{tuple(best.x.round(2).tolist())}  # {len(rows)} guesses, log loss {best.fun:.3f}"


def note_votes(reply, rows):
    """The device's lookup, along the true text, and beside the drafter's candidates while it is right."""
    text, texts = reply["text"], np.array([END] * HEAD + reply["text"])
    for length, (chain, _, _, top, logprobs) in enumerate(reply["blocks"], reply["prompt"] + 1):
        voters = find_voters(texts, HEAD, length, 0)
        for depth, actual in enumerate(text[length : length + 10]):
            if not (winner := vote(voters)):
                break
            token, features = winner
            rows["HINT"].append((*features[1:], token == actual))
            if depth < len(chain) and chain[:depth] == text[length : length + depth]:
                chances = dict(
                    zip(top[depth], softmax(SHARPNESS * np.array(logprobs[depth][1:])), strict=True)
                )
                rows["BLEND"].append(
                    (log_odds(chances.get(token, 0)), np.dot(HINT, features), token == actual)
                )
            voters = voters_after(voters, actual)


def fit(given):
    """The blends' weights depend on the block's and on `HINT`, so run it again after changing those."""
    rows, lookup = defaultdict(list), LookupDrafter()
    for reply in json.loads(given.run.read_text()):
        text, start = reply["text"], reply["prompt"]
        sequence = Decoding(text[:start], start, GREEDY, len(text), Policy(), [lookup])
        for length in range(start + 1, len(text)):
            sequence.tokens.append(text[length - 1])
            lookup.observe(sequence)
            hint, draft = lookup.hint(sequence), recorded_draft(reply, length)
            guesses = zip(
                *reply["blocks"][length - start - 1][:3], draft.chances, text[length:], strict=False
            )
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
        if not reply["temperature"]:
            note_votes(reply, rows)
    for name, found in rows.items():
        print(f"{name} = {regression(found)}")


class Recorded(Drafter):
    name, pace = "dspark", "block"

    def __init__(self, clock, seconds):
        self.clock, self.seconds, self.reply = clock, seconds, None

    def propose(self, sequences, limits, floor):
        self.clock.now += self.seconds
        [sequence] = sequences
        *_, top, logprobs = self.reply["blocks"][len(sequence.tokens) - self.reply["prompt"] - 1]
        return [
            with_siblings(recorded_draft(self.reply, len(sequence.tokens)), sequence, top, logprobs, floor)
        ]


def speed_ups(replies, policy, seconds, draft_seconds, spread):
    clock, families = Clock(), defaultdict(list)
    recorded = Recorded(clock, draft_seconds)
    engine = ScriptedEngine([], lambda rows: seconds(rows, spread), clock, [recorded, LookupDrafter()])
    for reply in replies:
        recorded.reply, engine.text = reply, reply["text"] + [0] * 32
        length = len(reply["text"]) - reply["prompt"]
        sampling = Sampling(temperature=reply["temperature"], seed=reply["seed"])
        stats = answer(engine, reply["text"][: reply["prompt"]], sampling, length, policy=policy).stats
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
        "cost, chains": Policy(tree_nodes=0),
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
            chosen = [reply for reply in replies if bool(reply["temperature"]) == sampled]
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
    parser.add_argument("--tokens", type=int, default=256, help="of a recorded reply")
    parser.add_argument("--ms", default="1:8,8:12,16:21,32:40", help="ROWS:MS pairs")
    parser.add_argument("--draft-ms", type=float, default=1.2)
    parser.add_argument("--noise", type=float, default=0.05, help="the relative spread of a step's time")
    parser.add_argument("--thresholds", type=float, nargs="*", default=[0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7])
    parser.add_argument("--pauses", action="store_true", help="also try the other backends' pauses")
    given = parser.parse_args()
    {"record": record, "fit": fit, "replay": replay}[given.action](given)


if __name__ == "__main__":
    main()
