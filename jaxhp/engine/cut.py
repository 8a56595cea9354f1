"""A model in the three parts that a pipeline runs: `embed`, its blocks, and `read_out`."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxhp.base.config.layout import Layout
from jaxhp.base.errors import InputError
from jaxhp.base.names import split_name
from jaxhp.core.call import Call, cast, peak
from jaxhp.core.parameters import by_name, declarations, is_constant, is_trained, layers_of
from jaxhp.core.per_example.refusals import WHY_STATELESS
from jaxhp.core.per_example.template import Template
from jaxhp.core.precision.tree import own_parameters, walk
from jaxhp.core.protocols import Model, Stream, through
from jaxhp.core.weights import PRODUCT, Weights, as_array
from jaxhp.engine.pipeline.stack import Extras, Keep

Result = TypeVar("Result")


class Cut(Protocol):
    """The methods run inside `shard_map`. `shared` holds the weights outside the blocks.

    Attributes:
      blocks: each without its weights. There are none if the model runs whole, in `read_out`.
      runs_user_code: whether a block holds code that knows nothing of `Weight`s, and so copies them.
      products: keeps a block's products, for selective recompute.
    """

    blocks: list[Template]
    runs_user_code: bool
    products: Keep

    def embed(self, shared: Weights, inputs: Any, call: Call) -> Stream: ...

    def beside(self, shared: Weights, inputs: Any, x: Stream, call: Call) -> Extras:
        """What a stage works out again for its blocks, as it cannot pass from stage to stage."""

    def block(self, block: Template, weights: Weights, x: Stream, beside: Extras, call: Call) -> Stream: ...

    def read_out(self, shared: Weights, inputs: Any, y: Stream, call: Call) -> Any:
        """Returns what the objective takes."""

    def has_loops(self, layout: Layout, length: int, training: bool) -> bool:
        """As `Layer.has_loops`."""

    def require_fit(self, layout: Layout) -> None:
        """Refuses a layout that would change what the model computes."""


class ModelCut:
    """A `Model`, which is written in those parts. The stream between them has the `dtype`."""

    products = staticmethod(jax.checkpoint_policies.save_only_these_names(PRODUCT))

    def __init__(self, model: Model, dtype: np.dtype, watches: bool) -> None:
        self._model, self._dtype, self._watches = model, dtype, watches
        outside: Any = nnx.clone(model)
        outside.blocks = nnx.List([nnx.Module() for _ in model.blocks])  # as many, for code that counts them
        self._outside, self.blocks = Template(outside), [Template(block) for block in model.blocks]  # type: ignore[arg-type]
        self._layers = [layer for _, layer in layers_of(model)]
        declared, weights = declarations(model), weight_names(model)
        if sum(len(part.parameters) for part in (self._outside, *self.blocks)) != len(declared):
            raise InputError("a block shares a parameter with another part of the model. Build a new layer for each.")
        for name, one in declared.items():
            if "vocab" in one.axes and split_name(name)[0] is not None:
                raise InputError(
                    f"{name} is split over the pipeline's stages, so it cannot be in a block. Use an Embed."
                )
        has_plain = any(split_name(name)[0] is not None for name in declared.keys() - weights)
        self.runs_user_code = has_plain or any(layer.runs_user_code for layer in self._layers)
        _require_hashed_randomness(model)

    def embed(self, shared: Weights, inputs: Any, call: Call) -> Stream:
        def as_stream(x: jax.Array) -> jax.Array:
            """Under `parallel.sequence` jaxhp's embeddings give a device only its positions, and others give all."""
            return call.residual.own(x) if x.shape[1:2] == inputs.shape[1:] else x

        x = _run(self._outside, shared, call, lambda model: model.embed(inputs, call))
        if not all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(x)):
            raise InputError("embed returns integers or booleans, but only floating arrays can pass between blocks.")
        return cast(jax.tree.map(as_stream, x), self._dtype)

    def beside(self, shared: Weights, inputs: Any, x: Stream, call: Call) -> None:
        return None

    def block(self, block: Template, weights: Weights, x: Stream, beside: None, call: Call) -> Stream:
        def run(module: Any) -> Stream:
            call.watched = {id(layer): path for path, layer in layers_of(module) if self._watches}
            return through(module, x, call)

        y = _run(block, weights, call, run)
        call.peaks["output"] = peak(y)
        return cast(y, self._dtype)

    def read_out(self, shared: Weights, inputs: Any, y: Stream, call: Call) -> Any:
        return _run(self._outside, shared, call, lambda model: model.read_out(y, call))

    def has_loops(self, layout: Layout, length: int, training: bool) -> bool:
        return any(layer.has_loops(layout, length, training) for layer in self._layers)

    def require_fit(self, layout: Layout) -> None:
        if layout.mesh.context > 1 or layout.sequence:
            self.require_splits_positions("the mesh's context axis" if layout.mesh.context > 1 else "parallel.sequence")
        declared = declarations(self._model)
        for name in weight_names(self._model, wrapped=False):
            shape, axes = declared[name].shape, declared[name].axes
            if len(shape) > 1 and "width" in axes and (width := shape[axes.index("width")]) % layout.mesh.fsdp:
                raise InputError(f"{name} has a width of {width}, which the mesh's fsdp axis must divide.")

    def require_splits_positions(self, splitter: str) -> None:
        whole = [part for part in (*self._model.blocks, self._model) if not getattr(part, "splits_positions", False)]
        if whole:
            raise InputError(
                f"{splitter} gives a device a part of each sequence, which {type(whole[0]).__name__} does not allow. "
                "If its own code treats each position alone, set `splits_positions = True` in that class."
            )


def weight_names(module: nnx.Module, wrapped: bool = True) -> set[str]:
    """The parameters that are given to their layers as `Weight`s. Any other is given as a plain float32 array."""
    names = set()
    for path, layer in layers_of(module):
        inner = declarations(layer) if layer.wraps_module and wrapped else own_parameters(layer)
        names |= {f"{path}.{name}".lstrip(".") for name in inner}
    return names


def _run(part: Template, weights: Weights, call: Call, function: Callable[[Any], Result]) -> Result:
    """`function(module)`, which must leave the module as it was."""
    as_weights = weight_names(part.module)
    values = {name: weight if name in as_weights else as_array(weight) for name, weight in weights.items()}
    module = part.filled(values, 0, call.training)
    variables = {node.path: node.value for node in walk(module) if isinstance(node.value, nnx.Variable)}
    before = {name: variable.get_raw_value() for name, variable in variables.items()}
    try:
        result = function(module)
    except TypeError as error:
        if "manual ax" not in str(error):
            raise
        raise InputError(
            "the model has a scan, a loop or a branch whose types JAX cannot tell on a mesh. Put that code in a module "
            "inside jaxhp.layers.PerExample."
        ) from error
    for name, variable in variables.items():
        if variable.get_raw_value() is not before[name]:
            raise InputError(f"the model changes its {name} when it is called. {WHY_STATELESS}")
    return result


def _require_hashed_randomness(model: Model) -> None:
    """Flax's streams draw for a whole array, so their numbers would depend on the examples that share a device."""
    inside = tuple(f"{path}." for path, _ in layers_of(model))
    for name, (_, leaf) in by_name(nnx.state(model)).items():
        if not (is_trained(leaf) or is_constant(leaf) or name.startswith(inside)):
            raise InputError(
                f"the model's {name.rpartition('.')[0]} is a random stream, whose numbers would depend on the layout. "
                "Use call.dropout, or put its module inside jaxhp.layers.PerExample."
            )
