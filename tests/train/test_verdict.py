import numpy as np
import pytest

from forerun.models.source import Source
from forerun.train.acceptance import Cycles
from forerun.train.network import NetworkConfig
from forerun.train.verdict import speed_up
from tests.support.converted import converted_path

SHAPE = NetworkConfig(
    288, 8, layers=1, ffn=8, heads=1, kv_heads=1, head_dim=8, taps=(0,), mask_token=1, rank=1
)


def expected_of(name):
    cycles = Cycles(np.full(10, 8), *np.zeros((3, 10, 7)))
    return speed_up(cycles, Source(str(converted_path(name)), "none").architecture, SHAPE, 288)


def test_a_dense_models_speed_up_is_one_figure():
    expected = expected_of("qwen3")
    assert expected.least == pytest.approx(expected.most)
    assert str(expected) == f"about {expected.most:.1f}"


def test_a_mixtures_depends_on_what_more_experts_cost():
    least, most = expected = expected_of("granitemoe")
    assert least < most
    assert str(expected) == f"from {least:.1f} to {most:.1f}"
