"""A step's inputs and results: arrays in nested tuples, named or not, and lists."""

from collections.abc import Callable
from typing import Any

_BRANCHES = (tuple, list)


def leaves(tree: Any) -> list[Any]:
    """Depth first."""
    found = []
    for branch in tree if isinstance(tree, _BRANCHES) else (tree,):
        if isinstance(branch, _BRANCHES):
            found += leaves(branch)
        else:
            found.append(branch)
    return found


def apply(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same nesting around each leaf's result. Lists become tuples."""
    if not isinstance(tree, _BRANCHES):
        return function(tree)
    branches = [apply(function, branch) for branch in tree]
    return tuple.__new__(type(tree) if isinstance(tree, tuple) else tuple, branches)
