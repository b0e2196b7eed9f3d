"""DeepSeek-V4 and its drafter against transformers, in every dialect of file, and in the engine."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import forerun
from forerun.backends.cpu import CpuBackend
from forerun.backends.reference import ReferenceBackend
from forerun.contracts.policy import Rollback
from forerun.contracts.sampling import Sampling
from forerun.drafters.dspark.files import read_dspark
from forerun.engine import Engine
from forerun.models import read_architecture
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.source import open_checkpoint
from forerun.weights.stored import StoredTensor
from tests.support import deepseek
from tests.support.converted import converted_path
from tests.support.deepseek import (
    BLOCK,
    CONFIG,
    NOISE,
    TAPS,
    deepseek_folder,
    deepseek_weights,
    drafter_weights,
    support_file,
)
from tests.support.engines import EVERYTHING, GPU, PLAIN, Oracle, answer, drain, new_backend, random_tokens
from tests.support.files import refused, write_gguf
from tests.support.logits import file_logits, mean_kl, model_logits, relative_error

# 22 windows, two groups of 128, and 67 of 4. (With seed 0, two groups tie for the last place to within 4e-7.)
TOKENS = random_tokens(270, seed=1)
SAMPLED = Sampling(temperature=1, seed=5, logprobs=20)  # the 20 logprobs stand for the logits' bits


def transformers_model(folder):
    import torch
    from transformers import DeepseekV4ForCausalLM

    model, report = DeepseekV4ForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return deepseek_folder(tmp_path_factory.mktemp("v4"))


@pytest.fixture(scope="module")
def theirs(folder):
    return transformers_model(folder)


@pytest.fixture(scope="module")
def expected(theirs):
    import torch

    return theirs(torch.tensor([TOKENS])).logits[0].numpy()


def as_ds4_writes_it(path):
    """F16 matrices; an MTP block that is counted but absent; and only the keys that are needed."""
    source = open_checkpoint(converted_path("deepseek4"))
    kinds = {name: np.float16 if len(t.shape) > 1 else np.float32 for name, t in source.tensors.items()}
    tensors = {
        n: t.floats().astype(np.int32 if "tid2eid" in n else kinds[n]) for n, t in source.tensors.items()
    }
    absent = ("swiglu_clamp_shexp", "expert_gating_func", "embedding_length_out", "rope.scaling.type")
    keys = {k: v for k, v in source.metadata.items() if k.startswith("deepseek4.") and not k.endswith(absent)}
    return write_gguf(path, tensors, keys | {"deepseek4.nextn_predict_layers": 1}, "deepseek4")


def test_logits_are_transformers(folder, expected):
    error = relative_error(file_logits(ReferenceBackend(), folder, TOKENS), expected)
    with closing(CpuBackend(1)) as backend:
        actual = file_logits(backend, folder, TOKENS)
    # An F16 cache can tip a choice of experts or of groups, and then that row is quite different.
    errors = np.abs(actual - expected).max(axis=1) / np.abs(expected).max(axis=1)
    print(f"error {error:.1e}; CPU median {np.median(errors):.1e}, KL {mean_kl(actual, expected):.1e}")
    assert error < 1e-4 and np.quantile(errors, 0.9) < 3e-3 and mean_kl(actual, expected) < 1e-3


@pytest.mark.parametrize("dialect", ["released", "transformers", "llama.cpp", "ds4"])
def test_every_dialect_holds_the_same_model(tmp_path, folder, theirs, expected, dialect):
    if dialect == "transformers":
        theirs.save_pretrained(source := tmp_path)
    elif dialect == "released":
        source = deepseek_folder(tmp_path, "released")
    else:
        source = as_ds4_writes_it(tmp_path / "m.gguf") if dialect == "ds4" else converted_path("deepseek4")
    given, plain = (read_architecture(open_checkpoint(each, quant="none")) for each in (source, folder))
    assert given.weights.keys() == plain.weights.keys() and given.state == plain.state
    for name, tensor in given.weights.items():
        np.testing.assert_array_equal(tensor.floats(), plain.weights[name].floats(), name)
    error = relative_error(file_logits(ReferenceBackend(), source, TOKENS[:140]), expected[:140])
    print(f"relative error {error:.1e}")
    assert error < 1e-4


def test_only_the_large_float_matrices_are_rounded(tmp_path):
    weights = read_architecture(open_checkpoint(deepseek_folder(tmp_path, "released"))).weights
    names = "attn_q_b", "ffn_up_exps", "hc_attn_fn", "attn_compressor_ape", "ffn_gate_inp"
    assert [weights[f"blk.1.{name}.weight"].kind for name in names] == [
        "Q8_0",
        "MXFP4",
        "BF16",
        "BF16",
        "BF16",
    ]


@pytest.mark.parametrize("scales", ["F8_E8M0", "F32"])
def test_fp8_blocks_have_their_own_scales(tmp_path, scales):
    import torch

    random = np.random.default_rng(0)
    codes = random.integers(0, 127, (200, 300), np.uint8) | random.choice(np.uint8([0, 128]), (200, 300))
    exponents = random.integers(110, 130, (2, 3), np.uint8)
    factors = np.float32(2.0 ** (exponents - 127.0) * (1.1 if scales == "F32" else 1))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    tensors = {"w.weight": ("F8_E4M3", codes), "w.scale": (scales, factors if scales == "F32" else exponents)}
    deepseek.write_safetensors(tmp_path / "model.safetensors", tensors)
    [tensor] = open_checkpoint(tmp_path).tensors.values()
    values = torch.tensor(codes).view(torch.float8_e4m3fn).float().numpy()
    np.testing.assert_array_equal(tensor.floats(), values * factors.repeat(128, 0).repeat(128, 1)[:200, :300])
    np.testing.assert_array_equal(tensor.read(130, 190), tensor.read(0, 200)[130:190])
    for broken, cause in ({}, "no scales"), ({"w.scale": ("F32", factors.T)}, "does not fit"):
        deepseek.write_safetensors(tmp_path / "model.safetensors", {"w.weight": tensors["w.weight"]} | broken)
        with refused(cause):
            open_checkpoint(tmp_path)


def test_cache_rounding_is_a_switch(folder, expected):
    architecture = read_architecture(open_checkpoint(folder, quant="none"))
    rounding, results = replace(architecture, config=replace(architecture.config, cache_rounding=True)), []
    for backend in ReferenceBackend(), CpuBackend(1):
        with closing(backend):
            model = rounding.build(backend, 60)
            backend.load()
            results.append(model_logits(backend, model, TOKENS[:60]))
    moved, apart = (
        np.median(np.abs(results[0] - other).max(axis=1)) for other in (expected[:60], results[1])
    )
    assert 0.01 < moved < 1 and apart < moved / 2
    with forerun.load(folder, backend="reference", quant="none", cache_rounding=True) as llm:
        reply = llm.generate(TOKENS[:60], temperature=0, max_tokens=1, logprobs=0)
    assert reply.logprobs[0].logprob == pytest.approx(
        results[0][-1].max() - np.logaddexp.reduce(results[0][-1]), abs=1e-5
    )


def test_v4_flash_has_its_published_size_and_reads_9_6_gb_a_token():
    config, weights = deepseek.hollow_flash()
    architecture = replace(
        read_architecture(open_checkpoint(converted_path("deepseek4"))), config=config, weights=weights
    )
    assert len(weights) == 1328 and round(sum(t.nbytes for t in weights.values()) / 2**30, 2) == 80.76
    assert round(architecture.bytes_read() / 1e9, 1) == 9.6
    assert CpuBackend(1).page_bytes(config.state) / 64 < 7100  # bytes a token


@pytest.fixture(scope="module", params=["cpu", GPU])
def engine_with(request, folder):
    with closing(new_backend(request.param)) as backend:
        model = read_architecture(open_checkpoint(folder, quant="none")).build(backend, 640)
        backend.load()
        rollback = Rollback(snapshots=12)
        yield lambda *drafters, **options: Engine(
            backend, model, context=640, drafters=drafters, rollback=rollback, **options
        )


@pytest.fixture(scope="module")
def plain(engine_with):
    return answer(engine_with(), TOKENS[:100], SAMPLED, 190, policy=PLAIN)


@pytest.mark.parametrize("wrong_at", [*range(8), 14, 15])
def test_a_rejection_at_each_position_leaves_plain_decodings_bits(engine_with, plain, wrong_at):
    """The rejected rows wrap every ring, and finish groups of both sizes."""
    oracle = Oracle(plain.tokens, lambda position, k: k == wrong_at, length=15)
    request = answer(engine_with(oracle), TOKENS[:100], SAMPLED, 190, policy=EVERYTHING)
    assert request.logprobs == plain.logprobs
    assert request.stats.restored[wrong_at + 1] >= 10 and not request.stats.replayed


def test_chunks_neighbours_and_cached_prefixes_change_no_bit(engine_with, plain):
    engine = engine_with(
        Oracle(plain.tokens, lambda position, k: (position + k) % 7 == 0), sequences=3, chunk=37
    )
    for lengths, cached in ((100, 131, 199), None), ((200, 131), [198, 130]):
        requests = [engine.submit(plain.tokens[:n], SAMPLED, 40, policy=EVERYTHING) for n in lengths]
        drain(engine)
        for request, length in zip(requests, lengths, strict=True):
            assert request.logprobs == plain.logprobs[length - 100 : length - 60]
        assert not cached or all(r.stats.cached_tokens >= n for r, n in zip(requests, cached, strict=True))


def test_a_prefix_on_disk_changes_no_bit(tmp_path, engine_with, plain):
    for cached in 0, 149:
        engine = engine_with()
        engine.keep_pages(tmp_path, 1 << 24, "")
        request = answer(engine, plain.tokens[:150], SAMPLED, 20)
        engine.close()
        assert request.stats.cached_tokens == cached and request.logprobs == plain.logprobs[50:70]


def reference_block(target, stages, tokens):
    """Drafts and their confidences, from transformers' layers, run over the whole text without a cache."""
    import torch

    rest = {name[6:-7]: torch.tensor(values) for name, values in drafter_weights()[1].items()}
    count, taps = len(tokens) - 1, []
    layers = [target.model.layers[tap] for tap in TAPS]
    hooks = [layer.register_forward_hook(lambda _, __, out: taps.append(out.mean(2))) for layer in layers]
    target(torch.tensor([tokens[:-1]]))
    for hook in hooks:
        hook.remove()
    context = torch.rms_norm(torch.cat(taps, -1) @ rest["main_proj"].T, [32], rest["main_norm"], 1e-6)

    x = target.model.embed_tokens(torch.tensor([[tokens[-1]] + [NOISE] * (BLOCK - 1)]))
    x, positions = x[:, :, None].repeat(1, 1, 4, 1), torch.arange(count + BLOCK)[None]
    mask = torch.zeros(1, 1, count + BLOCK, count + BLOCK)
    mask[..., : max(0, count - CONFIG["sliding_window"])] = -torch.inf
    cos_sin = {"main": stages.rotary_emb(context, positions, "main")}
    for layer in stages.layers:
        post, carry, h = layer.attn_hc(x)
        y, _ = layer.self_attn(
            torch.cat([context, layer.input_layernorm(h)], 1), cos_sin, positions, {"sliding_attention": mask}
        )
        x = post[..., None] * y[:, count:, None] + carry.mT @ x
        post, carry, h = layer.ffn_hc(x)
        x = post[..., None] * layer.mlp(layer.post_attention_layernorm(h))[:, :, None] + carry.mT @ x

    drafts, confidences = [tokens[-1]], []
    for state in stages.hc_head(x)[0]:
        e = rest["markov_head.markov_w1"][drafts[-1]]
        drafts.append(int((target.lm_head(stages.norm(state)) + rest["markov_head.markov_w2"] @ e).argmax()))
        confidences.append(float(torch.sigmoid(rest["confidence_head.proj"] @ torch.cat([state, e]))))
    return drafts[1:], confidences


def test_the_drafter_agrees_with_the_reference(tmp_path, folder, theirs):
    stages, rest = drafter_weights()
    outer = {name: w for name, w in deepseek_weights().items() if name in ("embed.weight", "head.weight")}
    outer |= {f"hc_head_{part}": rest[f"mtp.1.hc_head_{part}.weight"] for part in ("fn", "base", "scale")}
    weights = stages | outer | {"norm.weight": rest["mtp.1.norm.weight"]}
    config = {"num_hidden_layers": 2, "compress_ratios": [0, 0], "num_hash_layers": 0}
    stages = transformers_model(deepseek_folder(tmp_path / "stages", weights=weights, **config)).model
    file, prompt, blocks = support_file(tmp_path / "support.gguf"), TOKENS[:8], {}
    for backend, tolerance in ("reference", 1e-4), ("cpu", 5e-3):
        with forerun.load(
            folder, backend=backend, threads=1, quant="none", mtp=file, dspark=True, verbose=True
        ) as llm:
            options = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}
            reply = llm.generate(prompt, draft="dspark", dspark_confidence=0, pauses=False, **options)
            assert reply.tokens == llm.generate(prompt, draft="none", dspark=False, **options).tokens
        length = 1
        for cycle in reply.cycles:
            if (draft := cycle.proposal.draft).tokens:
                text = (*prompt, *reply.tokens[:length])
                tokens, confidences = blocks[text] = blocks.get(text) or reference_block(theirs, stages, text)
                assert list(draft.tokens) == tokens
                np.testing.assert_allclose(draft.confidences, confidences, atol=tolerance)
            length += len(cycle.tokens)
    assert len(blocks) >= 12 and reply.stats.proposed >= 50


@pytest.mark.parametrize(
    ("keys", "target", "cause"),
    [
        ({}, "qwen3", "it is DeepSeek-V4's"),
        ({"target_layer_ids": [40, 41]}, "deepseek4", "which are 0 to 3"),
        ({"noise_token_id": 128799}, "deepseek4", "noise_token_id"),
        ({"markov_rank": 256}, "deepseek4", "markov_w1.weight has shape [288, 16]"),
        ({"stage_count": 3}, "deepseek4", "mtp.2.hc_attn_fn.weight is missing"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(tmp_path, keys, target, cause):
    drafter = open_checkpoint(support_file(tmp_path / "support.gguf", **keys))
    with refused(cause):
        read_dspark(drafter, read_architecture(open_checkpoint(converted_path(target))))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"compress_ratios": [0, 4, 8, 4]}, "one of 0, 4, 128 for each of the 4 layers"),
        ({"compress_ratios": [0, 4]}, "compress_ratios"),
        ({"scoring_func": "sigmoid"}, "scoring_func"),
        ({"o_groups": 3}, "4 heads cannot make 3 equal groups"),
        ({"hc_mult": 17}, "hc_mult"),
        ({"index_head_dim": 24}, "power of two"),
        ({"qk_rope_head_dim": 7}, "RoPE must turn"),
        ({"num_hash_layers": 2}, "layers.1.ffn.gate.tid2eid is missing"),
        ({"num_hidden_layers": 3}, "has no place"),
        ({}, "names experts other than 0 to 5"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, config, cause):
    weights = deepseek_weights()
    weights["layers.0.ffn.gate.tid2eid"][5, 1] += 0 if config else 6
    tensors = {name: StoredTensor.from_floats(name, values) for name, values in weights.items()}
    with refused(cause):
        read_architecture(Checkpoint("v4", tmp_path, "safetensors", CONFIG | config, tensors))
