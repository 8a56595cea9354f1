"""One overflow anywhere skips the step everywhere."""

import jax
import numpy as np
import pytest

from jaxhp.core.precision.loss_scale import LossScale
from tests import tiny

pytestmark = pytest.mark.every_jax

DYNAMIC = {"precision__loss_scale__mode": "dynamic", "model__layers": 2, "optimizer__warmup_steps": 10}


@pytest.fixture(scope="module")
def program():
    return tiny.program("2x2x2", **DYNAMIC)


def bits_on_every_device(tree):
    return [[np.asarray(shard.data).tobytes() for shard in leaf.addressable_shards] for leaf in jax.tree.leaves(tree)]


def on_every_device(scalar):
    return {shard.data.item() for shard in scalar.addressable_shards}


def ones(program):
    return program.partition.stack({name: np.ones_like(w) for name, w in tiny.random_weights(program).items()})


@pytest.mark.parametrize(
    ("place", "name"),
    [((0, 0, 0), "blocks.0"), ((1, 0, 0), "blocks.0"), ((0, 1, 0), "blocks.1"), ((0, 0, 1), "blocks.0")],
    ids=["first", "data", "pipe", "tensor"],
)
def test_an_infinity_on_one_device_skips_the_step_on_all(program, place, name):
    """It is planted in one replica's sum, just before the psum."""
    key, partition = "slots.0.mlp.up.kernel", program.partition

    def reduce(gradients, place):
        accumulator = program.sharded.accumulator
        here = (jax.numpy.stack([jax.lax.axis_index(axis) for axis in ("data", "pipe", "tensor")]) == place).all()
        local = accumulator.local(gradients)
        local[key] = local[key].at[0, 3, 5].set(jax.numpy.where(here, np.inf, 1.0))
        return accumulator.finish(accumulator.add(accumulator.init(gradients), local, 1))

    mapped = jax.shard_map(reduce, mesh=program.mesh, in_specs=(partition.specs, jax.P()), out_specs=partition.specs)
    before, _ = program.update(tiny.state_with(program), ones(program), tiny.MEASURED)
    after, report = program.update(before, jax.jit(mapped)(ones(program), np.int32(place)), tiny.MEASURED)
    assert on_every_device(report.skipped) == {True}
    assert on_every_device(after.scale.scale) == {2.0**14}
    assert bits_on_every_device((after.params, after.optimizer)) == bits_on_every_device(
        (before.params, before.optimizer)
    )
    assert np.array(list(partition.declared))[np.asarray(report.overflow)].tolist() == [f"{name}.mlp.up.kernel"]


def step(program, state, nan_row=None):
    batch = tiny.batch(program)
    if nan_row is not None:
        batch.loss_weights[nan_row, 0] = np.nan
    return program.step(state, batch)


@pytest.mark.parametrize("row", [0, 3, 15], ids=["first", "middle", "last"])
def test_a_nan_in_one_microbatch_drops_that_step_and_no_other(program, row):
    start = tiny.state_with(program)
    skipped, report = step(program, start, nan_row=row)
    assert report.skipped
    after, report = step(program, skipped)
    clean, _ = step(program, start._replace(step=np.int32(1), scale=start.scale.update(False)))
    assert not report.skipped
    assert bits_on_every_device((after.params, after.optimizer)) == bits_on_every_device(
        (clean.params, clean.optimizer)
    )


def test_adam_and_the_schedule_count_applied_updates_and_the_step_counts_batches(program):
    state, rates = tiny.state_with(program), []
    for number in range(1, 7):
        state, report = step(program, state, nan_row=0 if number in (2, 3) else None)
        rates.append(float(report.lr))
    assert (state.optimizer.count, state.updates, state.step) == (4, 4, 6)
    np.testing.assert_allclose(rates, [1e-4, 2e-4, 2e-4, 2e-4, 3e-4, 4e-4], rtol=1e-6)


def test_the_scale_stops_at_its_maximum_and_can_still_fall():
    scale, update = LossScale.create(growth_interval=1), jax.jit(LossScale.update)
    for _ in range(300):
        scale = update(scale, True)
    assert scale.scale == 2.0**24
    assert update(scale, False).scale == 2.0**23


@pytest.mark.parametrize("name", ["tokens.embedding", "final_norm.scale", "blocks.1.attn_norm.bias"])
def test_the_global_norm_counts_each_parameter_once(program, name):
    weights = tiny.random_weights(program)
    gradients = {key: value * (key == name) for key, value in weights.items()}
    _, report = program.update(tiny.state_with(program), program.partition.stack(gradients), tiny.MEASURED)
    np.testing.assert_allclose(report.grad_norm, np.linalg.norm(weights[name]), rtol=1e-6)


def test_updates_are_clipped_adamw_with_no_decay_on_vectors(program):
    state, expected = tiny.state_with(program), tiny.random_weights(program)
    mu, nu, rng = dict.fromkeys(expected, 0), dict.fromkeys(expected, 0), np.random.default_rng(2)
    for n, size in enumerate([1.0, 1e-3, 0.1], 1):
        gradients = {name: (size * rng.standard_normal(w.shape)).astype("f4") for name, w in expected.items()}
        state, _ = program.update(state, program.partition.stack(gradients), tiny.MEASURED)
        norm = np.sqrt(sum(np.sum(g.astype("f8") ** 2) for g in gradients.values()))
        for name, w in expected.items():
            g = gradients[name] / max(norm, 1)
            mu[name], nu[name] = 0.9 * mu[name] + 0.1 * g, 0.95 * nu[name] + 0.05 * g * g
            move = mu[name] / (1 - 0.9**n) / (np.sqrt(nu[name] / (1 - 0.95**n)) + 1e-8)
            expected[name] = w - n * 1e-4 * (move + 0.1 * w * (w.ndim > 1))
    for name, found in tiny.logical(program, state.params).items():
        np.testing.assert_allclose(found, expected[name], atol=3e-7, rtol=0, err_msg=name)


def test_a_batch_with_no_targets_changes_no_weight_and_is_no_overflow():
    program = tiny.program()
    before, batch = tiny.state_with(program), tiny.batch(program)
    empty = batch._replace(loss_weights=0 * batch.loss_weights)
    after, report = jax.device_get(program.update(before, *program.gradients(before, empty)))
    np.testing.assert_equal(after.params, before.params)  # though they would decay
    assert (after.step, after.updates, report.skipped) == (1, 0, False)
