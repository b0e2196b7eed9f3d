"""Tokenizers for tests: SmolLM2's real one, and small ones as folders and as GGUF keys."""

import io
import json
from functools import cache
from pathlib import Path

import pytest
import sentencepiece

CORPUS = [
    "The quick brown fox jumps over the lazy dog, and the dog doesn't mind at all.",
    "def add(a, b):\n    return a + b  # 12345 + 678",
    "Perché no? Naïve café-goers say hello to the world. 你好,世界。",
    "<s> and </s> and <|im_end|> are only text here.",
]

SAMPLES = [
    *CORPUS[:3],
    "",
    " ",
    "  two  spaces ",
    "\n\n\ttabs\r\nand lines\n",
    "I'M sure it's 3.14159, isn't it?!",
    "🦙 llamas, ǅ, ½, ٣٤٥ and 日本語のテキスト",
    "a < b <",
]

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Température <today> & 'tomorrow'",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where"}},
                "required": ["city"],
            },
        },
    }
]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Köln"}}}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": "Is it warm?"},
]
WITH_CALL = [
    *CONVERSATION,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "name": "weather", "content": "21 °C"},
]

AWKWARD_PROPERTIES = [
    {"type": ["string", "null"]},
    {"type": ["integer", "string"], "description": "Either"},
    {"type": "null"},
    {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
    {"$ref": "#/$defs/Place"},
    {"enum": [1, 2, None]},
    {"type": "integer", "maximum": 2**53 - 1},
    {"type": "array"},
    {"type": "array", "items": {"type": ["number", "null"]}},
    {"type": "object", "additionalProperties": True},
    {"type": "object", "additionalProperties": {"type": ["string", "null"]}},
    {},
    True,
]
AWKWARD_TOOLS = [
    {"type": "function", "function": {"name": "weather", **rest}}
    for rest in (
        {},
        {"parameters": {"type": "object"}},
        *({"parameters": {"type": "object", "properties": {"city": each}}} for each in AWKWARD_PROPERTIES),
    )
]
"""As pydantic, zod and MCP servers write them."""


@cache
def smollm_folder():
    """Only the tokenizer's files, a few MB."""
    from huggingface_hub import hf_hub_download

    def fetch(file):
        try:
            return hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", file, local_files_only=True)
        except OSError:
            return hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", file)

    try:
        paths = [fetch(file) for file in ("config.json", "tokenizer.json", "tokenizer_config.json")]
    except OSError as error:
        pytest.skip(f"SmolLM2's tokenizer cannot be downloaded: {error}")
    return Path(paths[0]).parent


def gguf_keys(folder, pre="smollm", padding=0, **keys):
    """What a converter writes for a folder with a byte-level tokenizer."""
    spec = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    config = json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8"))
    ids = spec["model"]["vocab"] | {added["content"]: added["id"] for added in spec["added_tokens"]}
    types = {added["id"]: 3 if added["special"] else 4 for added in spec["added_tokens"]}
    merges = spec["model"]["merges"]
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": sorted(ids, key=ids.get) + [f"[PAD{len(ids) + i}]" for i in range(padding)],
        "token_type": [types.get(i, 1) for i in range(len(ids))] + [5] * padding,
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        "bos_token_id": ids[config["bos_token"]],
        "eos_token_id": ids[config["eos_token"]],
        **keys,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    return metadata | {"tokenizer.chat_template": config["chat_template"]}


def with_markers(folder, markers, kind=3, template=None, **keys):
    """The folder's GGUF keys with more tokens of one type, and a way to look their ids up."""
    metadata = gguf_keys(folder, **keys)
    tokens = metadata["tokenizer.ggml.tokens"]
    tokens += markers
    metadata["tokenizer.ggml.token_type"] += [kind] * len(markers)
    return metadata | {"tokenizer.chat_template": template}, tokens.index


@cache
def trained_sentencepiece():
    """A small model with Llama 2's options, made by SentencePiece itself."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS[:3] * 4),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def sentencepiece_keys(template=None):
    model = trained_sentencepiece()
    ids = range(model.vocab_size())

    def kind(i):
        return 2 if model.is_unknown(i) else 3 if model.is_control(i) else 6 if model.is_byte(i) else 1

    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [model.id_to_piece(i) for i in ids],
        "tokenizer.ggml.scores": [model.get_score(i) for i in ids],
        "tokenizer.ggml.token_type": [kind(i) for i in ids],
        "tokenizer.ggml.bos_token_id": model.bos_id(),
        "tokenizer.ggml.eos_token_id": model.eos_id(),
        "tokenizer.chat_template": template,
    }
