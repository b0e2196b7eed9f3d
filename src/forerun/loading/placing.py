"""Decides what goes on each card and what on the CPU, for a model that is not simply all on one card."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

from forerun.backends.split.backend import SplitBackend
from forerun.backends.split.experts import HostExperts
from forerun.backends.split.placement import Part, Placement, Site, part_of
from forerun.cache.windows import PoolSize, longest_window, window_of
from forerun.config.settings import Settings
from forerun.contracts.backend import Backend
from forerun.contracts.state import Recurrence
from forerun.drafters.source import Footprint, step_size
from forerun.engine import draft_rows
from forerun.layers.experts import MixtureSpec
from forerun.layers.transformer import ModelConfig
from forerun.loading.backends import Memory
from forerun.loading.memory import MIN_DEFAULT_CONTEXT, RUNTIME_BYTES, MemoryNeeds, longest_that
from forerun.models import Architecture
from forerun.models.common.traffic import weights_read

LONGEST_CHUNK = 2048
"""Prompt tokens in a step that streams weights to the card. It pays for the whole stream, however short."""

SPARSE_SCRATCH, DENSE_SCRATCH = 0.3, 0.08
"""Of a card's memory, the most that a longer chunk may take. A dense model misses that room more."""

CACHED_SHARE = 0.5
"""A card with room for less of the experts caches the busiest of every layer. With more room, whole layers'
experts pay better, since those layers never wait for the CPU."""

CACHE_FILL = 0.97
"""Of what a card has left, the share for cached experts."""

USUAL_CONTEXT, CONTEXT_SHARE = 8192, 0.1
"""A default context is halved, down to this, while its K/V takes more than that share of the cards."""

Drafting = Callable[[int, PoolSize], int]
"""The drafters' bytes, for a context and a pool."""

HOST_SLOWNESS = 16
"""How much longer a byte of weights takes on the CPU. The scheduler starts from this, and then measures."""

_log = logging.getLogger(__name__)


class Pins(NamedTuple):
    """A placement in the words of its flags. Each counts from the first layer."""

    host_layers: int = 0
    experts: int = 0
    feed_forwards: int = 0

    @classmethod
    def given(cls, settings: Settings, config: ModelConfig) -> Self | None:
        """A count of weights that the model does not have is 0."""
        depth, sparse = config.depth, _sparse_layers(config)
        on_card, experts = settings.gpu_layers, depth if settings.cpu_moe else settings.n_cpu_moe
        if (on_card, experts, settings.n_cpu_ffn) == (None, None, None):
            return None
        if experts and not any(sparse):
            _log.warning("--cpu-moe and --n-cpu-moe have no effect: this model has no routed experts")
        if settings.n_cpu_ffn and all(sparse):
            _log.warning(
                "--n-cpu-ffn has no effect: all of this model's layers have experts; use --n-cpu-moe"
            )
        on_host = 0 if on_card is None else max(depth - on_card, 0)
        experts, dense = (experts or 0) * any(sparse), (settings.n_cpu_ffn or 0) * (not all(sparse))
        return cls(on_host, min(experts, depth), min(dense, depth))


def _sparse_layers(config: ModelConfig) -> list[bool]:
    return [isinstance(layer.feed_forward, MixtureSpec) for layer in config.layers]


def _layers(count: int, kind: str = "") -> str:
    return f"{count} {kind}layer{'s' * (count != 1)}"


@dataclass(frozen=True)
class Split:
    """A placement, and what each device then holds. The cards come first."""

    placement: Placement
    pins: Pins
    context: int
    chunk: int
    memories: Sequence[Memory]
    needs: Sequence[MemoryNeeds]
    streamed: Sequence[int]
    """Of each card's scratch, the room through which it streams the CPU's weights."""

    @property
    def fits(self) -> bool:
        return all(needs.total <= memory.available for memory, needs in self.used)

    @property
    def fits_cards(self) -> bool:
        return all(needs.total <= memory.available for memory, needs in self.used if memory.card)

    @property
    def used(self) -> list[tuple[Memory, MemoryNeeds]]:
        return [pair for pair in zip(self.memories, self.needs, strict=True) if pair[1].total]

    @property
    def flags(self) -> str:
        """Those that give this placement again."""
        (on_host, experts, dense), depth = self.pins, len(self.placement.layers)
        counts = {"--gpu-layers": depth - on_host, "--n-cpu-moe": experts, "--n-cpu-ffn": dense}
        if not on_host and (experts or dense):
            del counts["--gpu-layers"]
        return " ".join(f"{flag} {count}" for flag, count in counts.items() if count)

    def __str__(self) -> str:
        placement, (on_host, experts, dense) = self.placement, self.pins
        kinds = " and ".join(["routed experts"] * bool(experts) + ["feed-forward weights"] * bool(dense))
        phrases = [_layers(on_host, "whole ")] * bool(on_host)
        if placement.feed_forwards:
            phrases.append(f"the {kinds} of {_layers(len(placement.feed_forwards), 'more ' * bool(on_host))}")
        shares = " + ".join(str(placement.layers.count(card)) for card in range(placement.cards))
        cards = f"{shares} of {len(placement.layers)} layers on the card{'s' * (placement.cards > 1)}"
        return cards + f", with {' and '.join(phrases)} on the CPU" * bool(phrases)

    def new_backend(self, architecture: Architecture) -> SplitBackend:
        from forerun.backends.gpu.cards import beside

        backends = [memory.new_backend() for memory in self.memories[: self.placement.cards]]
        rooms = [needs.cached_experts + room for needs, room in zip(self.needs, self.streamed, strict=False)]
        experts = [beside(card, _experts(card, room)) for card, room in zip(backends, rooms, strict=True)]
        backends += [self.memories[-1].new_backend()] if self.placement.uses_host else []
        description = f"{' + '.join(backend.describe() for backend in backends)}: {self}"
        return SplitBackend(backends, self.placement.sites(architecture.weights), description, experts)

    def traffic(self, architecture: Architecture) -> Callable[[int], float]:
        """What a step of so many rows reads, in bytes that take as long on a card."""
        weights, placement, mixture = architecture.weights, self.placement, architecture.config.mixture
        slow = {name for name in weights if placement.site(part_of(name, weights)).device == placement.host}
        sizes = {name: each.nbytes * (HOST_SLOWNESS if name in slow else 1) for name, each in weights.items()}
        dense, routed = weights_read(sizes)
        return lambda rows: dense + routed * (mixture.touched(rows) if mixture else 0)


def _experts(card: Backend, room: int) -> HostExperts:
    """Only NVIDIA's cards have the kernels that give the CPU's bits, and not those of its portable path."""
    from forerun.backends.cpu import isa
    from forerun.backends.split.offload import OffloadedExperts

    exact = card.name == "cuda" and isa.choose(None).name != "portable"
    return OffloadedExperts(cast(Any, card), room) if exact and room else HostExperts()


class _Sizes:
    """What each part of a model takes on one kind of device."""

    def __init__(self, architecture: Architecture, new_backend: Callable[[], Backend]) -> None:
        self._config, weights = architecture.config, architecture.weights
        parts = [*dict.fromkeys(part_of(name, weights) for name in weights)]
        sites = {tensor.origin: Site(parts.index(part_of(name, weights))) for name, tensor in weights.items()}
        with ExitStack() as stack:
            self._backends = {part: stack.enter_context(closing(new_backend())) for part in parts}
            architecture.build(SplitBackend([*self._backends.values()], sites), 2)
        self.weights = {part: backend.weight_bytes() for part, backend in self._backends.items()}
        self._head, self._window = self._backends[Part()], longest_window(self._config.state)
        self._scratch: dict[tuple[Part, int], int] = {}
        self._states: dict[tuple[int, Recurrence], Footprint] = {}

    def scratch(self, part: Part, rows: int, draws: int) -> int:
        if (part, rows) not in self._scratch:
            step = step_size(self._config, rows, draws)
            step = step._replace(queries=0) if part.feed_forward else step
            self._scratch[part, rows] = self.weights[part] and self._backends[part].scratch_bytes(step)
        return self._scratch[part, rows]

    def position(self, rows: int, draws: int) -> int:
        return Footprint.of_model(self._head, self._config, rows, draws).position

    def state(self, layer: int, recurrence: Recurrence) -> Footprint:
        if (layer, recurrence) not in self._states:
            state, head = self._config.layers[layer].mixer.state, self._head
            windowed = head.page_bytes(tuple(filter(window_of, state))) if self._window else 0
            self._states[layer, recurrence] = Footprint(
                page=head.page_bytes(state) - windowed,
                window_page=windowed,
                window=self._window,
                recurrent=head.recurrent_bytes(state, recurrence),
            )
        return self._states[layer, recurrence]


class Planner:
    """Feed-forward weights leave the card first, routed experts before dense ones, and then whole layers.

    A token reads few of a layer's experts, and attention on the CPU would slow down with the context.
    """

    def __init__(
        self,
        settings: Settings,
        architecture: Architecture,
        memories: Sequence[Memory],
        recurrence: Recurrence,
        least_chunk: int,
        pins: Pins | None,
    ) -> None:
        """`memories` has the cards, and then the host."""
        self._settings, self._config, self.memories = settings, architecture.config, memories
        self._recurrence, self._least_chunk = recurrence, least_chunk
        self._draws = settings.sequences + draft_rows(settings.sequences)
        self._card, self._host = (_Sizes(architecture, memories[n].new_backend) for n in (0, -1))
        self._sparse = _sparse_layers(self._config)
        self._table = 0 if self._config.tied else architecture.weights["token_embd.weight"].nbytes
        self.pins = pins

    def choose(self, usual: int, drafter: Drafting) -> Split:
        """With the context that was asked for. The default one is shorter if it would crowd weights out."""
        context = usual
        if self._settings.context:
            return self.split(context, drafter)
        room = CONTEXT_SHARE * sum(memory.available for memory in self.memories[:-1])
        while context > USUAL_CONTEXT and self._key_values(context) > room:
            context = max(context // 2, USUAL_CONTEXT)
        return self.split(
            self.largest_context(context, drafter) or min(context, MIN_DEFAULT_CONTEXT), drafter
        )

    def largest_context(self, at_most: int, drafter: Drafting) -> int:
        return longest_that(lambda context: self.split(context, drafter).fits, at_most)

    def _key_values(self, context: int) -> int:
        size = PoolSize(context, self._settings.sequences, self._least_chunk)
        states = (self._card.state(layer, self._recurrence) for layer in range(self._config.depth))
        return sum(state.key_values(size) for state in states)

    def split(self, context: int, drafter: Drafting) -> Split:
        """The one that was pinned, or the best that fits, or else the one with least on the cards."""
        if not self.pins and any(self._sparse):
            split = self._split(Pins(experts=self._config.depth), context, drafter)
            cached = sum(needs.cached_experts for needs in split.needs)
            routed = sum(self._host.weights[Part(layer, True)] for layer in split.placement.feed_forwards)
            if split.fits and cached < CACHED_SHARE * routed:
                return split
        for pins in [self.pins] if self.pins else self._candidates():
            if (split := self._split(pins, context, drafter)).fits_cards:
                break  # if the host lacks room, later candidates would only give it more
        return split

    def _candidates(self) -> Iterator[Pins]:
        depth, pins = self._config.depth, Pins()
        if len(self.memories) > 2:  # one card is known to be too small
            yield pins
        for name, sparse in ("experts", True), ("feed_forwards", False):
            for layer in range(depth):
                if self._sparse[layer] == sparse:
                    yield (pins := pins._replace(**{name: layer + 1}))
        yield from (pins._replace(host_layers=count) for count in range(1, depth))
        yield Pins(depth - 1)  # which needs no room for streaming

    def _split(self, pins: Pins, context: int, drafter: Drafting) -> Split:
        depth, cards = self._config.depth, len(self.memories) - 1
        feed_forwards = frozenset(
            layer
            for layer in range(pins.host_layers, depth)
            if layer < (pins.experts if self._sparse[layer] else pins.feed_forwards)
        )
        placement = Placement(
            (cards,) * pins.host_layers + (0,) * (depth - pins.host_layers), feed_forwards, cards
        )
        chunk = self._chunk(placement, context)
        tokens = max(context, self._settings.kv_tokens or 0)
        size = PoolSize(tokens, self._settings.sequences, chunk + self._draws)
        if cards > 1:
            placement = self._spread(placement, context, size, drafter(context, size))
        needs = [self._needs(placement, device, context, size) for device in range(cards + 1)]
        needs[0] = replace(needs[0], drafter=drafter(context, size))
        for card, memory in enumerate(self.memories[:-1]):
            routed = sum(size for layer, size in self._remote(placement, card).items() if self._sparse[layer])
            spare = int(CACHE_FILL * (memory.available - needs[card].total))
            needs[card] = replace(needs[card], cached_experts=max(min(spare, routed), 0))
        streamed = [self._streamed(placement, card) for card in range(cards)]
        return Split(placement, pins, context, chunk, self.memories, needs, streamed)

    def _streamed(self, placement: Placement, card: int) -> int:
        """One layer's weights, with their padding."""
        return int(1.03 * max(self._remote(placement, card).values(), default=0))

    def _chunk(self, placement: Placement, context: int) -> int:
        if not placement.feed_forwards or placement.host in placement.layers:
            return self._least_chunk
        share = SPARSE_SCRATCH if any(self._sparse) else DENSE_SCRATCH
        chunk, room = LONGEST_CHUNK, share * min(each.available for each in self.memories[:-1])
        while chunk > self._least_chunk and (
            chunk // 2 >= context or self._scratch(placement, 0, context, chunk + self._draws) > room
        ):
            chunk //= 2
        return chunk

    def _spread(self, placement: Placement, context: int, size: PoolSize, drafter: int) -> Placement:
        """The last layers go to the first card. Each card gets the same share of the room that it has."""
        weights, layers = self._card.weights, [*placement.layers]
        costs = {}
        for layer in reversed([layer for layer, device in enumerate(layers) if device != placement.host]):
            state = self._card.state(layer, self._recurrence)
            kept = Part(layer), *[Part(layer, True)] * (layer not in placement.feed_forwards)
            costs[layer] = (
                sum(weights.get(part, 0) for part in kept) + state.key_values(size) + state.recurrent
            )
        fixed = self._scratch(placement, 0, context, size.rows)
        rooms = [max(memory.available - fixed, 1) for memory in self.memories[:-1]]
        rooms[0] = max(rooms[0] - weights[Part()] - drafter, 1)
        card, placed, share = 0, 0, sum(costs.values()) / sum(rooms)
        for layer, cost in costs.items():
            while card < len(rooms) - 1 and placed + cost / 2 > share * sum(rooms[: card + 1]):
                card += 1
            layers[layer], placed = card, placed + cost
        return replace(placement, layers=tuple(layers))

    def _parts(self, placement: Placement, device: int) -> list[Part]:
        return [part for part in self._card.weights if placement.site(part).device == device]

    def _remote(self, placement: Placement, card: int) -> Mapping[int, int]:
        """The bytes of each of the card's layers' feed-forward weights that are on the CPU."""
        layers = (layer for layer in placement.feed_forwards if placement.layers[layer] == card)
        return {layer: self._host.weights.get(Part(layer, True), 0) for layer in layers}

    def _scratch(self, placement: Placement, device: int, context: int, rows: int) -> int:
        sizes, config = self._host if device == placement.host else self._card, self._config
        remote = [config.layers[layer].feed_forward for layer in self._remote(placement, device)]
        stages = [sizes.scratch(part, rows, self._draws) for part in self._parts(placement, device)]
        for spec in remote:  # each choice's gates, ups and result, and their roundings
            used = spec.routing.used if isinstance(spec, MixtureSpec) else 1
            stages.append(rows * (used * (4 * config.width + 10 * spec.width) + 64 * config.width))
        position = sizes.position(rows, self._draws) + 4 * self._settings.sequences
        return RUNTIME_BYTES + max(stages, default=0) + position * context

    def _needs(self, placement: Placement, device: int, context: int, size: PoolSize) -> MemoryNeeds:
        on_host, parts = device == placement.host, self._parts(placement, device)
        sizes = self._host if on_host else self._card
        states = [sizes.state(n, self._recurrence) for n, own in enumerate(placement.layers) if own == device]
        table = self._table * (on_host and placement.layers[0] != device)  # a card leaves a large one there
        streamed = self._streamed(placement, device)
        return MemoryNeeds(
            weights=sum(sizes.weights[part] for part in parts) + table,
            key_values=sum(state.key_values(size) for state in states),
            drafter=0,
            scratch=self._scratch(placement, device, context, size.rows) + streamed if parts else 0,
            recurrent=sum(state.recurrent for state in states),
        )
