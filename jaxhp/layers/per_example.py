"""Any Flax module as a layer of a `Model`."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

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
      module: from `[position, width]` to `[position, any width]`.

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
        if call.capacity:
            raise InputError("a PerExample layer keeps no state between tokens, so the model cannot generate.")
        seeds = jnp.zeros(len(x), jnp.uint32) if call.seeds is None else call.seeds
        seeds, call.streams = noise.fold(seeds, call.streams) if call.streams else seeds, call.streams + 1
        inputs = [all_positions(jnp.broadcast_to(one, (len(x), *one.shape[1:]))) for one in (x, *more)]
        y = Template(self.module).on_each_example(_apply, parameters(self.module), seeds, call.training, inputs)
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
