"""llama.cpp's converter and server, on the tiny drafters."""

import json
import multiprocessing
import os
import re
import runpy
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path


def convert(checkout, folder, output, kind, *flags):
    """The converter keeps its flags in class attributes, so each run has a process of its own."""

    def run():
        sys.path[:0] = [str(checkout), str(checkout / "gguf-py")]
        for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
            del sys.modules[name]
        from conversion import gemma
        from conversion.base import TextModel

        # It knows tokenizers only by hashes of real vocabularies. Ours splits as SmolLM2's does.
        TextModel.get_vocab_base_pre = lambda *_: "smollm"
        gemma.Gemma4Model.set_vocab = TextModel._set_vocab_gpt2
        converter = str(checkout / "convert_hf_to_gguf.py")
        sys.argv = [converter, str(folder), "--outtype", kind, "--outfile", str(output), *map(str, flags)]
        runpy.run_path(converter, None, "__main__")

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"converting {folder} failed")
    return output


def widen(binaries, path):
    wide = path.with_suffix(".f32")
    subprocess.run(
        [binaries / "llama-quantize", "--allow-requantize", "--pure", path, wide, "F32"], check=True
    )
    return wide


def speculate(binaries, target, drafter, kind, drafts, replies):
    """For each reply: its tokens, how many drafts each cycle accepted, and the drafts if they are logged."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        binaries / "llama-server",
        "-m",
        target,
        "-md",
        drafter,
        "--port",
        port,
        "-c",
        256,
        "-np",
        1,
        "-t",
        1,
    ]
    command += [
        "--spec-type",
        kind,
        "--spec-draft-n-max",
        drafts,
        "--spec-draft-n-min",
        0,
        "--spec-draft-p-min",
        0,
    ]
    command += ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "-ctkd", "f32", "-ctvd", "f32", "-v"]
    command += ["--no-spec-draft-backend-sampling"]
    with tempfile.TemporaryDirectory() as scratch, (path := Path(scratch, "log")).open("w") as log:
        environment = os.environ | {"LLAMA_TRACE": "1"}
        with subprocess.Popen([*map(str, command)], stdout=log, stderr=log, env=environment) as server:
            try:
                _wait_for(server, port, path)
                return [_complete(port, path, reply) for reply in replies]
            finally:
                server.terminate()


def _wait_for(server, port, log):
    while server.poll() is None:
        with suppress(OSError):
            urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
            return
        time.sleep(0.2)
    sys.exit(log.read_text(errors="replace"))


def _complete(port, log, reply):
    start = log.stat().st_size
    body = {"prompt": reply["prompt"], "n_predict": len(reply["tokens"]), "temperature": 0}
    body |= {"cache_prompt": False, "return_tokens": True}
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as response:
        tokens = json.load(response)["tokens"]
    time.sleep(0.5)  # the log is written by a thread of its own
    *parts, _ = re.split(
        r"accepted +(\d+)/ *\d+ draft tokens\n", log.read_bytes()[start:].decode(errors="replace")
    )
    drafts = [[*map(int, re.findall(r"draft candidate +0, pos +\d+: +(\d+)", part))] for part in parts[::2]]
    return tokens, [*map(int, parts[1::2])], drafts
