"""A user's optimizer does on a mesh what it does in a plain optax loop, also across a stop and a change of mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxhp
from examples import custom_gpt
from jaxhp.objectives.next_token import Outputs
from tests import own, runs, tiny
from tests.own import as_users_have_it  # noqa: F401

STEPS = 5


def decays(params):
    """By name, and differently from block to block, which a stack of layers could not follow."""
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel" and path[1].key != 1, params)


OPTIMIZERS = {
    "lamb": optax.lamb(optax.linear_schedule(1e-2, 1e-3, STEPS)),
    "adafactor": optax.adafactor(1e-2, min_dim_size_to_factor=8),
    "masked adamw": optax.adamw(1e-3, weight_decay=10.0, mask=decays),
}


def plain_gpt(parts, settings):
    program = own.program(parts, **settings)
    params, tokens = {}, jnp.asarray(parts["data"])
    for name, values in tiny.logical(program, program.first_state().params).items():
        *folders, last = (int(part) if part.isdecimal() else part for part in name.split("."))
        folder = params
        for key in folders:
            folder = folder.setdefault(key, {})
        folder[last] = values

    def objective(params):
        by_name = {own.name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(params)}
        logits = program.model.with_weights(by_name)(tokens[:, :-1])
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return (cross_entropy + custom_gpt.z_loss(Outputs(None, logits, None, None))).mean()

    return params, objective


@pytest.mark.parametrize(
    ("name", "optimizer", "legs"),  # a leg is a mesh, and the step after which the run leaves it
    [
        ("vision_transformer", "adafactor", {"data=2,fsdp=2": STEPS}),
        pytest.param("vision_transformer", "lamb", {"data=2,fsdp=2": 2, "1x2x1": STEPS}, marks=pytest.mark.slow),
        pytest.param("own_blocks", "masked adamw", {"2x2x2": STEPS}, marks=pytest.mark.slow),
        pytest.param("custom_gpt", "adafactor", {"2x2x2": 2, "fsdp=2": STEPS}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_five_steps_equal_a_plain_optax_loop(name, optimizer, legs, tmp_path):
    parts, settings = own.example(name, dropout=0.0)
    if name == "custom_gpt":
        first, objective = plain_gpt(parts, settings)
    else:
        first, objective = own.plain_objective(parts["model"], parts["loss"], parts["data"])
    losses, expected = own.plain_loop(first, objective, OPTIMIZERS[optimizer], STEPS)

    for mesh, stop in legs.items():
        config = own.config(tmp_path, mesh, steps=STEPS, stop_after=stop, **settings)
        result = jaxhp.train(config, optimizer=OPTIMIZERS[optimizer], **parts)

    lines = runs.metrics(tmp_path)
    np.testing.assert_allclose([line["loss"] + line.get("z_loss", 0) for line in lines], losses, rtol=1e-5)
    first, found = own.named(first), own.weights_of(result.model)
    assert found.keys() == expected.keys()
    for key in found:
        if not key.endswith("key.bias"):  # its true gradient is zero, and these optimizers magnify the rounding
            moved = np.linalg.norm(expected[key] - first[key])
            assert np.linalg.norm(found[key] - expected[key]) <= 1e-3 * moved, key


@pytest.mark.every_jax
def test_a_state_with_a_random_key_an_infinity_and_half_precision_resumes_bit_for_bit(tmp_path):
    optimizer = optax.chain(
        optax.add_noise(0.01, 0.5, key=0),
        optax.adam(1e-2, mu_dtype=jnp.bfloat16),
        optax.contrib.reduce_on_plateau(accumulation_size=3),
    )
    whole = own.train(tmp_path / "whole", "fsdp=2", optimizer=optimizer)
    own.train(tmp_path / "parts", "fsdp=2", {"stop_after": 2}, optimizer=optimizer)
    resumed = own.train(tmp_path / "parts", "fsdp=2", optimizer=optimizer)
    assert runs.timeless(runs.metrics(tmp_path / "parts")) == runs.timeless(runs.metrics(tmp_path / "whole"))
    jax.tree.map(np.testing.assert_array_equal, own.weights_of(resumed.model), own.weights_of(whole.model))
    losses = runs.column(runs.metrics(tmp_path / "whole"), "loss")
    assert resumed.optimizer_state[2].best_value == pytest.approx(np.mean(losses[:3]))
    assert np.isinf(runs.saved_arrays(tmp_path / "parts/checkpoints/2", "optimizer")["2.best_value"])


def test_a_fork_starts_the_schedules_again_and_keeps_the_moments(tmp_path):
    ending = optax.linear_schedule(0.1, 0, 4)
    optimizer = optax.chain(optax.adamw(ending, weight_decay=ending), optax.inject_hyperparams(optax.scale)(ending))
    parent = own.train(tmp_path / "parent", optimizer=optimizer)
    child = own.train(tmp_path / "child", settings={"fork": str(parent.out), "steps": 1}, optimizer=optimizer)
    (adam, decay, rate), injected = child.optimizer_state
    assert (adam.count, decay.count, rate.count) == (5, 1, 1)
    assert injected.hyperparams["step_size"] == pytest.approx(0.1)
    assert (child.model.kernel[...] != parent.model.kernel[...]).all()


def test_the_built_in_optimizer_decays_no_bias_that_is_shaped_like_a_matrix():
    parts = {"model": lambda rngs: nnx.LinearGeneral(6, (2, 2), rngs=rngs), "loss": own.squared_error}
    program = own.program(parts | {"data": own.regression()}, optimizer__weight_decay=0.5)
    optimizer, params = program.optimizer, {"bias": jnp.ones((2, 2)), "kernel": jnp.ones((6, 2, 2))}
    updated, _ = optimizer.update(optax.tree.zeros_like(params), optimizer.init(params), params, 1.0, 0.0)
    assert (updated["bias"] == 1).all() and (updated["kernel"] == 0.5).all()


@pytest.mark.slow
def test_an_optimizer_with_loops_of_its_own_verifies_on_a_mesh():
    parts, _ = own.example("own_blocks", dropout=0.0)
    assert jaxhp.verify(own.config(None, "fsdp=2,tensor=2"), optimizer=optax.contrib.muon(1e-2), **parts)


def test_an_optimizer_that_cannot_run_is_refused_with_its_own_error(tmp_path):
    with pytest.raises(jaxhp.InputError, match=r"optimizer fails .*value_fn"):
        own.train(tmp_path, optimizer=optax.lbfgs())
    with pytest.raises(jaxhp.InputError, match="must be an optax transformation"):
        own.train(tmp_path, optimizer=optax.adam)
