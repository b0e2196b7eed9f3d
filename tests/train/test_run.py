import itertools
import re
import shutil
import sys

import numpy as np
import pytest
import torch

import forerun
from forerun.contracts.errors import ModelError, SettingsError
from forerun.drafters.dspark.source import BlockSource
from forerun.drafters.dspark.trained import store_trained
from forerun.models.source import Source
from forerun.train import corpus, finishing, recorded, verdict
from forerun.train.acceptance import replay
from forerun.train.process_group import ProcessGroup
from forerun.train.run import FEWEST_SCRIPTS, Job, Run
from forerun.train.saved import CONVERSATIONS, WEIGHTS
from forerun.train.scripts import Material
from forerun.train.student import Student
from forerun.train.teacher import Teacher
from forerun.weights.drafter_search import find_drafter
from forerun.weights.source import open_checkpoint
from tests.support.converted import converted_path
from tests.support.tiny import tiny_folder
from tests.support.training import read_drafter

GROUP = ProcessGroup(torch.device("cpu"))
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "max_position_embeddings": 256}


@pytest.fixture(scope="module", autouse=True)
def fewest_scripts():
    """Their number follows a timing of the machine, and with it all that is then written."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("forerun.train.run.MOST_SCRIPTS", FEWEST_SCRIPTS)
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return Source(str(tiny_folder("qwen2", folder, **SMALL)), "none")


def make_run(source, output, report=lambda line: None, minutes=3, **options):
    """Its clock advances a second at each look, which is about once a step."""
    job = Job(output, minutes, **{"layers": 1, **options})
    return Run(job, source.checkpoint, source.tokenizer, GROUP, report, itertools.count().__next__)


@pytest.fixture(scope="module")
def trained(source, tmp_path_factory):
    lines = []
    run = make_run(source, tmp_path_factory.mktemp("run") / "d.gguf", lines.append, 5, keep_checkpoint=True)
    return run, run.train(), lines


def test_a_short_run_raises_acceptance(trained):
    _, outcome, lines = trained
    assert outcome.before < 1.1
    assert outcome.after > outcome.before + 0.25
    assert "5 minutes on the CPU buy about" in lines[0]


def test_held_out_acceptance_is_that_of_drafting_with_the_export(source, trained):
    run, outcome, _ = trained
    network, teacher = (
        read_drafter(run.job.output, source).network,
        Teacher(source.architecture, GROUP.device),
    )
    _, held_out = corpus.split(run.saved.read_conversations()[0], run.plan.held_out)
    gains = []
    for each in held_out:
        tokens, replies = torch.from_numpy(each.tokens).long(), [*each.replies, False]
        taps, _ = teacher.forward(tokens, torch.arange(len(tokens)), network.shape.taps)
        row = 0
        while row < len(tokens):
            gained = 1
            if replies[row] and replies[row + 1]:
                draft = network.draft(taps[:row], int(tokens[row]), teacher.embedding, teacher.head).tokens
                while gained <= 7 and replies[row + gained + 1] and draft[gained - 1] == tokens[row + gained]:
                    gained += 1
                gains.append(gained)
            row += gained
    assert np.mean(gains) == pytest.approx(outcome.after, abs=0.01)

    [only_one] = replay(Student(network, teacher), run.plan, held_out, [torch.tensor([0])])
    assert only_one.tokens_per_cycle < 1.05


def test_a_hybrid_models_drafter_learns_and_drafts_in_the_engine(tmp_path):
    model, output = converted_path("qwen35-x2-bare"), tmp_path / "d.gguf"
    source, lines = Source(str(model), "none"), []
    outcome = make_run(source, output, lines.append, minutes=2).train()
    # A random recurrent model is hard to foresee, so the loss shows more than acceptance does.
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", "\n".join(lines)))
    assert last < 0.9 * first
    assert outcome.after > outcome.before

    prompt = source.tokenizer.encode_chat([{"role": "user", "content": "Hello"}])
    alone = {"draft": "dspark", "dspark_confidence": 0, "pauses": False, "verbose": True}
    with forerun.load(model, backend="reference", mtp=output, temperature=0, tokens=30) as llm:
        plain, reply = llm.generate(prompt, draft="none"), llm.generate(prompt, **alone)
    assert reply.tokens == plain.tokens
    assert reply.stats.accepted_draft

    network, teacher = read_drafter(output, source).network, Teacher(source.architecture, GROUP.device)
    tokens, anchor = torch.tensor(prompt + reply.tokens), len(prompt)
    taps, _ = teacher.forward(tokens, torch.arange(len(tokens)), network.shape.taps)
    for cycle in reply.cycles[:-1]:
        expected = network.draft(taps[:anchor], int(tokens[anchor]), teacher.embedding, teacher.head)
        assert cycle.proposal.draft.tokens == expected.tokens.tolist()
        anchor += len(cycle.tokens)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr("forerun.drafters.dspark.trained.trained_folder", lambda: tmp_path / "store")
    monkeypatch.setattr(finishing, "USEFUL", 0)  # no drafter pays on a model of three layers
    return tmp_path / "store"


def test_recorded_conversations_improve_a_drafter_that_its_model_then_finds(source, trained, store, tmp_path):
    """The recorded prompts have no chat template, so they are of a kind that the drafter has not seen."""
    model, kept, lines = source.checkpoint.path, tmp_path / "kept", []
    with forerun.load(model, backend="reference", record=kept, temp=0, tokens=12, ignore_eos=True) as llm:
        assert "dspark" not in llm.drafters
        llm.generate_many([[1, 200 + number, 250, 251] for number in range(40)])
    start = open_checkpoint(trained[0].job.output)
    options = {"start": start, "recordings": (kept,), "store": True}
    outcome = make_run(source, tmp_path / "d.gguf", lines.append, 6, **options).train()
    own = recorded.split(recorded.read_conversations([kept], source.tokenizer, 288, print))[0]
    students = (
        Student(read_drafter(path, source).network, Teacher(source.architecture, GROUP.device))
        for path in (start.path, tmp_path / "d.gguf")
    )
    before, after = (replay(student, trained[0].plan, own)[0].tokens_per_cycle for student in students)
    assert after > 1.05 * before
    assert "On 4 recorded conversations that were held out" in lines[-3]
    assert "now finds it with no flag" in lines[-2]
    assert f"Expect about {outcome.speed_up:.1f} times" in lines[-1]

    [stored] = store.iterdir()
    assert stored.read_bytes() == (tmp_path / "d.gguf").read_bytes()
    assert BlockSource.at_hand(Source(str(model), "q4_0")).checkpoint.path == stored
    relative = tiny_folder("qwen2", tmp_path / "relative", seed=1, **SMALL)
    assert not BlockSource.at_hand(Source(str(relative)))


def test_a_useless_drafter_is_called_so_and_not_stored(source, trained, store, tmp_path, monkeypatch):
    monkeypatch.setattr(finishing, "USEFUL", verdict.USEFUL)
    lines = []
    run = make_run(source, tmp_path / "d.gguf", lines.append, 0.05, store=True)
    run.saved.write_conversations(trained[0].saved.read_conversations()[0], 1)
    assert run.train().speed_up < 1
    assert "This drafter is useless" in lines[-1]
    assert not store.exists()


def test_a_model_keeps_the_better_drafter(source, trained, store, tmp_path):
    lines, better = [], open_checkpoint(trained[0].job.output)
    run = make_run(source, tmp_path / "d.gguf", lines.append, 0.05, store=True, incumbent=better)
    run.saved.write_conversations(trained[0].saved.read_conversations()[0], 1)
    run.train()
    assert "The model keeps that one" in lines[-2]
    assert f"had gives {trained[1].after:.2f} tokens a cycle" in lines[-3]
    assert not store.exists()

    worse = open_checkpoint(run.job.output)
    run = make_run(source, tmp_path / "other.gguf", minutes=5, store=True, incumbent=worse)
    shutil.copytree(trained[0].saved.folder, run.saved.folder)
    run.train()
    assert [path.read_bytes() for path in store.iterdir()] == [run.job.output.read_bytes()]


@pytest.mark.parametrize("least", [0, verdict.USEFUL], ids=["slower", "useless"])
def test_a_better_drafter_outlives_the_output_that_replaces_it(
    source, trained, store, tmp_path, monkeypatch, least
):
    monkeypatch.setattr(finishing, "USEFUL", least)
    output = shutil.copy(trained[0].job.output, tmp_path / "d.gguf")
    run = make_run(source, output, minutes=0.05, store=True, incumbent=open_checkpoint(output))
    run.saved.write_conversations(trained[0].saved.read_conversations()[0], 1)
    run.train()
    better = trained[0].job.output.read_bytes()
    assert BlockSource.at_hand(source).checkpoint.path.read_bytes() == better != output.read_bytes()


@pytest.mark.parametrize(("least", "found"), [(0, True), (verdict.USEFUL, False)])
def test_only_a_useful_drafter_is_found_beside_its_model(
    source, trained, tmp_path, monkeypatch, least, found
):
    monkeypatch.setattr(finishing, "USEFUL", least)
    monkeypatch.setattr("forerun.weights.drafter_search.MAX_SHARE", 10)
    run = make_run(source, tmp_path / "m.dspark.gguf", minutes=0.05)
    run.saved.write_conversations(trained[0].saved.read_conversations()[0], 1)
    run.train()
    model = open_checkpoint(shutil.copy(converted_path("qwen2"), tmp_path / "m-BF16.gguf"))
    assert bool(find_drafter(model)) == found


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has access lists in place of modes")
def test_only_its_owner_can_read_a_checkpoint(trained):
    assert [path.stat().st_mode & 0o777 for path in trained[0].saved.folder.iterdir()] == [0o600] * 2


def test_a_damaged_stored_drafter_costs_only_a_notice(source, trained, store, caplog):
    path = store_trained(trained[0].job.output, source.architecture)
    assert BlockSource.at_hand(source)
    path.write_bytes(path.read_bytes()[:-999])
    assert not BlockSource.at_hand(source)
    assert f"the drafter {path} is not used" in caplog.text


def test_more_minutes_go_on_from_a_kept_checkpoint(source, trained, tmp_path):
    first, outcome, _ = trained
    run = make_run(source, tmp_path / "d.gguf", minutes=5.25)
    shutil.copytree(first.saved.folder, run.saved.folder)
    assert 10 <= run.train().steps - outcome.steps <= 15


@pytest.mark.parametrize("stop_at", [CONVERSATIONS, WEIGHTS])
def test_an_interrupted_run_resumes_from_its_checkpoint(source, tmp_path, stop_at):
    def interrupt(line):
        if (first.saved.folder / stop_at).exists():
            raise KeyboardInterrupt

    output = tmp_path / "d.gguf"
    first = make_run(source, output, interrupt, 2.5, checkpoint_seconds=30)
    with pytest.raises(KeyboardInterrupt):
        first.train()
    assert not output.exists()
    written, saved = len(first.saved.read_conversations()[0]), first.saved.read(WEIGHTS)
    assert written

    lines = []
    outcome = make_run(source, output, lines.append, 2.5).train()
    log = "\n".join(lines)
    assert "Resuming" in log
    if saved:
        assert f"step {saved['learner']['steps']}:" in log
        assert "wrote" not in log
    else:
        assert int(re.search(r"wrote (\d+)", log)[1]) > written
    assert 91 <= outcome.steps <= 97  # 65% of 150 ticks, however the run was split
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layers": 2}, "--layers"),
        ({"convolutions": True}, "--convolutions"),
        ({"material": Material(("Hi",))}, "--prompts"),
    ],
)
def test_another_runs_checkpoint_is_refused(source, trained, options, cause):
    with pytest.raises(SettingsError, match=f"different {cause}"):
        make_run(source, trained[0].job.output, **options).train()


def test_a_checkpoint_is_of_one_starting_drafter_and_one_set_of_recordings(source, trained, tmp_path):
    for name in "ab":
        shutil.copy(trained[0].job.output, tmp_path / f"{name}.gguf")
        with forerun.load(source.checkpoint.path, backend="reference", record=tmp_path / name) as llm:
            llm.generate_many([[1, 200 + number] for number in range(12)], tokens=4, ignore_eos=True)

    def saved(start, folder, auto=False):
        options = {"start": open_checkpoint(tmp_path / f"{start}.gguf"), "recordings": (tmp_path / folder,)}
        return make_run(source, tmp_path / "d.gguf", start_is_auto=auto, **options).saved

    saved("a", "a").write(WEIGHTS, {"seconds": 1})
    assert saved("a", "b/../a").read(WEIGHTS) == {"seconds": 1}
    for arguments, cause in [(("b", "a"), "--from"), (("a", "b"), "--conversations")]:
        with pytest.raises(SettingsError, match=f"different {cause}"):
            saved(*arguments).read(WEIGHTS)
    saved("a", "a", auto=True).write(WEIGHTS, {"seconds": 2})
    assert saved("b", "a", auto=True).read(WEIGHTS) == {"seconds": 2}


def test_another_models_checkpoint_is_refused(trained, tmp_path):
    with pytest.raises(SettingsError, match="different model"):
        make_run(Source(str(tiny_folder("llama", tmp_path, seed=1))), trained[0].job.output).train()


def test_a_damaged_or_newer_checkpoint_is_named_and_kept(source, trained, tmp_path):
    run = make_run(source, tmp_path / "d.gguf")
    path = run.saved.folder / "conversations.pt"
    path.parent.mkdir()
    path.write_bytes((trained[0].saved.folder / path.name).read_bytes()[:500])
    with pytest.raises(SettingsError, match=r"conversations\.pt is damaged"):
        run.train()
    torch.save({"version": 3, "identity": {}, "content": {}}, path)
    with pytest.raises(SettingsError, match="has format 3"):
        run.train()
    assert path.exists()


def test_a_model_without_a_chat_template_is_refused(tmp_path):
    folder = tiny_folder("llama", tmp_path / "model")
    (folder / "tokenizer_config.json").write_text("{}")
    with pytest.raises(ModelError, match="no chat template"):
        make_run(Source(str(folder)), tmp_path / "d.gguf")
