"""Fills a GGUF with random blocks, quickly."""

import math
import mmap
import multiprocessing
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from forerun.backends.cpu import cores
from forerun.util.memory import format_bytes
from forerun.weights import quant
from tools.synthetic.contents import Contents, Matrix

RUN_BYTES = 4 << 20
"""A matrix is runs of this size, each from a random place in a pool of twice the size."""

PIECE_BYTES = 64 << 20
MADV_POPULATE_WRITE = 23


@cache
def random_blocks(kind: str, spread: float) -> np.ndarray:
    """A pool, a block to a row. Its weights have this spread, and no mean, which would outgrow all else."""
    random, size = np.random.default_rng(0), quant.TYPES[kind].block_bytes
    count = 2 * (RUN_BYTES // size)
    if kind == "F16":
        return np.float16(spread * random.standard_normal((count, 1), np.float32)).view(np.uint8)
    blocks = np.frombuffer(random.bytes(count * size), np.uint8).reshape(count, size).copy()
    if kind == "MXFP4":  # its codes' spread is 2.9
        blocks[:, 0] = 127 + round(math.log2(spread / 2.9))
        return blocks
    start, ratios = {"Q4_K": (0, [1, 7.5]), "Q2_K": (80, [1, 1.5]), "Q6_K": (208, [1])}.get(kind, (0, [1]))
    factors = blocks[:, start : start + 2 * len(ratios)]
    factors[:] = np.float16(ratios).view(np.uint8)
    if kind == "Q4_K":  # each group's minimum follows its scale
        blocks[:, 8:12], blocks[:, 12:16] = blocks[:, 4:8], (blocks[:, 12:16] & 15) * 17
    elif kind == "Q2_K":
        blocks[:, :16] = (blocks[:, :16] & 15) * 17
    scale = spread / quant.dequantize(kind, blocks[:256]).std()
    factors[:] = np.float16(np.multiply(ratios, scale)).view(np.uint8)
    if kind in ("Q4_0", "Q5_0"):  # their codes lean to one side, so half of the factors are negative
        factors[::2, 1] |= 128
    return blocks


class Piece(NamedTuple):
    """Whole blocks of a matrix, and their place in the file."""

    matrix: Matrix
    start: int
    nbytes: int


def _fill(path: Path, piece: Piece) -> None:
    """Through a mapping, since writes to one file wait for each other."""
    (kind, shape, gain), start, nbytes = piece
    pool, random = random_blocks(kind, gain / shape[-1] ** 0.5), np.random.default_rng(start)
    lead, run = start % mmap.ALLOCATIONGRANULARITY, len(pool) // 2
    with path.open("r+b") as file, mmap.mmap(file.fileno(), lead + nbytes, offset=start - lead) as mapped:
        if sys.platform == "linux":
            with suppress(OSError):  # an older kernel takes a fault for each page instead
                mapped.madvise(MADV_POPULATE_WRITE)
        for done in range(0, nbytes, run * pool.shape[1]):
            source = pool[random.integers(run) :][:run].reshape(-1)[: nbytes - done]
            mapped[lead + done : lead + done + len(source)] = source.data


def write_header(contents: Contents, path: Path) -> tuple[dict[str, int], int]:
    """Returns where each tensor goes, and the size that the file will have."""
    writer, offsets, end = gguf.GGUFWriter(path, contents.family), {}, 0
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    adders |= {str: writer.add_string, list: writer.add_array}
    for key, value in contents.keys.items():
        adders[type(value)](key, value)
    for name, tensor in contents.tensors.items():
        if isinstance(tensor, Matrix):
            kind, nbytes = tensor.kind, tensor.nbytes
        else:
            kind, nbytes = "I32" if tensor.dtype == np.int32 else "F32", 4 * tensor.size
        writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), nbytes, gguf.GGMLQuantizationType[kind])
        offsets[name], end = end, end + writer.ggml_pad(nbytes, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    first = writer.ggml_pad(path.stat().st_size, writer.data_alignment)
    return {name: first + offset for name, offset in offsets.items()}, first + end


def write_contents(contents: Contents, path: Path) -> None:
    """The bytes are the same with any number of cores."""
    pieces = []
    offsets, size = write_header(contents, path)
    if size > (free := shutil.disk_usage(path).free):
        raise OSError(f"the file needs {format_bytes(size)}, but {path.parent} has {format_bytes(free)} free")
    with path.open("r+b") as file:
        file.truncate(size)
        for name, tensor in contents.tensors.items():
            if isinstance(tensor, Matrix):
                step = PIECE_BYTES - PIECE_BYTES % quant.TYPES[tensor.kind].block_bytes
                starts = range(0, tensor.nbytes, step)
                pieces += [Piece(tensor, offsets[name] + at, min(step, tensor.nbytes - at)) for at in starts]
            else:
                file.seek(offsets[name])
                file.write((tensor if tensor.dtype == np.int32 else np.float32(tensor)).tobytes())
    if size < 4 * PIECE_BYTES:
        for piece in pieces:
            _fill(path, piece)
        return
    with ProcessPoolExecutor(cores.thread_limit(), multiprocessing.get_context("spawn")) as workers:
        list(workers.map(partial(_fill, path), pieces))
