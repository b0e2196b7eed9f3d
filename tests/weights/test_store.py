"""Listing, pulling and removing models, in stores of the tests' own."""

import hashlib
import io
import json
import logging
import shutil

import numpy as np
import pytest

from forerun.cache.files import CacheFiles
from forerun.cli import store as commands
from forerun.cli.suggest import suggestions
from forerun.contracts.errors import SettingsError
from forerun.models.registry import FAMILIES
from forerun.models.source import vet_model
from forerun.weights import catalogue
from forerun.weights.catalogue import CatalogueEntry
from forerun.weights.drafter_search import find_drafter
from forerun.weights.hub_cache import hub_cache
from forerun.weights.hub_names import HubName
from forerun.weights.model_cache import ModelCache
from forerun.weights.pulling import pull
from forerun.weights.removal import plan_leftovers, plan_removal
from forerun.weights.source import open_checkpoint
from forerun.weights.store import find_stored, stored_models
from tests.support.converted import converted_path
from tests.support.files import refused, write_gguf
from tests.support.hub import REPO, WEIGHTS

MODEL, OTHER = converted_path("qwen3").read_bytes(), converted_path("qwen2").read_bytes()


def files_under(*folders):
    found = (path for folder in folders for path in folder.rglob("*"))
    return {path for path in found if not path.is_dir() and path.name != "CACHEDIR.TAG"}


def names():
    return [model.name for model in stored_models()]


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


@pytest.fixture
def drafter(tmp_path):
    tensors = {"fc.weight": np.ones((8, 8), np.float32)}
    return write_gguf(tmp_path / "drafter.gguf", tensors, architecture="dflash").read_bytes()


@pytest.fixture
def catalogued(hub, monkeypatch):
    """REPO is `tiny:1b`, and drafts with a sibling."""
    hub.others["owner/small"] = {"small-Q8_0.gguf": OTHER}
    entry = CatalogueEntry(["tiny:1b", "tiny"], REPO, "tiny", "llama", 1, 8.5, drafter="owner/small")
    monkeypatch.setattr(catalogue, "entries", lambda: (entry,))
    return hub


def test_a_pulled_model_is_listed_and_then_leaves_nothing(hub, tmp_path):
    model = pull(REPO)
    assert stored_models() == [model]
    assert (model.name, model.format, model.architecture, model.last_used) == (
        REPO,
        "safetensors",
        "llama",
        None,
    )
    assert (model.weight_bytes, model.digest) == (
        len(hub.files[WEIGHTS]),
        hashlib.sha256(hub.files[WEIGHTS]).hexdigest(),
    )

    origin = next(iter(open_checkpoint(REPO).tensors.values())).origin
    put(ModelCache(model.path / WEIGHTS).folder / "a.packed", bytes(5000))
    for weights in origin, "another model's":
        pages = CacheFiles(tmp_path / "pages", 1 << 20, weights)
        pages.write("a" * 40 + ".kv", bytes(3000))
        pages.close()
        assert pages.read("a" * 40 + ".kv", 3000) == bytes(3000)
    used = find_stored(f"hf.co/{REPO.upper()}:latest")
    assert used.last_used
    assert 8000 < used.cache_bytes < 9000

    removal = plan_removal(REPO)
    everything = files_under(hub_cache(), tmp_path / "ours", tmp_path / "pages")
    before = sum(path.stat().st_size for path in everything if not path.is_symlink())
    removal.carry_out()
    [page] = files_under(hub_cache(), tmp_path / "ours", tmp_path / "pages")
    assert (page.name, removal.nbytes) == ("a" * 40 + ".kv", before - page.stat().st_size)
    assert not [*hub_cache().rglob("*tiny*"), *(tmp_path / "ours").glob("weights/*")]


def test_a_name_is_never_a_path_and_never_a_request(hub, tmp_path):
    put(tmp_path / "a" / "b.gguf", MODEL)
    for name in (
        "published",
        "a/b.gguf",
        str(tmp_path / "published"),
        "../published",
        "",
        "\0",
        "x" * 5000,
        REPO,
    ):
        assert find_stored(name) is None
        with refused("no stored model"):
            plan_removal(name)
    assert hub.requests == 0
    with refused("no model of this name"):
        pull(str(tmp_path / "published"))


def test_one_type_of_several_is_removed_alone_and_the_last_takes_the_drafter(hub, drafter, tmp_path, caplog):
    hub.files = {"m-Q4_K_M.gguf": MODEL, "m-Q8_0.gguf": OTHER, "dflash-m-Q8_0.gguf": drafter}
    with caplog.at_level(logging.INFO):
        first = pull(REPO)
    assert "dflash-m-Q8_0 (0 KiB)" in caplog.text
    pull(f"{REPO}:q8_0")
    assert names() == [f"{REPO}:Q4_K_M", f"{REPO}:Q8_0"]
    assert find_drafter(open_checkpoint(REPO)).path == first.path.with_name("dflash-m-Q8_0.gguf")
    with refused("several models"):
        plan_removal(REPO)
    removal = plan_removal(first.name)
    assert (removal.drafter, removal.nbytes) == (None, find_stored(first.name).size)
    removal.carry_out()
    assert find_drafter(open_checkpoint(REPO)).path.read_bytes() == drafter
    assert open_checkpoint(REPO).path.read_bytes() == OTHER
    plan_removal(REPO).carry_out()
    assert not files_under(hub_cache(), tmp_path / "ours")


def test_a_drafter_that_came_first_is_not_the_model(hub, drafter):
    hub.files = {"m-Q8_0.gguf": MODEL, "mtp-m-Q4_K_M.gguf": drafter}
    assert pull(f"{REPO}:mtp-m-Q4_K_M.gguf").is_drafter
    assert names() == []
    assert open_checkpoint(REPO).path.name == "m-Q8_0.gguf"


def test_the_catalogues_drafter_comes_and_goes_with_its_model(catalogued, tmp_path):
    checkpoint = open_checkpoint("tiny")
    assert (checkpoint.name, find_drafter(checkpoint).command) == (REPO, "forerun pull owner/small")
    requests = catalogued.requests
    assert find_drafter(open_checkpoint("TINY:1b", drafter=True)).path is None
    assert catalogued.requests == requests
    pull("tiny")
    assert find_drafter(checkpoint).path.read_bytes() == OTHER
    removal = plan_removal("tiny")
    assert removal.drafter == "owner/small:Q8_0"
    removal.carry_out()
    assert not files_under(hub_cache(), tmp_path / "ours")


def test_a_sibling_that_was_run_itself_stays(catalogued):
    open_checkpoint("tiny", drafter=True)
    assert names() == ["owner/small:Q8_0", REPO]
    open_checkpoint("owner/small")
    plan_removal("tiny").carry_out()
    assert names() == ["owner/small:Q8_0"]


def test_the_command_that_gets_a_drafter_is_not_refused_as_a_model_would_be(hub, drafter):
    hub.files = {"d-Q8_0.gguf": drafter}
    with refused("drafter"):
        open_checkpoint(REPO, vet=vet_model)
    assert not hub.fetched()
    assert pull(REPO, vet=vet_model).is_drafter
    assert names() == []


def test_a_model_that_is_opened_by_its_path_in_the_store_has_its_name_and_counts_as_used(hub):
    assert open_checkpoint(str(pull(REPO).path)).name == REPO
    assert find_stored(REPO).last_used


def test_a_drafter_that_cannot_be_had_costs_a_notice(catalogued, caplog):
    catalogued.others.clear()
    assert pull("tiny").name == REPO
    assert "its drafter is not" in caplog.text


def test_other_programs_models_run_by_name_and_are_never_deleted(hub, tmp_path):
    ollama, digest = tmp_path / "home/.ollama/models", hashlib.sha256(MODEL).hexdigest()
    layers = [{"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}]
    manifests = ollama / "manifests/registry.ollama.ai/library"
    put(
        manifests / "qwen3/latest",
        json.dumps({"layers": layers, "config": {"digest": "sha256:" + "1" * 64}}).encode(),
    )
    put(ollama / "blobs" / f"sha256-{'1' * 64}", b'{"file_type": "Q4_0"}')
    for tag, damaged in enumerate([b"", b"[]", b'{"layers": null}', b'{"layers": [3]}', b'{"layers": []}']):
        put(manifests / "cloud" / str(tag), damaged)
    paths = {
        "qwen3": put(ollama / "blobs" / f"sha256-{digest}", MODEL),
        "studio/m-GGUF": put(tmp_path / "home/.lmstudio/models/studio/m-GGUF/m-Q6_K.gguf", MODEL),
        "hf.co/org/a_b-GGUF:q8_0": put(tmp_path / "llama.cpp/org_a_b-GGUF_a_b-Q8_0.gguf", MODEL),
    }
    assert [(model.name, model.type, model.source) for model in stored_models()] == [
        ("org/a_b-GGUF:Q8_0", "Q8_0", "llama.cpp"),
        ("qwen3:latest", "Q4_0", "ollama"),
        ("studio/m-GGUF:Q6_K", "Q6_K", "lmstudio"),
    ]
    before = files_under(tmp_path)
    assert open_checkpoint(paths["qwen3"]).name == "qwen3:latest"
    for name, path in paths.items():
        assert open_checkpoint(name).path == path
        removal = plan_removal(name)
        assert "stay" in removal.kept
        removal.carry_out()
    assert (files_under(tmp_path), hub.requests) == (before, 0)


def test_links_out_of_the_cache_are_not_followed(hub, tmp_path):
    weights = pull(REPO).path / WEIGHTS
    outside = put(tmp_path / "mine" / WEIGHTS, weights.read_bytes())
    weights.unlink()
    weights.symlink_to(outside)
    weights.with_name("more").symlink_to(outside.parent)
    plan_removal(REPO).carry_out()
    assert outside.exists()
    assert not [*hub_cache().glob("models--*")]


def test_a_blob_that_repositories_share_goes_with_the_last(hub):
    hub.files = hub.others["owner/copy"] = {"m-Q8_0.gguf": MODEL}
    shared = put(hub_cache() / "blobs/ab" / ("ab" * 32), MODEL)
    for repo in REPO, "owner/copy":
        blob = pull(repo).path.resolve()
        blob.unlink()
        blob.symlink_to(shared)
    plan_removal(REPO).carry_out()
    assert open_checkpoint("owner/copy").path.read_bytes() == MODEL
    plan_removal("owner/copy").carry_out()
    assert not files_under(hub_cache())


def test_an_unfinished_download_and_the_caches_of_deleted_models_can_be_removed(hub, tmp_path):
    hub.cuts = [5000, *[0] * 5]
    with refused("resume"):
        pull(REPO)
    plan_removal(REPO).carry_out()
    assert not files_under(hub_cache())
    open_checkpoint(REPO)
    assert not plan_leftovers().paths
    shutil.rmtree(hub_cache())
    put(tmp_path / "ours/weights/0123.packed", b"of the earlier format")
    plan_leftovers().carry_out()
    assert not files_under(tmp_path / "ours")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("smolm3", "smollm3"),
        ("qwen3.8-27b", "qwen3.8:27b"),
        ("HuggingFaceTB/SmolLM3-3", "HuggingFaceTB/SmolLM3-3B"),
    ],
)
def test_a_near_miss(hub, typed, meant):
    with refused(f"did you mean {meant}?"):
        open_checkpoint(typed)


def test_the_catalogue_is_consistent():
    assert len({*catalogue.short_names()}) == len(catalogue.short_names())
    for entry in catalogue.entries():
        assert all(HubName.parse(source) for source in (entry.source, entry.drafter) if source)
        assert all(catalogue.expand(name.upper()) == entry.source for name in entry.names)
        assert bool(entry.drafter) == bool(entry.drafter_gb)
    assert catalogue.expand("qwen3:8b-q8_0") == "Qwen/Qwen3-8B-GGUF:Q8_0"


@pytest.mark.parametrize(
    ("file", "shape", "base"),
    [
        ("x", (36, 4096, 151936), "Qwen3-8B"),
        ("Qwen3.6-27B-UD-Q4_K_XL", (64, 5120, 248320), "Qwen3.6-27B"),
        ("qwen3_coder_30b_a3b.q8", (48, 2048, 151936), "Qwen3-Coder-30B-A3B"),
        ("Qwen3-8B-pruned", (20, 4096, 151936), None),
    ],
)
def test_a_copy_is_known_under_any_name(tmp_path, file, shape, base):
    keys = {"llama.block_count": shape[0], "llama.embedding_length": shape[1]}
    path = write_gguf(
        tmp_path / f"{file}.gguf", {"token_embd.weight": np.ones((shape[2], 1), np.float16)}, keys
    )
    entry = catalogue.entry_for(open_checkpoint(path))
    assert (entry and entry.base) == base


def test_suggestions_fit_and_can_run(hub):
    found = {each["name"]: each for each in suggestions(8 << 30, 50e9)}
    assert "qwen3.8:27b" not in found
    assert found["qwen3:8b"]["floor_tps"] == pytest.approx(50 / 5.03, rel=0.02)  # its Q4_K_M file has 5.03 GB
    offered = {each["name"] for each in suggestions(1 << 50, 50e9)}
    assert all(entry.architecture in FAMILIES for entry in catalogue.entries() if entry.names[0] in offered)


def test_the_commands(catalogued, capsys, monkeypatch):
    commands.pull(["tiny"], drafter=False)
    commands.list_models()
    assert "owner/small (not pulled)  never" in capsys.readouterr().out
    commands.list_models(as_json=True)
    record = json.loads(capsys.readouterr().out)
    assert (record["name"], record["drafter"], record["drafter_stored"]) == (REPO, "owner/small", False)
    with refused("'tinny'"):
        commands.remove([REPO, "tinny"], yes=True)
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    commands.remove([REPO])
    assert f"Remove {REPO}, and free" in capsys.readouterr().err
    with pytest.raises(SettingsError, match="--yes"):
        commands.remove([REPO])
    assert names() == [REPO]
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    commands.remove([REPO])
    assert names() == []
