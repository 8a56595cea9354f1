"""A user's optax transformation, run on whole parameters under their own names."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.tree_util import KeyPath

from jaxhp.base.errors import InputError, first_line
from jaxhp.core.spmd.fingerprint import fingerprint
from jaxhp.core.spmd.opaque import sealed
from jaxhp.core.weights import Arrays
from jaxhp.engine.layout.partition import Partition
from jaxhp.engine.layout.reshard import Resharder
from jaxhp.engine.optimizers.rates import rate_arrays

Leaf = TypeVar("Leaf")


class OwnOptimizer:
    """An `Optimizer` whose norms, factors and masks mean what optax says, whatever the layout.

    The transformation sees a nested dict, as `nnx.to_pure_dict` gives it. Each array has its parameter's full
    shape but stays sharded over the mesh, and the compiler adds the collectives that the transformation needs.

    Args:
      on_copies: run it on a whole copy of every array instead, on each device, so that its sums have one order.
    """

    is_elementwise = False

    def __init__(
        self,
        transformation: optax.GradientTransformation,
        resharder: Resharder,
        mesh: Mesh | AbstractMesh,
        on_copies: bool = False,
    ) -> None:
        self._transformation = optax.with_extra_args_support(transformation)
        self._resharder = resharder
        self._init = self._transformation.init
        self._update: Callable[..., tuple[optax.Params, optax.OptState]] = self._updated
        if on_copies:
            on_each_device = jax.shard_map(mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
            self._init, self._update = on_each_device(self._init), on_each_device(self._updated_sealed)
        self.partitions: dict[str, Partition] = {}
        self._replicated = NamedSharding(mesh, jax.P())
        params = _nested(self._resharder.logical)
        self._shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), params)
        try:
            self._abstract = jax.eval_shape(self._transformation.init, params)
            jax.eval_shape(self._transformation.update, params, self._abstract, params, value=0.0)
        except Exception as error:
            raise InputError(
                f"optimizer fails on this model's parameters ({type(error).__name__}: {first_line(error)}). It is "
                "given them as a nested dict, and of optax's extra arguments only `value`. Give a mask as a function."
            ) from error
        self.shardings = jax.tree.map_with_path(self._sharding, self._abstract)

    @property
    def own_average(self) -> Callable[[optax.OptState, Arrays], Arrays] | None:
        """A schedule-free optimizer trains on other weights than those that it is to be judged by."""

        def schedule_free(state: optax.OptState) -> list[optax.OptState]:
            parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, optax.contrib.ScheduleFreeState))
            found = [part for part in parts if isinstance(part, optax.contrib.ScheduleFreeState)]
            return [part for part in found if jax.tree.structure(part.z) == jax.tree.structure(self._shapes)]  # type: ignore[operator]

        def average(state: optax.OptState, params: Arrays) -> Arrays:
            whole = optax.contrib.schedule_free_eval_params(schedule_free(state)[0], self._whole(params))
            return self._resharder.stack(_named(whole))

        return average if schedule_free(self._abstract) else None

    def init(self, params: Arrays) -> optax.OptState:
        return self._init(self._whole(params))

    def rate(self, updates: Array) -> None:
        return None

    def update(
        self, gradients: Arrays, state: optax.OptState, params: Arrays, rate: Array | None, loss: Array
    ) -> tuple[Arrays, optax.OptState]:
        whole, state = self._update(self._whole(gradients), state, self._whole(params), loss)
        return self._resharder.stack(_named(whole)), state

    def forked(self, state: optax.OptState) -> optax.OptState:
        return jax.tree.map_with_path(lambda path, leaf: self.first_rates.get(_name(path), leaf), state)

    @cached_property
    def first_rates(self) -> dict[str, np.ndarray]:
        """The arrays of the state that hold the rate, as they are before the first update."""
        names = rate_arrays({name: f"{a.dtype}{list(a.shape)}" for name, a in _named(self._abstract).items()})

        def rates() -> Arrays:  # the compiler drops the rest of the state
            state = _named(self._transformation.init(optax.tree.zeros_like(self._shapes)))
            return {name: state[name] for name in names}

        return jax.device_get(jax.jit(rates)()) if names else {}

    @cached_property
    def fingerprint(self) -> str:
        def first_update(params: optax.Params, loss: Array) -> tuple[optax.Params, optax.OptState]:
            return self._updated(params, self._transformation.init(params), params, loss)

        return fingerprint(first_update, self._shapes, np.float32(0))

    def to_trees(self, state: optax.OptState) -> dict[str, Arrays]:
        arrays = _named(state)
        return {"optimizer": arrays} if arrays else {}

    def from_trees(self, trees: Mapping[str, Arrays], updates: Array) -> optax.OptState:
        return jax.tree.map_with_path(lambda path, _: trees["optimizer"][_name(path)], self._abstract)

    def _updated(
        self, gradients: optax.Updates, state: optax.OptState, params: optax.Params, loss: Array
    ) -> tuple[optax.Params, optax.OptState]:
        # A preconditioner's products would otherwise be rounded to TF32 on a GPU, and to bfloat16 on a TPU.
        with jax.default_matmul_precision(jax.config.values["jax_default_matmul_precision"] or "highest"):
            steps, state = self._transformation.update(gradients, state, params, value=loss)
        return optax.apply_updates(params, steps), state

    def _updated_sealed(self, *arguments: Any) -> tuple[optax.Params, optax.OptState]:
        """In kernels of its own, which are then the same on every layout."""
        return sealed(self._updated(*sealed(arguments)))

    def _whole(self, stored: Arrays) -> optax.Params:
        return _nested(self._resharder.unstack(stored))

    def _sharding(self, path: KeyPath, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        """An array that has a parameter's name and shape, such as its momentum, is split as the parameter is."""
        for start in range(len(path)):
            parameter = self._resharder.logical.get(_name(path[start:]))
            if parameter is not None and parameter.shape == leaf.shape:
                return parameter.sharding
        return self._replicated


def _name(path: KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _named(tree: optax.Params) -> Arrays:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _nested(named: Mapping[str, Leaf]) -> dict[str | int, Any]:
    """`{"blocks.0.kernel": x}` is `{"blocks": {0: {"kernel": x}}}`."""

    def path(name: str) -> tuple[str | int, ...]:
        return tuple(int(part) if part.isdecimal() else part for part in name.split("."))

    return nnx.traversals.unflatten_mapping({path(name): leaf for name, leaf in named.items()})
