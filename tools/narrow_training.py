"""What a drafter gains from recorded conversations of one narrow kind, on unseen prompts of that kind.

    python tools/narrow_training.py FOLDER [-m MODEL] [--minutes 4.5]

A shop's support desk answers its customers' letters with --record on. `forerun train --from auto` then goes
on from the model's own drafter. The unseen letters have other products, faults and names than any recorded
one. FOLDER gets the conversations and the new drafter. The lists here are model-written.
"""

import argparse
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import forerun
from forerun.bench import FRESH
from forerun.config.settings import DEFAULT_MODEL
from tools.train_drafter import acceptance, train

PRODUCTS = (
    "kettle", "desk lamp", "blender", "printer", "toaster", "router", "vacuum cleaner", "hair dryer",
    "coffee grinder", "monitor", "dishwasher", "drill", "space heater", "keyboard", "rice cooker",
    "doorbell", "steam iron", "projector", "lawn mower", "webcam", "microwave", "table fan",
    "sewing machine", "radio", "electric razor", "air purifier", "waffle maker", "scanner", "juicer",
    "alarm clock", "humidifier", "record player",
)  # fmt: skip
FAULTS = (
    "will not turn on", "arrived with a cracked case", "makes a loud rattling noise",
    "smells of burning plastic", "switches itself off after a few minutes", "came without its power cable",
    "is the wrong colour", "has a button that sticks", "gets too hot to touch", "shows an error code",
    "was delivered with a part missing", "has a frayed cord", "trips the fuse in my kitchen",
    "stopped working after a week", "is not the model that I ordered", "has a light that keeps blinking",
    "hums even when it is off", "was clearly used before", "has a loose screw inside",
    "works only now and then",
)  # fmt: skip
NAMES = (
    "Maria", "Tom", "Aisha", "Lukas", "Priya", "Sean", "Mei", "Carlos", "Fatima", "George", "Ingrid",
    "Kofi", "Nadia", "Oliver", "Rosa", "Hiro", "Elif", "Bruno", "Tessa", "Yusuf",
)  # fmt: skip
WISHES = (
    "I would like a refund.", "Can you send a replacement?", "What should I do?", "Is this under warranty?",
    "Please tell me how to send it back.", "I need it working by Friday.", "Can it be repaired?", "",
)  # fmt: skip
LETTERS = (
    "Hello, my {product} {fault}. The order number is {order}. {wish} Thanks, {name}",
    "This is {name}. I bought a {product} from you {days} days ago, and it {fault}. {wish}",
    "Order {order}: the {product} {fault}. I am not happy about this. {wish} Regards, {name}",
    "Dear team, the {product} that came {days} days ago {fault}. {wish} From {name}",
    "My name is {name}, and I have a problem with order {order}. The {product} {fault}. {wish}",
)
TASK = "You work at the support desk of an appliance shop. Write a reply to this customer's letter.\n\n"
TOKENS = 256


def letters(count, unseen):
    """Every fourth product, fault and name is kept for the unseen ones."""
    rng = random.Random(unseen)

    def any_of(values):
        return rng.choice([value for index, value in enumerate(values) if (index % 4 == 3) == unseen])

    def letter():
        blanks = {"product": any_of(PRODUCTS), "fault": any_of(FAULTS), "name": any_of(NAMES)}
        blanks |= {
            "wish": rng.choice(WISHES),
            "order": rng.randrange(10000, 99999),
            "days": rng.randrange(2, 60),
        }
        return TASK + " ".join(rng.choice(LETTERS).format(**blanks).split())

    return [letter() for _ in range(count)]


def record(model, folder, count):
    with forerun.load(model, record=folder, tokens=TOKENS, sequences=32, draft="none", **FRESH) as llm:
        llm.generate_many(letters(count, unseen=False))


def measure(model, drafter, count=40):
    return acceptance(model, drafter, {"": letters(count, unseen=True)}, TOKENS)[""]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("-m", "--model", default=DEFAULT_MODEL)
    parser.add_argument("--minutes", type=float, default=4.5)
    parser.add_argument("--conversations", type=int, default=200, help="to record, unless FOLDER has some")
    given, flags = parser.parse_known_args()
    conversations, drafter = given.folder / "conversations", given.folder / "narrow.gguf"
    if not any(conversations.glob("*")):
        record(given.model, conversations, given.conversations)
    minutes = train(
        given.model, drafter, given.minutes, "--from", "auto", "--conversations", conversations, *flags
    )
    before, after = measure(given.model, None), measure(given.model, drafter)
    print(
        f"On unseen prompts: {before:.2f} tokens a cycle before, and {after:.2f} after "
        f"({after / before - 1:+.0%}), from {minutes:.1f} minutes in all."
    )


if __name__ == "__main__":
    main()
