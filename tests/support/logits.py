"""A whole text's logits from a Forerun model and from transformers, and measures of their distance."""

import numpy as np

from forerun.contracts.batch import PAGE, Rows, Run
from forerun.contracts.state import Recurrence
from forerun.models import read_architecture
from forerun.weights.source import open_checkpoint


def model_logits(backend, model, tokens, chunk=32):
    """`[tokens, vocabulary]`, run `chunk` rows at a time on pages that are out of order."""
    pages = -(-len(tokens) // PAGE)
    state = backend.state(model.state, pages, Recurrence(1, 1))
    table = np.arange(pages, dtype=np.int32)[None, ::-1].copy()

    def rows(start):
        ids = np.array(tokens[start : start + chunk], np.int32)
        cells = np.arange(start, start + len(ids), dtype=np.int32)
        runs = np.array([Run(0, len(ids), len(ids), 0 if start else -1, 0, 0, 0)], np.int32)
        return Rows(ids, cells, np.zeros_like(cells), cells, cells + 1, table, runs)

    def step(ops, rows):
        return (model.logits(ops, model.forward(ops, rows, state.caches).hidden),)

    program = backend.compile(step, rows(0))
    return np.concatenate([program(rows(start))[0].copy() for start in range(0, len(tokens), chunk)])


def file_logits(backend, source, tokens, quant="none"):
    model = read_architecture(open_checkpoint(source, quant=quant)).build(backend, len(tokens))
    backend.load()
    return model_logits(backend, model, tokens)


def auto_class(config):
    """Some families have only a multimodal class."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return (
        AutoModelForImageTextToText
        if config.model_type in ("mistral3", "muse_glimmer")
        else AutoModelForCausalLM
    )


def transformers_model(folder):
    import torch
    from transformers import AutoConfig

    auto = auto_class(AutoConfig.from_pretrained(folder))
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def transformers_logits(folder, tokens):
    import torch

    model = transformers_model(folder)
    with torch.no_grad():
        return model(torch.tensor([list(tokens)])).logits[0].numpy()


def relative_error(actual, expected):
    """In the worst row, the largest error over the largest logit."""
    return float((np.abs(actual - expected).max(axis=1) / np.abs(expected).max(axis=1)).max())


def mean_kl(actual, expected):
    """The mean over rows of KL(expected || actual), in nats."""
    p, q = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in np.float64([expected, actual]))
    return float((np.exp(p) * (p - q)).sum(axis=1).mean())
