"""A user's MLP inside the GPT's blocks."""

from collections.abc import Callable
from typing import Any, cast

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxhp.base.errors import InputError
from jaxhp.core.build import initial_parameters, without_weights
from jaxhp.core.call import LayerCall
from jaxhp.core.parameters import declarations, parameters
from jaxhp.core.per_example.template import Template
from jaxhp.core.precision.casting import decorate
from jaxhp.core.weights import Arrays
from jaxhp.engine.per_example.refusals import require_stateless
from jaxhp.models.architecture import Architecture


class OwnMLP(nnx.Module):
    """Calls the user's `module` on each sequence alone."""

    def __init__(self, module: nnx.Module) -> None:
        self.module = module

    def __call__(self, x: Array, call: LayerCall) -> Array:
        seeds = jnp.zeros(len(x), jnp.uint32) if call.seeds is None else call.seeds
        y = Template(self.module).on_each_example(_apply, parameters(self.module), seeds, call.training, x)
        return call.watch("mlp", y)


class OwnMLPs:
    """Builds one for each layer with the user's `build(width, rngs)`."""

    def __init__(self, build: Callable[[int, nnx.Rngs], nnx.Module], arch: Architecture, seed: int) -> None:
        def build_all(rngs: nnx.Rngs) -> nnx.Module:
            modules = [build(arch.width, rngs) for _ in range(arch.layers)]
            if not isinstance(modules[0], nnx.Module):
                raise InputError(f"mlp returns a {type(modules[0]).__name__}, but must return an nnx.Module.")
            return nnx.List(modules)

        self._build_all = build_all
        self._modules = cast(nnx.List, without_weights(build_all, seed))
        first = self._modules[0]
        alike = all(declarations(module) == declarations(first) for module in self._modules)
        if not alike or len(declarations(self._modules)) != arch.layers * len(declarations(first)):
            raise InputError("mlp must build a new module on each call, and all with parameters of the same shapes.")
        sequence = jnp.zeros((arch.context, arch.width))
        require_stateless(first, _apply, sequence)

    def layers(self) -> list[nnx.Module]:
        """With no weights."""
        return [OwnMLP(nnx.clone(module)) for module in self._modules]

    def initial_parameters(self, seed: Array) -> Arrays:
        """By their names in the GPT."""
        by_layer = initial_parameters(self._build_all, seed)  # such as `3.up.kernel`
        return {"blocks." + name.replace(".", ".mlp.module.", 1): value for name, value in by_layer.items()}

    def decorate_in(self, gpt: Any, *rules: Any) -> None:
        """Applies the dtype policy to the user's modules. The GPT's own layers follow it by their `Weight`s."""
        for block, decorated in zip(gpt.blocks, decorate(nnx.clone(gpt), *rules).blocks, strict=True):
            block.mlp.module = decorated.mlp.module


def _apply(module: Any, x: Array) -> Array:
    y = module(x)
    if jnp.shape(y) != x.shape:
        raise InputError(f"your mlp returns the shape {jnp.shape(y)}, but must return that of its input, {x.shape}.")
    return y
