"""Tiny models over several backends."""

from forerun.backends.split.backend import SplitBackend
from forerun.backends.split.placement import Placement
from forerun.models import read_architecture
from forerun.weights.source import open_checkpoint
from tests.support.converted import converted_path
from tests.support.engines import new_backend

PLACEMENTS = {
    "feed-forward": lambda depth: Placement((0,) * depth, frozenset(range(depth))),
    "layers": lambda depth: Placement((1, *[0] * (depth - 1)), frozenset([1])),
    "cards": lambda depth: Placement((1, *[0] * (depth - 1)), cards=2),
    "cards and CPU": lambda depth: Placement((1, *[0] * (depth - 1)), frozenset([0, depth - 1]), cards=2),
}


def converted(name):
    return read_architecture(open_checkpoint(converted_path(name)))


def split_model(architecture, placed, card="cpu", host="cpu", context=512, new_experts=None, **options):
    """The backend, and the model on it, already loaded."""
    placement = PLACEMENTS[placed](architecture.config.depth)
    backends = [*map(new_backend, [card] * placement.cards + [host] * placement.uses_host)]
    options |= {"experts": [new_experts(backends[0])]} if new_experts else {}
    backend = SplitBackend(backends, placement.sites(architecture.weights), **options)
    model = architecture.build(backend, context)
    model.state = placement.state(architecture.config)
    backend.load()
    return backend, model
