"""Try the agent on ten small edits, each judged by running the result.

    python -m tools.agent_trial MODEL [--practice] [--show]

Greedy, without thinking, one attempt each. Changes to files are allowed; commands are declined.
The tasks are model-written. --practice runs other tasks: use only those when changing the agent's prompts.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from forerun.agent.history import Conversation
from forerun.agent.loop import Agent
from forerun.contracts.errors import ForerunError
from tests.support.chats import chat_model

# The files, the task, and Python that passes only if it was done.
TASKS = [
    (
        {"calc.py": "def add(a, b):\n    return a - b\n"},
        "The function add in calc.py subtracts. Fix it.",
        "from calc import add; assert add(2, 3) == 5",
    ),
    (
        {"config.py": 'HOST = "localhost"\nPORT = 8080\nDEBUG = True\n'},
        "In config.py, change the port to 9090.",
        "from config import *; assert (HOST, PORT, DEBUG) == ('localhost', 9090, True)",
    ),
    (
        {"README.md": "# Notes\n\nYou will recieve a message.\n"},
        "Fix the spelling mistake in README.md.",
        "assert open('README.md').read().strip() == '# Notes\\n\\nYou will receive a message.'",
    ),
    (
        {},
        "Create hello.py, which prints Hello, world!",
        "import io, sys; sys.stdout = io.StringIO(); import hello; "
        "assert sys.stdout.getvalue() == 'Hello, world!\\n'",
    ),
    (
        {"shapes.py": "def area(width, height):\n    return width * height\n"},
        "Add a function perimeter(width, height) to shapes.py.",
        "from shapes import *; assert (area(2, 3), perimeter(2, 3)) == (6, 10)",
    ),
    (
        {"greet.py": 'def hi(name):\n    return "Hi " + name\n\n\nMESSAGE = hi("Ann")\n'},
        "In greet.py, rename the function hi to greet, also where it is used.",
        "from greet import *; assert (greet('Bo'), MESSAGE, 'hi' in dir()) == ('Hi Bo', 'Hi Ann', False)",
    ),
    (
        {"circle.py": "def area(radius):\n    return math.pi * radius**2\n"},
        "circle.py fails with: NameError: name 'math' is not defined. Fix it.",
        "from circle import area; assert round(area(1), 2) == 3.14",
    ),
    (
        {"stats.py": "def mean(values):\n    return sum(values) / len(values)\n"},
        "Make mean in stats.py return 0 for an empty list.",
        "from stats import mean; assert (mean([]), mean([1, 3])) == (0, 2)",
    ),
    (
        {"package.json": '{\n  "name": "demo",\n  "version": "1.2.0"\n}\n'},
        "Set the version in package.json to 1.3.0.",
        "import json; assert json.load(open('package.json')) == {'name': 'demo', 'version': '1.3.0'}",
    ),
    (
        {"app.py": "from limits import MAX_USERS\n", "limits.py": "MAX_USERS = 10\nMAX_FILES = 3\n"},
        "Find where MAX_USERS is defined, and raise it to 50.",
        "import app, limits; assert (app.MAX_USERS, limits.MAX_USERS, limits.MAX_FILES) == (50, 50, 3)",
    ),
]

PRACTICE = [
    (
        {"numbers_.py": "def is_even(n):\n    return n % 2 == 1\n"},
        "is_even in numbers_.py gives the wrong answer. Correct it.",
        "from numbers_ import *; assert is_even(2) and not is_even(3)",
    ),
    (
        {"app.ini": "[ui]\ntheme = light\nsize = 12\n"},
        "Switch the theme in app.ini to dark.",
        "assert open('app.ini').read().split() == '[ui] theme = dark size = 12'.split()",
    ),
    (
        {"words.py": "def shout(text):\n    return text.upper()\n"},
        "words.py needs a second function, whisper(text), that returns the text in lower case.",
        "from words import *; assert (shout('a'), whisper('A')) == ('A', 'a')",
    ),
    (
        {},
        "Make a file todo.txt with the line: buy milk",
        "assert open('todo.txt').read().strip() == 'buy milk'",
    ),
    (
        {"retry.py": "def attempts():\n    return 3\n\n\ndef delay():\n    return 1.5\n"},
        "The delay in retry.py should be 4 seconds.",
        "from retry import *; assert (attempts(), delay()) == (3, 4)",
    ),
    (
        {"main.py": "from texts import BANNER\n", "texts.py": 'BANNER = "Welcome"\nFOOTER = "Bye"\n'},
        "The banner should say Hello there.",
        "from texts import *; assert (BANNER.rstrip('.'), FOOTER) == ('Hello there', 'Bye')",
    ),
    (
        {"cart.py": "def total(prices):\n    print('debug', prices)\n    return sum(prices)\n"},
        "Remove the debugging line from cart.py.",
        "from cart import *; assert total([1, 2]) == 3 and 'debug' not in open('cart.py').read()",
    ),
    (
        {"bank.py": "def withdraw(balance, amount):\n    return balance - amount\n"},
        "withdraw in bank.py must raise ValueError when the amount is more than the balance.",
        "import bank, unittest; assert bank.withdraw(5, 2) == 3; "
        "unittest.TestCase().assertRaises(ValueError, bank.withdraw, 1, 2)",
    ),
]


class Silent:
    def say(self, text, thinking):
        pass

    def replied(self, completion):
        pass

    def note(self, line):
        pass

    def permit(self, preview, question):
        return question.startswith("Write")


def attempt(model, root, files, task, test, show):
    root.mkdir()
    for name, text in files.items():
        (root / name).write_text(text)
    conversation, ending = Conversation(root), "done"
    try:
        Agent(model, conversation, Silent(), max_steps=6).work(task)
    except ForerunError as error:
        ending = str(error)
    command = [sys.executable, "-B", "-c", test]
    passed = not subprocess.run(
        command, cwd=root, stdin=subprocess.DEVNULL, capture_output=True, timeout=20
    ).returncode
    calls = [call.name for turn in conversation.turns for call in turn.calls]
    print(f"{'pass' if passed else 'FAIL'} {task} [{', '.join(calls)}; {ending}]", flush=True)
    for turn in conversation.turns[3:] if show else ():
        print(f"       {turn.role}: {turn.text!r}", *(f"{call.name} {call.arguments}" for call in turn.calls))
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--practice", action="store_true")
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="run these tasks, counted from 1")
    parser.add_argument("--show", action="store_true", help="print the conversations")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    tasks = PRACTICE if arguments.practice else TASKS
    tasks = [tasks[number - 1] for number in arguments.only] if arguments.only else tasks
    settings = {
        "context": 4096,
        "temperature": 0,
        "max_tokens": 200,
        "think": False,
        "threads": arguments.threads,
    }
    with tempfile.TemporaryDirectory() as scratch, chat_model(arguments.model, **settings) as model:
        os.environ["XDG_STATE_HOME"] = scratch  # where the conversations go
        score = sum(
            attempt(model, Path(scratch, str(n)), *task, arguments.show) for n, task in enumerate(tasks)
        )
    print(f"{score} of {len(tasks)}")


if __name__ == "__main__":
    main()
