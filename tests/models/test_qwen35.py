"""Qwen3.5 and its MTP head against transformers, and files that must be refused."""

import json
from contextlib import closing
from functools import cache

import numpy as np
import pytest

import forerun
from forerun.backends.cpu import CpuBackend
from forerun.backends.reference import ReferenceBackend
from forerun.contracts.errors import ModelError
from forerun.contracts.policy import Rollback
from forerun.contracts.state import Recurrent
from forerun.models import read_architecture
from forerun.weights.source import open_checkpoint
from tests.support.converted import HYBRIDS, converted_path
from tests.support.engines import random_tokens
from tests.support.hybrid import hybrid_config, hybrid_folder, hybrid_weights
from tests.support.logits import file_logits, mean_kl, relative_error

TOKENS = random_tokens(100)


def settings_of(name):
    return {key: value for key, value in HYBRIDS[name].config.items() if key != "multimodal"}


@cache
def reference(name):
    """transformers' model, and the weights that it leaves out."""
    import torch
    from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

    config = hybrid_config(**settings_of(name))
    model = Qwen3_5ForCausalLM(Qwen3_5TextConfig(**config, attn_implementation="eager"))
    weights = {key: torch.from_numpy(value) for key, value in hybrid_weights(config).items()}
    missing, left_out = model.load_state_dict(weights, strict=False)
    assert missing == ["lm_head.weight"] * config["tie_word_embeddings"]
    return model.requires_grad_(False), {key.removeprefix("mtp."): weights[key] for key in left_out}


def source_of(name, stored_as, folder):
    if stored_as == "gguf":
        return converted_path(name)
    return HYBRIDS[name].folder(folder, mtp=name.endswith("mtp"))


@pytest.mark.parametrize("stored_as", ["safetensors", "gguf"])
@pytest.mark.parametrize("name", HYBRIDS)
def test_logits_are_transformers(tmp_path, name, stored_as):
    import torch

    source = source_of(name, stored_as, tmp_path)
    expected = reference(name)[0](torch.tensor([TOKENS])).logits[0].numpy()
    error = relative_error(file_logits(ReferenceBackend(), source, TOKENS), expected)
    with closing(CpuBackend(1)) as backend:
        divergence = mean_kl(file_logits(backend, source, TOKENS), expected)
    print(f"relative error {error:.1e}, mean KL on the CPU {divergence:.1e}")
    assert error < 1e-4 and divergence < 1e-5
    assert bool(read_architecture(open_checkpoint(source)).mtp) == name.endswith("mtp")


def reference_drafts(name, tokens, count):
    """The MTP head from transformers' parts, run over the whole text for each draft: tokens and logprobs."""
    import torch
    from transformers.models.qwen3_5 import modeling_qwen3_5 as parts

    model, weights = reference(name)
    layer = parts.Qwen3_5DecoderLayer(model.config, model.config.layer_types.index("full_attention"))
    layer.load_state_dict({k.removeprefix("layers.0."): w for k, w in weights.items() if "layers" in k})

    def norm(key, x):
        scale = 1 + weights[f"{key}.weight"]
        return torch.nn.functional.rms_norm(x, x.shape[-1:], scale, model.config.rms_norm_eps)

    states, following, drafts = model.model(torch.tensor([tokens[:-1]])).last_hidden_state, tokens[1:], []
    for _ in range(count):
        embedded, n = model.model.embed_tokens(torch.tensor([following])), len(following)
        x = torch.cat([norm("pre_fc_norm_embedding", embedded), norm("pre_fc_norm_hidden", states)], -1)
        x = x @ weights["fc.weight"].T
        cos_sin = model.model.rotary_emb(x, torch.arange(n).expand(3, 1, n))
        mask = torch.full((1, 1, n, n), -torch.inf).triu(1)
        state = norm("norm", layer(x, position_embeddings=cos_sin, attention_mask=mask).detach()[:, -1:])
        logprob, token = model.lm_head(state)[0, 0].log_softmax(-1).max(-1)
        drafts.append((int(token), float(logprob)))
        states, following = torch.cat([states, state], 1), [*following, int(token)]
    return drafts


@pytest.mark.parametrize(
    ("name", "stored_as", "backend"),
    [
        ("qwen35-x1-mtp", "gguf", "reference"),
        ("qwen35-x2-mtp", "safetensors", "reference"),
        ("qwen35-x3-bare", "gguf", "reference"),
        ("qwen35-x2-mtp", "gguf", "cpu"),
    ],
)
def test_mtp_drafts_are_the_references(tmp_path, name, stored_as, backend):
    """Over a prompt of two chunks, and with pauses, during which the head's K/V must keep up."""
    options = {"draft_model": converted_path("mtp-qwen35-x3")} if name.endswith("bare") else {}
    options |= {"quant": "none"} if stored_as == "safetensors" else {}
    prompt, source = random_tokens(140), source_of(name, stored_as, tmp_path)
    with forerun.load(source, backend=backend, threads=1, draft="mtp", verbose=True, **options) as llm:
        rules = {"dspark_confidence": 0, "review_window": 2, "slow_skip": 0, "review_skip": 2}
        reply = llm.generate(prompt, temperature=0, max_tokens=24, ignore_eos=True, **rules)
    length, checked = 1, 0
    for cycle in reply.cycles:
        if draft := cycle.proposal.draft:
            expected = reference_drafts(name, prompt + reply.tokens[:length], min(3, len(draft.tokens)))
            assert [token for token, _ in expected] == list(draft.tokens[:3])
            assert np.allclose([p for _, p in expected], 2 * np.log(draft.chances[:3]), atol=0.01)
            checked += len(expected)
        length += len(cycle.tokens)
    assert checked >= 12 and reply.stats.scheduler_skips


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"linear_num_value_heads": 3}, "3 value heads cannot share 2"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({"linear_key_head_dim": 1 << 40}, "linear_key_head_dim"),
        ({"linear_conv_kernel_dim": 3}, "conv1d"),
        ({"rope_parameters": {"partial_rotary_factor": 0.01}}, "RoPE must turn"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"text_config": 3}, "text_config"),
        ({"model_type": "qwen3_vl"}, "qwen3_vl"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tmp_path, config, cause):
    file = hybrid_folder(tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    with pytest.raises(ModelError, match=cause):
        read_architecture(open_checkpoint(tmp_path))


def test_a_head_alone_is_not_a_model():
    with pytest.raises(ModelError, match="only an MTP head"):
        read_architecture(open_checkpoint(converted_path("mtp-qwen35-x3")))


def test_the_27bs_journal_is_small():
    layers = (Recurrent(16, 48, 128, 128, 4, True),) * 48

    def mebibytes(rollback):
        return CpuBackend().recurrent_bytes(layers, rollback.storage(1)._replace(states=0)) / 2**20

    assert mebibytes(Rollback(rows=16)) < 100
    assert mebibytes(Rollback("checkpoint", f32=True, rows=16)) > 15 * 144
