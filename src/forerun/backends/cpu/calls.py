"""The arguments of each kernel, shared by the recorder that writes them and the kernels that read them.

A record is laid out as 8-byte words, nested records in line. Addresses travel as data, so compiled code
holds none and can be cached.
"""

from typing import Annotated, Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from forerun.contracts.batch import PAGE

T = TypeVar("T")

# A `memory.Place` on the host, and a typed pointer inside a kernel.
BytePointer: TypeAlias = Annotated[Any, np.uint8]
HalfPointer: TypeAlias = Annotated[Any, np.uint16]
IntPointer: TypeAlias = Annotated[Any, np.int32]
WordPointer: TypeAlias = Annotated[Any, np.int64]
FloatPointer: TypeAlias = Annotated[Any, np.float32]

SPLIT = 4 * PAGE
"""Attention is summed over spans of this many cells, at absolute positions, and the spans folded in order."""

STRIP = 64
"""Columns of a value head that are stored together, in K/V pages and in recurrent states."""

CHANNELS = 512
"""Columns in one convolution task."""

PROBE_TASK = 1 << 16
"""Values that one task of the bandwidth probe reads."""

LOG_ENTRIES = ("journal", "f32", "f16")

SCORES = ("softmax", "sqrtsoftplus", "sigmoid")

ATTENTION_ROWS = 16
"""Rows in one attention task."""

AMX_ROWS = 16
"""Staged rows that AMX reads at a time, whether or not the band has so many left."""

INT8_STEP_BYTES = 64
FLOAT_STEP_BYTES = 128
"""What 32 columns of one row take as a product's input; `kernels/products.py` gives the layouts."""

STEP_BYTES = {"floats": FLOAT_STEP_BYTES, "int8": INT8_STEP_BYTES, "woven": INT8_STEP_BYTES}
"""By `Layout.staging`."""


class View(NamedTuple, Generic[T]):
    """Rows of 4-byte values. Float rows are padded, so that a kernel may run whole vectors past `width`."""

    data: Any
    stride: int
    width: int
    length: WordPointer
    """Holds the number of rows in this call."""


Floats: TypeAlias = View[np.float32]
Ints: TypeAlias = View[np.int32]


class Copy(NamedTuple):
    out: Ints
    x: Ints


class Shuffle(NamedTuple):
    matrix: BytePointer
    stored: BytePointer
    words: IntPointer
    """`[word_count, 5]`: a lane's step (-1 is the header), offset, bytes, first value, and end in `terms`."""
    terms: IntPointer
    """`[any, 4]`: a stored word, shifts to the left and right, and a mask. A word is their exclusive or."""
    word_count: int
    first_tile: int
    tiles: int
    blocks: int
    block_bytes: int
    steps: int
    """In a block."""
    streams: int
    stream_bytes: int
    unit_bytes: int
    header_bytes: int


class Send(NamedTuple):
    parcel: Floats
    x: Floats
    flag: WordPointer
    last: int
    """Whether the row is whole after this tensor, and so counts in the flag."""


class Receive(NamedTuple):
    out: Floats
    parcel: Floats
    flag: WordPointer
    failed: WordPointer
    patience: int


class Take(NamedTuple):
    out: Ints
    x: Ints
    rows: Ints


class Pick(NamedTuple):
    out: Floats
    x: Floats
    columns: Ints


class Scatter(NamedTuple):
    x: Floats
    buffer: Floats
    rows: Ints
    """Has width 0 if each row keeps its number."""


class Scale(NamedTuple):
    out: Floats
    x: Floats
    factor: float


class Glu(NamedTuple):
    """The numbers are an `Activation`'s."""

    out: Floats
    gates: Floats
    ups: Floats
    slope: float
    cubic: float
    shift: float


class Map(NamedTuple):
    out: Floats
    x: Floats


class Pair(NamedTuple):
    out: Floats
    x: Floats
    y: Floats


class Clip(NamedTuple):
    out: Floats
    x: Floats
    low: float
    high: float


class Mix(NamedTuple):
    out: Floats
    x: Floats
    weights: Floats
    parts: int


class Norm(NamedTuple):
    out: Floats
    x: Floats
    weight: Floats
    eps: float


class Rope(NamedTuple):
    out: Floats
    x: Floats
    cos_sin: Floats
    head_dim: int


class Stage(NamedTuple):
    x: Floats
    staged: BytePointer
    steps: int


class Weights(NamedTuple):
    """A matrix in the layout of `layout.py`."""

    data: BytePointer
    stream_bytes: int
    tiles: int
    blocks: int
    """In one tile."""


class ReadAhead(NamedTuple):
    weights: Weights
    streams: int
    nbytes: int
    """Of each stream, for each of the `shares`."""
    shares: int
    flag: WordPointer
    length: WordPointer


class Product(NamedTuple):
    out: Floats
    staged: BytePointer
    weights: Weights


class Embed(NamedTuple):
    out: Floats
    ids: Ints
    weights: Weights


class Route(NamedTuple):
    experts: Ints
    shares: Floats
    logits: Floats
    bias: Floats
    """Has width 0 if there is none, as has `fixed`."""
    fixed: Ints
    scores: int
    """An index into `SCORES`."""
    normalised: int
    scale: float


class Sort(NamedTuple):
    """Of pairs by expert; see `kernels/experts.py`. It also sets the lengths of `pairs` and `groups`."""

    experts: Ints
    """A negative one makes no pair."""
    places: Ints
    """`[rows, used]`: where each pair went."""
    pairs: Ints
    """`[pairs, 4]`: its row, the first pair of its band, the pairs in that band, and its expert."""
    groups: Ints
    """`[experts chosen, 3]`: the expert, its first pair, and how many it has."""
    bank_size: int


class GroupStage(NamedTuple):
    pairs: Ints
    stage: Stage
    by_row: int
    """The input has a line for each row, not for each pair."""


class GroupProduct(NamedTuple):
    out: Floats
    staged: BytePointer
    weights: Weights
    groups: Ints
    tiles: int
    """Of one expert."""


class Unsort(NamedTuple):
    results: Floats
    out: Floats
    pairs: Ints
    places: Ints


class Combine(NamedTuple):
    out: Floats
    results: Floats
    places: Ints
    shares: Floats


class Pages(NamedTuple):
    """One layer's K/V. Strides count 16-bit words.

    For each page and head there is a *panel* of keys, and then one of values for each strip:

        F16 keys          [4, head_dim, 16 cells]
        F16 values        [64 cells, 64]
        quantized keys    codes [head_dim, 64 cells], then F16 scales [head_dim / 32, 64 cells]
        quantized values  codes [64 cells, 64], then F16 scales [2, 64 cells]

    A byte of 4-bit codes is of one cell: two neighbouring columns of a key, or two of a value 16 apart.
    """

    data: HalfPointer
    page_stride: int
    head_stride: int
    values_start: int
    strip_stride: int
    heads: int
    head_dim: int
    strips: int
    key_bits: int
    value_bits: int


class Cells(NamedTuple):
    """The fields of `Rows` that locate K/V."""

    slots: Ints
    cells: Ints
    kv_lens: Ints
    table: Ints
    paths: Ints
    """Has width 0 if there are none."""


class Rotate(NamedTuple):
    out: Floats
    x: Floats
    size: int


class Kept(NamedTuple):
    rows: Cells
    ends: Ints


class KeepCells(NamedTuple):
    kept: Kept
    pages: Pages


class Store(NamedTuple):
    keys: Floats
    values: Floats
    pages: Pages
    rows: Cells


class Attend(NamedTuple):
    out: Floats
    queries: Floats
    pages: Pages
    rows: Cells
    partials: FloatPointer
    """`[rows, spans, query heads, strips * 64 + 32]`: weighted values, then the peak score and the weight."""
    room: int
    """How many (row, span) pairs `partials` holds."""
    scale: float
    window: int
    sinks: Floats
    """Has width 0 if there are none."""
    softcap: float


class Memory(NamedTuple):
    """Part of one recurrent layer's storage. Strides count floats; `kernels/recurrent.py` has the layouts."""

    states: FloatPointer
    state_stride: int
    logs: FloatPointer
    log_stride: int
    depth: int
    entry: int
    """Floats that a log keeps for one row (of one strip of one head, in the delta rule)."""


class KeepEntries(NamedTuple):
    kept: Kept
    runs: Ints
    memory: Memory
    strips: int
    """Each has its own `depth` entries in a log."""


class Convolve(NamedTuple):
    runs: Ints
    paths: Ints
    out: Floats
    x: Floats
    weights: Floats
    memory: Memory


class DeltaRule(NamedTuple):
    runs: Ints
    paths: Ints
    out: Floats
    queries: Floats
    keys: Floats
    values: Floats
    decays: Floats
    strengths: Floats
    memory: Memory
    entries: int
    """An index into `LOG_ENTRIES`."""
    key_dim: int
    value_dim: int
    tiled: int


class Sample(NamedTuple):
    tokens: Ints
    logprobs: Floats
    top: Ints
    logits: Floats
    ids: Ints
    """Has width 0 when each column is its own id."""
    keys: Ints
    shaping: Floats
    counts: Ints
    spans: Ints
    masks: Ints
    allowed: Ints
    history: Ints
    biases: Floats


class Probe(NamedTuple):
    data: IntPointer
    tasks: int
    streams: int
    ahead: int
    """How many bytes on a line is requested."""


class Schedule(NamedTuple):
    """A recorded step. All of a phase's tasks end before the next phase starts."""

    phases: int
    starts: WordPointer
    """`[phases + 1]`: each phase's first call. A task runs all of its phase's calls, in order."""
    calls: WordPointer
    """`[calls, 2]`: the addresses of the kernel and its arguments."""
    stamps: WordPointer
    """`[phases + 1, 2]`: the clock, as a `timespec`, at the start and after each phase, when profiling."""
    finished: WordPointer
    """`[phases, 8]`, a cache line each: tasks done."""
    claimed: WordPointer
    """`[threads, phases]`: tasks taken from each thread's share."""
    threads: int
    scratch: BytePointer
    scratch_bytes: int
    """For each thread."""


# The words that a thread pool shares. What waiting threads poll is a cache line away from what they write.
POOL_JOB = 0  # odd while a plan runs
POOL_PLAN = 1
POOL_YIELD = 2  # the address of the system's call that gives up the core, or 0
POOL_CLOCK = 3  # the address of `clock_gettime` while profiling, or 0
POOL_CLOCK_ID = 4
POOL_ACTIVE = 8  # workers inside the plan
POOL_WORDS = 16
