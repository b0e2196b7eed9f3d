"""Files that the first release wrote for `MODEL`.

tests/config opens its settings file, tests/agent its conversation, and tests/util checks a page's framing.
"""

import itertools
import json
import shutil

import pytest
import torch

import forerun
from forerun.models.source import Source
from forerun.train.learner import Learner
from forerun.train.process_group import ProcessGroup
from forerun.train.run import Job, Run
from tests.released.interface import MODEL, RELEASED


def test_a_drafter_guesses_what_it_did():
    then = json.loads((RELEASED / "drafter-guesses.json").read_text())
    with forerun.load(MODEL, backend="reference", draft_model=RELEASED / "drafter.gguf") as llm:
        reply = llm.generate(then["prompt"], **then["options"])
    assert [list(cycle.proposal.tokens) for cycle in reply.cycles] == then["proposals"]
    assert list(reply.tokens) == then["tokens"]


def test_training_goes_on_from_a_checkpoint(tmp_path, monkeypatch):
    folder = shutil.copytree(RELEASED / "drafter.gguf.checkpoint", tmp_path / "d.gguf.checkpoint")
    stored = torch.load(folder / "weights.pt", weights_only=True)["content"]["learner"]
    restore, restored = Learner.restore, []

    def compare(learner, state):
        restore(learner, state)
        now = learner.state()
        torch.testing.assert_close(now["network"], stored["network"], rtol=0, atol=0)
        for name, optimizer in stored["optimizers"].items():
            torch.testing.assert_close(now["optimizers"][name]["state"], optimizer["state"], rtol=0, atol=0)
        restored.append(now["steps"])

    monkeypatch.setattr(Learner, "restore", compare)
    source, job = Source(str(MODEL), "none"), Job(tmp_path / "d.gguf", minutes=1.1, layers=1)
    clock = itertools.count().__next__
    run = Run(job, source.checkpoint, source.tokenizer, ProcessGroup(torch.device("cpu")), print, clock)
    conversations, _ = run.saved.read_conversations()
    assert (len(conversations), sum(len(each.tokens) for each in conversations)) == (18, 2227)
    assert run.train().steps > 41
    assert restored == [41]


def test_a_page_of_keys_and_values_changes_no_reply(tmp_path):
    """It is of these tokens, but of another copy of the model's file, so it may be computed again."""
    prompt, options = list(range(10, 80)), {"temperature": 0, "max_tokens": 8, "logprobs": 1}
    folder = shutil.copytree(RELEASED / "pages", tmp_path / "pages")
    with forerun.load(MODEL, backend="reference") as llm:
        expected = llm.generate(prompt, **options)
    for _ in range(2):
        with forerun.load(MODEL, backend="reference", kv_disk_dir=folder) as llm:
            reply = llm.generate(prompt, **options)
        assert reply.tokens == expected.tokens
        assert reply.logprobs[0].logprob == pytest.approx(expected.logprobs[0].logprob, abs=1e-4)
    assert reply.stats.cached_tokens == 64
