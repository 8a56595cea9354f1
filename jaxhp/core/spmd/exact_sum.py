"""Sums of float32 numbers whose bits do not depend on the order or the grouping of the terms.

Cut the binary places of all float32 numbers into fixed bins of `width` places. A term then has an integer digit in each
bin, and integers add up exactly in any order. Each element of a sum keeps the three highest bins that any of its terms
has reached. Lower bins are dropped whole, with no carry, so it does not matter when. This is the binned sum of Demmel
and Nguyen (2013), with integers for the bins.

Every element has bins of its own, so a rare token's small gradient is summed as precisely as a common one's.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhp.core.spmd import collectives as c

BINS = 3
BYTES = 4 * BINS + 1  # for each element
FEW = 4  # terms
_NOT_FINITE = 255  # as the highest bin
_FRACTION_BITS, _EXPONENT_BIAS = 23, 127  # of float32


def bin_width(terms: int) -> int:
    """The widest bins in which that many digits, and a carry, cannot overflow an int32."""
    return 30 - (terms - 1).bit_length()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExactSum:
    """An array of sums. Place 0 is the last place of the smallest normal float32, and bin `n` begins at `n * width`."""

    top: Array  # uint8: the highest bin that a term has reached
    digits: tuple[Array, ...]  # int32: the sum of the digits in bin `n` is in `digits[n % BINS]`
    width: int = jax.tree.static()

    @classmethod
    def zeros_like(cls, array: Array, width: int) -> "ExactSum":
        return cls(jnp.full_like(array, BINS - 1, jnp.uint8), (jnp.zeros_like(array, jnp.int32),) * BINS, width)

    def plus(self, terms: Array) -> "ExactSum":
        """Adds `terms[0]`, `terms[1]` and so on. Subnormal terms count as zero, as they do on most devices."""
        bits = lax.bitcast_convert_type(terms.astype(jnp.float32), jnp.int32)
        exponent = (bits >> _FRACTION_BITS) & 255
        significand = jnp.where(exponent > 0, bits & (2**_FRACTION_BITS - 1) | 2**_FRACTION_BITS, 0)
        last_place, sign = exponent - 1, bits >> 31 | 1  # a comparison's result would be stored between kernels
        top = jnp.where(exponent < 255, _quotient(last_place + _FRACTION_BITS, self.width), _NOT_FINITE)
        raised = self._raised(jnp.maximum(self.top, _reduced(jnp.max, top).astype(jnp.uint8)))

        digits = []
        for total, number in zip(raised.digits, raised._bin_numbers(), strict=True):
            digit = _shifted(significand, last_place - number[None] * self.width) & (2**self.width - 1)
            digits.append(total + _reduced(jnp.sum, digit * sign))
        return replace(raised, digits=tuple(digits))

    def summed_over(self, axes: c.Axes) -> "ExactSum":
        """The sum over the devices along `axes`."""
        raised = self._raised(c.pmax(self.top, axes))
        return replace(raised, digits=c.psum(raised.digits, axes))

    def scattered_over(self, axes: c.Axes) -> "ExactSum":
        """The same, flattened, of which each device keeps its part."""
        flat = jax.tree.map(jnp.ravel, self)
        raised = flat._raised(c.pmax(flat.top, axes))
        digits = tuple(c.psum_scatter(total, axes, 0) for total in raised.digits)
        return ExactSum(c.own_part(raised.top, axes, 0), digits, self.width)

    def rounded(self) -> Array:
        """The nearest float32, or NaN if a term was not finite."""
        lowest, numbers = self.top.astype(jnp.int32) - (BINS - 1), self._bin_numbers()
        digits = [self._digits_of(lowest + n, numbers) for n in range(BINS)]
        is_negative = self._carried(digits)[-1] < 0
        digits = self._carried([jnp.where(is_negative, -digit, digit) for digit in digits])

        # Take the leading 30 bits, and set the last if any beyond them is set. That rounds as the whole number would.
        lengths = [jnp.where(digit > 0, n * self.width + 32 - lax.clz(digit), 0) for n, digit in enumerate(digits)]
        dropped = jnp.maximum(jnp.maximum(*lengths[:2]), lengths[2]) - 30
        leading = jnp.zeros_like(dropped)
        for n, digit in enumerate(digits):
            kept = _shifted(digit, n * self.width - dropped)
            leading |= kept | (_shifted(kept, dropped - n * self.width) != digit).astype(jnp.int32)

        exponent = dropped + lowest * self.width - (_EXPONENT_BIAS - 1 + _FRACTION_BITS)
        magnitude = _times_power_of_two(leading.astype(jnp.float32), exponent)
        nearest = jnp.where(self.top == _NOT_FINITE, jnp.nan, jnp.where(is_negative, -magnitude, magnitude))
        return lax.optimization_barrier(nearest)  # or XLA copies all this into every kernel that reads it

    def _bin_numbers(self) -> list[Array]:
        """The bin that each of `digits` holds."""
        top = self.top.astype(jnp.int32)
        return [BINS * _quotient(top - n, BINS) + n for n in range(BINS)]

    def _digits_of(self, number: Array, numbers: list[Array]) -> Array:
        first, second, third = self.digits
        return jnp.where(numbers[0] == number, first, jnp.where(numbers[1] == number, second, third))

    def _raised(self, top: Array) -> "ExactSum":
        """With this highest bin, which is no lower than the present one. A bin that is new starts from zero."""
        numbers, before = replace(self, top=top)._bin_numbers(), self.top.astype(jnp.int32)
        digits = (jnp.where(number <= before, total, 0) for number, total in zip(numbers, self.digits, strict=True))
        return ExactSum(top, tuple(digits), self.width)

    def _carried(self, digits: list[Array]) -> list[Array]:
        """The same number, in which only the highest digit can be negative or wider than a bin."""
        low, middle, high = digits
        middle += low >> self.width
        return [low & (2**self.width - 1), middle & (2**self.width - 1), high + (middle >> self.width)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FewTerms:
    """An `ExactSum` that waits as its terms. They take about as much room, and are then split into digits only once."""

    terms: Array  # float32 [term, ...]
    given: Array  # how many of them are there yet
    width: int = jax.tree.static()

    @classmethod
    def zeros_like(cls, array: Array, width: int, room: int) -> "FewTerms":
        return cls(jnp.zeros_like(array, jnp.float32, shape=(room, *array.shape)), jnp.int32(0), width)

    def plus(self, terms: Array) -> "FewTerms":
        held = lax.dynamic_update_slice_in_dim(self.terms, terms, self.given, 0)
        return FewTerms(held, self.given + len(terms), self.width)

    def scattered_over(self, axes: c.Axes) -> ExactSum:
        terms = c.all_to_all(self.terms.reshape(len(self.terms), -1), axes, 1, 0)
        return ExactSum.zeros_like(terms[0], self.width).plus(terms)


def _reduced(reduce: Callable[[Array, int], Array], terms: Array) -> Array:
    """`reduce(terms, 0)`. On CPU only a short reduction over rows is vectorized, so a long one is done in two parts."""
    part = math.gcd(len(terms), 8)
    if 1 < part < len(terms):
        terms = lax.optimization_barrier(reduce(terms.reshape(part, -1, *terms.shape[1:]), 0))
    return reduce(terms, 0)


def _quotient(x: Array, divisor: int) -> Array:
    """`x // divisor` for `0 <= x < 2048` and a divisor up to 32. XLA would give a division a kernel of its own."""
    return x * math.ceil(2**16 / divisor) >> 16


def _shifted(x: Array, left: Array) -> Array:
    """`x << left`, or to the right if that is negative. XLA's shifts give 0 for any count outside 0 to 31."""
    return lax.shift_left(x, left) | lax.shift_right_logical(x, -left)


def _times_power_of_two(x: Array, exponent: Array) -> Array:
    """For `x >= 0`. `jnp.ldexp` calls `pow`, which need not be exact."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    biased = (bits >> _FRACTION_BITS) + exponent
    product = lax.bitcast_convert_type(bits + (exponent << _FRACTION_BITS), jnp.float32)
    return jnp.where((bits == 0) | (biased <= 0), 0, jnp.where(biased < 255, product, jnp.inf))
