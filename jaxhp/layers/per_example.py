"""Any Flax module as a layer of a `Model`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxhp.base.config.layout import Layout
from jaxhp.base.errors import InputError
from jaxhp.core.call import Call
from jaxhp.core.parameters import Layer, parameters
from jaxhp.core.per_example.refusals import require_stateless
from jaxhp.core.per_example.template import Template
from jaxhp.core.spmd import noise
from jaxhp.core.spmd.context import all_positions, own_positions


class PerExample(Layer):
    """Calls `module` on each whole sequence alone, so that it may be any Flax code, and no layout changes its result.

    The module follows the dtype policy, and may have random streams. Each `context` device computes all of it.

    Args:
      module: from `[position, width]` to `[position, any width]`. To generate, it is called on the whole sequence for
        each new token, unless it declares its state: `initial_state()` gives a pytree of arrays, and
        `step(state, x, *more)` gives the next state and the result, for one position.

    Example:
      >>> mix = jaxhp.layers.PerExample(nnx.Conv(64, 64, 3, padding="CAUSAL", rngs=nnx.Rngs(0)))
    """

    runs_user_code = wraps_module = writes_stream = True

    def __init__(self, module: nnx.Module) -> None:
        if not isinstance(module, nnx.Module):
            raise InputError(f"a layer of your own is a {type(module).__name__}, but must be an nnx.Module.")
        self.module = module

    def __call__(self, x: Array, call: Call, *more: Array) -> Array:
        """`module(x, *more)`. Each of `more` is `[example or 1, position, ...]`, as `call.positions` is."""
        if not isinstance(call, Call):
            raise InputError("a PerExample layer must be passed the call after its input: `layer(x, call, *more)`.")
        if call.residual.by_position:
            raise InputError("parallel.sequence is on, but a PerExample layer needs whole sequences. Turn it off.")
        seeds = jnp.zeros(len(x), jnp.uint32) if call.seeds is None else call.seeds
        seeds, call.streams = noise.fold(seeds, call.streams) if call.streams else seeds, call.streams + 1
        inputs = [all_positions(jnp.broadcast_to(one, (len(x), *one.shape[1:]))) for one in (x, *more)]

        def on_each(function: Callable[..., Any], *inputs: object) -> Any:
            module = self.module
            return Template(module).on_each_example(function, parameters(module), seeds, call.training, *inputs)

        if call.capacity and hasattr(self.module, "initial_state") and hasattr(self.module, "step"):
            site = call.next_site()
            call.state[site], y = on_each(_steps, call.state.get(site), (call.positions, call.real, inputs))
        else:
            y = call.on_whole_sequences(lambda *inputs: on_each(_apply, list(inputs)), *inputs)
        return call.watcher(self)(own_positions(y))

    def has_loops(self, layout: Layout, length: int, training: bool) -> bool:
        return layout.mesh.tensor > 1  # the module may call jaxhp's layers in a scan of its own


def _apply(module: nnx.Module, inputs: list[Array]) -> Array:
    require_stateless(module, lambda module, inputs: module(*inputs), inputs)  # type: ignore[operator]
    y = module(*inputs)  # type: ignore[operator]
    if not isinstance(y, Array) or y.shape[:1] != inputs[0].shape[:1] or y.ndim != inputs[0].ndim:
        raise InputError(
            f"your {type(module).__name__} returns the shape {jax.tree.map(jnp.shape, y)}, but must return a row for "
            f"each of its input, {inputs[0].shape}."
        )
    return y


def _steps(module: Any, state: Any, tokens: tuple[Array, Array, list[Array]]) -> tuple[Any, Array]:
    """`tokens` has their positions, whether each is real, and the module's inputs."""
    first = jax.tree.map(jnp.asarray, module.initial_state())

    def step(state: Any, token: tuple[Array, Array, list[Array]]) -> tuple[Any, Array]:
        position, is_real, inputs = token
        new, y = module.step(jax.tree.map(partial(jnp.where, position == 0), first, state), *inputs)
        if (found := jax.tree.map(jnp.shape, new)) != (wanted := jax.tree.map(jnp.shape, first)):
            raise InputError(
                f"your {type(module).__name__}'s step returns a state of the shape {found}, but its initial_state "
                f"has {wanted}. Return the next state first, and then the result."
            )
        return jax.tree.map(lambda new, old: jnp.where(is_real, new.astype(old.dtype), old), new, state), y

    return lax.scan(step, first if state is None else state, tokens)
