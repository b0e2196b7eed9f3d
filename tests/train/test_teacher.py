from functools import partial

import numpy as np
import pytest
import torch
import transformers

from forerun.backends.reference import ReferenceBackend
from forerun.contracts.state import KeyValues
from forerun.models import read_architecture
from forerun.models.registry import FAMILIES
from forerun.train import corpus, layers
from forerun.train.teacher import Teacher, layouts, weights
from forerun.weights.source import open_checkpoint
from tests.support.converted import BUILT, CONVERTED, DEEPSEEK, SPARSE, converted_path
from tests.support.hybrid import hybrid_folder
from tests.support.logits import model_logits
from tests.support.tiny import tiny_folder

CPU = torch.device("cpu")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
FILES = [*CONVERTED, *BUILT, *SPARSE, *DEEPSEEK, "qwen35-x2-mtp"]
AS_FOLDERS = ["mistral", "mixtral"]
"""Their GGUFs say that they are Llama."""
LENGTHS = 30, 1, 9
"""The first is longer than the models' windows."""


def architecture_of(source):
    return read_architecture(open_checkpoint(source, quant="none"))


def conversations(lengths):
    generator = torch.Generator().manual_seed(0)
    texts = [torch.randint(256, (length,), generator=generator) for length in lengths]
    return texts, torch.cat(texts), torch.cat([torch.arange(length) for length in lengths])


def stepped_logits(teacher, tokens, positions, shift):
    """Two rows go through the same conversations from different starts, reusing their cells."""
    cache, order = teacher.new_cache(2, int(positions.max()) + 1), torch.arange(len(tokens))
    steps = [
        teacher.decode(tokens[rows], positions[rows], cache)
        for rows in torch.stack([order, order.roll(shift)], 1)
    ]
    first, second = torch.stack(steps, 1)
    return first, second.roll(-shift, 0)


def assert_gives(teacher, lengths, expected):
    _, tokens, positions = conversations(lengths)
    packed = teacher.logits(teacher.forward(tokens, positions, [0])[1])
    for logits in packed, *stepped_logits(teacher, tokens, positions, lengths[-1]):
        torch.testing.assert_close(logits, expected, atol=2e-4 * float(expected.abs().max()), rtol=0)


def assert_matches_the_reference_backend(architecture, lengths):
    backend = ReferenceBackend()
    model = architecture.build(
        backend, architecture.max_context if architecture.name == "phi3" else max(lengths)
    )
    backend.load()
    expected = [model_logits(backend, model, each.tolist()) for each in conversations(lengths)[0]]
    assert_gives(Teacher(architecture, CPU), lengths, torch.cat([*map(torch.from_numpy, expected)]))


def test_these_files_cover_every_family():
    assert {architecture_of(converted_path(name)).name for name in FILES} == FAMILIES.keys() - AS_FOLDERS


@pytest.mark.parametrize("name", FILES)
def test_a_gguf_matches_the_reference_backend(name, monkeypatch):
    monkeypatch.setattr(layouts, "PIECE_ROWS", 16)
    assert_matches_the_reference_backend(architecture_of(converted_path(name)), LENGTHS)


@pytest.mark.parametrize("name", FILES)
def test_sharing_openings_changes_no_logit(name):
    """The first opening is longer than the models' windows."""
    teacher, (texts, _, _) = Teacher(architecture_of(converted_path(name)), CPU), conversations((21, 3))
    openings = teacher.shareable([tuple(each.tolist()) for each in texts])
    if not openings:
        assert not all(isinstance(spec, KeyValues) for spec in teacher.config.state)
        return
    tails = torch.arange(20).view(5, 4)
    whole = [
        np.array([*(*openings, ())[kind], *tail]) for kind, tail in zip((0, 1, 2, 0, 1), tails, strict=True)
    ]
    alone = [teacher.forward(torch.tensor(each), torch.arange(len(each)), [0])[1][-4:] for each in whole]
    expected = teacher.logits(torch.cat(alone)).view(5, 4, -1)
    assert_near = partial(torch.testing.assert_close, atol=2e-4 * float(expected.abs().max()), rtol=0)

    marked = [corpus.Conversation(each, np.arange(len(each)) >= len(each) - 4, True) for each in whole]
    tokens, positions, replies, spans = map(torch.from_numpy, corpus.pack(marked, 20 + 2 + 20, openings))
    hidden = teacher.forward(tokens, positions, [0], spans)[1][replies]
    assert_near(teacher.logits(hidden[tokens[replies].argsort()]), expected.flatten(0, 1))

    cache, spans = teacher.new_cache(5, 4, openings), torch.tensor([[0, 20, 0, 0, 20], [20, 22, 0, 20, 22]])
    steps = [teacher.decode(tails[:, step], spans[1] - spans[0] + step, cache, spans) for step in range(4)]
    assert_near(torch.stack(steps, 1), expected)


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE.type != "cuda" or torch.cuda.get_device_capability() != (9, 0), reason="needs FP8")
def test_fp8_products_stay_near_the_others(monkeypatch):
    monkeypatch.setattr(weights, "FP8_SIDE", 16)
    architecture, (_, tokens, positions) = architecture_of(converted_path(FILES[0])), conversations(LENGTHS)
    exact, rounded = (
        teacher.logits(teacher.forward(tokens.to(DEVICE), positions.to(DEVICE), [0])[1])
        for teacher in (Teacher(architecture, DEVICE, fp8=fp8) for fp8 in (False, True))
    )
    assert 0 < ((rounded - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.2


@pytest.mark.parametrize("name", ["deepseek4", "qwen35-x2-mtp"])
def test_long_conversations_match_it_too(name):
    """They start at a DeltaNet chunk's edge and inside one, and finish a group of 128 tokens."""
    architecture = architecture_of(converted_path(name))
    assert_matches_the_reference_backend(architecture, (64, 2, 134) if name != "deepseek4" else (3, 132))


def test_deepseek_v4_rounds_its_cache_as_the_reference_backend_does():
    architecture = architecture_of(converted_path("deepseek4"))
    assert_matches_the_reference_backend(architecture.with_option("cache_rounding", True), (14, 2))


@pytest.mark.parametrize(
    "make",
    [*(partial(tiny_folder, family) for family in ("llama3", *AS_FOLDERS)), hybrid_folder],
    ids=["llama3", *AS_FOLDERS, "hybrid"],
)
def test_a_folder_matches_transformers(make, tmp_path):
    make(tmp_path)
    teacher, (texts, tokens, positions) = Teacher(architecture_of(tmp_path), CPU), conversations(LENGTHS)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    with torch.no_grad():
        outputs = [reference(each[None], output_hidden_states=True) for each in texts]
    assert_gives(teacher, LENGTHS, torch.cat([each.logits[0] for each in outputs]))

    taps, hidden = teacher.forward(tokens, positions, [0])
    torch.testing.assert_close(
        taps, torch.cat([each.hidden_states[1][0] for each in outputs]), atol=2e-4, rtol=1e-4
    )
    ids = torch.tensor([200, 3, 17])
    torch.testing.assert_close(teacher.logits(hidden, ids), teacher.logits(hidden)[:, ids])


@pytest.mark.gpu
@pytest.mark.parametrize("name", FILES if DEVICE.type == "cuda" else ["granitemoe", "qwen35moe", "gpt-oss"])
def test_the_kernels_give_the_same_logits(name, request, monkeypatch):
    lengths = LENGTHS if DEVICE.type == "cuda" else (3, 1)
    architecture, (_, tokens, positions) = architecture_of(converted_path(name)), conversations(lengths)
    plain = Teacher(architecture, CPU)
    expected = plain.logits(plain.forward(tokens, positions, [0])[1])
    request.getfixturevalue("card")
    monkeypatch.setattr(layers, "uses_kernels", lambda device: True)
    teacher, tokens, positions = (
        Teacher(architecture, DEVICE, quantized=True),
        tokens.to(DEVICE),
        positions.to(DEVICE),
    )
    packed = teacher.logits(teacher.forward(tokens, positions, [0])[1])
    for logits in packed, *stepped_logits(teacher, tokens, positions, lengths[-1]):
        errors = (logits.cpu() - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.median() < (
            0.05 if DEVICE.type == "cuda" else 0.005
        )  # rounding tips some rows' experts
