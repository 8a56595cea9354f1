"""The compiled functions of one recipe on one mesh."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxhp.config.recipe import Recipe
from jaxhp.data.corpus import Batch
from jaxhp.model.gpt import GPT
from jaxhp.model.initialize import initial_weights
from jaxhp.model.kernels import Kernel, choose_kernel
from jaxhp.model.layers import declarations
from jaxhp.parallel import cluster
from jaxhp.parallel.flags import compiler_options
from jaxhp.parallel.partition import Partition
from jaxhp.precision.loss_scale import LossScale
from jaxhp.precision.policy import dtype_policy, layer_rule
from jaxhp.training import step
from jaxhp.training.shards import Arrays, ShardedGPT
from jaxhp.training.step import Report, State


class Program:
    """Nothing is traced, compiled or allocated until it is called.

    Attributes:
      step: `(state, tokens, live) -> (state, report)`. Donates the state.
      gradients: `(state, tokens, live) -> (gradients, loss, statistics)`: the first half of `step`.
      update: `(state, gradients, loss, statistics) -> (state, report)`: the second half.
      loss: `(params, tokens, live) ->` the summed loss, without dropout, and the live targets.
    """

    def __init__(
        self, recipe: Recipe, mesh: Mesh | AbstractMesh, watching: bool = False, kernel: Kernel | None = None
    ) -> None:
        self.recipe, self.mesh = recipe, mesh
        precision, gpt = recipe.config.precision, GPT(recipe.architecture)
        # Rules may give the layers of a slot a branch each. On CPU such slots must not run side by side (`ordering`).
        on_cpu, rules = recipe.platform == "cpu", bool(precision.keep_fp32 or precision.allow_half)
        scan = on_cpu and (rules or watching) and recipe.layout.mesh.pipe > 1  # an audit tries rules of its own
        self.partition = Partition(declarations(gpt), recipe.layout, scan)
        self.policy = dtype_policy(gpt, precision.level, recipe.compute, precision.keep_fp32, precision.allow_half)
        self.first_scale = LossScale.create(
            recipe.scale_mode, **precision.loss_scale.model_dump(exclude={"mode", "max_skips"})
        )
        if kernel is None:
            assert isinstance(mesh, Mesh), "with no device to try a kernel on, one must be given"
            kernel = choose_kernel(recipe.architecture, recipe.compute, recipe.platform, mesh.local_devices[0])
        self.kernel = kernel
        logits = layer_rule(gpt, gpt.output, precision.level, recipe.compute, precision.keep_fp32).compute
        self.model = model = ShardedGPT(
            recipe.architecture, self.partition, self.policy, logits, self.kernel.name, watching, on_cpu
        )
        gradients = partial(step.gradients, model)
        update = partial(step.update, model, recipe.config.optimizer, recipe.schedule)

        def train_step(state: State, tokens: Array, live: Array) -> tuple[State, Report]:
            return update(state, *gradients(state, tokens, live))

        params: Any = self.partition.specs
        whole: Any = P()
        batch = self.partition.batch_spec
        state = State(params, optax.ScaleByAdamState(whole, params, params), whole, whole, whole, whole)
        self.state_shardings = self.shardings(state)
        self.step = self._compile(train_step, (state, batch, batch), (state, whole), donate_argnums=0)
        self.gradients = self._compile(gradients, (state, batch, batch), (params, whole, whole))
        self.update = self._compile(update, (state, params, whole, whole), (state, whole))
        self.loss = self._compile(model.loss, (params, batch, batch), whole)
        self._begin = jax.jit(self._first_state, out_shardings=self.state_shardings, donate_argnums=1)

    def shardings(self, specs: Any) -> Any:
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), specs)

    def place(self, state: Any) -> State:
        """Puts on the mesh the parts of `state` that are on the host, which every process holds alike."""

        def put(sharding: NamedSharding, leaf: Any) -> Array:
            if isinstance(leaf, Array):
                return leaf
            return jax.make_array_from_callback(np.shape(leaf), sharding, np.asarray(leaf).__getitem__)

        return jax.tree.map(put, jax.tree.broadcast(self.state_shardings, state), state)

    def place_batch(self, read: Callable[[np.ndarray], Batch]) -> Any:
        """`read(rows)` is asked only for the rows of the global batch that this process's devices hold."""
        rows = np.arange(self.recipe.layout.batch)
        if cluster.size() == 1:
            return read(rows)
        sharding = self.shardings(self.partition.batch_spec)
        mine = np.unique([rows[index] for index in sharding.addressable_devices_indices_map(rows.shape).values()])
        return [jax.make_array_from_process_local_data(sharding, x, (len(rows), x.shape[1])) for x in read(mine)]

    def first_state(self, params: Arrays | None = None) -> State:
        """The state before step 1, with `params` (stored form; donated) or else with initial weights."""
        return cluster.call(self._begin, np.uint32(self.recipe.config.seed), params)

    def abstract_state(self) -> State:
        params = {key: jax.ShapeDtypeStruct(leaf.shape, jnp.float32) for key, leaf in self.partition.stored.items()}
        return jax.eval_shape(self._first_state, np.uint32(0), params)

    def abstract_batch(self) -> tuple[Any, Any]:
        size, context = self.recipe.layout.batch, self.recipe.architecture.context
        return jax.ShapeDtypeStruct((size, context + 1), jnp.int32), jax.ShapeDtypeStruct((size, context), jnp.float32)

    def _first_state(self, seed: Array, params: Arrays | None) -> State:
        params = params or initial_weights(self.partition, seed)
        moments: Any = optax.scale_by_adam().init(params)
        return State(params, moments, self.first_scale, jnp.int32(0), seed, jnp.int32(0))

    def _compile(self, function: Callable, inputs: tuple, outputs: Any, **options: Any) -> Any:
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=inputs, out_specs=outputs)
        options["compiler_options"] = compiler_options(self.recipe.platform)
        return jax.jit(mapped, in_shardings=self.shardings(inputs), out_shardings=self.shardings(outputs), **options)
