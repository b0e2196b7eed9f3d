"""A small imitation of the Hugging Face hub, on loopback."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

from forerun.weights import download, hub_errors, store_others

REPO = "owner/tiny"
COMMIT = "c0ffee00" * 5
WEIGHTS = "model.safetensors"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        if hub.requests in hub.busy:
            hub.busy.remove(hub.requests)
            return self.reply(429, {})
        repos, path = {REPO: hub.files, **hub.others}, self.path.split("?")[0]
        if (repo := path.removeprefix("/api/models/")) in repos:
            siblings = [{"rfilename": name, "size": len(data)} for name, data in repos[repo].items()]
            return self.reply(
                hub.status,
                {},
                json.dumps({"id": repo, "sha": hub.listed or hub.commit, "siblings": siblings}).encode(),
            )
        asked = re.fullmatch(r"/(.+?/.+?)/resolve/\w+/(.+)", path)
        if not asked or asked[1] not in repos:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if hub.gated and self.headers["Authorization"] != "Bearer hf_test":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if asked[2] not in repos[asked[1]]:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": hub.commit})
        self.send_file(asked[2], repos[asked[1]][asked[2]])

    do_HEAD = do_GET

    def send_file(self, name, data):
        hub = self.server
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": hub.commit}
        if self.command == "HEAD":
            return self.reply(200, headers, data, sent=0)
        hub.tokens.add(self.headers["Authorization"])
        if hub.storage:
            return self.reply(302, {"Location": hub.storage.address + self.path})
        first, last = self.headers.get("Range", "bytes=0-")[6:].split("-")
        start, stop = (int(first), int(last or len(data) - 1) + 1) if hub.ranges else (0, len(data))
        sent = None
        if not last:
            hub.transfers.append((name, start))
            data = data[::-1] if name in hub.corrupt else data
            sent = hub.cuts.pop(0) if hub.cuts and name == WEIGHTS else None
        hub.sent += stop - start
        self.reply(206 if stop - start < len(data) else 200, headers, data[start:stop], sent)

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
        self.files, self.others = {}, {}  # REPO's files, and other repositories'
        self.transfers, self.requests, self.sent = [], 0, 0
        self.commit, self.status, self.gated, self.ranges, self.corrupt = COMMIT, 200, False, True, ()
        self.address, self.storage, self.tokens = f"http://127.0.0.1:{self.server_port}", None, set()
        self.listed = None  # the commit that listings name, if it is another
        self.cuts = []  # how many bytes each of the next transfers of the weights gets
        self.busy = set()  # the numbers of the requests that get a 429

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


@contextmanager
def imitation_hub(folder, monkeypatch):
    """Every store of models is then an empty one under `folder`, and the library does not pause."""
    with serving() as server:
        monkeypatch.chdir(folder)
        monkeypatch.setenv("HF_ENDPOINT", server.address)
        monkeypatch.setenv("HF_TOKEN", "hf_stranger")  # so that the developer's own is never read
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        places = {"HF_HUB_CACHE": "cache", "HOME": "home", "USERPROFILE": "home", "LLAMA_CACHE": "llama.cpp"}
        for variable, name in places.items():
            monkeypatch.setenv(variable, str(folder / name))
        monkeypatch.delenv("OLLAMA_MODELS", raising=False)
        monkeypatch.setattr(store_others, "_OLLAMA_SERVICE", ())
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1000)
        monkeypatch.setattr(download, "RESUMED_SIZES", range(50_000, 1 << 30))
        monkeypatch.setattr(hub_errors, "RETRY_PAUSES", (0, 0))
        for module in file_download, _http:
            monkeypatch.setattr(module, "time", SimpleNamespace(**{**vars(time), "sleep": lambda _: None}))
        huggingface_hub.close_session()
        yield server
    huggingface_hub.close_session()
