"""The weights that a new run starts from."""

from functools import cache

import jax
import numpy as np

from jaxhp.base.runtime import cluster
from jaxhp.core.parameters import is_adapter
from jaxhp.core.weights import Arrays
from jaxhp.engine.layout.reshard import Read, from_host, read_stored
from jaxhp.models.hf.config import half_dtype
from jaxhp.models.hf.weights import Types
from jaxhp.run.load.model_source import ModelSource
from jaxhp.run.load.weights import ModelWeights
from jaxhp.run.setup.program import Program
from jaxhp.run.store.checkpoints import require_same_constants


def load_weights(source: ModelSource, program: Program) -> tuple[Arrays, Arrays]:
    """The trained and the frozen parameters of a run from `init`, in stored form on the program's mesh."""
    if source.manifest:
        require_same_constants(program.model.constants, source.path, source.manifest)
    return read_weights(first_weights(source, program), source, program)


def read_weights(read: Read, source: ModelSource, program: Program) -> tuple[Arrays, Arrays]:
    """The same, as `read` gives those of the `source`."""
    mesh = program.mesh
    return read_stored(read, program.partition, mesh), read_stored(read, program.frozen, mesh, source.rounds_at_random)


def rounds_at_random(source: ModelSource | None, program: Program) -> bool:
    """How a new run's frozen weights were rounded for the devices. A fork has its parent's."""
    if source and source.manifest and source.manifest.frozen and program.recipe.config.fork:
        return source.manifest.frozen.get("at_random", False)
    return bool(source and source.rounds_at_random)


def first_weights(source: ModelSource | None, program: Program) -> Read:
    """Reads them as they are given, before any that is frozen has been rounded to its compute dtype or quantised."""
    if source is None:
        return lambda like: _initial(program, like)
    if program.recipe.config.fork:
        return ModelWeights(source).stored.read
    weights, is_lora = weights_for(source, program), bool(program.recipe.config.lora.rank)
    weights.require_like({name: one.shape for name, one in program.task.partition.declared.items()}, is_lora)
    adapters = cache(lambda: _adapters(weights if source.keeps_adapters else None, program))

    def read(like: Types) -> Arrays:
        drawn = {name: adapters()[name] for name in like if is_lora and is_adapter(name)}
        return from_host(drawn, like) | weights.read({name: like[name] for name in like if name not in drawn})

    return read


def weights_for(source: ModelSource, program: Program) -> ModelWeights:
    """The model's weights, such that the program's casts keep what its adapters have learned."""
    dtypes = {name: rule.compute for name, rule in program.task.policy.items() if name in program.partition.declared}
    return ModelWeights(source, dtypes if half_dtype(source.provenance.get("config", {})) else None)


def _initial(program: Program, like: Types) -> Arrays:
    """What a run from scratch would start with, in float32."""
    quantised = [name for name in like if program.task.partition.declared[name].codec]
    part = program.task.partition.only(like.keys() - quantised)

    def draw(seed: jax.Array) -> Arrays:
        stored = {key: array for key, array in program.task.initial_params(seed).items() if key in part.stored}
        stored = jax.lax.with_sharding_constraint(stored, program.shardings(part.specs))
        stored = jax.lax.optimization_barrier(stored)  # or each row's slice would compile its own draw
        return part.unstack(stored) | program.task.initial_values(seed, quantised)

    shardings = {name: one.sharding for name, one in like.items()}
    return cluster.call(jax.jit(draw, out_shardings=shardings), np.uint32(program.recipe.config.seed))


def _adapters(earlier: ModelWeights | None, program: Program) -> dict[str, np.ndarray]:
    """New ones, which add nothing. The `earlier` ones take their first ranks."""
    config, whole = program.recipe.config, program.shardings(jax.P())
    declared = {name: one for name, one in program.task.partition.declared.items() if is_adapter(name)}
    like = {name: jax.ShapeDtypeStruct(one.shape, np.float32, sharding=whole) for name, one in declared.items()}
    adapters = {name: np.array(array) for name, array in _initial(program, like).items()}
    if earlier:
        for name, factor in earlier.adapters(program.mesh).items():
            scale = earlier.lora_scale / config.lora.scale if name.endswith("lora_b") else 1
            adapters[name][tuple(map(slice, factor.shape))] = scale * factor
    return adapters
