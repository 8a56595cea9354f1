"""A frozen matrix in 4 or 8 bits a value.

Each column of a kernel `[..., input, output]` is cut into blocks of 64 inputs. A block has one float32 scale, and each
value is the nearest of a codec's levels times that. Nothing of this depends on the mesh.

Codes and scales share one array of 32-bit words, so whatever stacks, splits or gathers a matrix does so with this too.
Down each column, the codes of a group of inputs are followed by their scale. In `nf4`:

    inputs 0-7 | 8-15 | ... | 56-63 | scale | inputs 64-71 | ...

A group is a block, unless `tensor` cuts through blocks. Then it is a part of one, and repeats that block's scale.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxhp.base.arithmetic import round_up

BLOCK = 64
WORD = np.dtype(np.uint32)

# Quantiles of a normal distribution, with an exact zero (Dettmers et al., 2023, "QLoRA", appendix E).
_NF4 = np.array([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
], np.float32)  # fmt: skip


@dataclass(frozen=True)
class Codec:
    bits: int
    top: int  # the highest level, which a block's largest magnitude takes
    nearest: Callable[[Array], Array]  # from float32 within `top` to uint32 codes
    level: Callable[[Array], Array]  # and back


def _nearest_nf4(x: Array) -> Array:
    return sum(((x > middle).astype(WORD) for middle in (_NF4[:-1] + _NF4[1:]) / 2), jnp.uint32(0))


def _nf4_level(codes: Array) -> Array:
    """`_NF4[codes]`, with no gather: each bit of a code rules out half of the levels that are left."""
    levels = list(_NF4)
    for bit in (1, 2, 4, 8):
        is_set = codes & bit != 0
        levels = [jnp.where(is_set, high, low) for low, high in zip(levels[::2], levels[1::2], strict=True)]
    return levels[0]


CODECS = {
    "nf4": Codec(4, 1, _nearest_nf4, _nf4_level),
    "int8": Codec(8, 127, lambda x: (jnp.round(x) + 127).astype(WORD), lambda codes: codes.astype(jnp.float32) - 127),
}


@dataclass(frozen=True)
class Packing:
    """How a matrix lies in its words. Words of zeros hold zeros."""

    codec: Codec
    group: int  # inputs; it divides `BLOCK`
    inputs: int  # those to unpack

    @classmethod
    def of(cls, codec: str, inputs: int, parts: int) -> "Packing":
        """For a matrix whose inputs are dealt to `parts` devices, each of which unpacks its own `inputs`."""
        return cls(CODECS[codec], BLOCK if parts == 1 else math.gcd(BLOCK, inputs), inputs)

    @property
    def words(self) -> int:
        """In a column of those inputs."""
        return math.ceil(self.inputs / self.group) * self.group_words

    @property
    def group_words(self) -> int:
        return math.ceil(self.group / len(self.shifts)) + 1

    @property
    def shifts(self) -> np.ndarray:
        """Of each code in a word."""
        return np.arange(0, 32, self.codec.bits, dtype=WORD)


@partial(jax.jit, static_argnums=(1, 2))
def pack(matrix: ArrayLike, packing: Packing, shape: tuple[int, ...]) -> Array:
    """The words of a whole matrix, padded to that `shape`."""
    *outer, inputs, outputs = jnp.shape(matrix)
    codec, group, shifts = packing.codec, packing.group, packing.shifts
    blocks = _padded(jnp.asarray(matrix, jnp.float32), round_up(inputs, BLOCK)).reshape(*outer, -1, BLOCK, outputs)
    scales = jnp.abs(blocks).max(-2, keepdims=True) / codec.top
    codes = codec.nearest(blocks * (1 / jnp.maximum(scales, np.finfo(np.float32).tiny)))

    codes = _padded(codes.reshape(*outer, -1, group, outputs), round_up(group, len(shifts)))
    codes = codes.reshape(*codes.shape[:-2], -1, len(shifts), outputs)  # [..., group, word, code, output]
    scales = lax.bitcast_convert_type(jnp.repeat(scales, BLOCK // group, -3), WORD)
    words = jnp.concatenate([(codes << _along_codes(shifts, codes)).sum(-2, WORD), scales], -2)
    words = words.reshape(*outer, -1, outputs)[..., : shape[-2], :]  # the last block may end in groups of padding
    return jnp.pad(words, [(0, full - n) for full, n in zip(shape, words.shape, strict=True)])


@partial(jax.jit, static_argnums=(1, 2))
def unpack(words: ArrayLike, packing: Packing, dtype: DTypeLike) -> Array:
    """The matrix, from the words of a whole one or of a `tensor` device's part."""
    *outer, _, outputs = jnp.shape(words)
    groups = jnp.asarray(words)[..., : packing.words, :].reshape(*outer, -1, packing.group_words, outputs)
    codes, scales = groups[..., :-1, None, :], lax.bitcast_convert_type(groups[..., -1:, None, :], jnp.float32)
    codes = (codes >> _along_codes(packing.shifts, codes)) & (2**packing.codec.bits - 1)
    values = (packing.codec.level(codes) * scales).astype(dtype)  # before any reshape, so that it is one kernel
    matrix = values.reshape(*groups.shape[:-2], -1, outputs)[..., : packing.group, :]
    return matrix.reshape(*outer, -1, outputs)[..., : packing.inputs, :]


def _padded(x: Array, rows: int) -> Array:
    return jnp.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, rows - x.shape[-2]), (0, 0)])


def _along_codes(shifts: np.ndarray, codes: Array) -> np.ndarray:
    return shifts.reshape(*[1] * (codes.ndim - 2), -1, 1)
