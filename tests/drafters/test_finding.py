"""With no flag, a model drafts with the drafter that is on disk, and runs whatever is wrong with that."""

import json
import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest

import forerun
from forerun.backends.reference import ReferenceBackend
from forerun.cli.store import list_models
from forerun.config.settings import Settings
from forerun.contracts.backend import Capabilities
from forerun.drafters.dspark.trained import store_trained
from forerun.loading.plan import LoadPlan
from forerun.models.source import Source
from forerun.train import export
from forerun.train.network import Network
from forerun.train.plan import choose_shape
from forerun.weights import catalogue
from forerun.weights.catalogue import CatalogueEntry
from forerun.weights.pulling import pull
from forerun.weights.store import locate
from tests.support.converted import converted_path
from tests.support.drafters import drafter_config, drafter_weights, write_deepspec, write_llama_cpp
from tests.support.hub import REPO, WEIGHTS, imitation_hub
from tests.support.tiny import tiny_folder

DRAFTER = "owner/drafter"


def plan(model=REPO, available=None, headers_only=False, **settings):
    settings = Settings.resolve({"model": model, "backend": "reference", **settings})
    return LoadPlan(settings, available=available, headers_only=headers_only)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def drafter_files(path, **changes):
    config = drafter_config(**changes)
    return files_of(write_deepspec(path, config, drafter_weights(config)))


@pytest.fixture
def hub(tmp_path, monkeypatch, caplog):
    """It has REPO, and the drafter that the catalogue names for that."""
    caplog.set_level(logging.INFO, "forerun")
    monkeypatch.setenv("FORERUN_CACHE_DIR", str(tmp_path / "ours"))
    entry = CatalogueEntry(["tiny"], REPO, "tiny", "qwen2", 1, 8.5, shape=[2, 128, 288], drafter=DRAFTER)
    monkeypatch.setattr(catalogue, "entries", lambda: (entry,))
    with imitation_hub(tmp_path, monkeypatch) as server:
        server.publish(tiny_folder("qwen2", tmp_path / "published"))
        server.others[DRAFTER] = drafter_files(tmp_path / "drafter")
        yield server


@pytest.mark.parametrize("kind", ["dspark", "model"])
def test_the_drafter_comes_with_the_model_and_then_needs_no_network(hub, tmp_path, kind):
    if kind == "model":
        hub.others[DRAFTER] = files_of(tiny_folder("llama", tmp_path / "sibling", num_hidden_layers=1))
    options = {"dspark_confidence": 0, "pauses": False, "max_tokens": 6, "ignore_eos": True, "seed": 1}
    with forerun.load(REPO, backend="reference", **options) as llm:
        reply = llm.generate("Hello")
        assert reply.stats.proposed_by[kind] and reply.tokens == llm.generate("Hello", draft="none").tokens
    requests = hub.requests
    assert plan().drafters == (kind, "lookup")
    assert plan(draft=kind).drafters == (kind,)
    assert plan(draft="lookup").drafters == ("lookup",)
    assert plan(shutil.copytree(tmp_path / "published", tmp_path / "renamed")).drafters == (kind, "lookup")
    assert hub.requests == requests


def test_a_model_on_disk_prints_the_command_that_gets_its_drafter(hub, caplog):
    pull(REPO, drafter=False)
    requests = hub.requests
    assert plan(draft="lookup").drafters == ("lookup",) and not caplog.text
    assert plan().drafters == ("lookup",) and hub.requests == requests
    [line] = caplog.messages
    pull(line.partition("forerun pull ")[2])
    assert plan().drafters == ("dspark", "lookup")


def test_a_trained_drafter_is_listed_and_no_other_is_suggested(hub, tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.setattr("forerun.drafters.dspark.trained.trained_folder", lambda: tmp_path / "trained")
    pull(REPO, drafter=False)
    source = Source(REPO, "none")
    network = Network(choose_shape(source.architecture, source.tokenizer, 1)).requires_grad_(False)
    made = export.Export(network, export.Calibration(np.ones(7), np.zeros(7)), None)
    path = tmp_path / "d.gguf"
    export.write_export(path, made, export.stored_tensors(network), source.checkpoint, source.architecture)
    store_trained(path, source.architecture)
    assert plan().drafters == ("dspark", "lookup") and "forerun pull" not in caplog.text
    list_models(as_json=True)
    assert json.loads(capsys.readouterr().out)["drafter"] == "trained here"


def test_a_drafter_beside_a_gguf(tmp_path):
    model = shutil.copy(converted_path("qwen2"), tmp_path / "m-BF16.gguf")
    width = plan(model).source.architecture.config.width
    small = {"intermediate_size": 8, "head_dim": 4, "markov_rank": 0, "enable_confidence_head": False}
    config = drafter_config(hidden_size=width, num_hidden_layers=1, target_layer_ids=[0], **small)
    write_llama_cpp(tmp_path / "dflash-other-F32.gguf", config, drafter_weights(config))
    assert plan(model).drafters == ("lookup",)
    write_llama_cpp(tmp_path / "dflash-m-F32.gguf", config, drafter_weights(config))
    assert plan(model).drafters == ("dspark", "lookup")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"target_layer_ids": [9]}, "taps layer 9"),
        ({"model_type": "gemma3_text"}, "layers are 'gemma3_text' is not supported"),
        ({"architectures": None, "speculators_model_type": "peagle"}, "kind 'peagle' is not supported"),
        ({}, "truncated"),
    ],
)
def test_a_drafter_that_cannot_be_used_costs_a_notice(hub, tmp_path, caplog, changes, reason):
    hub.others[DRAFTER] = drafter_files(tmp_path / "other", **changes)
    pull(REPO)
    if not changes:
        (locate(DRAFTER) / WEIGHTS).write_bytes(hub.others[DRAFTER][WEIGHTS][:-9])
    assert plan().drafters == ("lookup",)
    assert f"the drafter {DRAFTER} is not used" in caplog.text and reason in caplog.text
    with pytest.raises(forerun.ModelError, match=reason):
        plan(mtp=DRAFTER)


def test_a_drafter_whose_weights_the_backend_lacks_costs_a_notice(hub, monkeypatch, caplog):
    floats = Capabilities(weight_types=frozenset(["F32"]))
    monkeypatch.setattr(ReferenceBackend, "capabilities", floats)
    assert plan(quant="none").drafters == ("lookup",)
    assert "the dspark drafter is not used: the reference backend does not support Q8_0" in caplog.text


def test_a_drafter_that_is_too_large_costs_a_notice(hub, caplog):
    needs = plan().needs(4096)
    alone = replace(needs, drafter=0).total
    assert plan(available=needs.total).drafters == ("dspark", "lookup") and "not used" not in caplog.text
    for settings in {}, {"context": 4096}:
        tight = plan(available=alone, **settings)
        assert (tight.drafters, tight.context) == (("lookup",), 4096)
    assert "the dspark drafter is not used: with it, a context of 4096 needs" in caplog.text
    for asked in {"mtp": DRAFTER}, {"draft": "dspark"}, {"dspark": True}:
        with pytest.raises(forerun.CapacityError):
            _ = plan(available=alone, context=4096, **asked).context


def test_a_plan_from_headers_downloads_no_weights(hub):
    assert plan(headers_only=True).drafters == ("lookup",)
    assert plan(headers_only=True, mtp=DRAFTER).needs(256).drafter > 0
    assert WEIGHTS not in hub.fetched()
