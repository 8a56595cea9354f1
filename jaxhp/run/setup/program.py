"""The engine, put together for one recipe."""

from functools import cached_property

import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh

from jaxhp.base.config.layout import AXES
from jaxhp.base.runtime import cluster
from jaxhp.base.runtime.devices import AXIS_TYPES
from jaxhp.base.terminal import counted
from jaxhp.core.batches import Batch
from jaxhp.core.precision.loss_scale import LossScale
from jaxhp.core.weights import Arrays
from jaxhp.engine.generate.generator import Generator
from jaxhp.engine.layout.reshard import Resharder
from jaxhp.engine.step.engine import Engine, StepSettings
from jaxhp.layers import AttentionShape
from jaxhp.layers.attention.kernels import Kernel, choose_kernel
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.setup.lengths import lengths_for, shortened
from jaxhp.run.setup.model import BuiltModel, Choose
from jaxhp.run.setup.own import BUILT_IN, OwnParts


class Program(Engine):
    """Of the built-in model, objective and optimizer, but for those of them that are the user's `own`.

    Args:
      choose: gives each attention its kernel. Without it, one is tried on the mesh's devices.
      audits: report the largest activation of every layer of a block, and suit any dtype rules.
    """

    def __init__(
        self,
        recipe: Recipe,
        mesh: Mesh | AbstractMesh,
        own: OwnParts = BUILT_IN,
        choose: Choose | None = None,
        audits: bool = False,
    ) -> None:
        def tried(shape: AttentionShape) -> Kernel:
            assert isinstance(mesh, Mesh), "with no device to try a kernel on, one must be given"
            return choose_kernel(shape, recipe.layout, recipe.compute, recipe.platform, mesh.local_devices[0])

        config, self.recipe, self.model = recipe.config, recipe, BuiltModel(recipe, own)
        self.kernels, self.lengths = self.model.kernels(choose or tried), lengths_for(recipe)
        scale = LossScale.create(
            recipe.scale_mode, **config.precision.loss_scale.model_dump(exclude={"mode", "max_skips"})
        )
        settings = StepSettings(
            recipe.platform, config.seed, config.optimizer, recipe.schedule, scale, config.eval.average
        )
        super().__init__(self.model.task(self.kernels, audits), settings, mesh, own.optimizer)

    def place_batch(self, batch: Batch) -> Batch:
        return super().place_batch(shortened(batch, self.lengths))

    @cached_property
    def generator(self) -> Generator:
        """On the weights of a state, as they lie."""
        draws = self.recipe.draws
        return Generator(self.task, self.mesh, self.recipe.platform, draws.completions if draws else 1)

    def module(self, params: Arrays, frozen: Arrays | None = None, step: int = 0) -> nnx.Module:
        """The Flax model in float32, still sharded over the mesh. `params` are in stored form, and `frozen` by name."""
        trained = cluster.call(self.resharder.unstack, params)
        return self.model.with_weights(trained | optax.tree.cast(frozen or {}, jnp.float32), step)

    def unstack_frozen(self, stored: Arrays) -> Arrays:
        """By name, as the devices hold them."""
        return stored and cluster.call(self._frozen_resharder.unstack, stored)

    @cached_property
    def _frozen_resharder(self) -> Resharder:
        return Resharder(self.frozen, self.mesh)

    def describe(self) -> dict[str, str]:
        """The rows about the model that a run prints as it opens, by their heading."""
        blocks = f", {counted(len(self.task.kinds), 'block')}" if self.task.kinds else ""
        what = self.recipe.model.describe() or f"{type(self.model.module).__name__}{blocks}"
        if parts := sorted(self.recipe.own & {"attention", "mlp", "loss_terms"}):
            what += f", your own {' and '.join(parts)}"
        kernels = (f"{one.name} attention" + (f" ({one.why})" if one.why else "") for one in self.kernels.values())
        rows = {"model": f"{self.task.partition.parameters:,} parameters: {what}"}
        return rows | ({"kernel": "; ".join(dict.fromkeys(kernels))} if self.kernels else {})


def abstract_program(recipe: Recipe, own: OwnParts = BUILT_IN, choose: Choose | None = None) -> Program:
    """One to trace, without devices. By default its attention is blockwise."""
    mesh = AbstractMesh(tuple(recipe.layout.mesh.sizes.values()), AXES, AXIS_TYPES)
    return Program(recipe, mesh, own, choose or (lambda _: Kernel("blockwise")))
