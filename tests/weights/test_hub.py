"""The hub's client, against a small imitation of the hub on loopback."""

import hashlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from forerun.models import read_architecture, vet_config
from forerun.weights import download
from forerun.weights.hub import hub_cache
from forerun.weights.source import open_checkpoint
from tests.support.converted import DATA, converted_path
from tests.support.files import refused, shard_folder
from tests.support.tiny import tiny_folder

REPO = "owner/tiny"
COMMIT = "c0ffee00" * 5
WEIGHTS = "model.safetensors"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        if self.path.split("?")[0] == f"/api/models/{REPO}":
            info = {"id": REPO, "sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
            return self.reply(hub.status, {}, json.dumps(info).encode())
        name = self.path.removeprefix(f"/{REPO}/resolve/{COMMIT}/")
        if name not in hub.files:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if hub.gated and self.headers["Authorization"] != "Bearer hf_test":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        data = hub.files[name]
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": COMMIT}
        if self.command == "HEAD":
            return self.reply(200, headers, data, sent=0)
        hub.tokens.add(self.headers["Authorization"])
        if hub.storage:
            return self.reply(302, {"Location": hub.storage.address + self.path})
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if hub.ranges else 0
        hub.transfers.append((name, start))
        data = data[::-1] if name in hub.corrupt else data
        sent = hub.cuts.pop(0) if hub.cuts and name == WEIGHTS else None
        self.reply(206 if start else 200, headers, data[start:], sent)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b"", sent=None):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:sent])

    def log_message(self, *_):
        """Keep quiet."""


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.transfers, self.requests = {}, [], 0
        self.commit, self.status, self.gated, self.ranges, self.corrupt = COMMIT, 200, False, True, ()
        self.address, self.storage, self.tokens = f"http://127.0.0.1:{self.server_port}", None, set()
        self.cuts = []  # how many bytes each of the next transfers of the weights gets

    def publish(self, folder):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}

    def starts(self):
        return [start for name, start in self.transfers if name == WEIGHTS]

    def fetched(self):
        return {name for name, _ in self.transfers}

    def handle_error(self, *_):
        """A client that hangs up is part of the tests."""


@contextmanager
def serving():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving() as server:
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HF_ENDPOINT", server.address)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_TOKEN", "hf_stranger")  # so that the developer's own is never read
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(download, "RETRY_PAUSES", (0, 0))
        huggingface_hub.close_session()
        server.publish(tiny_folder("llama", tmp_path / "published"))
        yield server
    huggingface_hub.close_session()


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
    hub.cuts = [5000, 0, 0, 0]
    with refused(REPO, "stopped at 5,000", "resume"):
        open_checkpoint(REPO)
    assert_arrived(hub, open_checkpoint(REPO))
    assert hub.starts()[-1] == 5000


def test_ctrl_c_keeps_what_has_arrived(hub):
    reports = []

    def interrupt(label, done, total):
        if WEIGHTS in label:
            reports.append((done, total))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        open_checkpoint(REPO, progress=interrupt)
    assert_arrived(hub, open_checkpoint(REPO))
    [(done, total)] = reports
    assert (hub.starts(), total) == ([0, done], len(hub.files[WEIGHTS]))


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
    def forbid(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "symlink_to", forbid)
    assert_arrived(hub, open_checkpoint(REPO))


def test_files_too_large_for_http_are_left_to_the_library(hub, monkeypatch):
    monkeypatch.setattr(download, "MAX_HTTP_BYTES", 100_000)
    labels = set()
    assert_arrived(hub, open_checkpoint(REPO, progress=lambda label, *_: labels.add(label)))
    assert "Downloading config.json" in labels
    assert f"Downloading {WEIGHTS}" not in labels


@pytest.mark.parametrize("terminal", [False, True])
def test_the_bar_is_drawn_only_on_a_terminals_stderr(hub, monkeypatch, capsys, terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(download.Console, "is_terminal", terminal)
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
    [({"model_type": "gemma"}, "'gemma'"), ({"quantization_config": {"quant_method": "awq"}}, "'awq'")],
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


def test_the_cache_is_where_the_library_keeps_it():
    assert hub_cache() == Path(constants.HF_HUB_CACHE)
