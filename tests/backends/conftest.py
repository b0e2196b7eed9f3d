"""Every tuned backend that this machine can run, for the one conformance suite."""

from contextlib import closing

import pytest

from forerun.backends.cpu import CpuBackend, isa
from tests.support.engines import GPU, new_backend

BACKENDS = {f"cpu-{path.name}": lambda name=path.name: CpuBackend(2, name) for path in isa.supported()}


INTERPRETED = (
    *(f"row_count[gpu-{kind}]" for kind in ("Q4_K", "Q6_K", "Q3_K", "Q5_1", "IQ4_XS")),
    *(f"dequantized_ones[gpu-{kind}]" for kind in ("BF16", "Q8_0", "Q4_K", "Q6_K")),
    "half_a_step[gpu]",
    "fill_a_tile[gpu]",
    "residual_is_added[gpu]",
    "and_swiglu[gpu-18]",
    "and_tanh[gpu-200]",
    "published_formulas[gpu-18]",
    "scaled_residual[gpu-18]",
    "on_the_device[gpu]",
    "a_soft_cap[gpu-True-2.5]",
    "leaves_the_logprobs[gpu]",
    "rms_norm[gpu-18-3]",
    "rope[gpu-80-20]",
    "just_computed[gpu]",
    "bits_in_sections[gpu]",
    "causal_rows[gpu-1-2-80-100]",
    "draws_are_the_references[gpu-shortlist]",
    "still_give_a_token[gpu-1]",
    "results_are_the_references[gpu-tiled-journal]",
    "results_are_the_references[gpu-one tap-f16]",
    "whole_range[gpu]",
    *(f"of_the_extra_types[gpu-{kind}]" for kind in ("IQ2_XXS", "MXFP4", "IQ1_M", "Q1_0", "Q2_0")),
    "scales_and_biases[gpu]",
    "a_scaled_stream[gpu]",
    "test_routing[gpu-37]",
    "any_company[gpu-kinds1-32-32-1.5-1e-05]",
    "fp8_and_fp4[gpu]",
)
"""The ends of the names of the cases that the interpreter runs every time. It is too slow for all of them."""


def pytest_itemcollected(item):
    if item.name.endswith(INTERPRETED):
        item.add_marker(pytest.mark.interpreted)


@pytest.fixture(scope="session", params=[*BACKENDS, GPU])
def backend(request):
    with closing(new_backend("gpu") if request.param == "gpu" else BACKENDS[request.param]()) as backend:
        yield backend
