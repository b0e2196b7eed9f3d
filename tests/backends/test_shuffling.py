"""The kernel that repacks large models writes NumPy's bytes."""

import numpy as np
import pytest

from forerun.backends.cpu import isa, shuffling
from forerun.backends.cpu.layout import TILE, Layout
from forerun.backends.cpu.library import library_for
from forerun.backends.cpu.repacking import repack
from forerun.weights.quant import TYPES


@pytest.mark.parametrize("kind", TYPES)
def test_every_type(kind):
    """Two chunks of whole tiles, and one that ends inside a tile."""
    layout, columns, random = Layout(kind, 3), 768, np.random.default_rng(1)
    shuffler = shuffling.Shuffler(library_for(isa.choose(None)).address(shuffling.KERNEL))
    matrices = np.zeros((2, layout.nbytes(4, columns)), np.uint8)
    for first_tile, rows in (0, TILE), (1, 2 * TILE), (3, 5):
        stored = random.integers(0, 256, (rows, layout.type.row_bytes(columns)), np.uint8)
        for each, matrix in zip((repack, shuffler), matrices, strict=True):
            each(layout, stored, columns, matrix, 4, first_tile)
    assert np.array_equal(*matrices)


def test_the_usual_types_have_recipes():
    kinds = "Q8_0", "Q4_0", "Q2_K", "Q4_K", "Q5_K", "Q6_K", "IQ2_XXS", "MXFP4"
    assert [kind for kind in kinds if not shuffling.recipe_for(Layout(kind, 3))] == []
