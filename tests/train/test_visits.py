from types import SimpleNamespace

import numpy as np
import pytest
import torch

from forerun.train.corpus import Conversation, pack
from forerun.train.visits import Visits


@pytest.fixture
def visits():
    """Blocks can start at rows 10 to 98."""
    batch = pack([Conversation(np.arange(100), np.arange(100) >= 10, True)], 128)
    return Visits(SimpleNamespace(batch=batch, tokens=torch.zeros(0)), np.random.default_rng(0))


def test_visits_use_every_anchor_before_any_twice(visits):
    anchors = np.concatenate([visits.next_anchors(30) for _ in range(3)])
    assert set(anchors) == set(range(10, 99))


def test_blocks_start_where_those_of_the_last_visit_ended(visits):
    first, accepted = visits.next_anchors(30), torch.arange(30) % 8
    visits.follow(accepted)
    second, ends = set(visits.next_anchors(30)), set(first + accepted.numpy() + 1) & set(range(99))
    assert len(second) == 30
    assert ends <= second
    assert not (second - ends) & set(first)
