"""Which drafter files are taken, how they are read, and what a user is told."""

import json
import logging
import os
from pathlib import Path

import numpy as np
import pytest

import forerun
from forerun.config.settings import Settings
from forerun.drafters.dspark.files import signature
from forerun.loading.plan import LoadPlan
from tests.support import command
from tests.support.drafters import (
    drafter_config,
    drafter_weights,
    target_architecture,
    write_deepspec,
    write_llama_cpp,
    write_lucebox,
    write_zlab,
)
from tests.support.files import refused, write_gguf
from tests.support.tiny import tiny_folder

DFLASH = {"markov_rank": 0, "enable_confidence_head": False}
SHORT = {"max_tokens": 20, "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_folder("qwen2", tmp_path_factory.mktemp("files") / "target")


def plan(folder, drafter=None, **settings):
    return LoadPlan(Settings.resolve({"model": folder, "mtp": drafter, "backend": "reference", **settings}))


def written(path, write=write_llama_cpp, keys=None, tensors=None, **changes):
    config = drafter_config(**changes)
    return write(path, config, drafter_weights(config) | (tensors or {}), **keys or {})


@pytest.mark.parametrize("write", [write_llama_cpp, write_lucebox, write_zlab])
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hidden_size": 64}, "width 64, and the model's have 128"),
        ({"target_layer_ids": [0, 2]}, "taps layer 2, and the model has layers 0 to 1"),
        ({"target_layer_ids": [-2]}, "taps layer -2"),
        ({"vocab_size": 5000}, "vocabulary has 5000 ids, and the model's 288"),
        ({"mask_token_id": 288}, "mask token, 288, is outside"),
    ],
)
def test_a_drafter_that_does_not_fit(folder, tmp_path, write, changes, reason):
    with refused("does not fit the model", reason):
        plan(folder, written(tmp_path / "d", write, **changes))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"write": write_deepspec, "num_target_layers": 36}, "one with 36 layers, not 2"),
        (
            {"write": write_deepspec, "rope_is_neox_style": False},
            "rope_is_neox_style = False is not supported",
        ),
        (
            {"write": write_deepspec, "dflash_config": {"projector_type": "domino"}},
            "'domino' is not supported",
        ),
        ({"write": write_deepspec, "dflash_config": {"use_swa": True}}, "sliding_window is missing"),
        (
            {"write": write_deepspec, "dflash_config": {"use_swa": True, "swa_window_size": 3}},
            "shorter than the block",
        ),
        ({"write": write_deepspec, "dflash_config": {"output_multiplier": "2"}}, "output_multiplier must be"),
        ({"write": write_deepspec, "tensors": {"extra.weight": np.ones(2, "f")}}, "extra.weight"),
        ({"tensors": {"fc.weight": np.ones((128, 128), "f")}}, "fc.weight has shape [128, 128]"),
        ({"block_size": 1000}, "block_size must be a whole number from 1 to 32"),
        ({"block_size": 1, **DFLASH}, "drafts nothing"),
        ({"keys": {"dflash.target_layers": "1"}}, "a list of the target's layers"),
        ({"keys": {"dflash.hyper_connection.count": 4}}, "it is DeepSeek-V4's"),
        ({"keys": {"dflash.embedding_scale": -8.0}}, "embedding_scale must be"),
        ({"keys": {"forerun.drafter.version": 2}}, "a later Forerun"),
        ({"keys": {"forerun.drafter.vocabulary": [5, 288]}}, "ascending ids below 288"),
        ({"keys": {"forerun.drafter.vocabulary": [5, 5]}}, "ascending ids"),
        ({"keys": {"forerun.drafter.confidence_temperatures": [1.0]}}, "7 positive numbers"),
    ],
)
def test_an_unsupported_or_damaged_drafter(folder, tmp_path, options, reason):
    with refused(reason):
        plan(folder, written(tmp_path / "d", **options))


@pytest.mark.parametrize(
    ("architecture", "tensor", "reason"),
    [
        ("laguna-dflash-draft", "x", "not made of Qwen3 layers"),
        ("eagle2", "x", "kind 'eagle2' is not supported"),
        ("deepseek4-dspark", "x", "it is DeepSeek-V4's"),
    ],
)
def test_other_networks(folder, tmp_path, architecture, tensor, reason):
    with refused(reason):
        plan(folder, write_gguf(tmp_path / "d", {tensor: np.ones(2, "f")}, architecture=architecture))


def test_an_unknown_option_is_named(folder, tmp_path, caplog):
    plan(folder, written(tmp_path / "d", write_deepspec, dflash_config={"num_anchors": 512, "new_trick": 2}))
    assert "options that Forerun does not know ('new_trick')" in caplog.text


def test_a_mask_embedding_is_read_without_running_its_pickle(folder, tmp_path):
    import torch

    path, vector = written(tmp_path / "d", write_zlab, **DFLASH), torch.linspace(-1, 1, 128)
    file = path / "mask_embedding.pt"
    for saved in vector, vector.half()[None], {"embedding": vector.bfloat16(), "mask_token_id": 280}:
        torch.save(saved, file)
        found = plan(folder, path).drafter_sources["dspark"].file.weights["mask_embd.weight"]
        assert found.floats() == pytest.approx(vector.numpy(), abs=0.004)

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"embedding": vector, "note": MakesAFolder()}, file)
    assert plan(folder, path).drafters == ("dspark", "lookup") and not (tmp_path / "ran").exists()

    torch.save({"mask_token_id": 7, "embedding": vector}, file)
    with refused("it is for token 7, but the mask token is 280"):
        plan(folder, path)
    whole = file.read_bytes()
    for saved in vector[:5].clone(), vector.long(), [vector, vector + 1], b"", whole[:-40], whole[40:]:
        file.write_bytes(saved) if isinstance(saved, bytes) else torch.save(saved, file)
        with refused("not one vector of 128 floats"):
            plan(folder, path)


def test_another_vocabulary_of_the_same_size(folder, tmp_path):
    from gguf.vocab import bytes_to_unicode

    tokens = [*bytes_to_unicode().values(), "ab"]
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "token_type": [1] * 257, "merges": ["a b"]}
    with refused("another vocabulary"):
        plan(folder, written(tmp_path / "d", keys={f"tokenizer.ggml.{key}": x for key, x in keys.items()}))


def test_a_drafter_is_no_model(tmp_path):
    with refused("this is a drafter", "--mtp"):
        plan(written(tmp_path / "d"))


@pytest.mark.parametrize(
    ("write", "causal"),
    [(write_zlab, (True, False)), (write_lucebox, (True, False)), (write_llama_cpp, (False, False))],
)
def test_sliding_windows(folder, tmp_path, write, causal):
    windows = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
    config = plan(folder, written(tmp_path / "d", write, **windows)).drafter_sources["dspark"].file.config
    assert (tuple(config.trunk.summary()["windows"]), config.causal) == ((12, 0), causal)


def test_zlabs_newer_config_and_default_taps(tmp_path):
    target = tiny_folder(
        "qwen2", tmp_path / "target", num_hidden_layers=9, hidden_size=32, intermediate_size=32
    )
    path = written(tmp_path / "d", write_zlab, hidden_size=32, num_target_layers=9, **DFLASH)
    config = json.loads((path / "config.json").read_text())
    config["dflash_config"] = {"block_size": config.pop("block_size"), "mask_token_id": 3}
    config["rope_parameters"] = {"rope_theta": config.pop("rope_theta") * 10}
    (path / "config.json").write_text(json.dumps(config))
    found = plan(target, path).drafter_sources["dspark"].file.config
    assert (found.taps, found.block, found.first_row, found.trunk.ropes[0].base) == ((1, 6), 7, 1, 1e7)


@pytest.mark.parametrize("size", [270, 320])
def test_a_vocabulary_that_is_padded_otherwise(folder, tmp_path, size):
    path = written(tmp_path / "d", vocab_size=size, mask_token_id=0)
    with forerun.load(folder, mtp=path, threads=1, dspark_confidence=0, **SHORT | {"max_tokens": 80}) as llm:
        reply = llm.generate([287], min_p=0, temperature=5)
        assert reply.tokens == llm.generate([287], min_p=0, temperature=5, speculate=False).tokens
    assert reply.stats.proposed and max(reply.tokens) >= 270


def test_the_plan_counts_the_drafter_but_no_copies_of_the_targets_tables(folder, tmp_path):
    borrowing = plan(folder, written(tmp_path / "a"))
    needs, weights = (
        borrowing.needs(1024),
        sum(x.size * 4 for x in drafter_weights(drafter_config()).values()),
    )
    assert needs.drafter > weights + needs.key_values  # as many layers, and as wide, as the target
    assert plan(folder, written(tmp_path / "b", write_deepspec)).needs(1024) == needs
    assert (
        plan(tiny_folder("qwen2", tmp_path / "other", seed=5), tmp_path / "b").needs(1024).drafter
        > needs.drafter
    )


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    monkeypatch.setattr("forerun.drafters.dspark.source.SHIPPED", tmp_path)
    keys = {
        "forerun.drafter.target_signature": signature(target_architecture()),
        "forerun.drafter.target": "tiny",
    }
    return written(tmp_path / "tiny.dspark.gguf", keys=keys)


def test_a_shipped_drafter_is_for_its_own_target_in_any_quantization(folder, shipped, tmp_path, caplog):
    for quant in ("none", "q4_0"):
        assert plan(folder, quant=quant).drafters == ("dspark", "lookup")
    assert plan(folder, draft="lookup").drafters == ("lookup",)
    relative = tiny_folder("qwen2", tmp_path / "relative", seed=5)
    assert plan(relative).drafters == ("lookup",)
    for settings in ({"dspark": True}, {"draft": "dspark"}):
        with pytest.raises(forerun.SettingsError, match=r"needs a DSpark drafter.* --mtp"):
            plan(relative, **settings)
    assert not caplog.text
    assert plan(relative, shipped).drafters == ("dspark", "lookup")
    assert "trained on other weights (tiny)" in caplog.text


@pytest.mark.skipif("FORERUN_PEER" not in os.environ, reason="needs SmolLM2 as llama.cpp converts it")
@pytest.mark.parametrize("name", ["360M-F16", "360M-Q8_0", "360M-Q4_K_M", "135M-Q8_0"])
def test_the_real_shipped_drafter_knows_its_model(name):
    drafters = plan(Path(os.environ["FORERUN_PEER"], "models", f"{name}.gguf")).drafters
    assert ("dspark" in drafters) == name.startswith("360M")


@pytest.mark.parametrize(("changes", "said"), [({}, "confidence: yes"), (DFLASH, "confidence: no")])
def test_without_a_confidence_head_the_threshold_is_ignored(folder, tmp_path, caplog, changes, said):
    caplog.set_level(logging.INFO)
    path = written(tmp_path / "d", **changes)
    with forerun.load(folder, mtp=path, backend="reference", dspark_confidence=1, **SHORT) as llm:
        stats = llm.generate("Hello").stats
    assert said in caplog.text
    assert ("--dspark-confidence is ignored" in caplog.text) == bool(stats.proposed) == bool(changes)


def test_speculation_changes_by_request_and_at_run_time(folder, shipped):
    with forerun.load(folder, backend="reference", scheduler="cost", **SHORT) as llm:
        plain = llm.generate("Hello", draft="none")
        whole = llm.generate("Hello", dspark_confidence=0, pauses=False)
        assert (plain.stats.proposed, whole.stats.draft_lengths.most_common(1)[0][0]) == (0, 7)
        assert plain.tokens == whole.tokens
        with pytest.raises(forerun.SettingsError, match="model is not loaded; there is dspark, lookup"):
            llm.configure(draft="model")
        assert llm.policy().scheduler == "cost"
        llm.configure(dspark_confidence=1, pauses=False)
        assert llm.generate("Hello").stats.proposed == 0


def test_ds4s_command_line(folder, tmp_path):
    done = command.forerun(
        *("run", "-m", folder, "--backend", "reference", "--mtp", written(tmp_path / "d"), "--dspark"),
        *("--dspark-confidence", 0, "-p", "Hello", "-n", 12, "--ignore-eos", "--temp", 0, "--verbose"),
        env={"DS4_DSPARK_STATS": "1", "DS4_DSPARK_SCHEDULER": "0"},
    )
    assert done.returncode == 0, done.stderr
    for phrase in ("confidence: yes", "threshold scheduler", "cycle 1: dspark -", "(0 of 7 accepted) then '"):
        assert phrase in done.stderr
    for key in ("accept_rate", "avg_accept", "net_saved", "scheduler_skips", "tail_skips", "draft_len_hist"):
        assert f" {key}=" in done.stderr
    assert "\x1b[3" not in done.stdout


def test_verbose_colours_text_by_its_source(folder):
    flags = "-m", folder, "--mtp", folder, "--backend", "reference", "--dspark-confidence", 0, "--no-pauses"
    with command.Terminal(
        "run", *flags, "-p", "Hi", "-n", 12, "--temp", 0, "--verbose", env={"NO_COLOR": ""}
    ) as run:
        shown = run.until(None)
    assert "\x1b[33m" in shown and "(8 of 8 accepted)" in shown


def test_a_verbose_streams_pieces_name_their_source(folder):
    options = {"mtp": folder, "dspark_confidence": 0, "pauses": False, "verbose": True, "temperature": 0}
    with forerun.load(folder, backend="reference", **options, **SHORT) as llm:
        stream = llm.stream("Hello")
        pieces, reply = list(stream), stream.result()
    assert "".join(pieces) == reply.text
    assert [cycle.accepted for cycle in reply.cycles] == [8, 8, 0]
    assert {piece.source for piece in pieces} == {"", "model"}


def test_bench_spec_compares_families_and_settings(folder, tmp_path):
    lines = [
        {"family": "a", "prompt": "one"},
        {"family": "a", "prompt": "two"},
        {"family": "b", "prompt": "x"},
    ]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = "bench", "spec", "-m", folder, "--backend", "reference", "--prompts", tmp_path / "p.jsonl"
    also = "--mtp", written(tmp_path / "d"), "--also", "draft=none", "--repeats", 1
    found = command.records(*flags, *also, "-n", 6, "--ignore-eos")
    means = [(each["settings"], each["family"], each["prompts"]) for each in found if "prompts" in each]
    assert means == [
        (name, *family) for name in ("as given", "draft=none") for family in (("a", 2), ("b", 1), ("all", 3))
    ]
    assert all(each["output_match"] and each["speed_up"] > 0 for each in found)
    assert "--also takes settings" in command.refusal(*flags, "--also", "lookup")
