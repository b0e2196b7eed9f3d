"""Tiny models over several backends."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from forerun.backends.reference import ReferenceBackend
from forerun.backends.split.backend import SplitBackend
from forerun.backends.split.experts import HostExperts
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


class PretendCard(ReferenceBackend):
    """Has memory of its own, as far as a plan can tell, and the bits of the backend that plays the host."""

    name, free = "cuda", 1 << 40
    capabilities = replace(ReferenceBackend.capabilities, own_memory=True)
    device = SimpleNamespace(card=SimpleNamespace(integrated=False, processors=0), shrink_stacks=lambda: True)

    def __init__(self, number=0, **options):
        super().__init__(**options)
        self.number = number

    def describe(self):
        return f"card {self.number}"

    def available_bytes(self):
        return self.free


def pretend_cards(monkeypatch):
    """Plans then have such cards, and the reference backend as their CPU."""

    def chosen(settings):
        return (
            ReferenceBackend
            if settings.backend == "cpu"
            else partial(PretendCard, *(settings.devices or ())[:1])
        )

    monkeypatch.setattr("forerun.loading.backends._backend_for", chosen)
    monkeypatch.setattr("forerun.loading.placing._experts", lambda card, room: HostExperts())
