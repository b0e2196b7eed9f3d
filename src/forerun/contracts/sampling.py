"""Sampling settings, and the keyed noise that makes a draw a pure function of (seed, position, token)."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.batch import MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS, Draws
from forerun.contracts.errors import SettingsError

MIX_FACTORS = (0x21F0AAAD, 0x735A2D97)
"""The multipliers of the 32-bit hash, from Chris Wellons's hash-prospector (public domain)."""

KEY_STEP, KEY_FACTORS = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
"""SplitMix64's constants."""

MIN_TEMPERATURE = 1e-5
"""Lower temperatures are greedy: dividing by them would only overflow."""

SHARPNESS = 1.25
"""A drafter's guess at a draw: the softmax of this times its logits, once they have the draw's noise."""

MAX_BIAS = 1e6

_MASK64 = (1 << 64) - 1
_RANGES: dict[str, tuple[type, float, float]] = {
    "temperature": (Real, 0, 1000),
    "top_k": (Integral, 0, 2**31 - 1),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repeat_penalty": (Real, 0.01, 100),
    "frequency_penalty": (Real, -100, 100),
    "presence_penalty": (Real, -100, 100),
    "seed": (Integral, 0, _MASK64),
    "logprobs": (Integral, 0, MAX_TOP_LOGPROBS),
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How one request draws its tokens. The defaults are greedy. `Ops.sample` gives the meanings."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int = 0
    logprobs: int | None = None
    """Report each token's logprob, with this many of the likeliest alternatives."""
    logit_bias: tuple[tuple[int, float], ...] = ()
    """Token ids, each with what is added to its logit."""

    def __post_init__(self) -> None:
        for name, (kind, low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is None and name == "logprobs":
                continue
            if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
                noun = "a whole number" if kind is Integral else "a number"
                raise SettingsError(f"{name} must be {noun} from {low} to {high}, not {value!r}")
        if len(self.logit_bias) > MAX_LOGIT_BIASES:
            raise SettingsError(f"logit_bias takes at most {MAX_LOGIT_BIASES} tokens")
        for token, bias in self.logit_bias:
            if not (isinstance(token, Integral) and 0 <= token < 1 << 24 and abs(bias) <= MAX_BIAS):
                raise SettingsError(
                    f"logit_bias takes token ids, each with a number from {-MAX_BIAS:g} to {MAX_BIAS:g}, "
                    f"not {token!r}: {bias!r}"
                )

    @property
    def penalises(self) -> bool:
        return self.repeat_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0

    @cached_property
    def lines(self) -> tuple[bytes, bytes]:
        """A draw's line of `Draws.shaping`, and of `Draws.counts`."""
        temperature = self.temperature if self.temperature >= MIN_TEMPERATURE else 0.0
        penalties = self.repeat_penalty, self.frequency_penalty, self.presence_penalty
        return (
            struct.pack("6f", temperature, self.top_p, self.min_p, *penalties),
            struct.pack("2i", self.top_k, -1 if self.logprobs is None else self.logprobs),
        )


def _mix64(value: int) -> int:
    """SplitMix64's output function."""
    value = (value ^ value >> 30) * KEY_FACTORS[0] & _MASK64
    value = (value ^ value >> 27) * KEY_FACTORS[1] & _MASK64
    return value ^ value >> 31


def seed_key(seed: int) -> int:
    return _mix64(int(seed))


def position_key(key: int, position: int) -> int:
    return _mix64(key + (position + 1) * KEY_STEP & _MASK64)


def noise_key(seed: int, position: int) -> int:
    """The 64-bit key for drawing the token that will stand at `position`."""
    return position_key(seed_key(seed), position)


def _mix32(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    bits = (bits ^ bits >> 16) * np.uint32(MIX_FACTORS[0])
    bits = (bits ^ bits >> 15) * np.uint32(MIX_FACTORS[1])
    return (bits ^ bits >> 15).astype(np.uint32)


def gumbel(key: NDArray[np.int32], tokens: NDArray[np.integer]) -> NDArray[np.float32]:
    """Standard Gumbel noise for each token, from a key's two halves."""
    low, high = key.view(np.uint32)
    bits = _mix32(_mix32(tokens.astype(np.uint32) ^ low) + high)
    # Small uniforms make the large noise that lets a rare token win, so they get the floats' fine end.
    uniform = np.minimum(((bits >> 1).astype(np.float32) + 0.5) * np.float32(2**-31), np.float32(1 - 2**-24))
    return (-np.log(-np.log1p(-uniform.astype(np.float64)))).astype(np.float32)


class Path(NamedTuple):
    """Asks for the token that follows each of the last `draws` tokens of `tokens + draft`."""

    sampling: Sampling
    tokens: Sequence[int]
    prompt_length: int
    draft: Sequence[int] = ()
    draws: int = 1
    masks: Sequence[NDArray[np.int32]] = ()
    """If given, the tokens that each draw may take, as in `Draws.allowed`."""
    paths: Sequence[int] = ()
    """If the draft is a tree: each token's line of `Rows.paths`. All, and the anchor, are drawn from."""


def off_path(path: int) -> int:
    """The last column of `Draws.spans`, for a row with this line of `Rows.paths`."""
    return int(f"{path:b}"[::-1], 2) ^ (1 << path.bit_length()) - 1


def counted(history: NDArray[np.int32], start: int, end: int, skipped: int) -> NDArray[np.int32]:
    """The tokens between two places of `Draws.spans` that penalties count."""
    return np.extract(
        int(skipped) >> np.minimum(np.arange(end - start)[::-1], 31) & 1 == 0, history[start:end]
    )


def plan_draws(paths: Sequence[Path]) -> Draws[NDArray[np.generic]]:
    """The sampler's inputs for these paths, in order. Each draw is penalised for its own prefix alone."""
    total = sum([path.draws for path in paths])
    keys = np.zeros(total, np.uint64)
    spans, masks = np.zeros((total, 6), np.int32), np.zeros((total, 2), np.int32)
    shaping, counts = bytearray(), bytearray()
    history: list[int] = []
    biases: list[float] = []
    allowed, words, row = [np.zeros(0, np.int32)], 0, 0
    for s, tokens, prompt_length, draft, count, bits, tree in paths:
        shaping += s.lines[0] * count
        counts += s.lines[1] * count
        last = len(tokens) + len(draft)
        ends = range(last - count + 1, last + 1)
        if s.temperature >= MIN_TEMPERATURE:
            positions = [len(tokens) + path.bit_count() for path in (0, *tree)] if tree else ends
            keys[row : row + count] = [noise_key(s.seed, position) for position in positions]
        if count and s.penalises:
            start = len(history)
            spans[row : row + count, :3] = [(start, start + prompt_length, start + at) for at in ends]
            spans[row + 1 : row + 1 + len(tree), 5] = [*map(off_path, tree)]
            history += [*tokens, *draft]
        if s.logit_bias:
            spans[row : row + count, 3:5] = len(biases), len(biases) + 2 * len(s.logit_bias)
            biases += chain.from_iterable(s.logit_bias)
        for line, mask in enumerate(bits, row):
            masks[line] = words, (words := words + len(mask))
            allowed.append(mask)
        row += count
    return Draws(
        keys.view(np.int32).reshape(-1, 2),
        np.ndarray((total, 6), np.float32, shaping),
        np.ndarray((total, 2), np.int32, counts),
        spans,
        masks,
        np.concatenate(allowed),
        np.array(history, np.int32),
        np.array(biases, np.float32),
    )


def largest_draws(draws: int, history: int, masked_tokens: int = 0) -> Draws[NDArray[np.generic]]:
    """Sampler inputs of the given capacity, for `Backend.compile`. A mask may cover `masked_tokens` ids."""
    return plan_draws([Path(Sampling(), (), 0, draws=draws)])._replace(
        allowed=np.zeros(draws * -(-masked_tokens // 32), np.int32),
        history=np.zeros(history, np.int32),
        biases=np.zeros(2 * MAX_LOGIT_BIASES * draws, np.float32),
    )
