"""Compile a step with Qwen3.6-27B's shapes for cards that are not here, and print a JSON line a kernel.

    python -m tests.support.compile_kernels sm_90,gfx942 --rows 16,128 --kinds Q4_K,Q6_K --kernels product

With `--kinds V4`, the step has DeepSeek-V4-Flash's shapes and types. A shape of tools/synthetic_gguf.py, or a
name in `published.py`, gives that model's instead. A third and a fourth kind are the K/V types.
It runs in a process of its own, since the tests' process has Triton interpreting.
"""

import argparse
import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from forerun.backends.gpu.backend import GpuBackend
from forerun.backends.gpu.memory import share_out, total_bytes
from forerun.contracts.kv_types import KeyValueTypes
from forerun.engine import Engine
from forerun.layers.transformer import Transformer
from forerun.models.architecture import read_architecture, read_config
from forerun.models.deepseek4.network import DeepSeek4
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.stored import StoredTensor
from tests.support.deepseek import hollow_flash
from tests.support.gpu import OfflineDevice
from tests.support.published import PUBLISHED
from tests.support.sass import unset_reads
from tools import synthetic_gguf

WIDTH, FFN, VOCABULARY = 5120, 17408, 248320
_, CONFIG = read_config(
    {"model_type": "qwen3_5_text", "vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": FFN}
    | {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48}
    | {"num_hidden_layers": 2, "full_attention_interval": 2, "max_position_embeddings": 4096},
    "",
)


def hollow_weights(usual, finer):
    """The matrices have no bytes."""
    weights = {}

    def add(prefix, matrices, arrays):
        for name, shape in matrices.items():
            kind = finer if name in ("attn_qkv", "attn_v", "output") else usual
            weights[f"{prefix}{name}.weight"] = StoredTensor(name, kind, shape, name, None)
        for name, shape in arrays.items():
            weights[prefix + name] = StoredTensor.from_floats(name, np.ones(shape))

    add("", dict.fromkeys(["token_embd", "output"], (VOCABULARY, WIDTH)), {"output_norm.weight": WIDTH})
    outputs = {"ffn_gate": FFN, "ffn_up": FFN, "ssm_alpha": 48, "ssm_beta": 48, "attn_qkv": 10240}
    outputs |= {"attn_q": 6144, "attn_q_gate": 6144, "attn_gate": 6144, "attn_k": 1024, "attn_v": 1024}
    matrices = {name: (rows, WIDTH) for name, rows in outputs.items()}
    matrices |= {"ffn_down": (WIDTH, FFN), "ssm_out": (WIDTH, 6144), "attn_output": (WIDTH, 6144)}
    norms = {"attn": WIDTH, "ffn": WIDTH, "attn_q": 256, "attn_k": 256, "ssm": 128}
    arrays = {f"{name}_norm.weight": size for name, size in norms.items()}
    for prefix in "blk.0.", "blk.1.":
        add(prefix, matrices, arrays | {"ssm_conv1d.weight": (10240, 4), "ssm_dt.bias": 48, "ssm_a": 48})
    return weights


def hollow_model(backend, name):
    def hollow(name, kind, shape):
        if len(shape) == 1 or not name.endswith(".weight") or re.search("conv1d|tid2eid|_ape", name):
            return StoredTensor.from_floats(name, np.ones(shape))
        return StoredTensor(name, kind, shape, name, None)

    if name in PUBLISHED:
        family, config = read_config(PUBLISHED[name].config, name)
        config = replace(config, layers=config.layers[:6])
        weights = {name: hollow(name, "Q8_0", shape) for name, _, shape in family.tensors(config)}
        return family.build(backend, config, weights, CONFIG.max_context)
    family, keys, listed = synthetic_gguf.contents_of(synthetic_gguf.SHAPES[name])
    tensors = {name: hollow(name, getattr(each, "kind", "F32"), each.shape) for name, each in listed.items()}
    checkpoint = Checkpoint(name, Path(name), "gguf", keys | {"general.architecture": family}, tensors)
    return read_architecture(checkpoint).build(backend, CONFIG.max_context)


def recorded_step(device, usual="Q4_K", finer="Q6_K", keys="f16", values="f16"):
    """The backend, and the engine's program."""
    backend = GpuBackend(device, KeyValueTypes(keys, values))
    if usual == "V4":
        model = DeepSeek4(backend, *hollow_flash((0, 4, 128), 1), CONFIG.max_context)
    elif usual in synthetic_gguf.SHAPES or usual in PUBLISHED:
        model = hollow_model(backend, usual)
    else:
        model = Transformer(backend, CONFIG, hollow_weights(usual, finer), CONFIG.max_context)
    buffers = [buffer for matrix in backend._matrices for buffer in matrix.buffers]
    share_out(device.zeros(total_bytes(buffers)), buffers)
    return backend, Engine(backend, model, context=CONFIG.max_context).runner._step


def dot_forms(kernel):
    """What decides the order of a tensor core's sum: the instruction, and how columns are dealt to it."""
    forms = re.findall(
        r"versionMajor = \d|kWidth = \d+|mfma_\w+", kernel.asm["ttgir"] + kernel.asm.get("amdgcn", "")
    )
    return sorted(set(forms))


def copies_ahead(kernel):
    """Whether an outermost loop was pipelined, which moves its first loads ahead of any wait within it."""
    return bool(re.search(r"\n {4}%\S+ = ttg\.async_copy", kernel.asm["ttgir"]))


def compiled_kernels(arch, buckets, kinds, names=()):
    """Each kernel, and the places in the step at which it is launched: a label, and a count of its uses."""
    device, places = OfflineDevice(arch), {}
    program = recorded_step(device, *kinds)[1]
    for rows in buckets:
        uses = Counter()
        for launch, meter in zip(program.launches[rows], program._meters[rows], strict=True):
            uses[meter.label] += 1
            if not names or launch.kernel.__name__ in names:
                places.setdefault(device.compile(launch), []).append(f"{meter.label} {uses[meter.label]}")
    return places


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in ("archs", None), ("--rows", "16"), ("--kinds", "Q4_K,Q6_K"), ("--kernels", []):
        parser.add_argument(name, default=default, type=lambda text: text.split(","))
    arguments = parser.parse_args()
    for arch in arguments.archs:
        compiled = compiled_kernels(arch, [*map(int, arguments.rows)], arguments.kinds, arguments.kernels)
        for kernel, places in compiled.items():
            report = {"arch": arch, "kernel": kernel.name, "shared_bytes": kernel.metadata.shared}
            report["unset"] = unset_reads(kernel) if (arch, kernel.name) == ("sm_90", "attend") else []
            print(
                json.dumps(
                    report | {"dots": dot_forms(kernel), "ahead": copies_ahead(kernel), "places": places}
                )
            )
