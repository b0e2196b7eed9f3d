"""Tiny random models, made with NumPy alone. Keyword arguments override keys of `config.json`."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from forerun.models import read_architecture
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.stored import StoredTensor

SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
"""Ids 0 to 2. The 256 bytes and a few merges follow; the rest of the embedding table has no token."""

MERGES = [("Ġ", "t"), ("h", "e"), ("i", "n"), ("e", "r"), ("Ġ", "a"), ("o", "n"), ("Ġt", "he"), ("in", "g")]

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_SHARED = {
    "vocab_size": 288,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32}
_GRANITE = {
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.3,
    "logits_scaling": 1.5,
}

FAMILIES = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True},
    "llama3": {
        "model_type": "llama",
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mistral": {"model_type": "mistral", "sliding_window": 24},
    "qwen2": {"model_type": "qwen2", "rope_theta": 1e6, "rms_norm_eps": 1e-6},
    "qwen3": {"model_type": "qwen3", "rope_theta": 1e6, "head_dim": 64, "tie_word_embeddings": True},
    "mixtral": {"model_type": "mixtral", **_EXPERTS},
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4, "pad_token_id": 0},
    "granite": {"model_type": "granite", **_GRANITE, "tie_word_embeddings": True},
    "granitemoe": {"model_type": "granitemoe", **_GRANITE, **_EXPERTS},
    "gemma3": {
        "model_type": "gemma3_text",
        "head_dim": 16,
        "query_pre_attn_scalar": 12,
        "sliding_window": 24,
        "sliding_window_pattern": 2,
        "rope_theta": 1e6,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "final_logit_softcapping": 5.0,
        "tie_word_embeddings": True,
    },
}
_CLASSES = {"smollm3": "SmolLM3", "granitemoe": "GraniteMoe", "gemma3_text": "Gemma3"}


def tiny_config(family, **config):
    kind = FAMILIES[family]["model_type"]
    classes = [_CLASSES.get(kind, kind.capitalize()) + "ForCausalLM"]
    return {"architectures": classes, **_SHARED, **FAMILIES[family], **config}


def tiny_weights(config, seed=0):
    """By transformers' names. Every value is exact in BF16, so a BF16 file of them loses nothing."""
    random = np.random.RandomState(seed)  # unlike Generator's, its stream is fixed across NumPy versions
    kind, width, ffn = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or width // config["num_attention_heads"]
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    weights = {}

    def add(name, shape, spread, mean=0.0):
        values = random.normal(mean, spread, shape).astype(np.float32)
        weights[name] = (values.view(np.uint32) & 0xFFFF0000).view(np.float32)

    def norm(name, size):
        add(f"{name}.weight", size, 0.2, mean=0.0 if kind == "gemma3_text" else 1.0)

    def linear(name, rows, columns, bias=False, gain=1.0):
        add(f"{name}.weight", (rows, columns), gain * columns**-0.5)
        if bias:
            add(f"{name}.bias", rows, 0.3)

    def experts(name, count):
        linear(f"{name}.gate" if kind == "mixtral" else f"{name}.router.layer", count, width, gain=2.0)
        if kind == "granitemoe":
            add(f"{name}.input_linear.weight", (count, 2 * ffn, width), width**-0.5)
            add(f"{name}.output_linear.weight", (count, width, ffn), ffn**-0.5)
        for number in range(count * (kind == "mixtral")):
            for part, shape in ("w1", (ffn, width)), ("w3", (ffn, width)), ("w2", (width, ffn)):
                linear(f"{name}.experts.{number}.{part}", *shape)

    linear("model.embed_tokens", config["vocab_size"], width, gain=2.0)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
        norm(f"{layer}.input_layernorm", width)
        for name, rows in (("q", queries), ("k", keys), ("v", keys)):
            linear(f"{layer}.self_attn.{name}_proj", rows, width, bias or kind == "qwen2")
        linear(f"{layer}.self_attn.o_proj", width, queries, bias)
        if kind in ("qwen3", "gemma3_text"):
            norm(f"{layer}.self_attn.q_norm", head_dim)
            norm(f"{layer}.self_attn.k_norm", head_dim)
        norm(f"{layer}.post_attention_layernorm", width)
        if kind == "gemma3_text":
            norm(f"{layer}.pre_feedforward_layernorm", width)
            norm(f"{layer}.post_feedforward_layernorm", width)
        if kind in ("mixtral", "granitemoe"):
            experts(f"{layer}.block_sparse_moe", config["num_local_experts"])
            continue
        linear(f"{layer}.mlp.gate_proj", ffn, width, mlp_bias)
        linear(f"{layer}.mlp.up_proj", ffn, width, mlp_bias)
        linear(f"{layer}.mlp.down_proj", width, ffn, mlp_bias)
    norm("model.norm", width)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], width, gain=2.0)
    return weights


def tiny_tokenizer():
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL))
    return tokenizer


def fill_vocabulary(folder):
    """Give every row of the embedding table a token."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"<unused{n}>" for n in range(_SHARED["vocab_size"] - tokenizer.get_vocab_size())])
    tokenizer.save(str(folder / "tokenizer.json"))


def tiny_folder(family, path, seed=0, **config):
    config = tiny_config(family, **config)
    return write_folder(path, config, tiny_weights(config, seed))


def write_folder(path, config, weights):
    """Write a Hugging Face folder with a byte-level tokenizer and a ChatML template, and return its path."""
    path = Path(path)
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps(config))
    save_file(weights, path / "model.safetensors", {"format": "pt"})
    tiny_tokenizer().save(str(path / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL[1],
        "eos_token": SPECIAL[2],
        "chat_template": TEMPLATE,
    }
    (path / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return path


def tiny_checkpoint(family="llama", seed=0, quant="q8_0", **config):
    """What opening `tiny_folder` gives, without the files."""
    config = tiny_config(family, **config)
    tensors = {name: StoredTensor.from_floats(name, w) for name, w in tiny_weights(config, seed).items()}
    quant = None if quant == "none" else quant
    return Checkpoint(f"tiny-{family}", Path(f"tiny-{family}"), "safetensors", config, tensors, quant)


def tiny_model(backend, family="llama", seed=0, context=512, quant="q8_0", **config):
    """A model on `backend`, already loaded."""
    model = read_architecture(tiny_checkpoint(family, seed, quant, **config)).build(backend, context)
    backend.load()
    return model
