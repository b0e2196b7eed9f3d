"""Tiny random embedding models, as sentence-transformers saves them and as GGUF."""

import json
import string
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.support.files import write_gguf
from tests.support.tiny import tiny_config, tiny_tokenizer, tiny_weights, write_folder
from tests.support.vocabularies import gguf_keys

_LETTERS = string.ascii_lowercase + string.digits
PIECES = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *_LETTERS,
    *".,?",
    *(f"##{c}" for c in _LETTERS),
    "the",
]

BERT = {
    "model_type": "bert",
    "architectures": ["BertModel"],
    "vocab_size": len(PIECES),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 320,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
    "hidden_act": "gelu",
}

_GGUF_POOLINGS = {"mean_tokens": 1, "cls_token": 2, "lasttoken": 3}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_modules(folder, pooling="mean_tokens", after=("Normalize",), **text):
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | {kind: f"2_{kind}" for kind in after}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()]
    write_json(folder / "modules.json", modules)
    flags = {f"pooling_mode_{mode}": mode == pooling for mode in (*_GGUF_POOLINGS, "max_tokens")}
    write_json(folder / "1_Pooling" / "config.json", flags)
    write_json(folder / "sentence_bert_config.json", text)


def bert_weights(config, seed=0):
    random, width, hidden = np.random.default_rng(seed), config["hidden_size"], config["intermediate_size"]
    weights = {}

    def module(name, *shape, bias=True):
        spread, mean = (shape[-1] ** -0.5, 0) if len(shape) == 2 else (0.2, 1)
        weights[f"{name}.weight"] = np.float32(random.normal(mean, spread, shape))
        if bias:
            weights[f"{name}.bias"] = np.float32(random.normal(0, 0.2, shape[0]))

    tables = {"word": "vocab_size", "position": "max_position_embeddings", "token_type": "type_vocab_size"}
    for name, key in tables.items():
        module(f"embeddings.{name}_embeddings", config[key], width, bias=False)
    module("embeddings.LayerNorm", width)
    for layer in (f"encoder.layer.{index}" for index in range(config["num_hidden_layers"])):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            module(f"{layer}.attention.{name}", width, width)
        module(f"{layer}.attention.output.LayerNorm", width)
        module(f"{layer}.intermediate.dense", hidden, width)
        module(f"{layer}.output.dense", width, hidden)
        module(f"{layer}.output.LayerNorm", width)
    module("pooler.dense", width, width)
    return weights


def write_bert(path, pooling="mean_tokens", seed=0, **config):
    folder, config = Path(path), BERT | config
    write_json(folder / "config.json", config)
    save_file(bert_weights(config, seed), folder / "model.safetensors", {"format": "pt"})
    tokenizer = Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(PIECES)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(PIECES[:5])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"})
    write_modules(folder, pooling)
    return folder


def write_qwen3_embedding(path, pooling="lasttoken", **config):
    """As released: it claims to be a language model, has no head, and ends each text with a control token."""
    config = tiny_config("qwen3", **{"architectures": ["Qwen3ForCausalLM"]} | config)
    weights = {
        name.removeprefix("model."): x for name, x in tiny_weights(config).items() if "lm_head" not in name
    }
    folder, tokenizer = write_folder(path, config, weights), tiny_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", None, [("<|endoftext|>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_modules(folder, pooling)
    return folder


def as_gguf(folder, path, pooling):
    """With the `gguf` package's own names for the tensors."""
    config = json.loads((folder / "config.json").read_text())
    family, layers = config["model_type"], config["num_hidden_layers"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], layers)
    tensors = {
        names.get_name(name, (".weight", ".bias")): values
        for name, values in load_file(folder / "model.safetensors").items()
        if "pooler" not in name
    }
    keys = {
        "block_count": layers,
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "pooling_type": _GGUF_POOLINGS.get(pooling, pooling),
    }
    if family == "bert":
        keys |= {"attention.layer_norm_epsilon": config["layer_norm_eps"], "attention.causal": False}
        spelt = [p if p[0] == "[" else p[2:] if p.startswith("##") else f"\u2581{p}" for p in PIECES]
        words = {"model": "bert", "tokens": spelt, "token_type": [3] * 5 + [1] * (len(PIECES) - 5)}
        words |= {"unknown_token_id": 1, "bos_token_id": 2, "seperator_token_id": 3}
        vocabulary = {f"tokenizer.ggml.{key}": value for key, value in words.items()}
    else:
        keys |= {
            "attention.head_count_kv": config["num_key_value_heads"],
            "attention.key_length": config["head_dim"],
            "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
            "rope.freq_base": config["rope_theta"],
        }
        vocabulary = gguf_keys(folder, eos_token_id=0, add_eos_token=True, add_bos_token=False)
    return write_gguf(path, tensors, {f"{family}.{key}": x for key, x in keys.items()} | vocabulary, family)
