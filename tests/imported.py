"""Programs and weights of a model in Hugging Face's format."""

import jax
import numpy as np

import jaxhp
from jaxhp.base.config.flat import build
from jaxhp.base.config.layout import parse_mesh
from jaxhp.base.runtime.devices import make_mesh
from jaxhp.core.parameters import parameters
from jaxhp.run.load.model_source import find_model
from jaxhp.run.settings.recipe import resolve
from jaxhp.run.setup.program import Program


def program_of(folder, mesh, settings):
    config = build(find_model(folder).settings | {"precision.compute": "float32"} | settings)
    recipe = resolve(config, parse_mesh(mesh), "cpu", None)
    return Program(recipe, make_mesh(recipe.layout.mesh, jax.devices()))


def weights_of(folder):
    return jax.device_get(parameters(jaxhp.load(folder).module))


def trained(weights):
    """Without those that transformers holds as buffers."""
    return {name: array for name, array in weights.items() if not name.endswith(("gain.value", "choice_bias"))}


@jax.jit
def logits_of(module, tokens):
    """Models of one architecture share its program."""
    return module(tokens)


def assert_same_logits(theirs, ours):
    """Of a model in PyTorch, and of a folder as jaxhp loads it."""
    import torch

    tokens = np.random.default_rng(0).integers(32, size=(2, 12))
    expected = logits_of(jaxhp.load(ours).module, tokens)
    np.testing.assert_allclose(theirs.eval()(torch.tensor(tokens)).logits.detach(), expected, atol=1e-4, rtol=0)
