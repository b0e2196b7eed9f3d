"""Released models' settings are accepted, and give the parameter counts that their makers state."""

import pytest

from forerun.bench.sizes import Bits, size_of_config
from tests.support.published import PUBLISHED


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_count_of_parameters(name):
    config, billions = PUBLISHED[name]
    size = size_of_config(config, name, name, Bits.of("q4_0"))
    print(name, f"{size.parameters:,}")
    last_digit = 1 if isinstance(billions, int) else 0.1
    assert abs(size.parameters / 1e9 - billions) < last_digit


@pytest.mark.parametrize(
    ("name", "active"), [("gpt-oss-20b", 3.6), ("gpt-oss-120b", 5.1), ("gemma-4-26B-A4B", 3.8)]
)
def test_a_token_reads_the_active_parameters(name, active):
    size = size_of_config(PUBLISHED[name].config, name, name, Bits(8, 8, 8))
    assert size.traffic(1).weights / 1e9 == pytest.approx(active, abs=0.07)


def test_latent_attention_stores_one_short_row_a_token():
    size = size_of_config(PUBLISHED["GLM-4.7-Flash"].config, "", "", Bits.of(None))
    assert size.traffic(1000).key_values == 1000 * 47 * (512 + 64) * 2
