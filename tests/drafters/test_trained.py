"""Each published layout, as a tiny trained drafter: it drafts as other programs do, and changes no token."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import forerun
from forerun.drafters.dspark.files import read_dspark
from forerun.models import read_architecture
from forerun.weights.source import open_checkpoint
from tests.support.converted import converted_path
from tests.support.deepseek import support_file
from tests.support.engines import GPU, new_backend
from tests.support.files import refused, write_gguf
from tests.support.trained import TARGETS, TRAINED, files_of, records

ALL_DRAFTS = {"dspark_confidence": 0, "pauses": False, "verbose": True, "ignore_eos": True, "temperature": 0}
FILES = [pytest.param(name, path, id=path.name) for name in records() for path in files_of(name)]
ONE_OF_EACH_NETWORK = [
    "dflash-zlab",
    "dflash2-zlab",
    "dspark-speculators",
    "eagle3-speculators",
    "eagle31-speculators",
    "assistant-e",
]


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    """The other targets' folders lie beside it."""
    folder = tmp_path_factory.mktemp("trained")
    return {name: write(folder / name) for name, write in TARGETS.items()}["qwen3"]


def target_of(name, qwen3):
    target = records()[name]["target"]
    return qwen3.with_name(target) if target in TARGETS else converted_path(target)


def load(name, qwen3, path=None, backend="cpu", **settings):
    kind = {"d": "dspark", "e": "eagle3", "a": "mtp"}[name[0]]
    own = {
        "mtp": path or files_of(name)[-1],
        "draft": kind,
        "backend": backend,
        "quant": "none",
        "threads": 1,
    }
    return forerun.load(target_of(name, qwen3), **own | ALL_DRAFTS | {"context": 256} | settings)


def drafts_of(reply):
    return [list(cycle.proposal.draft.tokens) for cycle in reply.cycles]


@pytest.fixture(autouse=True)
def drafters_are_not_rounded(monkeypatch):
    for module in "dspark.files", "eagle3.source", "assistant":
        monkeypatch.setattr(f"forerun.drafters.{module}.round_drafter", lambda weights, _: dict(weights))


@pytest.mark.parametrize(("name", "path"), FILES)
def test_drafts_and_acceptance_are_those_of_other_programs(qwen3, name, path):
    with load(name, qwen3, path, "reference") as llm:
        for expected in records()[name]["replies"]:
            reply = llm.generate(expected["prompt"], max_tokens=len(expected["tokens"]))
            assert reply.tokens == expected["tokens"]
            for program, accepted in expected["accepted"].items():
                assert len(accepted) >= 4 and sum(accepted) > 0.5 * len(accepted)
                assert [cycle.accepted for cycle in reply.cycles[: len(accepted)]] == accepted, program
            for program, drafts in expected["drafts"].items():
                assert drafts_of(reply)[: len(drafts)] == drafts, program


@pytest.mark.parametrize("backend", ["cpu", pytest.param("metal", marks=pytest.mark.metal), GPU])
@pytest.mark.parametrize("name", ONE_OF_EACH_NETWORK)
def test_each_backend_drafts_alike(qwen3, monkeypatch, name, backend):
    monkeypatch.setattr("forerun.loading.plan.choose_backend", lambda _: lambda: new_backend(backend))
    expected = records()[name]["replies"][0]
    with load(name, qwen3, sequences=1, context=64) as llm:
        reply = llm.generate(expected["prompt"], max_tokens=5)
    assert reply.tokens == expected["tokens"][:5]
    assert drafts_of(reply)[0][:3] == expected["drafts"]["maker"][0][:3]


@pytest.mark.parametrize("name", [*ONE_OF_EACH_NETWORK, "dspark-deepseek4"])
def test_no_token_changes_in_a_batch_on_cached_prefixes_or_under_a_grammar(qwen3, name):
    first, second = (reply["prompt"] + reply["tokens"] for reply in records()[name]["replies"])
    sampled = {"temperature": 0.4, "top_k": 30, "top_p": 0.9, "presence_penalty": 0.2, "seed": 5}
    jobs = [
        (first[:9], {"max_tokens": 70}),
        (first[:20], sampled),
        (second[:9], sampled | {"repeat_penalty": 1.2}),
        (
            second[:14],
            {"response_format": {"type": "array", "items": {"type": "integer"}}, "ignore_eos": False},
        ),
        (first + second[:3], {"scheduler": "cost"}),
    ]

    def run(job, **options):
        return llm.generate(job[0], **{"max_tokens": 30, "logprobs": 2} | job[1] | options)

    with load(name, qwen3, sequences=4) as llm, ThreadPoolExecutor(len(jobs)) as pool:
        plain = [run(job, draft="none") for job in jobs]
        drafted = [*pool.map(run, jobs)]
    assert [(each.tokens, each.logprobs) for each in drafted] == [
        (each.tokens, each.logprobs) for each in plain
    ]
    assert drafted[0].stats.accepted_draft > 10 and drafted[1].stats.proposed and drafted[2].stats.proposed


@pytest.mark.parametrize("backend", ["cpu", "ahead", GPU])
@pytest.mark.parametrize("name", ["dflash2-zlab", "dspark-speculators", "eagle3-speculators", "assistant-e"])
def test_a_tree_holds_the_makers_chain_and_changes_no_token(qwen3, monkeypatch, name, backend):
    """On the host, and in the device's loop."""
    monkeypatch.setattr("forerun.drafters.siblings.LEAF_FLOOR", 0)
    monkeypatch.setattr("forerun.loading.plan.choose_backend", lambda _: lambda: new_backend(backend))
    expected, cost = (
        records()[name]["replies"][0],
        {"scheduler": "cost", "dspark_confidence": None, "pauses": None},
    )
    with load(name, qwen3, sequences=1, context=64, **cost) as llm:
        llm.generate(expected["prompt"], max_tokens=3, draft="none")  # a scheduler first times a step
        reply = llm.generate(expected["prompt"], max_tokens=14)
    assert reply.tokens == expected["tokens"][:14]
    draft, chain = reply.cycles[0].proposal.draft, expected["drafts"]["maker"][0][:2]
    assert draft.is_tree() and len(draft.follow(chain)) == 2


def test_the_three_layouts_of_deepseek4s_drafter_are_one_network(qwen3, tmp_path):
    """ds4's is checked against transformers elsewhere. Only the converted file's Markov head was trained."""
    converted, prefix = open_checkpoint(TRAINED / "dspark-deepseek4.gguf"), "deepseek4-dflash-draft."
    names = {"fc.weight": "dflash.fc.weight", "enc.output_norm.weight": "dflash.hidden_norm.weight"}
    names |= {f"markov_w{n}.weight": f"dflash.dspark.markov.w{n}" for n in (1, 2)}
    names["conf_proj.weight"] = "dflash.dspark.confidence.weight"
    keys = {
        "block_count": 2,
        "dflash.block_size": 5,
        "dflash.mask_token_id": 287,
        "dflash.capture_layer_ids": [1, 3],
    }
    tensors = {names.get(name, name): tensor.floats() for name, tensor in converted.tensors.items()}
    lucebox = write_gguf(
        tmp_path / "l.gguf", tensors, {prefix + key: x for key, x in keys.items()}, prefix[:-1]
    )

    target = read_architecture(open_checkpoint(target_of("dspark-deepseek4", qwen3)))
    ds4 = read_dspark(open_checkpoint(support_file(tmp_path / "support.gguf")), target)
    for checkpoint in converted, open_checkpoint(lucebox):
        file = read_dspark(checkpoint, target)
        assert file.config == ds4.config and file.weights.keys() == ds4.weights.keys()
        for name in ds4.weights.keys() - {"markov_w1.weight", "markov_w2.weight"}:
            np.testing.assert_array_equal(file.weights[name].floats(), ds4.weights[name].floats(), name)
    with refused("expert_used_count must be 2, as the model's is"):
        read_dspark(replace(converted, metadata=converted.metadata | {"dflash.expert_used_count": 3}), target)


def test_the_assistant_finds_a_window_whose_pages_are_apart(qwen3):
    expected = records()["assistant-e"]["replies"][0]

    def drafts(context):
        with load("assistant-e", qwen3, sequences=1, context=context) as llm:
            llm.generate(expected["tokens"] * 2, max_tokens=2)  # so that the two pools' numbers differ
            return drafts_of(llm.generate(expected["prompt"], max_tokens=150))

    assert drafts(4096) == drafts(256)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("eagle3-specforge", {"num_hidden_layers": 2}, "num_hidden_layers = 2 is not supported"),
        ("eagle3-specforge", {"eagle_config": {"use_last_layernorm": False}}, "use_last_layernorm = False"),
        ("eagle3-specforge", {"parallel_drafting": True}, "parallel_drafting = True"),
        ("eagle3-specforge", {"model_type": "deepseek_v3"}, "'deepseek_v3' is not supported"),
        ("eagle3-specforge", {"target_hidden_size": 64}, "width 64, and the model's have 32"),
        ("eagle3-specforge", {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, "taps layer 8"),
        ("eagle3-specforge", {"norm_before_fc": True}, "input_norm.weight is missing"),
        ("eagle3-speculators", {"norm_before_fc": False}, "'input_norm.weight' has no place"),
        ("eagle3-speculators", {"speculators_model_type": "peagle"}, "kind 'peagle' is not supported"),
        ("eagle3-deepspec", {"num_target_layers": 36}, "one with 36 layers, not 8"),
        ("dflash2-speculators", {"selector_top_k": 64}, "selector_top_k must be a whole number from 1 to 20"),
        ("dflash2-speculators", {"conv_group_size": 5}, "a divisor of the width, 32"),
        ("assistant-e", {}, "it is an assistant, and qwen3 models have none"),
    ],
)
def test_what_cannot_be_honoured_is_refused(qwen3, tmp_path, name, changes, reason):
    with pytest.raises(forerun.ModelError, match=reason):
        forerun.load(qwen3, mtp=changed(name, tmp_path, changes), backend="reference")


@pytest.mark.parametrize("name", ["eagle3-specforge", "dspark-speculators", "assistant-e"])
def test_none_is_a_model(name):
    for path in files_of(name):
        with pytest.raises(forerun.ModelError, match="this is a drafter"):
            forerun.load(path)


def changed(name, folder, config=(), weights=lambda weights: None):
    from safetensors.torch import load_file, save_file

    path = shutil.copytree(TRAINED / name, folder / name)
    (path / "config.json").write_text(
        json.dumps(json.loads((path / "config.json").read_text()) | dict(config))
    )
    weights(tensors := {key: x.clone() for key, x in load_file(path / "model.safetensors").items()})
    save_file(tensors, path / "model.safetensors")
    return path


def first_drafts(name, qwen3, path):
    expected = records()[name]["replies"][0]
    with load(name, qwen3, path, "reference") as llm:
        return drafts_of(llm.generate(expected["prompt"], max_tokens=20))[:2], expected["drafts"]["maker"][:2]


def test_specforge_lists_the_layers_that_taps_leave(qwen3, tmp_path):
    config = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 4], "use_aux_hidden_state": True}}
    ours, theirs = first_drafts("eagle3-specforge", qwen3, changed("eagle3-specforge", tmp_path, config))
    assert ours == theirs


@pytest.mark.parametrize("name", ["eagle3-specforge", "dspark-speculators"])
def test_a_d2t_table_in_any_order(qwen3, tmp_path, name):
    import torch

    def reverse(weights):
        rows = torch.arange(len(weights["d2t"]))
        weights["d2t"] = (weights["d2t"] + rows).flip(0) - rows
        for key in weights.keys() & {"lm_head.weight", "markov_head.markov_w2.weight"}:
            weights[key] = weights[key].flip(0)

    ours, theirs = first_drafts(name, qwen3, changed(name, tmp_path, weights=reverse))
    assert ours == theirs


@pytest.mark.parametrize("offset", [-1, -500, 288])
def test_a_damaged_d2t_table(qwen3, tmp_path, offset):
    def damage(weights):
        weights["d2t"][1] = weights["d2t"][0] + offset

    with pytest.raises(forerun.ModelError, match="d2t must name distinct tokens below 288"):
        forerun.load(qwen3, mtp=changed("eagle3-specforge", tmp_path, weights=damage))


@pytest.mark.parametrize("tensor", ["norm.weight", "candidate_selector.successor_codebook"])
def test_a_selector_that_is_given_no_numbers_changes_no_token(qwen3, tmp_path, tensor):
    path = changed("dflash2-zlab", tmp_path, weights=lambda weights: weights[tensor].fill_(np.nan))
    with load("dflash2-zlab", qwen3, path, temperature=0.7, seed=1, max_tokens=12) as llm:
        assert llm.generate([5, 6]).tokens == llm.generate([5, 6], draft="none").tokens
