"""Each mistake ends in one line that names it: no traceback, and no crash."""

import json
import shutil
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.command import refusal
from tests.support.converted import DATA, converted_path
from tests.support.tiny import tiny_folder

RUN = ("run", "--backend", "reference", "-p", "Hello")


def whole():
    return converted_path("llama3").read_bytes()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"", "empty"),
        (lambda: whole()[:1000], "truncated"),
        (lambda: whole()[:-1000], "truncated"),
        (lambda: b"Some notes, and not a model at all.", "not a GGUF"),
        (lambda: whole().replace(b"llama", b"mamba"), "'mamba' is not supported"),
        (lambda: whole()[:8] + struct.pack("<Q", 2**60) + whole()[16:], f"{2**60:,}"),
        (lambda: whole()[:16] + struct.pack("<Q", 2**60) + whole()[24:], f"{2**60:,}"),
        (lambda: whole().replace(b"smollm", b"falcon"), "pre-tokenizer 'falcon'"),
    ],
)
def test_bad_model_files(tmp_path, content, cause):
    (tmp_path / "bad.gguf").write_bytes(content())
    message = refusal(*RUN, "-m", "bad.gguf", cwd=tmp_path)
    assert "bad" in message
    assert cause in message


def test_a_missing_shard(tmp_path):
    first, missing, *others = sorted(DATA.glob("llama-fused-split*.gguf"))
    for shard in (first, *others):
        shutil.copy(shard, tmp_path)
    assert missing.name in refusal(*RUN, "-m", tmp_path / first.name)


def test_a_drafter_with_another_vocabulary(folder, tmp_path):
    path = tiny_folder("llama", tmp_path / "other") / "tokenizer.json"
    spec = json.loads(path.read_text("utf-8"))
    vocab = spec["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    path.write_text(json.dumps(spec))
    message = refusal(*RUN, "-m", folder, "--mtp", path.parent)
    assert "another vocabulary" in message
    assert "'x' in tiny but 'y' in other" in message


def test_a_prompt_longer_than_the_context_answers_none(model, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "fine"}\n' + json.dumps({"prompt": "x" * 100}))
    message = refusal("run", *model, "--prompts", tmp_path / "p.jsonl", "-c", 64, "--raw-prompt", "--json")
    assert "p.jsonl, line 2: the prompt has 100 tokens" in message
    assert "context of 64" in message


def test_a_model_without_a_template(tmp_path):
    (tiny_folder("llama", tmp_path) / "tokenizer_config.json").unlink()
    assert "--raw-prompt" in refusal(*RUN, "-m", tmp_path)


class EmptyHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def hub(port, tmp_path):
    own = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
    return {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "NO_PROXY": "*", "no_proxy": "*", **own}


def test_an_unknown_repository(tmp_path):
    with HTTPServer(("127.0.0.1", 0), EmptyHub) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            message = refusal(*RUN, "-m", "nobody/nothing", env=hub(server.server_port, tmp_path))
        finally:
            server.shutdown()
    assert "nobody/nothing" in message
    assert "repository" in message


def test_no_network(tmp_path):
    with socket.socket() as deaf:  # ours, and not listening
        deaf.bind(("127.0.0.1", 0))
        message = refusal(*RUN, env=hub(deaf.getsockname()[1], tmp_path))
    assert "HuggingFaceTB/SmolLM2-360M-Instruct" in message
    assert "reach" in message


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("-p", "a", "--temp", "warm"), "--temp must be a number from 0 to 1000, not 'warm'"),
        (("-p", "a", "-n", "0"), "--tokens must be"),
        (("-p", "a", "--tempp", "1"), "No such option"),
        (("-p", "a", "--draft", "lookup,magic"), "'lookup,magic'"),
        (("-p", "a", "--cuda"), "the cuda backend cannot run here: "),
        (("-p", "a", "--cuda", "--cpu"), "one backend"),
        (("-p", "a", "--prompts", "b"), "takes no other prompt"),
        (("-p", "a", "-c", "2000000000"), "context of 2000000000 needs"),
        (("-p", ""), "prompt is empty"),
        (("-p", "\udcff"), "-p is not valid text"),
        (("--prompt-file", "absent.txt"), "cannot read absent.txt"),
        (("--prompts", "."), "cannot read ."),
        ((), "stdin holds no prompt"),
    ],
)
def test_bad_arguments(folder, arguments, cause):
    assert cause in refusal("run", "-m", folder, *arguments)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "holds no prompts"),
        (b'{"prompt": "a"}\n\n{"prompt": ', "line 3: not JSON"),
        (b'[\n{"prompt": "a"}]', "line 1: found a JSON array"),
        (b'{"question": "a"}', "its keys: 'question'"),
        (b'{"prompt": null}', "line 1: a prompt is text"),
        (b'{"prompt": "\\ud800"}', "line 1: the prompt is not valid Unicode"),
        (b'{"a":' * 1_000_000, "line 1: the JSON is nested too deeply"),
    ],
    ids=range(7),
)
def test_bad_prompt_lines(model, content, cause):
    assert cause in refusal("run", *model, "--prompts", "-", stdin=content)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(("--rows", "1,x"), "'1,x'"), (("--depth", "-1"), "--depth"), (("-c", "16"), "--ctx of at least")],
)
def test_bad_bench_arguments(model, arguments, cause):
    assert cause in refusal("bench", "rows", *model, *arguments)
