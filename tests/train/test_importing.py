"""Each kind of block drafter is one network to the trainer and the engine, coming in and going out."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import forerun
from forerun.contracts.errors import ModelError
from forerun.contracts.ops import GELU_TANH
from forerun.drafters.dspark.config import DFlash2Spec
from forerun.drafters.dspark.files import read_dspark
from forerun.drafters.tensors import HEAD, TABLE
from forerun.models.source import Source
from forerun.train import export
from forerun.train.corpus import Conversation, pack
from forerun.train.importing import import_drafter
from forerun.train.learner import Learner
from forerun.train.network import Network, NetworkConfig
from forerun.train.plan import CONVOLUTIONS, make_plan
from forerun.train.process_group import ProcessGroup
from forerun.train.student import Student
from forerun.train.teacher import Teacher
from forerun.weights.source import open_checkpoint
from tests.support.trained import TRAINED, deepseek4_folder, records, target_folder
from tests.support.training import read_drafter

CPU = torch.device("cpu")
ALONE = {"draft": "dspark", "dspark_confidence": 0, "pauses": False, "verbose": True, "ignore_eos": True}
PUBLISHED = ["dflash-zlab", "dflash-speculators", "dflash2-zlab", "dflash2-speculators", "dspark-speculators"]
SHAPE = NetworkConfig(288, 32, 2, 64, 4, 2, 16, taps=(0, 5), mask_token=280, rank=32)
OPTIONS = {
    "convolutions and a block of 15": {"dflash2": CONVOLUTIONS, "block": 15, "embedding_scale": 7.5},
    "selector": {
        "dflash2": DFlash2Spec(3, 8, 32, 4),
        "markov": "none",
        "rank": 0,
        "confident": False,
        "first_row": 1,
    },
    "gated": {"markov": "gated", "confidence_reads_markov": False, "activation": GELU_TANH, "logit_scale": 3},
    "rnn": {"markov": "rnn", "windows": (5, 0), "causal": (True, False), "attention_scale": 0.6},
    "scaled RoPE": {"frequencies": (1, 0.5, 0.3, 0.01), "rope_magnitude": 1.4, "windows": (9, 9)},
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return Source(str(target_folder(tmp_path_factory.mktemp("target"))), "none")


@pytest.fixture(scope="module")
def teacher(source):
    return Teacher(source.architecture, CPU)


def drafts_along(drafter, teacher, tokens, anchors):
    student = Student(drafter.network, teacher, drafter.tables)
    taps, _ = teacher.forward(torch.tensor(tokens), torch.arange(len(tokens)), drafter.network.shape.taps)
    tables = student.embedding, student.head, drafter.vocabulary
    return [drafter.network.draft(taps[:row], tokens[row], *tables).tokens.tolist() for row in anchors]


def written(drafter, source, path):
    tensors = export.stored_tensors(drafter.network)
    export.write_export(path, drafter, tensors, source.checkpoint, source.architecture)
    return path


def assert_the_engine_drafts_alike(path, drafter, source, teacher, prompt):
    with forerun.load(
        source.checkpoint.path, quant="none", backend="reference", mtp=path, temp=0, tokens=8
    ) as llm:
        reply, plain = llm.generate(prompt, **ALONE), llm.generate(prompt, draft="none", ignore_eos=True)
    assert reply.tokens == plain.tokens
    anchors = len(prompt) + np.cumsum([0, *(len(cycle.tokens) for cycle in reply.cycles)])
    pairs = zip(
        drafts_along(drafter, teacher, prompt + reply.tokens, anchors[:-1]), reply.cycles, strict=True
    )
    ours, theirs = zip(
        *((own, cycle.proposal.draft.tokens) for own, cycle in pairs if cycle.proposal.draft.tokens),
        strict=True,
    )
    assert ours == theirs


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_drafter_drafts_as_its_makers_code_does_and_learns(name, source, teacher, tmp_path):
    drafter, [reply, *_] = read_drafter(TRAINED / name, source), records()[name]["replies"]
    tokens, [theirs, *_], [accepted, *_] = (
        reply["prompt"] + reply["tokens"],
        reply["drafts"].values(),
        reply["accepted"].values(),
    )
    anchors = len(reply["prompt"]) + np.cumsum([0, *np.add(accepted, 1)])[: len(theirs)]
    assert drafts_along(drafter, teacher, tokens, anchors) == theirs

    random = np.random.default_rng(0).integers(288, size=40, dtype=np.int32)
    batch, student = (
        pack([Conversation(random, np.arange(40) > 3, False)], 40),
        Student(drafter.network, teacher, drafter.tables),
    )
    plan = make_plan(source.architecture, drafter.network.shape, CPU, 1 << 32)
    learner = Learner(student, plan, np.zeros(288, np.int64), ProcessGroup(CPU), continued=True)
    learner.start(batch)
    assert drafts_along(drafter, teacher, tokens, anchors) == theirs
    before = {name: each.clone() for name, each in drafter.network.named_parameters()}
    losses = [learner.step(student.teach(batch), batch.anchors(), 0.2) for _ in range(5)]
    assert losses[-1] < losses[0]
    assert not [name for name, each in drafter.network.named_parameters() if torch.equal(each, before[name])]

    path = written(drafter, source, tmp_path / "d.gguf")
    export.round_as_stored(drafter.network, export.stored_tensors(drafter.network))
    assert_the_engine_drafts_alike(
        path, drafter._replace(tables=read_drafter(path, source).tables), source, teacher, reply["prompt"]
    )


@pytest.mark.parametrize("option", [*OPTIONS, "tables of its own"])
def test_the_engine_honours_what_the_trainer_writes(option, source, teacher, tmp_path):
    torch.manual_seed(0)
    network = Network(replace(SHAPE, **OPTIONS.get(option, {}))).requires_grad_(False)
    for name, tensor in network.named_parameters():
        if "conv" in name or len(tensor) == 288:
            tensor += 0.2 * torch.randn_like(tensor)
    tables = (
        {}
        if option in OPTIONS
        else {name: torch.randint(-1, 2, (288, 32)) * (127 / 256) for name in (TABLE, HEAD)}
    )
    calibration = export.Calibration(np.ones(network.shape.drafts), np.zeros(network.shape.drafts))
    drafter = export.Export(network, calibration, torch.arange(1, 288, 2), tables)
    path = written(drafter, source, tmp_path / "d.gguf")
    export.round_as_stored(network, export.stored_tensors(network))
    prompt = [*range(40, 52)]
    assert_the_engine_drafts_alike(path, drafter, source, teacher, prompt)
    back = read_drafter(path, source)
    assert drafts_along(back, teacher, prompt, [3, 11]) == drafts_along(drafter, teacher, prompt, [3, 11])


def test_a_drafter_of_deepseek_v4s_layers_is_refused_by_name(tmp_path):
    target = Source(str(deepseek4_folder(tmp_path))).architecture
    file = read_dspark(open_checkpoint(TRAINED / "dspark-deepseek4.gguf"), target)
    with pytest.raises(
        ModelError, match="it cannot be trained further, since it has layers of DeepSeek-V4's"
    ):
        import_drafter(file, target, "it")
