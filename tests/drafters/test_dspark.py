"""The engine's block drafter against a network written here in torch, on transformers' target."""

from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, linear, rms_norm, silu
from transformers import Qwen2Config, Qwen2ForCausalLM

import forerun
from forerun.contracts.policy import Policy, Rules
from forerun.contracts.sampling import Sampling, gumbel, noise_key
from forerun.drafters.dspark.drafter import BlockDrafter
from forerun.drafters.dspark.files import read_dspark
from forerun.engine import Engine
from forerun.models.source import Source
from forerun.train import export
from forerun.train.network import Network, NetworkConfig
from tests.support import drafters
from tests.support.drafters import drafter_config, drafter_weights, random_drafter, target_architecture
from tests.support.engines import GREEDY, answer, drain, new_backend, random_tokens
from tests.support.tiny import tiny_config, tiny_folder, tiny_weights
from tests.support.training import read_drafter

DEEP = {"num_hidden_layers": 4}
PROMPT = random_tokens(60)
ALONE = {"draft": "dspark", "dspark_confidence": 0, "pauses": False, "temperature": 0, "ignore_eos": True}
TRACED = Policy(scheduler="threshold", rules=Rules(dspark_confidence=0, pauses=False), trace=True)
WINDOWED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@cache
def target():
    config = tiny_config("qwen2", **DEEP)
    model = Qwen2ForCausalLM(Qwen2Config(**config)).requires_grad_(False)
    model.load_state_dict({name: torch.tensor(values) for name, values in tiny_weights(config).items()})
    return model


def tapped(tokens, taps):
    states = target()(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.cat([states[tap + 1][0] for tap in taps], 1)


def block_states(w, config, taps, tokens, anchors):
    """`[anchors, block, width]`, after the final norm."""
    size, head_dim, options = config["block_size"], config["head_dim"], config.get("dflash_config", {})

    def norm(x, name):
        return rms_norm(x, w[f"{name}.weight"].shape, w[f"{name}.weight"], config["rms_norm_eps"])

    def heads(x, name, positions=None):
        x = linear(x, w[f"{name}_proj.weight"], w.get(f"{name}_proj.bias")).unflatten(-1, (-1, head_dim))
        if positions is not None:
            angles = positions[..., None, None] * config["rope_theta"] ** (
                torch.arange(0, head_dim, 2) / -head_dim
            )
            turned = torch.complex(*norm(x, f"{name}_norm").chunk(2, -1)) * torch.polar(
                angles * 0 + 1, angles
            )
            x = torch.cat([turned.real, turned.imag], -1)
        return x.repeat_interleave(config["num_attention_heads"] // x.shape[-2], -2)

    context, past = norm(linear(taps, w["fc.weight"]), "hidden_norm"), torch.arange(len(taps))
    own = anchors[:, None] + torch.arange(size)
    x = target().model.embed_tokens(
        torch.where(own == own[:, :1], tokens[anchors, None], config["mask_token_id"])
    )
    if "mask_embedding" in w:
        x = torch.where((own == own[:, :1])[..., None], x, w["mask_embedding"])
    x = x * options.get("input_embedding_scale", 1)
    for index in range(config["num_hidden_layers"]):
        at, mlp = f"layers.{index}.self_attn", f"layers.{index}.mlp"
        normed = norm(x, f"layers.{index}.input_layernorm")
        q = heads(normed, f"{at}.q", own) * head_dim**-0.5
        far = torch.einsum("abhd,phd->habp", q, heads(context, f"{at}.k", past))
        near = torch.einsum("abhd,achd->habc", q, heads(normed, f"{at}.k", own))
        back = own[:, :, None] - torch.cat([past.expand(len(own), -1), own], 1)[:, None]
        sees = torch.cat([past < anchors[:, None], own >= 0], 1)[:, None].expand(back.shape)
        windowed = config.get("layer_types", [0, 0])[index] == "sliding_attention"
        sees = sees & (back < config["sliding_window"]) if windowed else sees
        sees = sees & (back < options["swa_window_size"]) if options.get("use_swa") else sees
        sees = sees & (back >= 0) if config.get("is_causal", windowed) else sees
        scores = torch.cat([far, near], -1).masked_fill(~sees, -torch.inf)
        sinks = w.get(f"{at}.attention_sink_bias", torch.full([4], -torch.inf))
        scores = torch.cat([scores, sinks[:, None, None, None].expand(*scores.shape[:3], 1)], -1)
        far, near, _ = scores.softmax(-1).split([len(past), size, 1], -1)
        mixed = torch.einsum("habp,phd->abhd", far, heads(context, f"{at}.v"))
        mixed = mixed + torch.einsum("habc,achd->abhd", near, heads(normed, f"{at}.v"))
        mixed = mixed.flatten(-2) * options.get("attention_value_scale", 1)
        x = x + linear(mixed, w[f"{at}.o_proj.weight"], w.get(f"{at}.o_proj.bias"))
        normed = norm(x, f"layers.{index}.post_attention_layernorm")
        gated = silu(linear(normed, w[f"{mlp}.gate_proj.weight"])) * linear(
            normed, w[f"{mlp}.up_proj.weight"]
        )
        x = x + linear(gated, w[f"{mlp}.down_proj.weight"])
    return norm(x, "norm")


def heads_along(w, config, states, previous):
    """Logits and confidences for `[anchors, drafts, width]` states, given each draft's previous token."""

    def affine(name, *parts):
        return linear(torch.cat(parts, -1), w[f"{name}.weight"], w[f"{name}.bias"])

    options = config.get("dflash_config", {})
    logits, e = target().lm_head(states) * options.get("output_multiplier", 1), None
    if cap := options.get("final_logit_softcapping"):
        logits = cap * torch.tanh(logits / cap)
    if config["markov_rank"]:
        e = low = w["markov_head.markov_w1.weight"][previous]
        if config["markov_head_type"] == "gated":
            low = affine("markov_head.gate_proj", states, e).sigmoid() * e
        elif config["markov_head_type"] == "rnn":
            s, outputs = torch.zeros_like(e[:, 0]), []
            for k in range(e.shape[1]):
                g, u, o = affine("markov_head.joint_proj", s, e[:, k], states[:, k]).chunk(3, -1)
                s = g.sigmoid() * s + (1 - g.sigmoid()) * u.tanh()
                outputs.append(o.tanh())
            low = torch.stack(outputs, 1)
        logits = logits + linear(low, w["markov_head.markov_w2.weight"])
    if not config["enable_confidence_head"]:
        return logits, None
    parts = (states, e) if config["confidence_head_with_markov"] else (states,)
    return logits, affine("confidence_head.proj", *parts)[..., 0].sigmoid()


def drafts_at_anchors(request):
    anchor = request.prompt_length
    for cycle in request.cycles:
        if cycle.proposal.draft.tokens:
            yield anchor, cycle.proposal.draft
        anchor += len(cycle.tokens)


DFLASH = {"markov_rank": 0, "enable_confidence_head": False}
SCALES = {
    "attention_value_scale": 0.6,
    "input_embedding_scale": 4.0,
    "output_multiplier": 1.7,
    "final_logit_softcapping": 5.0,
}
VARIANTS = {
    "vanilla": {},
    "gated": {"markov_head_type": "gated", "confidence_head_with_markov": False},
    "rnn": {"markov_head_type": "rnn"},
    "dflash": DFLASH,
    "row 0 unused": {"sample_from_anchor": False},
    "windowed": WINDOWED,
    "windowed, not causal": WINDOWED | {"is_causal": False},
    "use_swa, with sinks": {
        "dflash_config": {"use_swa": True, "swa_window_size": 9, "attention_sink_bias": True}
    },
    "scaled, with biases": {"dflash_config": SCALES, "attention_bias": True},
    "mask embedding": {"dflash_config": {"input_embedding_scale": 3.0}},
}


@pytest.mark.parametrize("backend_name", ["reference", "cpu"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_drafts_and_confidences_match(backend_name, variant, tmp_path):
    """For a greedy and a sampled request in one batch, the second on the first's cached prefix."""
    changes = {"num_target_layers": 4, "target_layer_ids": [2, -1, 0], **VARIANTS[variant]}
    config, architecture = drafter_config(**changes), target_architecture("none", **DEEP)
    w = {name: torch.tensor(values) for name, values in drafter_weights(config).items()}
    if variant == "mask embedding":
        w["mask_embedding"] = (vector := torch.linspace(-0.3, 0.3, 128).bfloat16()).float()
        torch.save({"mask_token_id": drafters.MASK, "embedding": vector}, tmp_path / "mask_embedding.pt")
    with closing(new_backend(backend_name)) as backend:
        model, file = (
            architecture.build(backend, 256),
            replace(random_drafter(None, **changes), path=tmp_path),
        )
        network = read_dspark(file, architecture).build(backend, model, 256)
        backend.load()
        engine = Engine(
            backend, model, context=256, drafters=[BlockDrafter(backend, network, context=256, sequences=8)]
        )
        answer(engine, PROMPT, max_tokens=1, policy=Policy(drafters=()))
        samplings = GREEDY, Sampling(temperature=0.8, seed=3)
        requests = [
            engine.submit(PROMPT[: 60 - 9 * n], each, 9, policy=TRACED) for n, each in enumerate(samplings)
        ]
        drain(engine)

    tolerance = 1e-4 if backend_name == "reference" else 0.01  # the CPU keeps K/V in F16
    for request in requests:
        assert request.stats.cached_tokens >= 50
        anchors, drafts = zip(*drafts_at_anchors(request), strict=True)
        tokens, guesses = torch.tensor(request.tokens), torch.tensor([draft.tokens for draft in drafts])
        states = block_states(w, config, tapped(request.tokens, [2, -1, 0]), tokens, torch.tensor(anchors))
        states = states[:, 1:] if variant == "row 0 unused" else states
        logits, confidences = heads_along(
            w, config, states, torch.cat([tokens[[*anchors], None], guesses[:, :-1]], 1)
        )
        if request.sampling.temperature:
            keys = [[noise_key(3, anchor + 1 + k) for k in range(guesses.shape[1])] for anchor in anchors]
            halves = np.array(keys, np.uint64)[..., None].view(np.int32)
            logits = logits / 0.8 + torch.tensor(np.apply_along_axis(gumbel, 2, halves, np.arange(288)))
        assert (logits.amax(2) - logits.gather(2, guesses[..., None])[..., 0]).max() < 5 * tolerance
        found = np.array([draft.confidences for draft in drafts])
        assert found == pytest.approx(
            np.zeros((len(drafts), 0)) if confidences is None else confidences.numpy(), abs=tolerance
        )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_folder("qwen2", tmp_path_factory.mktemp("dspark") / "target", **DEEP)


def test_the_engine_drafts_as_the_trainer_does(folder, tmp_path):
    torch.manual_seed(0)
    network = Network(
        NetworkConfig(288, 128, 2, 96, 4, 2, 32, taps=(0, 2), mask_token=280, rank=32)
    ).requires_grad_(False)
    for table in (network.markov_w1, network.markov_w2):
        table.weight.normal_(std=0.5)
    calibration = export.Calibration(np.linspace(0.5, 2, 7), np.linspace(-1, 1, 7))
    source, path, shortlist = Source(str(folder), "none"), tmp_path / "drafter.gguf", torch.arange(5, 288, 3)
    exported = export.Export(network, calibration, shortlist)
    export.write_export(
        path, exported, export.stored_tensors(network), source.checkpoint, source.architecture
    )
    with forerun.load(folder, quant="none", backend="reference", mtp=path, verbose=True, **ALONE) as llm:
        reply = llm.generate(PROMPT, max_tokens=8)

    network, tokens, anchor = read_drafter(path, source).network, PROMPT + reply.tokens, len(PROMPT)
    taps, tables = tapped(tokens, (0, 2)), (target().model.embed_tokens.weight, target().lm_head.weight)
    for cycle in reply.cycles[:-1]:
        expected = network.draft(taps[:anchor], tokens[anchor], *tables, shortlist)
        assert cycle.proposal.draft.tokens == expected.tokens.tolist()
        confidences = calibration.confidences(expected.confidence_logits.numpy())
        assert cycle.proposal.draft.confidences == pytest.approx(confidences, abs=1e-4)
        anchor += len(cycle.tokens)


@pytest.fixture(scope="module")
def trained(folder):
    """Teaches a drafter one reply of the target's. Returns its config and weights, and the reply."""
    with forerun.load(folder, quant="none", backend="reference", draft="none", temperature=0) as llm:
        reply = llm.generate(PROMPT[:8], max_tokens=49, ignore_eos=True, frequency_penalty=0.3).tokens

    @cache
    def train(family):
        own = {"block_size": 4, **DFLASH} if family == "dflash" else {"block_size": 3}
        config = drafter_config(num_target_layers=4, target_layer_ids=[0, 2], intermediate_size=64, **own)
        w = {name: torch.tensor(x, requires_grad=True) for name, x in drafter_weights(config).items()}
        if family == "dspark":  # it would learn the reply by heart, and leave nothing to the layers
            w["markov_head.markov_w2.weight"] = w["markov_head.markov_w2.weight"].detach()
        tokens, anchors = torch.tensor(PROMPT[:8] + reply), torch.arange(8, 54)
        taps, wanted = tapped(tokens.tolist(), [0, 2]), anchors[:, None] + torch.arange(1, 4)
        optimizer = torch.optim.Adam([x for x in w.values() if x.requires_grad], 4e-3)
        for _ in range(50):
            states = block_states(w, config, taps, tokens, anchors)[:, -3:]
            logits, _ = heads_along(w, config, states, tokens[wanted - 1])
            optimizer.zero_grad()
            cross_entropy(logits.flatten(0, 1), tokens[wanted].flatten()).backward()
            optimizer.step()
        return config, {name: x.detach().numpy() for name, x in w.items()}

    def tokens_a_cycle(path):
        with forerun.load(folder, quant="none", threads=1, mtp=path, **ALONE) as llm:
            drafted = llm.generate(PROMPT[:8], max_tokens=49, frequency_penalty=0.3)
        assert drafted.tokens == reply
        return drafted.stats.tokens_per_cycle

    return train, tokens_a_cycle


@pytest.mark.parametrize(
    ("layout", "family"),
    [
        ("deepspec", "dspark"),
        ("zlab", "dflash"),
        ("llama_cpp", "dspark"),
        ("llama_cpp", "dflash"),
        ("lucebox", "dspark"),
        ("lucebox", "dflash"),
        ("lucebox_renamed", "dflash"),
    ],
)
def test_each_layout_is_accepted_and_would_not_be_with_taps_off_by_one(trained, tmp_path, layout, family):
    train, tokens_a_cycle = trained
    (config, weights), write = train(family), getattr(drafters, f"write_{layout}")
    options = DEEP if layout == "deepspec" else {}
    assert tokens_a_cycle(write(tmp_path / "right", config, weights, **options)) == 4
    shifted = config | {"target_layer_ids": [-1, 1]}
    assert tokens_a_cycle(write(tmp_path / "shifted", shifted, weights, **options)) < 4
