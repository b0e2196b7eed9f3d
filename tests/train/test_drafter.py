from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from scipy.special import expit
from transformers import Qwen3Config, Qwen3Model

from forerun.drafters.dspark import files
from forerun.models.source import Source
from forerun.train import corpus, export
from forerun.train.acceptance import Cycles, calibrate, calibration_error
from forerun.train.loss import SURVIVAL_FLOOR, row_weights, sample_columns
from forerun.train.network import Network, NetworkConfig
from tests.support.converted import CONVERTED, converted_path
from tests.support.training import read_drafter

SHAPE = NetworkConfig(
    288, 64, layers=2, ffn=96, heads=4, kv_heads=2, head_dim=32, taps=(0,), mask_token=1, rank=32
)

QWEN3_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


@pytest.fixture
def network():
    torch.manual_seed(0)
    network = Network(SHAPE).requires_grad_(False)
    for tensor in network.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
    return network


def test_a_block_is_qwen3_with_the_context_injected(network):
    taps, embedding = torch.randn(11, 64), torch.randn(288, 64)
    config = Qwen3Config(
        vocab_size=288, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, head_dim=32, rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    )  # fmt: skip
    reference, context = Qwen3Model(config).requires_grad_(False), network.fuse(taps)
    reference.norm.weight.copy_(network.output_norm.weight)
    for ours, theirs in zip(network.blk, reference.layers, strict=True):
        for name, other in QWEN3_NAMES.items():
            theirs.get_submodule(other).weight.copy_(ours.get_submodule(name).weight)
        theirs.input_layernorm.register_forward_hook(
            lambda _, __, x: torch.cat([context[None], x[:, 11:]], 1)
        )
    inputs = torch.cat([torch.zeros(11, 64), embedding[[40] + [1] * 6]])[None]
    states = reference(inputs_embeds=inputs, attention_mask=torch.zeros(1, 1, 18, 18)).last_hidden_state[
        0, 11:
    ]

    draft = network.draft(taps, 40, embedding, embedding)
    previous = network.markov_w1.weight[[40, *draft.tokens[:-1].tolist()]]
    logits = states @ embedding.T + previous @ network.markov_w2.weight.T
    torch.testing.assert_close(draft.logits, logits, atol=1e-4, rtol=1e-4)
    assert torch.equal(draft.tokens, logits.argmax(1))
    torch.testing.assert_close(
        draft.confidence_logits, network.conf_proj(torch.cat([states, previous], 1))[:, 0]
    )


def test_a_packed_block_sees_only_its_own_past(network):
    taps, embedding = torch.randn(30, 64), torch.randn(288, 64)
    positions = torch.cat([torch.arange(12), torch.arange(18)])
    packed = network(taps, positions, torch.tensor([5, 20, 21]), torch.tensor([7, 8, 9]), embedding)
    past = torch.cat([taps[12:20], torch.zeros(1, 64)])
    alone = network(past, torch.arange(9), torch.tensor([8]), torch.tensor([8]), embedding)
    torch.testing.assert_close(packed[1], alone[0])


@pytest.mark.parametrize("window", [0, 5, 10])
def test_a_block_sees_an_opening_that_it_shares_as_if_it_were_its_own(network, window):
    network.shape = replace(SHAPE, windows=(window, 0))
    features, embedding, opening = torch.randn(288, 64), torch.randn(288, 64), (1, 2, 3, 4, 5, 6)
    texts = [[9, 8, 7], [*opening, 10, 11], [*opening, 12, 13, 14]]
    whole = [corpus.Conversation(np.array(each), np.ones(len(each), bool), True) for each in texts]

    def last_block(size, openings):
        tokens, positions, _, spans = corpus.pack(whole, size, openings)
        spans = None if spans is None else torch.from_numpy(spans)
        anchor = torch.tensor([size - 1]), torch.tensor([14])
        assert tokens[-1] == 14
        return network(features[tokens], torch.from_numpy(positions), *anchor, embedding, spans)

    torch.testing.assert_close(last_block(14, [opening]), last_block(20, []))


def test_training_rounds_as_gguf_does():
    weight = torch.randn(64, 96, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    kind = gguf.GGMLQuantizationType.Q4_0
    assert np.array_equal(
        export.round_q4_0(weight), gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)
    )


@pytest.mark.parametrize("from_gguf", [False, True])
def test_the_export_has_llama_cpps_layout_and_reads_back(network, tmp_path, from_gguf):
    folder, converted = CONVERTED["qwen3"].folder(tmp_path / "model"), converted_path("qwen3")
    source, path = Source(str(converted if from_gguf else folder)), tmp_path / "d.gguf"
    calibration = export.Calibration(np.arange(1.0, 8), np.arange(7) / 4)
    drafter = export.Export(network, calibration, torch.tensor([3, 5, 200]))
    export.write_export(path, drafter, export.stored_tensors(network), source.checkpoint, source.architecture)

    reader, target = gguf.GGUFReader(path), gguf.GGUFReader(converted)
    known = {
        gguf.TENSOR_NAMES[kind].format(bid=layer)
        for kind in gguf.MODEL_TENSORS[gguf.MODEL_ARCH.QWEN3]
        for layer in range(2)
    } | {"fc", "enc.output_norm", "markov_w1", "markov_w2", "conf_proj"}
    assert {tensor.name.rpartition(".")[0] for tensor in reader.tensors} <= known
    assert reader.fields["general.architecture"].contents() == "dflash"
    assert reader.fields["dflash.target_layers"].contents() == [1]
    assert reader.fields["forerun.drafter.version"].types == [gguf.GGUFValueType.UINT32]
    assert reader.fields["forerun.drafter.vocabulary"].types[1] == gguf.GGUFValueType.INT32
    for key in ("model", "tokens", "token_type", "merges"):
        key = f"tokenizer.ggml.{key}"
        assert reader.fields[key].contents() == target.fields[key].contents()
    signature = reader.fields["forerun.drafter.target_signature"].contents()
    assert signature == files.signature(Source(str(folder), "q4_0").architecture)

    back = read_drafter(path, source)
    assert back.vocabulary.tolist() == [3, 5, 200]
    assert np.array_equal(back.calibration, calibration)
    back = read_drafter(path, source, whole=True)
    inputs = (torch.randn(9, 64), torch.arange(9), torch.tensor([8]), torch.tensor([8]), torch.randn(288, 64))
    assert (back.network(*inputs) - network(*inputs)).norm() < 0.1 * network(*inputs).norm()
    assert (back.network.fuse(inputs[0]) - network.fuse(inputs[0])).norm() < 0.02 * network.fuse(
        inputs[0]
    ).norm()


def test_sampled_columns_estimate_a_sum_over_the_vocabulary():
    torch.manual_seed(0)
    values, tokens, sums = torch.rand(500), torch.tensor([3, 400, 499]), []
    for _ in range(300):
        columns, offsets = sample_columns(torch.arange(500) < 50, tokens, 100)
        assert {*range(50), 400, 499} < set(columns.tolist())
        sums.append(values[columns] @ offsets.exp())
    assert float(torch.stack(sums).mean()) == pytest.approx(float(values.sum()), rel=0.02)


def test_row_weights_are_the_gradient_of_the_expected_length():
    chances = torch.rand(5, 7, generator=torch.Generator().manual_seed(0))
    floored = (SURVIVAL_FLOOR + (1 - SURVIVAL_FLOOR) * chances).requires_grad_()
    floored.cumprod(1).sum().backward()
    torch.testing.assert_close(row_weights(chances), floored.grad)


def test_calibration_recovers_each_positions_temperature_and_bias():
    rng = np.random.default_rng(0)
    logits, true = (
        rng.normal(0, 3, (20000, 3)),
        export.Calibration(np.array([2, 1, 0.7]), np.array([0, -1, 0.5])),
    )
    passed = rng.random(logits.shape) < expit(logits / true.temperatures + true.biases)
    judged = rng.random(logits.shape) < 0.7
    cycles = Cycles(passed.sum(1), judged, passed & judged, logits)
    np.testing.assert_allclose(calibrate(cycles), true, atol=0.1)
    assert calibration_error(cycles, calibrate(cycles)) < 0.01
    assert calibration_error(cycles, export.Calibration(np.ones(3), np.zeros(3))) > 0.03
