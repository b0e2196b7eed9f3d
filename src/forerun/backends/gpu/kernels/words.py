"""Steps on tiles of 16-bit words.

With `PTX`, each handles two words in one 32-bit register. Every such step has a portable twin.
"""

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Pointer, Tile

GATHER = tl.constexpr(
    """{ .reg .b32 first, second; .reg .b64 at;
    and.b32 first, $1, 0xffff; mad.wide.u32 at, first, 2, $2; ld.global.nc.u16 first, [at];
    shr.b32 second, $1, 16; mad.wide.u32 at, second, 2, $3; ld.global.nc.u16 second, [at];
    prmt.b32 $0, first, second, 0x5410; }"""
)


@triton.constexpr_function
def _shift(bits: int) -> str:
    return f"shr.b32 $0, $1, {bits};"


@triton.constexpr_function
def _insertion(start: int, bits: int, to: int) -> str:
    shift = f"shr.b32 moved, $1, {start - to}" if start >= to else f"shl.b32 moved, $1, {to - start}"
    mask = (((1 << bits) - 1) << to) * 0x10001
    return f"{{ .reg .b32 moved; {shift}; lop3.b32 $0, moved, {mask}, $2, 0x6a; }}"


@triton.constexpr_function
def _upper_byte(top: int) -> str:
    return f"prmt.b32 $0, $1, {top}, 0x4341;"


@triton.constexpr_function
def _quarter(book: int, index: int) -> int:
    return book >> 32 * index & 0xFFFFFFFF


@triton.constexpr_function
def _exponent(unit: float) -> int:
    """The bits of the F16 number `1024 * unit`."""
    return 26 - round(1 / unit).bit_length() << 10


@triton.constexpr_function
def _looking_up(book: int, exponent: int) -> str:
    a, b, c, d = (book >> shift & 0xFFFFFFFF for shift in range(0, 128, 32))
    return f"""{{ .reg .b32 pick, low, high, upper;
    shr.b32 pick, $1, 8; lop3.b32 pick, pick, $1, 0x0707, 0xa8;
    prmt.b32 low, {a}, {b}, pick; prmt.b32 high, {c}, {d}, pick;
    shl.b32 upper, $1, 4; prmt.b32 upper, upper, 0, 0x4a48;
    lop3.b32 low, upper, high, low, 0xca; lop3.b32 $0, low, 0x00ff00ff, {exponent * 0x10001}, 0xea; }}"""


@triton.jit
def insert(
    words: Tile, into: Tile, START: tl.constexpr, BITS: tl.constexpr, TO: tl.constexpr, PTX: tl.constexpr
) -> Tile:
    """`into`, exclusive-or the `BITS` bits that are at `START` in `words`, moved to `TO`."""
    if PTX:
        merged = tl.inline_asm_elementwise(
            _insertion(START, BITS, TO), "=r,r,r", [words, into], tl.int16, True, 2
        )
    else:
        merged = (words >> START & 2**BITS - 1) << TO ^ into
    return merged


@triton.jit
def extract(
    words: Tile, START: tl.constexpr, BITS: tl.constexpr, TO: tl.constexpr, PTX: tl.constexpr
) -> Tile:
    return insert(words, tl.zeros(words.shape, tl.int16), START, BITS, TO, PTX)


@triton.jit
def shifted(words: Tile, BY: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """`words >> BY`, with anything in the top `BY` bits."""
    return tl.inline_asm_elementwise(_shift(BY), "=r,r", [words], tl.int16, True, 2) if PTX else words >> BY


@triton.jit
def _placed(
    words: Tile,
    TOP: tl.constexpr,
    START: tl.constexpr,
    BITS: tl.constexpr,
    TO: tl.constexpr,
    PTX: tl.constexpr,
) -> Tile:
    """A field, in a word whose upper byte is otherwise `TOP`."""
    if PTX and START == 8 and BITS == 8 and TO == 0:  # a whole byte needs no shift
        bits = tl.inline_asm_elementwise(_upper_byte(TOP), "=r,r", [words], tl.int16, True, 2)
    else:
        bits = insert(words, tl.full(words.shape, TOP << 8, tl.int16), START, BITS, TO, PTX)
    return bits


@triton.jit
def biased(words: Tile, START: tl.constexpr, BITS: tl.constexpr, TO: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """The bits of the F16 number `(1024 >> TO) + field`, whose mantissa counts ones from bit `TO`."""
    return _placed(words, 25 - TO << 2, START, BITS, TO, PTX)


@triton.jit
def subnormal(
    words: Tile, START: tl.constexpr, BITS: tl.constexpr, TO: tl.constexpr, PTX: tl.constexpr
) -> Tile:
    """The bits of the F16 number `field * 2 ** (TO - 24)`."""
    return _placed(words, 0, START, BITS, TO, PTX)


@triton.jit
def book_entry(codes: Tile, BOOK: tl.constexpr) -> Tile:
    """Byte `code` of a number of 16 bytes."""
    codes = codes.to(tl.uint32)
    quarter = tl.zeros_like(codes)
    for index in tl.static_range(4):
        quarter = tl.where(codes >> 2 == index, tl.full((), _quarter(BOOK, index), tl.uint32), quarter)
    return (quarter >> (codes & 3) * 8 & 255).to(tl.int16)


@triton.jit
def look_up(codes: Tile, BOOK: tl.constexpr, UNIT: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """The bits of the F16 number `(1024 + book_entry) * UNIT`."""
    if PTX:
        bits = tl.inline_asm_elementwise(
            _looking_up(BOOK, _exponent(UNIT)), "=r,r", [codes], tl.int16, True, 2
        )
    else:
        bits = book_entry(codes, BOOK) | _exponent(UNIT)
    return bits


@triton.jit
def gather(table: Pointer, indices: Tile, PTX: tl.constexpr) -> Tile:
    """Words of a table, whose own address is stored just before it.

    Triton keeps a chain of steps in a tensor core's layout only if it starts from nothing but plain loads.
    """
    if PTX:
        stored = table.to(tl.pointer_type(tl.int64)) - 1 + tl.zeros((indices.shape[0], 1), tl.int32)
        address = tl.broadcast_to(tl.load(stored), indices.shape)
        words = tl.inline_asm_elementwise(GATHER, "=r,r,l,l", [indices, address], tl.int16, True, 2)
    else:
        words = tl.load(table + indices)
    return words


@triton.jit
def as_half(words: Tile) -> Tile:
    return words.to(tl.float16, bitcast=True)


@triton.jit
def constant(like: Tile, VALUE: tl.constexpr) -> Tile:
    return tl.full(like.shape, VALUE, tl.float16)


@triton.jit
def fused(a: Tile, b: Tile, c: Tile, PTX: tl.constexpr) -> Tile:
    """`a * b + c` in F16, rounded once."""
    if PTX:
        values = tl.inline_asm_elementwise(
            "fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.float16, True, 2
        )
    else:
        values = tl.fma(a.to(tl.float32), b.to(tl.float32), c.to(tl.float32))
    return values.to(tl.float16)


@triton.jit
def affine(bits: Tile, BIAS: tl.constexpr, scale: Tile, minimum: Tile, PTX: tl.constexpr) -> Tile:
    """`(bits as F16 - BIAS) * scale + minimum`. The difference is exact, so this rounds once."""
    if PTX:
        levels = tl.inline_asm_elementwise(
            "sub.rn.f16x2 $0, $1, $2;", "=r,r,r", [as_half(bits), constant(bits, BIAS)], tl.float16, True, 2
        )
    else:
        levels = as_half(bits) - BIAS
    return fused(levels, scale, minimum, PTX)


@triton.jit
def beside(left: Tile, right: Tile) -> Tile:
    """In a tensor core's layout, this only renames registers."""
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))
