"""The values that a quantised matrix holds, and the room that it takes."""

from statistics import NormalDist

import numpy as np
import pytest

from jaxhp.core.quantisation import Packing, pack, unpack

pytestmark = pytest.mark.every_jax


def normal_quantiles():
    """NF4's levels, as the QLoRA paper derives them."""
    quantile, last = np.vectorize(NormalDist().inv_cdf), 0.9677083
    levels = np.concatenate([-quantile(np.linspace(last, 0.5, 8)), quantile(np.linspace(0.5, last, 9))[1:]])
    return levels / levels.max()


LEVELS = {"nf4": normal_quantiles(), "int8": np.arange(-127, 128) / 127}


def quantised(matrix, codec):
    """A block at a time, in float64."""
    blocks = []
    for block in np.split(matrix.astype(np.float64), range(64, matrix.shape[-2], 64), -2):
        scale = np.abs(block).max(-2, keepdims=True)
        distances = np.abs(block[..., None] - LEVELS[codec] * scale[..., None])
        blocks.append(LEVELS[codec][distances.argmin(-1)] * scale)
    return np.concatenate(blocks, -2).astype(np.float32)


@pytest.mark.parametrize("codec", LEVELS)
@pytest.mark.parametrize(("inputs", "parts"), [(100, 1), (192, 2), (70, 3), (9, 3)])
def test_each_device_unpacks_the_nearest_levels_of_blocks_of_64_wherever_it_cuts_them(codec, inputs, parts):
    rng = np.random.default_rng(0)
    matrix = (rng.standard_normal((2, inputs, 5)) * 10.0 ** rng.uniform(-6, 3, (2, 1, 5))).astype(np.float32)
    matrix[0, :64, 0] = 0
    packing = Packing.of(codec, -(-inputs // parts), parts)
    words = np.asarray(pack(matrix, packing, (2, parts * packing.words, 6)))
    found = np.concatenate([unpack(part, packing, np.float32) for part in np.split(words, parts, 1)], 1)
    np.testing.assert_allclose(found[:, :inputs, :5], quantised(matrix, codec), rtol=2e-6)
    assert not found[:, inputs:].any() and not found[..., 5:].any()


@pytest.mark.parametrize(("codec", "bits"), [("nf4", 4.5), ("int8", 8.5)])
def test_a_scale_adds_half_a_bit(codec, bits):
    assert 32 * Packing.of(codec, 576, 1).words == bits * 576
