import itertools

import jax
import numpy as np
import pytest

from jaxhp.core.batches import Tokens
from jaxhp.core.spmd import noise
from tests import tiny


@pytest.mark.every_jax
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_have_the_rate_and_no_correlation_between_neighbours(rate):
    seeds = noise.fold(7, np.arange(1000))
    out = np.asarray(noise.dropout(np.ones((1000, 1000), np.float32), rate, seeds))
    kept = out > 0
    np.testing.assert_allclose(out[kept], 1 / (1 - rate), rtol=1e-6)
    scores = (kept - (1 - rate)) / np.sqrt(rate * (1 - rate))
    assert abs(scores.mean()) < 4e-3  # four standard errors
    for rows, columns in [(0, 1), (1, 0), (1, 1), (0, 2), (2, 0), (0, 64)]:
        assert abs((scores * np.roll(scores, (rows, columns), (0, 1))).mean()) < 4e-3
    for axis in (0, 1):
        assert 0.9 < scores.sum(axis).std() / np.sqrt(1000) < 1.1


@pytest.mark.every_jax
def test_identical_rows_get_masks_that_differ_by_row_head_position_layer_site_and_step(monkeypatch):
    seen, dropout = [], noise.dropout

    def recording(x, rate, seeds):
        jax.debug.callback(lambda seeds: seen.append(np.ravel(seeds)), seeds)
        return dropout(x, rate, seeds)

    monkeypatch.setattr(noise, "dropout", recording)
    program = tiny.program(model__dropout=0.5, model__layers=2, batch__size=2, batch__micro=1, seed=11)
    batch = Tokens(np.ones((2, 17), np.int32), np.ones((2, 16), np.float32))
    for step in (0, 1):
        jax.block_until_ready(program.gradients(tiny.state_with(program)._replace(step=np.int32(step)), batch))
    jax.effects_barrier()
    # A seed stands for a row of a mask: one for the embedding, and in each layer two for the stream and one a head.
    assert len(set(itertools.chain(*seen))) == 2 * 2 * 16 * (1 + 2 * (2 + 4))


@pytest.mark.every_jax
def test_initial_weights_have_gpt2s_statistics_on_every_mesh():
    sharded, whole = (
        tiny.logical(program, program.first_state().params) for program in (tiny.program("1x2x4"), tiny.program())
    )
    for name, weights in whole.items():
        np.testing.assert_array_equal(sharded[name], weights)
        if weights.ndim == 1:
            assert (weights == name.endswith("scale")).all()
        else:
            std = 0.02 / np.sqrt(2 * 4) if name.endswith(("out.kernel", "down.kernel")) else 0.02
            assert abs(weights.std() / std - 1) < 0.12 and abs(weights.mean()) < 0.2 * std, name
    assert len({weights.tobytes() for weights in whole.values() if weights.ndim > 1}) == 2 + 4 * 6


@pytest.mark.parametrize(("dropout", "attention", "sites"), [(0.1, 0.0, {(0.1, 3)}), (0.0, 0.2, {(0.2, 4)})])
def test_attention_drops_out_at_a_rate_of_its_own(monkeypatch, dropout, attention, sites):
    """The stream has three dimensions, and attention's scores four."""
    seen, drop = set(), noise.dropout
    monkeypatch.setattr(noise, "dropout", lambda x, rate, seeds: seen.add((rate, x.ndim)) or drop(x, rate, seeds))
    program = tiny.program(model__dropout=dropout, model__attention_dropout=attention)
    jax.eval_shape(program.gradients, program.abstract_state(), program.abstract_batch())
    assert seen == sites
