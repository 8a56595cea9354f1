"""A module as a pure function of its parameters, and of one example."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxhp.base.errors import InputError
from jaxhp.core.build import KEY_IMPL
from jaxhp.core.parameters import by_name, constants, is_trained
from jaxhp.core.per_example.wide_gradients import with_wide_gradients
from jaxhp.core.precision.hazards import HALF
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd import noise
from jaxhp.core.spmd.one_device import as_on_one_device
from jaxhp.core.weights import Arrays, Weight, as_array

Result = TypeVar("Result")


class Template:
    """A module's structure and constants. Two are equal if they compute the same with the same parameters."""

    def __init__(self, module: nnx.Module) -> None:
        self._graph, state = nnx.split(module)
        self._leaves, self._constants, self.module = by_name(state), constants(module), module
        self.parameters = [name for name, (_, leaf) in self._leaves.items() if is_trained(leaf)]
        self._shapes = jax.tree.map(jnp.shape, [self._leaves[name][1].get_raw_value() for name in self.parameters])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Template) or self._graph != other._graph:
            return False
        if self._shapes != other._shapes:
            return False
        ours, theirs = self._constants, other._constants
        return ours.keys() == theirs.keys() and all(np.array_equal(ours[name], theirs[name]) for name in ours)

    def filled(self, params: Mapping[str, Array | Weight], seed: ArrayLike, training: bool) -> Any:
        """A new module with these parameters, each of whose random streams starts from `seed` and its own name."""

        def fill(name: str, leaf: Any) -> Any:
            if is_trained(leaf):
                return leaf.replace(params[name])
            if isinstance(leaf, nnx.RngKey):
                key = jax.random.key(noise.fold(seed, np.uint32(zlib.crc32(name.encode()))), impl=KEY_IMPL)
                shape = leaf.get_raw_value().shape  # a stack of layers has a stack of keys
                return leaf.replace(jax.random.split(key, shape) if shape else key)
            if isinstance(leaf, nnx.RngCount):
                return leaf.replace(jnp.zeros(leaf.get_raw_value().shape, jnp.uint32))
            return leaf.copy() if isinstance(leaf, nnx.Variable) else leaf

        state = nnx.from_flat_state([(path, fill(name, leaf)) for name, (path, leaf) in self._leaves.items()])
        module = nnx.merge(self._graph, state)
        if not training:
            module.eval()
        return module

    def on_each_example(
        self,
        function: Callable[..., Result],
        weights: Mapping[str, Weight | Array],
        seeds: Array,
        training: bool,
        *inputs: object,
    ) -> Result:
        """`function(module, *inputs)` for each example alone. `seeds`, `inputs` and the result are `[example, ...]`.

        No example can then affect another, so it does not matter which of them share a device or a microbatch.
        """
        params = {name: as_array(value) if isinstance(value, Weight) else value for name, value in weights.items()}
        dtypes = {name: value.dtype for name, value in weights.items()}

        def one(params: Arrays, seed: Array, inputs: tuple[object, ...]) -> Result:
            module = self.filled({name: params[name].astype(dtypes[name]) for name in params}, seed, training)
            return function(module, *inputs)

        each = with_wide_gradients(one) if any(dtype in HALF for dtype in dtypes.values()) else one
        result = as_on_one_device(jax.vmap(each, (None, 0, 0)), (*c.TARGETS, "pipe"))(params, seeds, inputs)
        if any("tensor" in c.varying_axes(leaf) for leaf in jax.tree.leaves(result)):
            raise InputError(
                "the model or its loss reads a weight of one of jaxhp's layers directly, but a device holds only its "
                "part of that. Call the layer instead, or use a mesh with no tensor axis."
            )
        return result
