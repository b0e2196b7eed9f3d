"""Growing each sequence's tree from the drafter's guesses and lookup's.

A *voter* is one integer: the length of its match, a bit for being in the text itself, and its place.
"""

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Pointer, Tile, await_inputs, sigmoid
from forerun.backends.gpu.kernels.loop.lines import (
    BEAM,
    CANDIDATES,
    CURSOR,
    END,
    HEAD,
    NODES,
    ORDER,
    RATE,
    Lines,
    children_at,
    cursor,
    order,
    rate,
)
from forerun.contracts import loop
from forerun.contracts.loop import Trees

VOTERS, LONGEST_MATCH, LEAST_REPLY_MATCH = map(
    tl.constexpr, (loop.VOTERS, loop.LONGEST_MATCH, loop.LEAST_REPLY_MATCH)
)
HINT_0, HINT_1, HINT_2, HINT_3 = map(tl.constexpr, loop.HINT)
BLEND_0, BLEND_1, BLEND_2 = map(tl.constexpr, loop.BLEND)
LEAST_CHANCE = tl.constexpr(loop.LEAST_CHANCE)

SCANNERS, SCANNED = tl.constexpr(32), tl.constexpr(512)
"""The programs that search one sequence's text, and the places that each takes at a time."""

OWN = tl.constexpr(1 << 25)
FRONTIER = tl.constexpr(loop.NODES * loop.CANDIDATES)

assert loop.VOTERS == loop.CANDIDATES, "they share their lanes"


@triton.jit
def _scan(start: Pointer, count: Tile, end: Pointer, LEAST: tl.constexpr, MARK: tl.constexpr) -> Tile:
    """The best voter of each class, among this program's share of `count` places. The text stops at `end`."""
    best = tl.zeros((VOTERS,), tl.int32)
    offsets = tl.arange(0, SCANNED // VOTERS)[:, None] * VOTERS + tl.arange(0, VOTERS)[None, :]
    for first in range(tl.program_id(1) * SCANNED, count, SCANNERS * SCANNED):
        places = first + offsets
        real = places < count
        same = tl.load(start + places, real, END) != END
        for back in tl.static_range(1, 1 + LEAST):
            token = tl.load(end - back)
            same &= (tl.load(start + places - back, real, END) == token) & (token != END)
        if tl.max(same.to(tl.int32)) != 0:
            matched = tl.where(same, LEAST, 0)
            for back in tl.static_range(1 + LEAST, 1 + LONGEST_MATCH):
                token = tl.load(end - back)
                same &= (tl.load(start + places - back, real, END) == token) & (token != END)
                matched += same.to(tl.int32)
            best = tl.maximum(best, tl.max(tl.where(matched > 0, matched * 2 * OWN + MARK + places, 0), 0))
    return best


@triton.jit
def find_voters(lines: Lines, voters: Pointer, CHAINED: tl.constexpr) -> None:
    """The grid is (sequences, SCANNERS), and `voters` is `[sequences, SCANNERS, VOTERS]`."""
    await_inputs(CHAINED)
    number = tl.program_id(0)
    if number < tl.load(lines.length):  # noqa: SIM102
        if order(lines, number, ORDER.looks_up) != 0:
            text, length = (
                lines.texts + order(lines, number, ORDER.text),
                cursor(lines, number, CURSOR.length),
            )
            own = _scan(text, length, text + length, 1, OWN)
            earlier = _scan(
                lines.texts + HEAD, order(lines, number, ORDER.replies), text + length, LEAST_REPLY_MATCH, 0
            )
            at = voters + (number * SCANNERS + tl.program_id(1)) * VOTERS + tl.arange(0, VOTERS)
            tl.store(at, tl.maximum(own, earlier))


@triton.jit
def _log_odds(chances: Tile) -> Tile:
    chances = tl.minimum(tl.maximum(chances, LEAST_CHANCE), 1 - LEAST_CHANCE)
    return tl.log(chances / (1 - chances))


@triton.jit
def _vote(votes: Tile, matched: Tile) -> tuple[Tile, Tile]:
    """The winning token, and its log odds. A voter that has dropped out votes for `END`."""
    weights = tl.where(votes == END, 0, matched * matched * matched)
    totals = tl.sum(tl.where(votes[:, None] == votes[None, :], weights[None, :], 0), 1)
    weight = tl.max(totals)
    token = tl.max(tl.where(totals == weight, votes, END))
    longest, won = tl.max(tl.where(votes == token, matched, 0)).to(tl.float32), weight.to(tl.float32)
    odds = tl.log(longest) * HINT_1 + won / tl.sum(weights).to(tl.float32) * HINT_2 + HINT_0
    return token, odds + tl.log(won / (longest * longest * longest)) * HINT_3


@triton.jit
def _with_hint(
    tokens: Tile, chances: Tile, beams: Tile, token: Tile, odds: Tile, drafted: Tile
) -> tuple[Tile, ...]:
    lanes, among = tl.arange(0, CANDIDATES), tokens == token
    place = lanes == tl.min(tl.where(among, lanes, CANDIDATES - 1))
    own = tl.sum(tl.where(among, chances, 0.0))
    chance = sigmoid(tl.where(drafted, _log_odds(own) * BLEND_1 + odds * BLEND_2 + BLEND_0, odds))
    others = tl.minimum(chances / tl.maximum(1 - own, LEAST_CHANCE), 1.0) * (1 - chance)
    hinted = tl.where(place, (sigmoid(odds) > own).to(tl.int32), 0)
    return (
        tl.where(place, token, tokens),
        tl.where(place, chance, others),
        tl.where(place & ~among, -1, beams),
        hinted,
    )


@triton.jit
def _write_tree(
    trees: Trees, line: Tile, packed: Tile, parents: Tile, paths: Tile, chances: Tile, worths: Tile
) -> None:
    tl.store(trees.tokens.at + line, packed >> 4)
    tl.store(trees.parents.at + line, parents)
    tl.store(trees.paths.at + line, paths)
    tl.store(trees.hinted.at + line, packed & 1)
    tl.store(trees.chances.at + line, chances)
    tl.store(trees.worths.at + line, worths)


@triton.jit
def grow(lines: Lines, found: Pointer, trees: Trees, CHAINED: tl.constexpr) -> None:
    """One warp holds the frontier: `[NODES, CANDIDATES]`, the children of the anchor and then of each guess.

    A child's key is its worth, with its place in the low bits, so one reduction finds the best.
    """
    number, nodes, lanes = tl.program_id(0), tl.arange(0, NODES), tl.arange(0, CANDIDATES)
    exists, line = number < tl.load(lines.length), number * trees.tokens.stride + nodes
    wanted = order(lines, number, ORDER.most) > 0
    await_inputs(CHAINED)
    if exists & ~wanted:  # a plain step should not wait for the loads below
        _write_tree(trees, line, 0, 0, 0, 0.0, -1.0)
    elif exists:
        text, length = order(lines, number, ORDER.text), cursor(lines, number, CURSOR.length)
        most = tl.minimum(order(lines, number, ORDER.most), order(lines, number, ORDER.cells) - length)
        drafted, deepest = (
            cursor(lines, number, CURSOR.depth),
            order(lines, number, ORDER.longest) - length - 1,
        )
        branches, least = order(lines, number, ORDER.branches) != 0, rate(lines, number, RATE.least)
        shift, slope = rate(lines, number, RATE.shift), rate(lines, number, RATE.slope)
        hint_shift, hint_slope = rate(lines, number, RATE.hint_shift), rate(lines, number, RATE.hint_slope)
        children = children_at(lines, number, 0) + lanes

        at = found + (number * SCANNERS + tl.arange(0, SCANNERS)[:, None]) * VOTERS + lanes[None, :]
        voters = tl.max(tl.load(at, order(lines, number, ORDER.looks_up) != 0, 0), 0)
        places = voters % OWN + tl.where(voters & OWN != 0, text, HEAD)
        ends = tl.where(voters & OWN != 0, text + length, order(lines, number, ORDER.replies) + HEAD)

        keys, packed = tl.full((NODES, CANDIDATES), -1, tl.int32), tl.zeros((NODES, CANDIDATES), tl.int32)
        claims, blank = tl.zeros((NODES, CANDIDATES), tl.float32), tl.zeros((NODES,), tl.int32)
        out_packed, out_parents, out_paths, states = blank, blank, blank, blank
        out_chances, out_worths = blank.to(tl.float32), tl.full((NODES,), -1, tl.float32)
        count, path, depth, beam, token, worth = 0, 0, 0, 0, 0, 1.0
        voting = tl.sum(tl.where(voters > 0, 1 << lanes, 0))  # a bit for each, as of the node's parent
        going = (most > 0) & (cursor(lines, number, CURSOR.ended) == 0)
        while going:
            known = (beam >= 0) & (depth < drafted)
            offsets = children + (depth * BEAM + beam) * CANDIDATES
            tokens, beams = (
                tl.load(lines.tokens + offsets, known, END),
                tl.load(lines.beams + offsets, known, -1),
            )
            chances, hinted = tl.load(lines.chances + offsets, known, 0.0), tl.zeros((CANDIDATES,), tl.int32)
            alive = (voting >> lanes & 1 != 0) & (places + depth < ends)
            agreed = (tl.load(lines.texts + places + depth - 1, alive, END) == token) | (depth == 0)
            votes = tl.where(agreed, tl.load(lines.texts + places + depth, alive, END), END)
            voting = tl.sum(tl.where(votes != END, 1 << lanes, 0))
            if voting != 0:
                winner, odds = _vote(votes, tl.minimum(voters // (2 * OWN) + depth, LONGEST_MATCH))
                tokens, chances, beams, hinted = _with_hint(tokens, chances, beams, winner, odds, known)
            claimed = _log_odds(chances)
            worths = worth * sigmoid(
                tl.where(hinted != 0, hint_shift + hint_slope * claimed, shift + slope * claimed)
            )
            own = worths.to(tl.int32, bitcast=True) & -FRONTIER | lanes + count * CANDIDATES ^ FRONTIER - 1
            own = tl.where((tokens != END) & (depth < deepest), own, -1)
            own = tl.where(branches | (own == tl.max(own)), own, -1)
            newest = nodes[:, None] == count
            keys, claims = tl.where(newest, own[None, :], keys), tl.where(newest, chances[None, :], claims)
            packed = tl.where(newest, (tokens << 4 | beams + 1 << 1 | hinted)[None, :], packed)
            states = tl.where(nodes == count, voting << 8 | depth, states)

            best = tl.max(keys)
            worth = (best & -FRONTIER).to(tl.float32, bitcast=True)
            going = (best >= 0) & (worth >= least)
            chosen, parent = keys == best, (~best & FRONTIER - 1) // CANDIDATES - 1
            child, state = (
                tl.sum(tl.where(chosen, packed, 0)),
                tl.sum(tl.where(nodes == parent + 1, states, 0)),
            )
            path = tl.sum(tl.where(nodes == parent, out_paths, 0)) | 1 << count
            token, beam, depth, voting = child >> 4, (child >> 1 & 7) - 1, (state & 255) + 1, state >> 8
            added = (nodes == count) & going
            out_packed, out_parents = tl.where(added, child, out_packed), tl.where(added, parent, out_parents)
            out_paths, out_worths = tl.where(added, path, out_paths), tl.where(added, worth, out_worths)
            out_chances = tl.where(added, tl.sum(tl.where(chosen, claims, 0.0)), out_chances)
            keys, count = tl.where(chosen, -1, keys), count + 1
            going &= count < most

        _write_tree(trees, line, out_packed, out_parents, out_paths, out_chances, out_worths)
