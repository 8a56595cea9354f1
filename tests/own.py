"""Users' own models, trained by jaxhp and by plain JAX."""

from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxhp
from examples import custom_gpt, own_blocks, vision_transformer
from jaxhp.base.config.flat import build
from jaxhp.base.config.layout import parse_mesh
from jaxhp.base.runtime.devices import make_mesh
from jaxhp.core.parameters import parameters
from jaxhp.run.settings.recipe import resolve
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.setup.program import Program
from tests import tiny

BATCH = 8
GPT_SETTINGS = {"model__layers": 2, "model__width": 32, "model__context": 16, "model__vocab": 65}


@contextmanager
def default_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(autouse=True)
def as_users_have_it():
    """Import it into a test module: Flax and Optax do not run under the strict promotion of the other tests."""
    with default_promotion():
        yield


def example(name, dropout):
    """The arguments of one of the programs in examples/, with one batch of data, and any settings that it needs."""
    if name == "custom_gpt":
        tokens = np.random.default_rng(0).integers(65, size=(BATCH, 17))
        return {"model": custom_gpt.MODEL, "data": tokens}, GPT_SETTINGS | {"model__dropout": dropout}
    kind, loss, data = {
        "vision_transformer": (
            vision_transformer.VisionTransformer,
            vision_transformer.loss,
            vision_transformer.stripes,
        ),
        "own_blocks": (own_blocks.Reverser, own_blocks.loss, own_blocks.reversals),
    }[name]
    return {"model": partial(kind, dropout=dropout), "loss": loss, "data": data(BATCH, seed=0)}, {}


def flat(mesh, settings):
    return {"mesh": mesh, "batch.size": BATCH, "precision.compute": "float32"} | tiny.dotted(settings)


def config(out, mesh="1x1x1", **settings):
    return build(flat(mesh, settings) | {"out": out})


def program(parts, mesh="1x1x1", **settings):
    own, shape = OwnParts(**parts), parse_mesh(mesh)
    recipe = resolve(build(flat(mesh, settings)), shape, "cpu", None, own=own.names)
    return Program(recipe, make_mesh(shape, jax.devices()), own)


def first_batch(parts, program):
    return OwnParts(**parts).corpus(program.recipe).batch(0, np.arange(program.recipe.layout.batch))


def gradients(parts, mesh="1x1x1", **settings):
    """What the first step measures, and its gradients by name. Random weights leave no zero bias to hide behind."""
    made = program(parts, mesh, **settings)
    found, measured = made.gradients(tiny.state_with(made), first_batch(parts, made))
    return jax.device_get(measured), tiny.logical(made, found)


def assert_same_step(found, expected):
    np.testing.assert_allclose(found[0].loss, expected[0].loss, rtol=1e-5)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5), found[0].metrics, expected[0].metrics)
    tiny.assert_same_gradients(found[1], expected[1])


def plain_objective(build_model, loss, data):
    """A user's parameters as a nested dict, and their mean loss, with nothing of jaxhp's step."""
    graph, params, rest = nnx.split(build_model(rngs=nnx.Rngs(0)), nnx.Param, ...)
    batch = jax.tree.map(lambda *rows: jnp.stack(rows), *data)

    def mean_loss(params):
        def one(example):
            parts = loss(nnx.merge(graph, params, rest, copy=True), example)
            parts = [part for part in (parts if isinstance(parts, tuple) else [parts]) if not isinstance(part, dict)]
            return parts[0], parts[1] if len(parts) > 1 else 1

        totals, counts = jax.vmap(one)(batch)
        return totals.sum() / counts.sum()

    return nnx.to_pure_dict(params), mean_loss


def plain_gradients(parts):
    """As `gradients` gives them, at the same weights. For a model with no dropout."""
    params, mean_loss = plain_objective(parts["model"], parts["loss"], parts["data"])
    weights = tiny.random_weights(program(parts))
    params = jax.tree.map_with_path(lambda path, _: weights[name_of(path)], params)
    value, found = jax.jit(jax.value_and_grad(mean_loss))(params)
    return float(value), named(found)


def plain_loop(params, mean_loss, optimizer, steps):
    """Returns the losses and the parameters by name. It clips as jaxhp does by default."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optimizer)

    @jax.jit
    def step(params, state):
        value, found = jax.value_and_grad(mean_loss)(params)
        updates, state = optimizer.update(found, state, params)
        return optax.apply_updates(params, updates), state, value

    state, losses = optimizer.init(params), []
    for _ in range(steps):
        params, state, value = step(params, state)
        losses.append(float(value))
    return losses, named(params)


def name_of(path):
    return jax.tree_util.keystr(path, simple=True, separator=".")


def named(tree):
    return {name_of(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def weights_of(module):
    return jax.device_get(parameters(module))


def regression(count=BATCH, seed=0, width=6):
    rng = np.random.default_rng(seed)
    return [{"x": rng.standard_normal((3, width)), "y": rng.standard_normal()} for _ in range(count)]


def squared_error(model, example):
    return (model(example["x"]).mean() - example["y"]) ** 2


def linear(rngs):
    return nnx.Linear(6, 4, rngs=rngs)


def train(out, mesh="1x1x1", settings=None, **parts):
    """A linear model, unless `parts` say otherwise."""
    parts = {"model": linear, "loss": squared_error, "data": regression(20)} | parts
    return jaxhp.train(config(out, mesh, **{"steps": 4} | (settings or {})), **parts)
