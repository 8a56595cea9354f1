"""The compiled functions of one task and optimizer on one mesh."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxhp.base.config.schedule import Schedule
from jaxhp.base.config.settings import OptimizerSettings
from jaxhp.base.runtime import cluster
from jaxhp.base.runtime.flags import compiler_options
from jaxhp.core.batches import Batch
from jaxhp.core.precision.loss_scale import LossScale
from jaxhp.core.spmd import noise
from jaxhp.core.spmd.ordering import Order
from jaxhp.core.weights import Arrays
from jaxhp.engine.layout.reshard import Resharder
from jaxhp.engine.optimizers.built_in import BuiltInOptimizer
from jaxhp.engine.optimizers.optimizer import Optimizer
from jaxhp.engine.optimizers.own import OwnOptimizer
from jaxhp.engine.step import step
from jaxhp.engine.step.checksum import checksum
from jaxhp.engine.step.exact import ExactSharded
from jaxhp.engine.step.sharded import Sharded
from jaxhp.engine.step.step import Measured, Report, State
from jaxhp.engine.task import Task

Specs: TypeAlias = Any  # a tree, or tree prefix, of `PartitionSpec`s
Shardings: TypeAlias = Any  # the same of `NamedSharding`s

NO_CEILINGS: Any = np.full(2, np.inf, np.float32)


class StepSettings(NamedTuple):
    platform: str
    seed: int
    optimizer: OptimizerSettings
    schedule: Schedule
    first_scale: LossScale
    average: float  # the decay of the weights' moving average; 0 for none


class Engine:
    """The step is not traced or compiled, and no array is allocated, until it is called.

    Args:
      transformation: a user's optimizer. Without one it is the built-in one.

    Attributes:
      partition: of the parameters that train, and so of their gradients.
      frozen: of the others.
      second: of those that only the task's second model has.
      step: `(state, batch) -> (state, report)`. Donates the state.
      gradients: `(state, batch) -> (gradients, measured)`: the first half of `step`.
      update: `(state, gradients, measured) -> (state, report)`: the second half.
      evaluate: `(params, frozen, second, batch, first, step) -> means`, with no dropout. `first` numbers an example.
      averaging: None unless the state holds an average of the weights.
    """

    def __init__(
        self,
        task: Task,
        settings: StepSettings,
        mesh: Mesh | AbstractMesh,
        transformation: optax.GradientTransformation | None = None,
    ) -> None:
        self.task, self.mesh, self.layout, self._settings = task, mesh, task.partition.layout, settings
        self.partition, self.frozen, self.second = task.partition.trained, task.partition.frozen, task.second_partition
        self.sharded = (ExactSharded if self.layout.exact else Sharded)(task, settings.platform)
        self.resharder, self.first_scale = Resharder(self.partition, mesh), settings.first_scale
        self.optimizer: Optimizer
        if transformation is None:
            rules = settings.optimizer, settings.schedule
            self.optimizer = BuiltInOptimizer(*rules, self.partition, mesh, settings.platform)
        else:
            self.optimizer = OwnOptimizer(transformation, self.resharder, mesh, on_copies=self.layout.exact)
        self.averaging = step.moving_average(settings.average) if settings.average else None
        if not self.averaging and (own_average := self.optimizer.own_average):
            self.averaging = lambda _, params, state: own_average(state, params)

        specs = self.partition.specs, self.frozen.specs, self.second.specs, self.partition.batch_spec
        (params, frozen, second, batch), whole = self.shardings((specs, P()))
        average = params if self.averaging else {}
        self.state_shardings = state = State(
            params, self.optimizer.shardings, whole, whole, whole, whole, whole, frozen, whole, whole, average, second
        )
        jit: Callable[..., Any] = partial(
            jax.jit, compiler_options=compiler_options(settings.platform, self.layout.exact, bool(task.second))
        )
        self.step = jit(self._train_step, in_shardings=(state, batch), out_shardings=(state, whole), donate_argnums=0)
        self.gradients = jit(self._gradients, in_shardings=(state, batch), out_shardings=(params, whole))
        self.update = jit(self._update, in_shardings=(state, params, whole), out_shardings=(state, whole))
        evaluate = self._on_each_device(self.sharded.evaluate, (*specs, P(), P()), P())
        self.evaluate = jit(evaluate, in_shardings=(params, frozen, second, batch, whole, whole), out_shardings=whole)
        self.begin = jax.jit(self._first_state, out_shardings=state, donate_argnums=(1, 2, 3))

    def shardings(self, specs: Specs) -> Shardings:
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), specs)

    def place(self, state: State) -> State:
        """Puts on the mesh the parts of `state` that are on the host, which every process holds alike."""

        def put(sharding: NamedSharding, leaf: Array | np.ndarray) -> Array:
            if isinstance(leaf, Array):
                return leaf
            return jax.make_array_from_callback(np.shape(leaf), sharding, np.asarray(leaf).__getitem__)

        return jax.tree.map(put, jax.tree.broadcast(self.state_shardings, state), state)

    def with_ceilings(self, state: State, loss: float, grad_norm: float) -> State:
        ceilings = np.array([loss, grad_norm], np.float32)
        return state._replace(ceilings=jax.make_array_from_callback((2,), self.shardings(P()), ceilings.__getitem__))

    @cached_property
    def own_rows(self) -> np.ndarray:
        """The rows of the global batch that this process's devices hold, and so the only ones that it reads."""
        rows, sharding = np.arange(self.layout.batch), self.shardings(self.partition.batch_spec)
        return np.unique([rows[index] for index in sharding.addressable_devices_indices_map(rows.shape).values()])

    def place_batch(self, batch: Batch) -> Batch:
        """The global batch, from this process's `own_rows` of it."""
        if cluster.size() == 1:
            return batch
        size, sharding = self.layout.batch, self.shardings(self.partition.batch_spec)
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x, (size, *x.shape[1:])), batch)

    def first_state(
        self, params: Arrays | None = None, frozen: Arrays | None = None, second: Arrays | None = None
    ) -> State:
        """The state before step 1, with these arrays (stored form; donated), and initial weights for the rest."""
        return cluster.call(self.begin, np.uint32(self._settings.seed), params or {}, frozen or {}, second or {})

    def abstract_state(self) -> State:
        return jax.eval_shape(
            self._first_state, np.uint32(0), self.partition.shapes, self.frozen.shapes, self.second.shapes
        )

    def abstract_batch(self) -> Batch:
        size = self.layout.batch
        return jax.tree.map(
            lambda row: jax.ShapeDtypeStruct((size, *row.shape), row.dtype), self.task.objective.example
        )

    def _train_step(self, state: State, batch: Batch) -> tuple[State, Report]:
        return self._update(state, *self._gradients(state, batch))

    def _gradients(self, state: State, batch: Batch) -> tuple[Arrays, Measured]:
        params, whole = self.partition.specs, P()
        inputs = params, self.frozen.specs, self.second.specs, whole, whole, whole, self.partition.batch_spec
        find = self._on_each_device(partial(step.gradients, self.sharded), inputs, (params, whole))
        seed = noise.fold(0, state.seed, state.step)
        gradients, measured = find(
            state.params, state.frozen, state.second, state.scale, seed, state.steps_done + 1, batch
        )
        return self.task.partition.select(self.partition, gradients), measured  # none for a stack's frozen rows

    def _update(self, state: State, gradients: Arrays, measured: Measured) -> tuple[State, Report]:
        squares = self._on_each_device(self.sharded.squared_norms, (self.partition.specs,), P())(gradients)
        # An optimizer on whole parameters has collectives of its own, which must not overtake those of the gradients.
        order = Order(self.sharded.on_cpu and self.mesh.size > 1 and not self.optimizer.is_elementwise)
        order.done((squares, measured))
        params, optimizer_state, gradients = order.next((state.params, state.optimizer, gradients))
        state = state._replace(params=params, optimizer=optimizer_state)
        update = partial(step.update, self.optimizer, self._settings.optimizer.clip_norm, self.averaging)
        state, report = self.sharded.as_updating(update)(state, gradients, squares, measured)
        return state, report._replace(checksum=self._checksum(state) if self.layout.exact else None)

    def _checksum(self, state: State) -> Array:
        specs = self.partition.specs, jax.tree.map(lambda sharding: sharding.spec, self.optimizer.shardings)
        return self._on_each_device(checksum, (specs,), P())((state.params, state.optimizer))

    def _first_state(self, seed: Array, params: Arrays, frozen: Arrays, second: Arrays) -> State:
        if len(params) < len(self.partition.stored) or len(frozen) < len(self.frozen.stored):
            initial, whole = self.task.initial_params(seed), self.task.partition
            params, frozen = whole.select(self.partition, initial) | params, whole.select(self.frozen, initial) | frozen
        params = jax.lax.with_sharding_constraint(params, self.state_shardings.params)
        if (other := self.task.second) and not second:
            initial = params if other is self.task else other.initial_params(seed + 1)
            second = other.partition.select(self.second, initial)
        zero, optimizer, average = jnp.int32(0), self.optimizer.init(params), params if self.averaging else {}
        return State(
            params, optimizer, self.first_scale, seed, zero, zero, zero, frozen, NO_CEILINGS, zero, average, second
        )

    def _on_each_device(self, function: Callable[..., Any], inputs: Specs, outputs: Specs) -> Callable[..., Any]:
        return jax.shard_map(self.sharded.as_compiled(function), mesh=self.mesh, in_specs=inputs, out_specs=outputs)
