"""Tiny drafters, built, run and saved by the code of those who publish them."""

import json
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

BLOCK, CHAIN, MASK, WINDOW = 5, 8, 280, 12
LAYER = {
    "vocab_size": 288,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}


class Text(NamedTuple):
    tokens: torch.Tensor
    prompt_length: int
    output: object
    """The target's, with its hidden states."""

    def taps(self, layers):
        """For the layers that they leave."""
        return torch.cat([self.output.hidden_states[layer + 1] for layer in layers], -1)

    def ahead(self, count):
        """The anchors that have so many tokens after them, and `[anchors, 1 + count]` tokens from each on."""
        anchors = torch.arange(self.prompt_length, len(self.tokens) - max(count, BLOCK))
        return anchors, self.tokens[anchors[:, None] + torch.arange(1 + count)]


class Maker:
    """`logits(text)` is `[anchors, drafts, vocabulary]`, with the true tokens before each draft."""

    drafts = BLOCK - 1
    ids = torch.arange(288)
    """The token of each logit."""

    def train(self, texts, accuracy=0.75):
        """Only until it is right so often, so that many of its drafts still go wrong."""
        weights = [each for each in self.model.parameters() if each.requires_grad]
        optimizer, columns = torch.optim.Adam(weights, 5e-3), torch.full([288], -100)
        columns[self.ids] = torch.arange(len(self.ids))
        for _ in range(600):
            logits = torch.cat([self.logits(text).flatten(0, 1) for text in texts])
            wanted = torch.cat([columns[text.ahead(self.drafts)[1][:, 1:]].flatten() for text in texts])
            if (logits.argmax(1) == wanted).float().mean() > accuracy:
                break
            optimizer.zero_grad()
            cross_entropy(logits, wanted).backward()
            optimizer.step()
        for each in self.model.parameters():
            each.data = each.data.bfloat16().float()

    def save(self, path):
        self.model.save_pretrained(path)
        for extra in {*path.iterdir()} - {path / "config.json", path / "model.safetensors"}:
            extra.unlink()
        self.rewrite(path)

    def rewrite(self, path, config=lambda config: config, weights=lambda weights: weights):
        """Floats are stored as BF16."""
        values = config(json.loads((path / "config.json").read_text()))
        (path / "config.json").write_text(json.dumps(values, indent=1) + "\n")
        tensors = weights(load_file(path / "model.safetensors"))
        tensors = {name: x.bfloat16() if x.is_floating_point() else x for name, x in tensors.items()}
        save_file(tensors, path / "model.safetensors", {"format": "pt"})


class ZLab(Maker):
    """DFlash2; or else DFlash, saved with the options that only the programs that serve it have."""

    def __init__(self, target, texts, second):
        from dflash import model as zlab
        from transformers import Qwen3Config

        self.options = {"block_size": BLOCK, "mask_token_id": MASK, "target_layer_ids": [0, 3, 5]}
        self.options |= {"input_embedding_scale": 3.0}
        if second:
            self.options |= {
                "conv_kernel_size": 3,
                "conv_group_size": 8,
                "selector_rank": 16,
                "selector_top_k": 4,
            }
            self.options |= {"output_multiplier": 1.5, "final_logit_softcapping": 12.0}
        windows = {
            "use_sliding_window": True,
            "sliding_window": WINDOW,
            "layer_types": ["sliding_attention"] * 2,
        }
        own = {
            "num_hidden_layers": 2,
            "num_target_layers": 8,
            "is_causal": False,
            "dflash_config": self.options,
        }
        config = Qwen3Config(**LAYER, **windows, **own)
        self.model = (zlab.DFlash2DraftModel if second else zlab.DFlashDraftModel)(config)
        self.target, self.second, self.table = target, second, target.model.embed_tokens.weight.clone()
        for name, weight in self.model.named_parameters():
            if name.endswith("base_kernel"):
                weight.data.normal_(std=0.3)[:, 0] += 1
        if not second:
            self.table[MASK] = torch.randn(32).bfloat16().float()

    def _states(self, taps, anchors, tokens, mask=None):
        ids = torch.where(torch.arange(BLOCK) == 0, tokens[:, None], MASK)
        past = torch.arange(taps.shape[1]).expand(len(anchors), -1)
        return self.model(
            position_ids=torch.cat([past, anchors[:, None] + torch.arange(BLOCK)], 1),
            attention_mask=mask,
            noise_embedding=self.table[ids] * self.options["input_embedding_scale"],
            target_hidden=taps.expand(len(anchors), -1, -1),
        )[:, 1:]

    def logits(self, text):
        (anchors, tokens), past = text.ahead(self.drafts), torch.arange(len(text.tokens))
        own = anchors[:, None, None] + torch.arange(BLOCK)[:, None]
        seen = (past < anchors[:, None, None]) & (own - past < WINDOW)
        mask = torch.cat([seen, seen.new_ones(len(anchors), BLOCK, BLOCK)], 2)[:, None]
        states = self._states(text.taps(self.model.target_layer_ids), anchors, tokens[:, 0], mask)
        logits = self.model.compute_logits(states, self.target.lm_head)
        if not self.second:
            return logits
        selector = self.model.candidate_selector
        links = selector.predecessor_codebook(tokens[:, :-1]) * selector.hidden_projection(states)
        return logits + 0.2 * links @ selector.successor_codebook.weight.T

    def draft(self, text, anchor):
        anchors, taps = torch.tensor([anchor]), text.taps(self.model.target_layer_ids)[:, :anchor]
        states = self._states(taps, anchors, text.tokens[anchors])
        if self.second:
            return self.model.propose(states, text.tokens[anchors], self.target.lm_head, 0)[0][0].tolist()
        return self.model.compute_logits(states, self.target.lm_head)[0].argmax(1).tolist()

    def save(self, path):
        super().save(path)
        if self.second:
            self.rewrite(
                path, weights=lambda w: {k.replace("codebook.weight", "codebook"): x for k, x in w.items()}
            )
            return
        options = self.options | {"use_swa": True, "swa_window_size": WINDOW, "attention_value_scale": 0.25}
        dropped = ("use_sliding_window", "sliding_window", "layer_types", "is_causal")
        self.rewrite(
            path,
            lambda config: {k: x for k, x in config.items() if k not in dropped} | {"dflash_config": options},
            lambda weights: {name: x * 4 if "v_proj" in name else x for name, x in weights.items()},
        )
        torch.save(
            {"mask_token_id": MASK, "embedding": self.table[MASK].bfloat16()}, path / "mask_embedding.pt"
        )


class Speculators(Maker):
    def _build(self, kind, target, texts, layer, reduced, **options):
        from speculators import SpeculatorModel, SpeculatorModelConfig, SpeculatorsConfig, VerifierConfig
        from speculators.proposals.greedy import GreedyTokenProposalConfig

        if reduced:
            used = torch.cat([text.tokens for text in texts]).unique()
            self.ids = torch.cat([used[2:], torch.arange(0, 288, 5)]).unique()
        layer._attn_implementation = "eager"
        proposal = GreedyTokenProposalConfig(speculative_tokens=self.drafts)
        verifier = VerifierConfig(name_or_path=None, architectures=["Qwen3ForCausalLM"])
        config = SpeculatorModelConfig.registry[kind](
            transformer_layer_config=layer,
            draft_vocab_size=len(self.ids),
            speculators_config=SpeculatorsConfig(
                algorithm=kind,
                proposal_methods=[proposal],
                default_proposal_method="greedy",
                verifier=verifier,
            ),
            **options,
        )
        self.model = model = SpeculatorModel.registry[kind](config)
        if reduced:
            model.load_vocab_mappings(
                torch.isin(torch.arange(288), self.ids), self.ids - torch.arange(len(self.ids))
            )
        model.embed_tokens.weight.data = target.model.embed_tokens.weight.clone()
        for head in model.lm_head, model.verifier_lm_head:
            head.weight.data = target.lm_head.weight[self.ids].clone()


class SpeculatorsBlock(Speculators):
    def __init__(self, target, texts, kind, **options):
        from transformers import Qwen3Config

        self.kind, self.drafts = kind, BLOCK - (kind != "dspark")
        # The window covers the text, since training counts it from the anchor, and serving from the row.
        windows = {"use_sliding_window": True, "sliding_window": 128}
        layer = Qwen3Config(
            **LAYER, **windows, num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"]
        )
        options |= {"block_size": BLOCK, "mask_token_id": MASK, "aux_hidden_state_layer_ids": [1, 4, 6]}
        self._build(kind, target, texts, layer, kind != "dflash2", **options)

    def _outputs(self, text, anchors):
        chosen = torch.isin(torch.arange(len(text.tokens)), anchors)[None]
        inputs = text.taps([0, 3, 5]), text.tokens[None], chosen, text.output.hidden_states[-1], chosen * 0
        outputs = self.model._backbone_forward(*inputs, max_anchors=len(anchors))
        return (each.view(len(anchors), BLOCK, -1)[:, -self.drafts :] for each in outputs[:2])

    def _biased(self, states, logits, previous):
        if self.kind == "dspark":
            return logits + self.model.markov_head.block_bias(prev_token_ids=previous, hidden_states=states)
        return logits

    def logits(self, text):
        anchors, tokens = text.ahead(self.drafts)
        states, logits = self._outputs(text, anchors)
        if self.kind == "dflash2":
            selector = self.model.candidate_selector
            return logits + 0.2 * selector.context(states, tokens[:, :-1]) @ selector.successor_codebook.T
        return self._biased(states, logits, tokens[:, :-1])

    def draft(self, text, anchor):
        (states, logits), path = self._outputs(text, torch.tensor([anchor])), [int(text.tokens[anchor])]
        for k in range(self.drafts):
            if self.kind == "dflash2":
                ids, scores = self.model.candidate_selector.select(
                    logits[0, k], states[0, k], torch.tensor(path[-1])
                )
            else:
                ids, scores = (
                    self.ids,
                    self._biased(states[:, : k + 1], logits[:, : k + 1], torch.tensor([path]))[0, k],
                )
            path.append(int(ids[scores.argmax()]))
        return path[1:]


class Eagle3(Speculators):
    """speculators runs it. It is saved in that `layout`, or renamed to `SpecForge`'s or `DeepSpec`'s."""

    drafts = 4

    def __init__(self, target, texts, layout, family, taps, **options):
        from transformers import AutoConfig

        self.layout, self.taps = layout, taps
        layer = AutoConfig.for_model(family, **LAYER, num_hidden_layers=1)
        options["eagle_aux_hidden_state_layer_ids"] = [tap + 1 for tap in taps]
        self._build("eagle3", target, texts, layer, layout != "DeepSpec", **options)
        self.model.lm_head.requires_grad_(layout != "DeepSpec")

    def _steps(self, text, tokens, count):
        """`[rows, count, vocabulary]`. A row has a position's taps, and the token after it."""
        found, rows = [], len(tokens) - 1
        with self.model.lm_head.register_forward_hook(lambda _, __, logits: found.append(logits[0])):
            documents = torch.zeros(1, rows, dtype=torch.long)
            self.model(text.taps(self.taps)[:, :rows], tokens[None, 1:], documents, ttt_steps=count)
        return torch.stack(found, 1)

    def logits(self, text):
        return self._steps(text, text.tokens, self.drafts)[text.ahead(self.drafts)[0] - 1]

    def draft(self, text, anchor):
        tokens = text.tokens[: anchor + 1]
        for k in range(CHAIN):
            tokens = torch.cat(
                [tokens, self.ids[self._steps(text, tokens, k + 1)[anchor - 1, k].argmax()][None]]
            )
        return tokens[-CHAIN:].tolist()

    def save(self, path):
        super().save(path)
        if self.layout == "SpecForge":
            own = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": len(self.ids)}
            self.rewrite(
                path,
                lambda config: config["transformer_layer_config"] | own,
                lambda w: {k.replace("layers.0.", "midlayer."): x for k, x in w.items() if "embed" not in k},
            )
        elif self.layout == "DeepSpec":
            own = {
                "architectures": ["Qwen3Eagle3Model"],
                "target_layer_ids": self.taps,
                "num_target_layers": 8,
            }
            self.rewrite(path, lambda config: config["transformer_layer_config"] | own)


class Assistant(Maker):
    """Gemma 4's, in transformers. As in llama.cpp, its window counts back from the anchor's own position."""

    drafts = 4

    def __init__(self, target, texts, kind):
        from transformers import AutoConfig, AutoModelForCausalLM

        theirs = target.config.get_text_config()
        text = {key: x for key, x in theirs.to_dict().items() if key != "per_layer_config"} | {
            "hidden_size": 16,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_kv_shared_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"],
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
            "use_double_wide_mlp": False,
            "final_logit_softcapping": None,
            "initializer_range": 0.1,
            "per_layer_config": {1: [*theirs.to_dict()["per_layer_config"].values()][-1]},
        }
        config = AutoConfig.for_model(kind, text_config=text, backbone_hidden_size=theirs.hidden_size)
        self.model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="sdpa")
        self.embed, self.window = target.get_input_embeddings(), theirs.sliding_window
        for layer in self.model.model.layers:
            layer.layer_scalar.fill_(0.75)

    def _step(self, tokens, states, anchors, keys_values):
        joined = torch.cat([self.embed(tokens[None]), states], -1)
        output = self.model(inputs_embeds=joined, position_ids=anchors[None], shared_kv_states=keys_values)
        return output.last_hidden_state, output.logits[0]

    def logits(self, text):
        anchors, tokens = text.ahead(self.drafts)
        back = (anchors[:, None] - torch.arange(len(text.tokens)))[None, None]
        masks = {"full_attention": back > 0, "sliding_attention": (back > 0) & (back < self.window)}
        states, found = text.output.hidden_states[-1][:, anchors - 1], []
        with mock.patch.object(self.model, "create_attention_masks", return_value=masks):
            for k in range(self.drafts):
                states, logits = self._step(tokens[:, k], states, anchors, text.output.shared_kv_states)
                found.append(logits)
        return torch.stack(found, 1)

    def draft(self, text, anchor):
        firsts = {"full_attention": 0, "sliding_attention": max(0, anchor + 1 - self.window)}
        seen = {
            kind: [x[:, :, firsts[kind] : anchor] for x in pair]
            for kind, pair in text.output.shared_kv_states.items()
        }
        states, path = text.output.hidden_states[-1][:, anchor - 1 : anchor], [int(text.tokens[anchor])]
        for _ in range(CHAIN):
            states, logits = self._step(torch.tensor(path[-1:]), states, torch.tensor([anchor]), seen)
            path.append(int(logits.argmax()))
        return path[1:]


class DeepSeek4(Maker):
    """V4's drafter, as its checkpoint holds it. The stages are random: only the Markov head learns."""

    draft = None

    def __init__(self, target, texts):
        from tests.support.deepseek import BLOCK, drafter_weights

        self.drafts, (self.stages, self.rest) = BLOCK, drafter_weights()
        self.model = torch.nn.ParameterList(torch.tensor(self.rest[name]) for name in self._markov_names())

    def _markov_names(self):
        return [f"mtp.1.markov_head.markov_w{n}.weight" for n in (1, 2)]

    def train(self, texts):
        super().train(texts, 0.8)

    def logits(self, text):
        return self.model[0][text.ahead(self.drafts)[1][:, :-1]] @ self.model[1].T * 0.5

    def save(self, path):
        from tests.support.deepseek import NOISE, TAPS, deepseek_folder
        from tests.support.trained import WIDE_WINDOW

        weights = {name.replace("layers.", "mtp."): values for name, values in self.stages.items()}
        weights |= {
            name.removesuffix(".weight") if "hc_head" in name else name: x for name, x in self.rest.items()
        }
        weights |= {
            name: np.array(x.detach()) for name, x in zip(self._markov_names(), self.model, strict=True)
        }
        own = {
            "block_size": self.drafts,
            "noise_token_id": NOISE,
            "target_layer_ids": TAPS,
            "markov_rank": 16,
        }
        deepseek_folder(
            path, "FP4", weights, **WIDE_WINDOW, **{f"dspark_{key}": value for key, value in own.items()}
        )
