"""A user's Flax module and loss as a `Task`."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxhp.base.config.layout import Layout
from jaxhp.base.errors import InputError
from jaxhp.base.terminal import counted, warn
from jaxhp.core.build import Build, initial_parameters, without_weights
from jaxhp.core.parameters import constants, declarations
from jaxhp.core.per_example.template import Template
from jaxhp.core.precision.casting import decorate
from jaxhp.core.precision.policy import FLOAT32, Rule, dtype_policy
from jaxhp.core.weights import Arrays, Weights
from jaxhp.data.sampling.examples import Example, Rows
from jaxhp.engine.layout.partition import Partition
from jaxhp.engine.per_example.cut import why_not_cut
from jaxhp.engine.per_example.loss import Loss, means_of
from jaxhp.engine.per_example.refusals import require_fixed_count, require_stateless
from jaxhp.engine.per_example.stand_ins import (
    BlockInputs,
    blocks_of,
    given_to_blocks,
    return_from_blocks,
    with_stand_ins,
)
from jaxhp.engine.pipeline.stack import Stack, must_scan, rules_by_layer
from jaxhp.engine.pipeline.stages import Activations, Means, Microbatch, Statistics
from jaxhp.layers import Attention
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.setup.frozen import frozen_by, with_frozen, with_no_decay

Kind = tuple[dict[str, Rule], Template]  # of a block


class ModuleTask:
    """Trains `build(rngs)` on the mean of `loss(model, example)`. Raises InputError if the layout would change that.

    If the model's `blocks` can be cut out, they are run as a stack on every layout, and the rest of the model is
    `embed` and `head`. Otherwise all of it is `head`.
    """

    def __init__(self, build: Build, loss: Loss, example: Example, recipe: Recipe) -> None:
        example = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), example)
        self.example = Rows(example, jax.ShapeDtypeStruct((), bool))  # type: ignore[arg-type]
        self.loss, self._build = loss, build
        model = without_weights(build, recipe.config.seed)
        declared = declarations(model)
        if not declared:
            raise InputError(f"the model, a {type(model).__name__}, has no nnx.Param to train.")
        require_stateless(model, partial(means_of, loss), example)
        require_fixed_count(model, loss, example)
        _warn_of_eval_mode(model)
        self.constants = constants(model)
        self._name, self._undecorated = type(model).__name__, Template(model)
        self._why_not_cut = why_not_cut(model, loss, example)

        precision = recipe.config.precision
        rules = precision.level, recipe.compute, precision.keep_fp32, precision.allow_half
        found = dtype_policy(model, *rules)
        self.policy = {name: found.get(name, Rule(FLOAT32, FLOAT32)) for name in declared}
        declared = with_frozen(declared, frozen_by(recipe.config.freeze, model), model, recipe)
        declared = with_no_decay(declared, model, recipe)
        if recipe.compute != "float32":
            model = decorate(nnx.clone(model), *rules)

        is_cut = self._why_not_cut is None
        self.outside = Template(with_stand_ins(model) if is_cut else model)
        self.kinds: list[Kind] = []
        if is_cut:
            self.kinds = list(zip(rules_by_layer(self.policy), map(Template, blocks_of(model)), strict=True))
        self._check(recipe.layout)
        scan = must_scan(recipe.layout, recipe.platform, any(kind != self.kinds[0] for kind in self.kinds))
        self.partition = Partition(declared, recipe.layout, scan, stacked=is_cut)
        if recipe.layout.mesh.tensor > 1 and not any("tensor" in axes for axes in self._splits()):
            raise InputError(
                "the mesh has a tensor axis, but the model has none of jaxhp.layers, which alone split over it. "
                "Build it from those, or give the devices to data or fsdp."
            )

    def initial_params(self, seed: Array) -> Arrays:
        return self.partition.stack(initial_parameters(self._build, seed), jnp)

    def stages(self, shared: Weights, training: bool) -> "ModuleStages":
        return ModuleStages(self, shared, training)

    def has_inner_loops(self, training: bool) -> bool:
        return self.partition.layout.mesh.tensor > 1  # the model may call jaxhp's layers in a scan of its own

    def module(self, params: Arrays) -> nnx.Module:
        return self._undecorated.filled(params, 0, training=False)

    def describe(self) -> dict[str, str]:
        blocks = f", {counted(len(self.kinds), 'block')}" if self.kinds else ""
        return {"model": f"{self.partition.parameters:,} parameters: {self._name}{blocks}"}

    def _splits(self) -> list[tuple[str, ...]]:
        return [axes for leaf in self.partition.stored.values() for axes in leaf.splits]

    def _check(self, layout: Layout) -> None:
        mesh = layout.mesh
        for axis, named in {"expert": "an expert axis", "context": "a context axis"}.items():
            if mesh.sizes[axis] > 1:
                raise InputError(f"the mesh has {named}, which only the built-in GPT can use. Drop it.")
        if self._why_not_cut and (mesh.pipe > 1 or layout.recompute != "none"):
            needs = "the mesh's pipe axis" if mesh.pipe > 1 else "parallel.recompute"
            raise InputError(
                f"{needs} needs a model that passes its activations through a list of equal blocks, but "
                f"{self._why_not_cut}. Change the model, or do without."
            )
        if mesh.pipe > 1 and len(self.kinds) < mesh.pipe * layout.interleave:
            raise InputError(
                f"the model has {len(self.kinds)} blocks, so the mesh's pipe axis times parallel.interleave must be "
                f"{len(self.kinds)} or less."
            )


class ModuleStages:
    """Implements `Stages`. What passes between the blocks is a `BlockInputs`, or None if the model is not cut."""

    runs_user_code = True

    def __init__(self, task: ModuleTask, shared: Weights, training: bool) -> None:
        self._task, self._shared, self._training = task, shared, training
        products = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        self._stack = Stack(task.partition, task.kinds, self._block, products, self.runs_user_code)

    def embed(self, shared: Weights, microbatch: Microbatch) -> BlockInputs | None:
        if not self._task.kinds:
            return None
        inputs = self._block_inputs(shared, microbatch)
        return replace(inputs, x=_widened(inputs.x), others=[])

    def stage(
        self, slots: list[Weights], x: BlockInputs | None, microbatch: Microbatch, chunk: Array
    ) -> tuple[tuple[BlockInputs | None, Array], Statistics]:
        if x is not None:
            others = self._block_inputs(self._shared, microbatch).others if x.has_others else []
            x, _ = self._stack.run(slots, x, chunk, microbatch.seeds, others)
        return (x, jnp.zeros(())), Statistics({}, {})

    def head(
        self, shared: Weights, y: BlockInputs | None, microbatch: Microbatch, factor: Array
    ) -> tuple[Array, Means]:
        def loss(model: nnx.Module, example: Example, y: BlockInputs | None) -> Means:
            if y is not None:
                return_from_blocks(model, y.x)
            return means_of(self._task.loss, model, example)

        examples, present = microbatch.rows
        means = self._task.outside.on_each_example(loss, shared, microbatch.seeds, self._training, examples, y)
        means = jax.tree.map(lambda values: jnp.where(present, values, np.float32(0)).sum(), means)
        return means["loss"].total * factor, means

    def _block_inputs(self, shared: Weights, microbatch: Microbatch) -> BlockInputs:
        def embed(model: nnx.Module, example: Example) -> BlockInputs:
            self._task.loss(model, example)
            return given_to_blocks(model)

        examples = microbatch.rows.examples
        return self._task.outside.on_each_example(embed, shared, microbatch.seeds, self._training, examples)

    def _block(
        self, kind: Kind, weights: Weights, x: BlockInputs, seeds: Array | None, others: list[Array]
    ) -> tuple[BlockInputs, Statistics]:
        def run(block: nnx.Module, inputs: BlockInputs) -> Activations:
            return inputs.pass_to(block)

        assert seeds is not None
        rules, template = kind
        weights = {name: weight.under(rules[name]) for name, weight in weights.items()}
        y = template.on_each_example(run, weights, seeds, self._training, replace(x, others=others))
        return replace(x, x=_widened(y)), Statistics({}, {})


def _widened(x: Activations) -> Activations:
    """Activations pass between the blocks in float32, whatever each computes in."""
    return jax.tree.map(lambda leaf: leaf.astype(jnp.float32), x)


def _warn_of_eval_mode(model: nnx.Module) -> None:
    """An earlier run's `Result.model` is in that mode. A part of a model may be so on purpose."""
    layers = [layer for _, layer in nnx.iter_graph(model)]
    dropouts = [layer for layer in layers if isinstance(layer, nnx.Dropout) and layer.rate]
    attentions = [layer for layer in layers if isinstance(layer, nnx.MultiHeadAttention | Attention)]
    dropping = dropouts + [layer for layer in attentions if layer.dropout_rate]
    if dropping and all(layer.deterministic for layer in dropping):
        warn("the model is built in eval mode, so it trains with no dropout. To turn that on, call its `train()`.")
