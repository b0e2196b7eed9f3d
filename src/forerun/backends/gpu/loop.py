"""`LoopOps`. Rows are laid out in the program's own inputs, whose lengths are overwritten too."""

from typing import Any

import torch

from forerun.backends.common import pytree
from forerun.backends.common.memory import power_of_two
from forerun.backends.gpu import meter
from forerun.backends.gpu.kernels.common import fixed_all
from forerun.backends.gpu.kernels.loop import drafts, lines, steps, trees, winners
from forerun.backends.gpu.memory import Place, total_bytes
from forerun.backends.gpu.recorder import Recorder
from forerun.backends.gpu.schedule import Grid
from forerun.backends.gpu.tensor import Length, Tensor
from forerun.backends.gpu.weights import PackedMatrix
from forerun.contracts.batch import Drawn
from forerun.contracts.loop import (
    BEAM,
    CLASSES,
    NODES,
    VOTERS,
    Beam,
    DraftLayout,
    DraftRows,
    Fed,
    Memory,
    Orders,
    Result,
    Trees,
)


def _lines(memory: Memory[Tensor], orders: Orders[Tensor]) -> lines.Lines:
    return lines.Lines._make([*(x.node.at for x in (*memory, *orders)), orders.counts.length.place])


def _at(x: Tensor | tuple[()] | None) -> Place | None:
    return x.node.at if isinstance(x, Tensor) else None


def _nodes(tensors: Any) -> Any:
    return tensors and pytree.apply(lambda x: x.node, tensors)


def _lengths(*tensors: Tensor | tuple[()]) -> tuple[Place, ...]:
    return tuple(x.length.place for x in tensors if isinstance(x, Tensor))


class LoopRecorder(Recorder):
    def _for_each(
        self, kernel: Any, arguments: tuple[Any, ...], orders: Orders[Tensor], **options: int
    ) -> None:
        """A program for each sequence."""
        self.schedule.launch(kernel, arguments, orders.counts.length, lambda count: ((count,), options))

    def _inputs_change(self, bound: Length) -> None:
        """Kernels may read their inputs early. The `bound`, by being a launch's length, picks the bucket."""
        options = {"CHAINED": False, "launch_pdl": False} if self._tuning.chained else {}
        self.schedule.launch(lines.barrier, (), bound, lambda _: ((1,), options))
        self.schedule.seal()

    def write_words(self, memory: Memory[Tensor], words: Tensor, start: Tensor) -> None:
        arguments = _at(memory.texts), _at(words), words.length.place, _at(start)
        self.schedule.launch(lines.write_words, arguments, start.length, lambda _: ((16,), {}))

    def draft_rows(
        self, memory: Memory[Tensor], orders: Orders[Tensor], given: DraftRows[Tensor], layout: DraftLayout
    ) -> DraftRows[Tensor]:
        rows, room, *by_sequence = given
        out = drafts.DraftRows._make([*map(_at, (*rows[:5], *by_sequence)), *fixed_all(*layout)])
        arguments = (
            _lines(memory, orders),
            out,
            _at(rows.runs),
            _lengths(*rows[:5]),
            _lengths(*by_sequence, rows.runs),
        )
        self._for_each(
            drafts.draft_rows, arguments, orders, SEQUENCES=power_of_two(orders.counts.length.capacity)
        )
        self._inputs_change(room.length)
        return given

    def branch(
        self,
        memory: Memory[Tensor],
        orders: Orders[Tensor],
        logits: Tensor,
        ids: Tensor | None,
        places: Tensor | None = None,
        bias: tuple[Tensor, PackedMatrix] | None = None,
    ) -> Beam[Tensor]:
        length = (places or logits).length
        found = self._winners(length)
        if bias:
            self._biased_winners(logits, places, *bias, (_at(ids), found), length)
        else:
            chunk = min(max(power_of_two(logits.width // 32), 1024), 8192)
            scores = self._once(logits, lambda: self._inlined(logits))
            arguments = scores, _at(places), _at(ids), found, length.place
            options = {"WIDTH": logits.width, "CHUNK": chunk, "num_warps": 4 if chunk < 4096 else 8}
            chunks = -(-logits.width // chunk)
            self.schedule.launch(
                winners.class_winners, arguments, length, lambda rows: ((rows, chunks), options)
            )
        return self._next_beam(memory, orders, found, length, BEAM if places else 1)

    def _winners(self, length: Length) -> Place:
        """Clear ones, which all depths share."""

        def make() -> Place:
            found = Place.new(length.capacity * winners.COPIES.value * CLASSES, torch.int64)
            self.schedule.launch(winners.clear_winners, (found,), length, lambda rows: ((rows,), {}))
            return found

        return self._once((winners, length.capacity), make)

    def _biased_winners(
        self,
        logits: Tensor,
        places: Tensor | None,
        x: Tensor,
        matrix: PackedMatrix,
        targets: tuple[Place | None, Place],
        length: Length,
    ) -> None:
        (slab,), tiling = matrix.slabs, self._tuning.tiling(self._card, 1, matrix.bits)
        scores = self._once(logits, lambda: self._repeated(logits).node)
        arguments = scores, _at(places), self.schedule.stage(x, matrix.blocks), slab, *targets, length.place
        options = {"WIDTH": logits.width, "BLOCKS": matrix.blocks, "STAGES": tiling.stages}
        options["PTX"] = self._tuning.ptx
        programs = self._card.processors * self._tuning.programs

        def shape(rows: int) -> Grid:
            tiles = -(-rows // winners.TILE_ROWS.value)
            return (tiles, min(-(-programs // tiles), -(-logits.width // CLASSES))), options

        read = meter.once(f"winners {matrix.label}", total_bytes(matrix.buffers), length)
        self.schedule.launch(winners.biased_winners, arguments, length, shape, read)

    def branch_among(
        self,
        memory: Memory[Tensor],
        orders: Orders[Tensor],
        drawn: Drawn[Tensor],
        count: int,
        places: Tensor,
        queries: Tensor,
        table: PackedMatrix,
    ) -> Beam[Tensor]:
        length, (slab,) = places.length, table.slabs
        found = self._winners(length)
        arguments = (
            drawn.top.node,
            drawn.logprobs.node,
            _at(places),
            self._inlined(queries),
            slab,
            found,
            length.place,
        )
        options = {"RANK": queries.width, "PADDED": power_of_two(queries.width)}
        self.schedule.launch(winners.score_top, arguments, length, lambda rows: ((rows, count), options))
        return self._next_beam(memory, orders, found, length, BEAM)

    def _next_beam(
        self, memory: Memory[Tensor], orders: Orders[Tensor], found: Place, length: Length, width: int
    ) -> Beam[Tensor]:
        beam: Beam[Tensor] = Beam._make(Tensor.new(length, 1, torch.int32, flat=True) for _ in Beam._fields)
        arguments = _lines(memory, orders), found, *map(_at, beam), length.place
        self._for_each(drafts.next_beam, arguments, orders, WIDE=width, num_warps=8)
        return beam

    def grow_trees(
        self, memory: Memory[Tensor], orders: Orders[Tensor], asked: Tensor | None = None
    ) -> Trees[Tensor]:
        first = len(self.schedule.calls)
        own, length, scanners = _lines(memory, orders), orders.counts.length, trees.SCANNERS.value
        voters = Place.new(length.capacity * scanners * VOTERS, torch.int32)
        self.schedule.launch(trees.find_voters, (own, voters), length, lambda count: ((count, scanners), {}))
        grown: Trees[Tensor] = Trees._make(
            Tensor.new(length, NODES, kind) for kind in [torch.int32] * 4 + [torch.float32] * 2
        )
        self._for_each(trees.grow, (own, voters, _nodes(grown)), orders, num_warps=1)
        if asked:
            self.schedule.dispensable = asked.length, range(first, len(self.schedule.calls))
        return grown

    def lay_out(
        self, memory: Memory[Tensor], orders: Orders[Tensor], grown: Trees[Tensor] | None, given: Fed[Tensor]
    ) -> tuple[Fed[Tensor], Tensor]:
        (rows, following, wanted, draws), length = given, orders.counts.length
        results = Tensor.new(length, len(Result._fields), torch.int32)
        targets = (
            steps.StepRows._make(map(_at, (*rows[:5], wanted))),
            _at(rows.paths),
            _at(rows.runs),
            _nodes(draws),
        )
        lengths = _lengths(*rows[:5], rows.paths, following), wanted.length.place
        arguments = _lines(memory, orders), _nodes(grown), *targets, results.node, *lengths
        self._for_each(
            steps.lay_out, arguments, orders, SEQUENCES=power_of_two(length.capacity), DRAFTS=bool(grown)
        )
        self._inputs_change(following.length)
        return given, results

    def accept(
        self,
        memory: Memory[Tensor],
        orders: Orders[Tensor],
        grown: Trees[Tensor] | None,
        started: Tensor,
        drawn: Tensor,
    ) -> tuple[Tensor, Tensor]:
        results = Tensor.new(started.length, started.width, torch.int32)
        ends = Tensor.new(started.length, 1, torch.int32, flat=True)
        arguments = _lines(memory, orders), _nodes(grown), started.node, _at(drawn), results.node, _at(ends)
        self._for_each(steps.accept, arguments, orders, DRAFTS=bool(grown), num_warps=1)
        return results, ends
