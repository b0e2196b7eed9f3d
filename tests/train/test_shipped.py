"""The drafter that comes with Forerun. Running it takes the real model and llama.cpp, from FORERUN_PEER."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import forerun
from forerun.drafters.dspark.source import SHIPPED
from forerun.weights.source import open_checkpoint

DRAFTER = SHIPPED / "SmolLM2-360M-Instruct.dspark.gguf"
PROMPTS = (
    "Write a Python function that counts the vowels in a string.",
    "Mia has 14 stamps and buys 3 packs of 8 more. How many has she now? Show your work.",
)
TOKENS = 80
LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def test_it_is_whole_and_at_most_32_mib():
    assert DRAFTER.stat().st_size <= 32 << 20
    file = open_checkpoint(DRAFTER)
    assert (file.tensors["fc.weight"].rows, file.tensors["markov_w1.weight"].rows) == (960, 49152)
    assert all(np.isfinite(each.floats()).all() for each in file.tensors.values())
    assert len(file.metadata["forerun.drafter.confidence_biases"]) == file.metadata["dflash.block_size"] == 7


def peer(name):
    path = Path(os.environ.get("FORERUN_PEER", ""), name).expanduser()
    if "FORERUN_PEER" not in os.environ or not path.exists():
        pytest.skip(f"needs FORERUN_PEER to name a folder with {name}")
    return path


def accepted_share_here(model):
    alone = {"draft": "dspark", "dspark_confidence": 0, "pauses": False}
    with forerun.load(model, threads=1, temperature=0, tokens=TOKENS, **alone) as llm:
        replies = llm.generate_many(PROMPTS)
    return sum(each.stats.accepted_draft for each in replies) / sum(len(each.tokens) for each in replies)


def accepted_share_in_llama_cpp(binary, model):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [binary, "-m", model, "-md", DRAFTER, "--spec-type", "draft-dspark", "--spec-draft-n-max", "7"]
    command += ["--host", "127.0.0.1", "--port", str(port), "-c", "512", "-np", "1", "-t", "1"]

    def timings(prompt):
        body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": TOKENS}
        url, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
        for _ in range(300):
            assert server.poll() is None, "llama-server exited"
            try:
                request = urllib.request.Request(url, json.dumps(body).encode(), headers)
                return json.load(LOCAL.open(request, timeout=300))["timings"]
            except OSError:  # it is still loading
                time.sleep(0.2)
        pytest.fail("llama-server did not answer")

    with subprocess.Popen(command) as server:
        try:
            replies = [timings(prompt) for prompt in PROMPTS]
        finally:
            server.terminate()
    return sum(each["draft_n_accepted"] for each in replies) / sum(each["predicted_n"] for each in replies)


def test_another_quantization_gets_it_and_accepts_most_of_its_tokens():
    assert accepted_share_here(peer("models/360M-Q4_K_M.gguf")) > 0.65


def test_llama_cpp_accepts_about_as_much():
    model = peer("models/360M-Q8_0.gguf")
    theirs = accepted_share_in_llama_cpp(peer("bin/llama-server"), model)
    assert theirs > 0.65
    assert accepted_share_here(model) == pytest.approx(theirs, abs=0.05)
