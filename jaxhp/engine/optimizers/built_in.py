"""The built-in optimizer: AdamW, with or without Muon for the parameters that are marked as matrices."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxhp.base.config.schedule import Schedule
from jaxhp.base.config.settings import OptimizerSettings
from jaxhp.core.parameters import Declared
from jaxhp.core.weights import Arrays
from jaxhp.engine.layout.partition import Partition, Stored
from jaxhp.engine.optimizers import muon
from jaxhp.engine.optimizers.schedule import learning_rate


class Moments(NamedTuple):
    """In stored form. A parameter has either the first two or the last."""

    count: Array  # type: ignore[assignment]
    mu: Arrays  # AdamW's (Loshchilov and Hutter, 2019)
    nu: Arrays
    momentum: Arrays  # Muon's


class BuiltInOptimizer:
    """An `Optimizer`. Adam or Muon gives each parameter's direction, and all share one rate and one weight decay."""

    own_average = None

    def __init__(
        self,
        settings: OptimizerSettings,
        schedule: Schedule,
        partition: Partition,
        mesh: Mesh | AbstractMesh,
        platform: str,
    ) -> None:
        self._schedule = schedule
        matrices = {name for name, declared in partition.declared.items() if declared.matrix}
        for_adam, for_muon = partition.only(partition.declared.keys() - matrices), partition.only(matrices)
        self._adam = optax.scale_by_adam(settings.beta1, settings.beta2, settings.eps)
        self._muon = muon.Muon(for_muon, mesh, settings.momentum, platform)
        self._decay = {key: settings.weight_decay * _decays(leaf, partition) for key, leaf in partition.stored.items()}

        self._parts = parts = {"mu": for_adam, "nu": for_adam, "momentum": for_muon}
        self.partitions = {name: part for name, part in parts.items() if part.stored}
        self.is_elementwise = not matrices
        specs = Moments(jax.P(), *(part.specs for part in parts.values()))  # type: ignore[arg-type]
        self.shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)

    def init(self, params: Arrays) -> Moments:
        zeros = (optax.tree.zeros_like(_of(part, params)) for part in self._parts.values())
        return Moments(jnp.int32(0), *zeros)

    def rate(self, updates: Array) -> Array:
        return learning_rate(self._schedule, updates)

    def update(
        self, gradients: Arrays, state: Moments, params: Arrays, rate: Array | None, loss: Array
    ) -> tuple[Arrays, Moments]:
        assert rate is not None
        with jax.numpy_dtype_promotion("standard"):  # Optax raises a float to an integer power
            steps, adam = self._adam.update(_of(self._parts["mu"], gradients), optax.ScaleByAdamState(*state[:3]))
            more, momentum = self._muon.update(_of(self._parts["momentum"], gradients), state.momentum, adam.count)
        steps = {key: _decayed(step, params[key], self._decay[key]) for key, step in (steps | more).items()}
        return optax.apply_updates(params, optax.tree.scale(-rate, steps)), Moments(
            adam.count, adam.mu, adam.nu, momentum
        )

    def forked(self, state: Moments) -> Moments:
        return state  # `rate` is given the updates of this run

    def to_trees(self, state: Moments) -> dict[str, Arrays]:
        return {name: getattr(state, name) for name in self.partitions}

    def from_trees(self, trees: Mapping[str, Arrays], updates: Array) -> Moments:
        return Moments(updates, *(trees.get(name, {}) for name in self._parts))


def _of(part: Partition, arrays: Arrays) -> Arrays:
    return {key: arrays[key] for key in part.stored}


def _decays(leaf: Stored, partition: Partition) -> np.ndarray:
    """1 or 0 for each row of a stack, shaped to multiply it. If all rows agree, one number."""

    def decays(name: str, declared: Declared) -> bool:
        # A bias or a scale may be shaped like a matrix, as those of Flax's attention are.
        return declared.decays and len(declared.shape) > 1 and name.rpartition(".")[2] not in ("bias", "scale")

    by_name = {name: decays(name, partition.declared[name]) for name in leaf.names if name}
    if len(set(by_name.values())) == 1:
        return np.array(any(by_name.values()), np.float32)
    rows = [bool(name and by_name[name]) for name in leaf.names]
    return np.array(rows, np.float32).reshape(-1, *[1] * len(leaf.declared.shape))


def _decayed(step: Array, weights: Array, decay: np.ndarray) -> Array:
    return step + decay * weights if decay.any() else step
