"""Calling a user's `build(rngs)` without making whole weights on any device."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxhp.base.errors import InputError, first_line
from jaxhp.core.parameters import constants, is_constant, keep_value, parameters
from jaxhp.core.weights import Arrays

Build = Callable[[nnx.Rngs], nnx.Module]
KEY_IMPL = "threefry2x32"  # JAX's other generators give values that depend on sharding and batching


def without_weights(build: Build, seed: int) -> nnx.Module:
    """The module with shapes in place of its parameters and random keys. Any other array of it, a constant, is real."""
    found = []

    def note_shapes() -> None:
        module = nnx.clone(_called(build, seed))
        for _, leaf in nnx.iter_graph(module):
            if isinstance(leaf, nnx.Param):
                keep_value(leaf)
        graph, state = nnx.split(module)
        leaves, structure = jax.tree.flatten(state)
        types = map(jax.typeof, leaves)
        found.append((graph, structure, [jax.ShapeDtypeStruct(one.shape, one.dtype) for one in types]))

    jax.eval_shape(note_shapes)
    graph, structure, shapes = found[0]
    module = nnx.merge(graph, jax.tree.unflatten(structure, shapes))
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
    """A copy, as it may be one that the user holds. It has zeros in the parameters that a run draws."""

    def filled(leaf: Array | jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf

    graph, state = nnx.split(_called(build, seed))
    return nnx.merge(graph, jax.tree.map(filled, state))


def with_vocab(build: Callable[..., nnx.Module], vocab: int | None) -> Build:
    """A builder that has an argument `vocab` with no default is given the tokenizer's."""
    wanted = _arguments(build).get("vocab")
    if wanted is None or wanted.default is not wanted.empty:
        return build
    if vocab is None:
        raise InputError("the model takes a vocab, but the run has no tokenizer. Pass that argument yourself.")
    return partial(build, vocab=vocab)


def _called(build: Build, seed: ArrayLike) -> nnx.Module:
    rngs = nnx.Rngs(jax.random.key(jnp.asarray(seed, jnp.uint32), impl=KEY_IMPL))
    needed = [
        name for name, one in _arguments(build).items() if one.default is one.empty and "VAR" not in one.kind.name
    ]
    if others := [name for name in needed if name != "rngs" and len(needed) > 1]:
        raise InputError(
            f"the model's builder needs {others[0]}, but is given only rngs and vocab. Bind it in a lambda."
        )
    try:
        module = build(rngs=rngs) if "rngs" in _arguments(build) else build(rngs)  # type: ignore[call-arg]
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
    return module


def _constant_state(build: Build, seed: int) -> nnx.State:
    return jax.jit(lambda: nnx.state(built(build, seed), lambda _, leaf: is_constant(leaf)))()


def _arguments(build: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """Flax's convention is a keyword-only `rngs`. The signature of a Flax class hides its arguments."""
    function, args, keywords = (
        (build.func, build.args, build.keywords) if isinstance(build, partial) else (build, (), {})
    )
    function = partial(function.__init__, None) if inspect.isclass(function) else function
    return inspect.signature(partial(function, *args, **keywords)).parameters
