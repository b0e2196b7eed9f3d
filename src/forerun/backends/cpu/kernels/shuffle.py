"""Repacks whole tiles of stored blocks, by a recipe of `shuffling.py`."""

from forerun.backends.cpu.calls import Shuffle
from forerun.backends.cpu.kernels.language import Pointer, helper, kernel
from forerun.backends.cpu.kernels.vectors import advance, as_ints, load, spread_int, store
from forerun.backends.cpu.layout import HALVES, LANES


@helper
def _gather(a: Shuffle, first_row: int, block: int, lanes: Pointer) -> None:
    """One block of 16 rows, as `[words, 16 lanes]`."""
    whole = a.block_bytes // 4
    for lane in range(LANES):
        source = advance(a.stored, ((first_row + lane) * a.blocks + block) * a.block_bytes)
        for word in range(whole):
            lanes[word * LANES + lane] = as_ints(source)[word]
        last = 0
        for byte in range(a.block_bytes % 4):
            last += source[4 * whole + byte] * (1 << 8 * byte)
        lanes[whole * LANES + lane] = last


@helper
def _write(a: Shuffle, number: int, half: int, lanes: Pointer) -> None:
    """`number` counts the matrix's blocks, tile by tile."""
    narrow, first_term = advance(lanes, (a.block_bytes // 4 + 1) * LANES), 0
    for index in range(a.word_count):
        word = advance(a.words, 5 * index)
        step, at, size, value = word[0], word[1], word[2], spread_int(word[3])
        for each in range(first_term, word[4]):
            term = advance(a.terms, 4 * each)
            value ^= load(lanes, term[0] * LANES) << term[1] >> term[2] & term[3]
        first_term = word[4]
        if step < 0:
            at += a.streams * a.stream_bytes + (number * HALVES + half) * a.header_bytes
        else:
            unit = (number * a.steps + step) * HALVES + half
            at += unit % a.streams * a.stream_bytes + unit // a.streams * a.unit_bytes
        if size == 4:
            store(as_ints(advance(a.matrix, at)), 0, value)
            continue
        store(narrow, 0, value)
        for lane in range(LANES):
            for byte in range(size):
                a.matrix[at + lane * size + byte] = narrow[lane] >> 8 * byte


@helper
def _one_task(_a: Shuffle) -> int:
    return 1


@kernel(Shuffle, _one_task)
def shuffle(a: Shuffle, _task: int, scratch: Pointer) -> None:
    for tile in range(a.tiles):
        for block in range(a.blocks):
            for half in range(HALVES):
                _gather(a, (tile * HALVES + half) * LANES, block, as_ints(scratch))
                _write(a, (a.first_tile + tile) * a.blocks + block, half, as_ints(scratch))
