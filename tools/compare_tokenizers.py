"""Compares Forerun's token ids and chat prompts with those of the reference tokenizers, on real models.

    FORERUN_PEER=FOLDER python tools/compare_tokenizers.py [TEXT_FILE ...]

Each hub model is read from its folder, and from its GGUF if FOLDER/models has one, and both are compared with
transformers. A GGUF that has no folder is compared with FOLDER/bin/llama-server, started on loopback.
Only the models' small files are downloaded. The exit status is 1 if anything differs.
"""

import argparse
import itertools
import os
import random
import socket
import subprocess
import sys
import time
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from forerun.text import Tokenizer, read_template
from forerun.weights.source import open_checkpoint

CHAT_MODELS = {
    "HuggingFaceTB/SmolLM3-3B": "enable_thinking",
    "ibm-granite/granite-3.3-2b-instruct": "thinking",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "enable_thinking",
}
"""With the name under which transformers must be given the thinking switch."""

EMBEDDING_MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
GGUF_ONLY = {"gemma-3-270m": "google-gemma-2-2b-it.jinja"}

FRAGMENTS = [
    *("The", " quick", "I'M", "don't", "camelCase", "HTTPServer", "_x", "aaaa", "....", "====", "://"),
    *(" ", "  ", "    ", " " * 40, "\t", "\t\t", "\n", "\n\n", "\r\n", " \n ", "\xa0", "\u3000", "\u200b"),
    *("1", "42", "2026", "3.14159", "1,000,000", "½", "²", "٣٤٥", "९"),
    *("Perché", "naïve", "Straße", "İstanbul", "Tiếng Việt", "Привет", "Ελληνικά", "שלום", "مرحبا"),
    *("नमस्ते", "தமிழ்", "สวัสดี", "ქართული", "አማርኛ", "你好。", "日本語のテキスト", "한국어", "𠜎"),
    *("🦙", "👩🏽‍💻", "🇮🇹", "❤️", "ﬁ", "\x00", "\x7f", "\ufffd", "<", "<b>", "</td>", "{", '"', "\\"),
]
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's <température>",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


def sample_texts(files: list[Path]) -> list[str]:
    """Seeded mixes of awkward fragments, composed and decomposed; some source code; and the given files."""
    chance = random.Random(0)
    mixes = ["".join(chance.choices(FRAGMENTS, k=chance.randint(1, 12))) for _ in range(1000)]
    sources = sorted(Path(__file__).parent.glob("*.py"))[:8]
    documents = [path.read_text("utf-8") for path in (*sources, *files)]
    passages = [text[start : start + 5000] for text in documents for start in range(0, len(text), 5000)]
    return ["", *mixes, *(unicodedata.normalize("NFD", text) for text in mixes[:300]), *passages]


def sample_chats(texts: list[str]) -> Iterator[list[dict[str, str]]]:
    for start, system in itertools.product(
        range(1, 40, 3), ([], [{"role": "system", "content": "Be brief."}])
    ):
        roles = ("user", "assistant", "user") if start % 2 else ("user",)
        yield [*system, *({"role": role, "content": texts[start + i]} for i, role in enumerate(roles))]


def report(what: str, cases: list[tuple[object, object, object]]) -> bool:
    """Each case is an input, our result and the reference's."""
    wrong = [given for given, ours, theirs in cases if ours != theirs]
    example = f"; the shortest is {min(map(ascii, wrong), key=len)[:200]}" if wrong else ""
    print(f"{what}: {len(cases) - len(wrong)} of {len(cases)} equal{example}", flush=True)
    return not wrong


def load(what: str, read: Callable[[], Tokenizer]) -> Tokenizer:
    start = time.process_time()
    tokenizer = read()
    stops = " ".join(map(tokenizer.token_text, sorted(tokenizer.stop_ids)))
    print(
        f"{what}: loads in {time.process_time() - start:.2f} s of processor time; stops at {stops or 'none'}"
    )
    return tokenizer


def load_gguf(path: Path, template: str | None = None) -> Tokenizer:
    return load(path.name, lambda: Tokenizer.from_gguf(open_checkpoint(path).metadata, path.name, template))


def compare_with_transformers(repo: str, peer: Path, texts: list[str]) -> Iterator[bool]:
    folder = snapshot_download(repo, allow_patterns=["*.json", "*.jinja"], ignore_patterns=["onnx/*"])
    reference = AutoTokenizer.from_pretrained(folder)
    expected = reference(texts, verbose=False)["input_ids"]
    files = sorted(peer.glob(f"models/{repo.split('/')[1]}-*.gguf"))[-1:]
    for tokenizer in [load(repo, lambda: Tokenizer.from_folder(folder, repo)), *map(load_gguf, files)]:
        if repo in EMBEDDING_MODELS:
            ids = [tokenizer.encode_for_embedding(text, 1 << 20) for text in texts]
        else:
            ids = [tokenizer.encode(text) for text in texts]
        yield report(f"{tokenizer.name}, texts", list(zip(texts, ids, expected, strict=True)))
        if repo in EMBEDDING_MODELS:
            continue
        cases = []
        for chat, tools, thinks in itertools.product(
            sample_chats(texts), (None, [TOOL]), (None, False, True)
        ):
            ours, theirs = (
                {} if thinks is None else {key: thinks} for key in ("enable_thinking", CHAT_MODELS[repo])
            )
            prompt = reference.apply_chat_template(
                chat, tools=tools, add_generation_prompt=True, return_dict=False, **theirs
            )
            cases.append(((chat, tools, thinks), tokenizer.encode_chat(chat, tools=tools, **ours), prompt))
        yield report(f"{tokenizer.name}, chats", cases)


@contextmanager
def llama_server(peer: Path, model: Path) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [peer / "bin" / "llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(port)]
    options = ["-c", "256", "-t", "1", "--no-warmup"]
    with (
        subprocess.Popen(
            [*command, *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        try:
            while not is_ready(client):
                if server.poll() is not None:
                    sys.exit(f"llama-server cannot load {model}")
                time.sleep(0.2)
            yield client
        finally:
            server.terminate()


def is_ready(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def compare_with_llama_cpp(model: Path, template: str, peer: Path, texts: list[str]) -> Iterator[bool]:
    """A base model's file has no template, so it gets its chat model's from llama.cpp's collection."""
    tokenizer = load_gguf(model, read_template(peer / "src" / "models" / "templates" / template))
    with llama_server(peer, model) as client:

        def theirs(text: str, add_bos: bool) -> list[int]:
            return client.post("/tokenize", json={"content": text, "add_special": add_bos}).json()["tokens"]

        cases = [(text, tokenizer.encode(text), theirs(text, True)) for text in texts]
        yield report(f"{model.name}, texts", cases)
        chats = [chat for chat in sample_chats(texts) if chat[0]["role"] != "system"]
        render = tokenizer.chat_template.render
        cases = [(chat, tokenizer.encode_chat(chat), theirs(render(chat), False)) for chat in chats]
        yield report(f"{model.name}, chats", cases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="more text to compare on")
    parser.add_argument("--only", default="", help="compare only the models with this in their name")
    options = parser.parse_args()
    peer, texts = Path(os.environ.get("FORERUN_PEER", "")).expanduser(), sample_texts(options.files)
    results: list[bool] = []
    for repo in (*CHAT_MODELS, *EMBEDDING_MODELS):
        if options.only in repo:
            results += compare_with_transformers(repo, peer, texts)
    for name, template in GGUF_ONLY.items():
        for model in sorted(peer.glob(f"models/{name}-*.gguf")) if options.only in name else ():
            results += compare_with_llama_cpp(model, template, peer, texts)
    sys.exit(0 if results and all(results) else 1)


if __name__ == "__main__":
    main()
