"""`jaxhp.Hook`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxhp.base.errors import InputError


@dataclass(frozen=True)
class Hook:
    """A callback that sees the weights. Pass it to `jaxhp.train` among the `callbacks`.

    Args:
      function: `function(step, model)`. The model is a float32 copy, with dropout off, and is sharded over the mesh.
        So every process calls it, and all must compute the same with it.
      every: it is called after each step that is a multiple of this.

    Example:
      >>> norms = []
      >>> hook = jaxhp.Hook(lambda step, model: norms.append(optax.tree.norm(nnx.state(model, nnx.Param))), every=100)
    """

    function: Callable[[int, Any], object]
    every: int

    def __post_init__(self) -> None:
        if not callable(self.function) or not isinstance(self.every, int) or self.every < 1:
            raise InputError(f"a Hook takes a function and a positive whole number, but is {self!r:.100}.")
