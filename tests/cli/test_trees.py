"""How trees are asked for and shown."""

from types import SimpleNamespace

from forerun.cli import replies
from forerun.contracts.drafter import Draft
from forerun.contracts.scheduler import Proposal
from forerun.engine import Cycle


def test_a_side_branch_stands_in_brackets(monkeypatch):
    monkeypatch.setattr(replies, "_spelled", lambda _, token: chr(token))
    sources = ["dspark", "dspark", "lookup", "lookup", "dspark"]
    draft = Draft(b"abcde", [0.6, 0.5, 0.3, 0.9, 0.1], sources, (), [-1, 0, -1, 2, 1])
    line = replies._cycle_line(SimpleNamespace(), Cycle(Proposal(draft, 4), 2, b"cdx"))
    assert line == "[lookup +c 0.30 +d 0.90] dspark -a 0.60 -b 0.50 ?e 0.10 (2 of 4 accepted) then x"
