"""Tiny models, and the comparison with one device."""

from functools import cache

import jax
import numpy as np

from jaxhp.base.config.flat import build
from jaxhp.base.config.layout import parse_mesh
from jaxhp.base.runtime.devices import make_mesh
from jaxhp.core.batches import Tokens
from jaxhp.engine.pipeline.stages import Statistics
from jaxhp.engine.step.engine import NO_CEILINGS
from jaxhp.engine.step.step import Measured
from jaxhp.layers.attention.kernels import Kernel
from jaxhp.run.settings.recipe import resolve
from jaxhp.run.setup.fitting import placed_model
from jaxhp.run.setup.model import BuiltModel
from jaxhp.run.setup.own import BUILT_IN
from jaxhp.run.setup.program import Program

MEASURED = Measured(np.float32(1), {}, Statistics({}, {}))  # for `program.update`
TINY = {
    "model.layers": 4,
    "model.width": 32,
    "model.heads": 4,
    "model.context": 16,
    "model.vocab": 65,
    "model.dropout": 0.1,
    "batch.size": 16,
    "precision.compute": "float32",
}
BINDING = (
    "model__",
    "batch__size",
    "lora__",
    "freeze",
    "precision__frozen",
    "data__",
)  # the settings that one device must share


def dotted(settings):
    """`model__layers=2` is `{"model.layers": 2}`."""
    return {key.replace("__", "."): value for key, value in settings.items()}


def recipe(mesh="1x1x1", platform="cpu", **settings):
    return resolve(build(TINY | dotted(settings)), parse_mesh(mesh), platform, None)


def program(mesh="1x1x1", **settings):
    """Cached, so that tests share compiled steps."""
    return _program(mesh, tuple(sorted(settings.items())))


@cache
def _program(mesh, settings):
    made = recipe(mesh, **dict(settings))
    return Program(made, make_mesh(made.layout.mesh, jax.devices("cpu")))


def placed(recipe, kernel="blockwise"):
    """The model under its layout, for its formulas."""
    model = BuiltModel(recipe, BUILT_IN)
    return placed_model(recipe, model, dict.fromkeys(model.attention().values(), Kernel(kernel)))


def declared(recipe):
    return BuiltModel(recipe, BUILT_IN).declared


def attention_shape(recipe):
    (shape,) = set(BuiltModel(recipe, BUILT_IN).attention().values())
    return shape


def batch(program, seed=0):
    """Random tokens, of which 1, 3, 9 or all of a row's targets count, and none in the last quarter of the rows."""
    arch, size = program.recipe.model.text, program.recipe.layout.batch
    tokens = np.random.default_rng(seed).integers(arch.vocab, size=(size, arch.context + 1), dtype=np.int32)
    tokens[0, 0] = arch.vocab - 1
    lengths = np.resize([1, 3, 9, arch.context], size) * (np.arange(size) < size - size // 4)
    places = np.arange(arch.context, dtype=np.int32)[None]
    positions = places % np.resize(np.int32([7, 16, 3, 5, 11]), (size, 1)) if arch.separate_documents else None
    return Tokens(tokens, (places < lengths[:, None]).astype(np.float32), positions)


def logical(program, stored):
    return program.partition.unstack(jax.device_get(stored))


def random_weights(program):
    """Unlike initial weights, these have no zero bias or unit scale to hide a mistake behind."""
    rng = np.random.default_rng(1)
    return {
        name: (declared.mean + 0.1 * rng.standard_normal(declared.shape)).astype(np.float32)
        for name, declared in program.task.partition.declared.items()
    }


def state_with(program, weights=None):
    """The state before step 1, built on the host so that nothing compiles."""
    shapes = program.abstract_state()
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    weights = weights or random_weights(program)
    params, frozen = program.partition.stack(weights), program.frozen.stack(weights)
    return state._replace(params=params, frozen=frozen, scale=program.first_scale, ceilings=NO_CEILINGS)


def loss_and_gradients(program, weights=None, data=None):
    gradients, measured = program.gradients(state_with(program, weights), Tokens(*(data or batch(program))))
    return float(measured.loss), logical(program, gradients)


def assert_same_gradients(found, expected, leaf_tolerance=1e-4, global_tolerance=1e-7):
    assert found.keys() == expected.keys()
    whole = np.sqrt(sum(np.sum(np.square(leaf, dtype=np.float64)) for leaf in expected.values()))
    assert whole > 0
    for name, leaf in expected.items():
        error = np.linalg.norm(found[name] - leaf)
        assert error <= leaf_tolerance * np.linalg.norm(leaf) + global_tolerance * whole, name


def assert_matches_one_device(mesh, **settings):
    shared = {key: value for key, value in settings.items() if key.startswith(BINDING)}
    loss, gradients = loss_and_gradients(program(mesh, **settings))
    expected_loss, expected = loss_and_gradients(program(**shared))
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)
    assert_same_gradients(gradients, expected)
