"""`ExactSum` against rational arithmetic."""

from fractions import Fraction
from functools import partial

import jax
import numpy as np
import pytest

from jaxhp.core.spmd.exact_sum import ExactSum, bin_width

pytestmark = pytest.mark.every_jax


@partial(jax.jit, static_argnums=1)
def summed(groups, width):
    """Of `[group, term, element]`, one group after another."""
    start = ExactSum.zeros_like(groups[0, 0], width)
    return jax.lax.scan(lambda total, terms: (total.plus(terms), None), start, groups)[0].rounded()


def nearest_float32(number):
    guess = np.float32(float(number))
    near = [np.nextafter(guess, np.float32(-np.inf)), guess, np.nextafter(guess, np.float32(np.inf))]
    return min(near, key=lambda x: (abs(Fraction(float(x)) - number), int(x.view(np.uint32)) % 2))


def drawn(count, elements, spread, seed=0):
    """Each element has a size of its own, and its terms lie within `spread` binary places of that."""
    rng = np.random.default_rng(seed)
    places = rng.integers(-60, 60, elements) + rng.integers(-spread, 1, (count, elements))
    return (rng.choice([-1, 1], places.shape) * rng.uniform(1, 2, places.shape) * 2.0**places).astype(np.float32)


@pytest.mark.parametrize("count", [2, 12])
def test_it_is_the_float32_nearest_to_the_true_sum(count):
    terms = drawn(count, 2000, spread=26)
    terms[1, :300] = -terms[0, :300]  # they cancel
    terms[:2, 300:302] = [[1, 1 + 2.0**-23], [2.0**-24, 2.0**-24]]  # ties
    terms[2:, 300:302] = 0
    expected = [nearest_float32(sum(map(Fraction, column.tolist()))) for column in terms.T]
    np.testing.assert_array_equal(summed(terms[:, None], bin_width(count)), expected)


@pytest.mark.parametrize("width", [12, 26])
def test_no_order_or_grouping_changes_a_bit_though_low_bins_are_dropped(width):
    terms = drawn(12, 2000, spread=60)
    terms[1] = -terms[0]  # so that what is dropped shows
    expected = np.asarray(summed(terms[:, None], width))
    assert (terms.sum(0) != terms[::-1].sum(0)).any()
    for seed, groups in enumerate([12, 12, 3, 1]):
        shuffled = np.random.default_rng(seed).permuted(terms, axis=0).reshape(groups, -1, 2000)
        assert np.asarray(summed(shuffled, width)).tobytes() == expected.tobytes()


def test_as_many_terms_as_the_width_is_for_do_not_overflow():
    count = 2**10
    terms = np.nextafter(2.0 ** np.arange(-30, 30, dtype=np.float32), np.float32(0)) * np.float32([[1], [-1]])
    found = summed(np.broadcast_to(terms.ravel(), (1, count, 120)), bin_width(count))
    np.testing.assert_array_equal(found, count * terms.ravel())


def test_the_ends_of_float32():
    most, least = np.finfo(np.float32).max, np.finfo(np.float32).tiny
    cases = {
        (most, most, -most): most,
        (most, most, 0): np.inf,
        (least, least, 0): 2 * least,
        (0, -0.0, 0): 0,
        (1, np.inf, 1): np.nan,
        (np.nan, 1, 1): np.nan,
        (np.inf, -np.inf, 0): np.nan,
    }
    found = summed(np.array(list(cases), np.float32).T[:, None], bin_width(3))
    np.testing.assert_array_equal(found, np.array(list(cases.values()), np.float32))
