"""The hub's client, against a small imitation of the hub on loopback."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants, file_download

from forerun.contracts.errors import ModelError
from forerun.models import read_architecture, vet_config
from forerun.weights import download, hub_progress, listing
from forerun.weights.hub_cache import hub_cache
from forerun.weights.source import open_checkpoint
from tests.support.converted import DATA, converted_path
from tests.support.files import refused, shard_folder, write_gguf
from tests.support.hub import REPO, WEIGHTS, serving


def assert_arrived(hub, checkpoint):
    assert (checkpoint.path / WEIGHTS).read_bytes() == hub.files[WEIGHTS]


@pytest.mark.parametrize("sharded", [False, True])
def test_only_the_needed_files_are_fetched_and_only_once(hub, tmp_path, sharded):
    if sharded:
        hub.publish(shard_folder(tmp_path / "published"))
    needed = set(hub.files)
    unwanted = [
        "README.md",
        "pytorch_model.bin",
        "consolidated.safetensors",
        "onnx/config.json",
        "m-Q8_0.gguf",
    ]
    hub.files |= dict.fromkeys(unwanted, b"unwanted")
    checkpoint = open_checkpoint(REPO)
    assert (checkpoint.name, read_architecture(checkpoint).name) == (REPO, "llama")
    assert hub.fetched() == needed

    requests = hub.requests
    assert open_checkpoint(REPO).path == checkpoint.path
    assert open_checkpoint(f"{REPO}:Q4_0").quant == "q4_0"
    assert hub.requests == requests
    found = huggingface_hub.try_to_load_from_cache(REPO, "config.json", cache_dir=hub_cache())
    assert found == str(checkpoint.path / "config.json")


def test_a_model_without_a_tokenizer_is_cached_too(hub):
    del hub.files["tokenizer.json"]
    open_checkpoint(REPO)
    hub.status = 500
    assert_arrived(hub, open_checkpoint(REPO))


def test_weights_that_another_program_cached_are_completed(hub):
    (open_checkpoint(REPO).path / "tokenizer.json").unlink()
    assert (open_checkpoint(REPO).path / "tokenizer.json").read_bytes() == hub.files["tokenizer.json"]
    assert hub.starts() == [0]


@pytest.fixture
def gguf_hub(hub):
    names = ["m-BF16", "m-F16", "m.Q4_K_M", "m-Q4_K_S", "m-UD-Q4_K_XL", "m-Q6_K", "m-Q6_K_L", "m_q5_0"]
    names += ["m-Q4_0_4_4", "mmproj-F32", "mmproj-F16"]
    hub.files = {f"{name}.gguf": converted_path("qwen3").read_bytes() for name in names}
    hub.files |= {f"Q8_0/{path.name}": path.read_bytes() for path in DATA.glob("llama-fused-split-*")}
    return hub


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        ("", "m.Q4_K_M"),
        (":f16", "m-F16"),
        (":Q6_K", "m-Q6_K"),
        (":Q5_0", "m_q5_0"),
        (":Q4_K_XL", "m-UD-Q4_K_XL"),
        (":UD-Q4_K_XL", "m-UD-Q4_K_XL"),
        (":m-BF16.gguf", "m-BF16"),
    ],
)
def test_a_tag_picks_one_gguf(gguf_hub, tag, name):
    assert open_checkpoint(REPO + tag).path.name == f"{name}.gguf"
    assert gguf_hub.fetched() == {f"{name}.gguf"}
    gguf_hub.status = 500
    assert open_checkpoint(REPO + tag).path.name == f"{name}.gguf"


@pytest.mark.parametrize("tag", ["Q4_K", "Q4_0", "F32", "K_M"])
def test_a_tag_that_matches_nothing_lists_the_choices(gguf_hub, tag):
    with refused(f"no GGUF file matches {tag}", "m.Q4_K_M"):
        open_checkpoint(f"{REPO}:{tag}")


def test_a_split_gguf_is_fetched_whole_and_mended(gguf_hub):
    first = open_checkpoint(f"{REPO}:Q8_0").path
    assert gguf_hub.fetched() == {name for name in gguf_hub.files if name.startswith("Q8_0/")}
    max(first.parent.iterdir()).unlink()
    assert read_architecture(open_checkpoint(f"{REPO}:Q8_0")).name == "llama"


def test_a_dropped_connection_resumes_for_as_long_as_it_gains(hub):
    hub.cuts = [1000, 0, 0, 1000, 1000, 1000]
    assert_arrived(hub, open_checkpoint(REPO))
    assert hub.starts() == [0, 1000, 1000, 1000, 2000, 3000, 4000]


def test_a_failed_download_resumes_in_the_next_run(hub):
    hub.cuts = [5000, *[0] * 5]
    with refused(REPO, "resume"):
        open_checkpoint(REPO)
    assert_arrived(hub, open_checkpoint(REPO))
    assert hub.starts()[-1] == 5000


def test_ctrl_c_keeps_what_has_arrived(hub):
    reports = []

    def interrupt(label, done, total):
        if WEIGHTS in label:
            reports.append((done, total))
            if done > 3000:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        open_checkpoint(REPO, progress=interrupt)
    assert_arrived(hub, open_checkpoint(REPO))
    assert reports == [(done, len(hub.files[WEIGHTS])) for done in (1000, 2000, 3000, 4000)]
    assert hub.starts() == [0, 3000]


def test_a_server_that_ignores_ranges(hub):
    hub.cuts, hub.ranges = [5000], False
    assert_arrived(hub, open_checkpoint(REPO))


def test_a_damaged_download_is_discarded(hub):
    hub.corrupt = [WEIGHTS]
    with refused(WEIGHTS, "damaged"):
        open_checkpoint(REPO)
    hub.corrupt = []
    assert_arrived(hub, open_checkpoint(REPO))


def test_deleting_a_damaged_cached_file_fetches_it_again(hub):
    path = open_checkpoint(REPO).path / WEIGHTS
    path.write_bytes(hub.files[WEIGHTS][:-1])
    with refused(path, "truncated"):
        open_checkpoint(REPO)
    path.unlink()
    assert_arrived(hub, open_checkpoint(REPO))


def test_a_redirect_to_storage_keeps_the_range_and_drops_the_token(hub):
    with serving() as storage:
        storage.files, storage.cuts, hub.storage = hub.files, [5000], storage
        assert_arrived(hub, open_checkpoint(REPO))
    assert storage.starts() == [0, 5000]
    assert (hub.tokens, storage.tokens) == ({"Bearer hf_stranger"}, {None})


def test_two_at_once_share_one_download(hub):
    with ThreadPoolExecutor(2) as pool:
        for checkpoint in pool.map(lambda _: open_checkpoint(REPO, progress=lambda *_: None), range(2)):
            assert_arrived(hub, checkpoint)
    assert hub.starts() == [0]


def test_without_symbolic_links(hub, monkeypatch):
    monkeypatch.setattr(file_download, "are_symlinks_supported", lambda *_, **__: False)
    assert_arrived(hub, open_checkpoint(REPO))
    assert not list(hub_cache().glob("*/blobs/*"))


def test_files_of_other_sizes_are_left_wholly_to_the_library(hub, monkeypatch):
    monkeypatch.setattr(download, "RESUMED_SIZES", ())
    reports = []
    assert_arrived(hub, open_checkpoint(REPO, progress=lambda *report: reports.append(report)))
    assert reports[-1] == (f"Downloading {WEIGHTS}", *[len(hub.files[WEIGHTS])] * 2)


@pytest.mark.parametrize("terminal", [False, True])
def test_the_bar_is_drawn_only_on_a_terminals_stderr(hub, monkeypatch, capsys, terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(hub_progress.Console, "is_terminal", terminal)
    open_checkpoint(REPO)
    out, err = capsys.readouterr()
    assert out == ""
    assert f"Downloading {WEIGHTS}" in err if terminal else err == ""


def test_a_gated_repository_needs_the_token(hub, monkeypatch):
    hub.gated = True
    with refused(REPO, "gated", "HF_TOKEN"):
        open_checkpoint(REPO)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    assert_arrived(hub, open_checkpoint(REPO))


@pytest.mark.parametrize("source", ["owner/unknown", "published/mistyped", "owner/two--hyphens"])
def test_an_unknown_repository_or_a_mistyped_path(hub, source):
    with refused(source, "no such file, folder or repository"):
        open_checkpoint(source)
    assert not hub_cache().exists()


@pytest.mark.parametrize(("status", "cause"), [(403, "refuses access"), (503, "try again later")])
def test_a_hub_that_says_no(hub, status, cause):
    hub.status = status
    with refused(REPO, f"HTTP {status}", cause):
        open_checkpoint(REPO)


def test_no_network(hub):
    hub.shutdown()
    hub.server_close()
    with refused(REPO, "cannot be reached"):
        open_checkpoint(REPO)


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with refused(REPO, "HF_HUB_OFFLINE"):
        open_checkpoint(REPO)
    assert hub.requests == 0


def test_a_full_disk_is_foreseen(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    with refused(REPO, "GB free"):
        open_checkpoint(REPO)
    assert hub.starts() == []


def test_a_cache_that_cannot_be_written(hub):
    hub_cache().touch()
    with refused(hub_cache()):
        open_checkpoint(REPO)


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"model_type": "rwkv"}, "'rwkv'"), ({"quantization_config": {"quant_method": "hqq"}}, "'hqq'")],
)
def test_a_model_that_cannot_run_is_not_fetched(hub, config, cause):
    hub.files["config.json"] = json.dumps(config).encode()
    with refused(REPO, cause):
        open_checkpoint(REPO, vet=vet_config)
    assert hub.fetched() == {"config.json"}


@pytest.mark.parametrize(
    ("names", "tag", "cause"),
    [
        (["config.json", "pytorch_model.bin"], "", "pickled"),
        (["README.md", "mmproj-F16.gguf", "../escape.gguf"], "", "neither"),
        (["config.json", WEIGHTS], ":Q4_K_M", "no GGUF files"),
        (["a.gguf", "b.gguf"], "", "name one of its files"),
        (["m-Q8_0-00001-of-00002.gguf"], "", "lacks 'm-Q8_0-00002-of-00002.gguf'"),
    ],
)
def test_a_repository_with_nothing_to_run(hub, names, tag, cause):
    hub.files = dict.fromkeys(names, b"{}")
    with refused(REPO, cause):
        open_checkpoint(REPO + tag)
    assert hub.fetched() == set()


def test_a_commit_that_is_no_hash_is_not_made_a_folder(hub):
    hub.commit = "../elsewhere"
    with refused("not understood"):
        open_checkpoint(REPO)


@pytest.mark.parametrize("gguf", [False, True])
def test_a_mirror_may_list_one_commit_and_serve_another(hub, gguf):
    hub.files = {"Q8_0/m-Q8_0.gguf": converted_path("qwen3").read_bytes()} if gguf else hub.files
    hub.listed = "ab" * 20
    checkpoint = open_checkpoint(REPO)
    assert read_architecture(checkpoint) and hub.commit in checkpoint.path.parts
    assert len(hub.transfers) == len(hub.fetched())
    hub.status = 500
    assert open_checkpoint(REPO).path == checkpoint.path


@pytest.mark.parametrize("request_number", range(1, 9))
def test_one_busy_answer_does_not_end_a_download(hub, request_number):
    hub.files = {"m-Q8_0.gguf": converted_path("qwen3").read_bytes()} if request_number % 2 else hub.files
    hub.busy = {(request_number + 1) // 2}
    assert read_architecture(open_checkpoint(REPO))
    assert not hub.busy


def test_a_cached_folder_gets_the_template_that_it_lacks(hub, caplog):
    hub.files |= {"chat_template.jinja": b"{{ messages }}", "tokenizer_config.json": b"{}"}
    template = open_checkpoint(REPO).path / "chat_template.jinja"
    template.unlink()
    hub.status = 403
    open_checkpoint(REPO)
    assert "without chat_template.jinja" in caplog.text
    hub.status = 200
    open_checkpoint(REPO)
    assert template.read_bytes() == b"{{ messages }}"


def test_a_file_of_an_earlier_commit_is_still_found(gguf_hub):
    first = open_checkpoint(f"{REPO}:F16").path
    gguf_hub.commit = "ab" * 20
    assert open_checkpoint(f"{REPO}:Q6_K").path.parent != first.parent
    gguf_hub.status = 500
    assert open_checkpoint(f"{REPO}:F16").path == first


@pytest.mark.parametrize(
    ("model", "drafter"),
    [
        ("model-MXFP4.gguf", "dspark-model-BF16.gguf"),
        ("V4-IQ2XXS-chat-v2.gguf", "V4-MTP-Q4K-Q8_0-F32.gguf"),
        ("V4-IQ2XXS-chat-v2-imatrix.gguf", "V4-DSpark-support.gguf"),
        ("Q8_0/model-Q8_0-00001-of-00002.gguf", "model-mtp-Q8_0.gguf"),
        ("model-Q6_K.gguf", "MTP/model-Q8_0.gguf"),
        ("model-Q8_0.gguf", "mtp-model-Q8_0.gguf"),
        ("model-MTP-Q6_K.gguf", "dflash-model-MTP-Q4_K_M.gguf"),
    ],
)
def test_a_drafter_is_not_taken_for_its_model(model, drafter):
    names = [model, drafter, "imatrix_unsloth.gguf", "model.imatrix.gguf", "mmproj-F16.gguf", "README.md"]
    assert listing.choose(names, None) == model
    assert listing.drafters_beside(names, model) == [drafter]
    for name in (model, drafter):
        assert listing.choose(names, name) == listing.choose(names, listing.tag_for(names, name)) == name


@pytest.mark.parametrize(
    "spelling",
    [
        f"hf.co/{REPO}:F16",
        f"hf://{REPO}:F16",
        f"https://huggingface.co/{REPO}/blob/main/m-F16.gguf",
        f"https://huggingface.co/{REPO}/resolve/main/m-F16.gguf?download=true",
    ],
)
def test_other_spellings_of_a_repository(gguf_hub, spelling):
    assert open_checkpoint(spelling).path.name == "m-F16.gguf"
    gguf_hub.status = 500
    assert open_checkpoint(f"https://huggingface.co/{REPO.upper()}/tree/main").path.name == "m-F16.gguf"


def test_a_gguf_that_cannot_run_is_not_fetched(hub, tmp_path):
    def vet(metadata, name):
        raise ModelError(f"{name}: {metadata['general.architecture']}")

    path = write_gguf(tmp_path / "m.gguf", {"a": np.ones((1024, 1024), np.float32)}, architecture="rwkv")
    hub.files = {"m-F32.gguf": path.read_bytes()}
    with refused(REPO, "rwkv"):
        open_checkpoint(REPO, vet=vet)
    assert hub.sent < len(hub.files["m-F32.gguf"]) / 3
    assert not hub.fetched()


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("form", ["folder", "shards", "split gguf"])
def test_headers_alone_give_every_tensor(hub, tmp_path, form, ranges):
    local = tmp_path / "published"
    if form == "shards":
        hub.publish(shard_folder(local))
    elif form == "split gguf":
        hub.files = {path.name: path.read_bytes() for path in DATA.glob("llama-fused-split-*")}
        local = DATA / min(hub.files)
    hub.ranges = ranges
    remote, expected = open_checkpoint(REPO, headers_only=True), open_checkpoint(local)
    assert remote.remote
    assert read_architecture(remote).config.vocab_size == read_architecture(expected).config.vocab_size
    assert {name: (each.kind, each.shape) for name, each in remote.tensors.items()} == {
        name: (each.kind, each.shape) for name, each in expected.tensors.items()
    }
    last = [*expected.tensors][-1]
    np.testing.assert_array_equal(remote.tensors[last].floats(), expected.tensors[last].floats())
    assert not any(name.endswith((".gguf", ".safetensors")) for name in hub.fetched())
    assert form == "split gguf" or (remote.path / "tokenizer.json").exists()


def test_the_cache_is_where_the_library_keeps_it():
    assert hub_cache() == Path(constants.HF_HUB_CACHE)
