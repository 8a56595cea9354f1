"""Calling a user's `build(rngs)` without making whole weights on any device."""

import inspect
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxhp.base.errors import InputError, first_line
from jaxhp.core.parameters import constants, is_constant, parameters
from jaxhp.core.weights import Arrays

Build = Callable[[nnx.Rngs], nnx.Module]
KEY_IMPL = "threefry2x32"  # JAX's other generators give values that depend on sharding and batching


def without_weights(build: Build, seed: int) -> nnx.Module:
    """The module with shapes in place of its parameters and random keys. Any other array of it, a constant, is real."""
    module = nnx.eval_shape(lambda: built(build, seed))
    for name, value in parameters(module).items():
        if jnp.issubdtype(value.dtype, jnp.complexfloating):
            raise InputError(f"the model's {name} is complex. Hold its real and imaginary parts as two parameters.")
    if constants(module):
        first, again = _constant_state(build, seed), _constant_state(build, seed)
        nnx.update(module, first)
        if not jax.tree.all(jax.tree.map(partial(np.array_equal, equal_nan=True), first, again)):
            raise InputError(
                "the model's constants come out otherwise each time that it is built, so the run could not be resumed. "
                "Draw random ones from its rngs."
            )
    return module


def initial_parameters(build: Build, seed: Array) -> Arrays:
    """Those of `build(nnx.Rngs(seed))`, in float32. Under a `jit` that shards them, a device draws only its shards."""
    return {name: jnp.asarray(value, jnp.float32) for name, value in parameters(built(build, seed)).items()}


def built(build: Build, seed: ArrayLike) -> nnx.Module:
    rngs = nnx.Rngs(jax.random.key(jnp.asarray(seed, jnp.uint32), impl=KEY_IMPL))
    try:
        module = build(rngs=rngs) if _names_rngs(build) else build(rngs)  # type: ignore[call-arg]
    except jax.errors.JAXTypeError as error:
        raise InputError(
            f"the model is built under jax.jit, so that its weights are made sharded, and that fails "
            f"({first_line(error)}). Work out sizes and rates with NumPy, not jax.numpy."
        ) from error
    if not isinstance(module, nnx.Module):
        raise InputError(
            f"the function that builds the model returns a {type(module).__name__}, but must return an nnx.Module. "
            "For a Linen module, return nnx.bridge.ToNNX(module, rngs).lazy_init(inputs)."
        )
    return nnx.clone(module)  # it may be one that the user holds


def _constant_state(build: Build, seed: int) -> nnx.State:
    return jax.jit(lambda: nnx.state(built(build, seed), lambda _, leaf: is_constant(leaf)))()


def _names_rngs(build: Callable[..., object]) -> bool:
    """Flax's convention is a keyword-only `rngs`. The signature of a Flax class hides its arguments."""
    function = build.func if isinstance(build, partial) else build
    return "rngs" in inspect.signature(function.__init__ if inspect.isclass(function) else function).parameters
