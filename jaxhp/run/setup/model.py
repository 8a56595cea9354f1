"""Builds a run's model, whichever it is, and applies the settings to what it declares."""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import chain
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.interpreters import partial_eval

from jaxhp.base.errors import InputError
from jaxhp.base.names import split_name
from jaxhp.core.batches import Batch, Rows
from jaxhp.core.build import initial_parameters, with_vocab, without_weights
from jaxhp.core.parameters import constants, declarations, layers_of, parameters
from jaxhp.core.per_example.template import Template
from jaxhp.core.precision.casting import decorate
from jaxhp.core.precision.policy import FLOAT32, Rule, dtype_policy, layer_rule
from jaxhp.core.protocols import Call, Model, Objective, forward
from jaxhp.core.weights import Arrays
from jaxhp.engine.cut import Cut, ModelCut, weight_names
from jaxhp.engine.per_example.adapter import ExampleCut
from jaxhp.engine.per_example.loss import Stepped, means_of
from jaxhp.engine.task import Task
from jaxhp.layers import AttentionShape, Logits
from jaxhp.layers.attention.heads_layer import HeadsLayer
from jaxhp.layers.attention.kernels import Kernel, Kernels
from jaxhp.layers.lora import add_adapters
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.setup.marks import marked
from jaxhp.run.setup.objective import objective_for, token_loss
from jaxhp.run.setup.own import BUILT_IN, OwnParts

Choose = Callable[[AttentionShape], Kernel]

_OUTSIDE_THE_LAYERS = Rule(FLOAT32, FLOAT32, "outside jaxhp.layers")


def for_inference(module: nnx.Module, weights: Arrays, step: int) -> Any:
    """A copy with these whole parameters, by name, which are those after that `step`."""
    copy = Template(module).filled(weights, 0, training=False)
    if isinstance(copy, Model):
        copy.trained_steps = step
    return copy


class BuiltModel:
    """It has no weights, and nothing of it depends on the layout.

    Attributes:
      module: with its adapters, and without the dtype policy.
      policy, declared: each parameter's dtype rule, and its shape, axes and marks, by name.
      teacher: if the run distils.
    """

    def __init__(self, recipe: Recipe, own: OwnParts) -> None:
        config, text, precision = recipe.config, recipe.model.text, recipe.config.precision
        self._recipe, self._own = recipe, own
        self.build = with_vocab(recipe.model.builder(own.model), text.vocab if text else None)
        self.module = module = without_weights(self.build, config.seed)
        if own.loss is None and not isinstance(module, Model):
            raise InputError(
                "model is given, so loss must be too: a function `loss(model, example)`. Only a jaxhp.Model needs "
                f"none, and this is a {type(module).__name__}."
            )
        add_adapters(module, config.lora, recipe.model.other_names, recipe.saved.get("params"))
        declared = declarations(module)
        if not declared:
            raise InputError(f"the model, a {type(module).__name__}, has no nnx.Param to train.")
        self.constants = constants(module)

        self._rules = precision.level, recipe.compute, precision.keep_fp32, precision.allow_half
        found = dtype_policy(module, *self._rules)
        # In a `Model`, other code would sum a half-precision gradient over the microbatch, whose size is the layout's.
        follows = found.keys() if own.loss else weight_names(module)
        self.policy = {name: found[name] if name in follows else _OUTSIDE_THE_LAYERS for name in declared}
        as_weights = () if own.loss else weight_names(module, wrapped=False)
        self.declared = marked(declared, module, self.policy, config, recipe.saved, as_weights)
        self.teacher = BuiltModel(of_teacher, BUILT_IN) if (of_teacher := recipe.of_teacher) else None
        self.has_reference = not self.teacher and bool((loss := token_loss(recipe, own)) and loss.reference)

    def attention(self) -> dict[str, AttentionShape]:
        """What each layer that may have a fused kernel asks of it, by path. Layers that differ only in their windows
        share a shape, and so a kernel.
        """
        if self._own.loss or not (text := self._recipe.model.text):
            return {}
        layers = {
            path: one for path, one in layers_of(self.module) if isinstance(one, HeadsLayer) and not one.own_attend
        }
        shapes = {path: layer.shape(text.context, text.separate_documents) for path, layer in layers.items()}
        windows: dict[AttentionShape, set[int]] = {}
        for shape in shapes.values():
            windows.setdefault(shape._replace(windows=()), set()).update(shape.windows)
        return {
            path: one._replace(windows=tuple(sorted(windows[one._replace(windows=())]))) for path, one in shapes.items()
        }

    def kernels(self, choose: Choose) -> Kernels:
        shapes = *self.attention().values(), *(self.teacher.attention().values() if self.teacher else ())
        return {shape: choose(shape) for shape in dict.fromkeys(shapes)}

    def task(self, kernels: Kernels, audits: bool = False) -> Task:
        task = self._task(self.objective, kernels, audits)
        if self.teacher:
            task.second = self.teacher._task(self.objective, kernels, audits)
        elif self.has_reference:
            task.second = task
        return task

    def _task(self, objective: Objective, kernels: Kernels, audits: bool) -> Task:
        recipe, own = self._recipe, self._own
        cut: Cut
        if own.loss:
            row = objective.example
            example = row.examples if isinstance(row, Rows) else row
            cut = ExampleCut(self.module, self._decorated(), own.loss, example)
        else:
            cut = ModelCut(self._configured(kernels), self._stream_dtype(), audits)
            if own.model is not None:
                self._require_all_read()
        values = partial(initial_parameters, self.build)
        return Task(cut, objective, self.declared, self.policy, values, recipe.layout, recipe.platform, audits)

    @cached_property
    def objective(self) -> Objective:
        return objective_for(self._recipe, self._own, self.module)

    def with_weights(self, weights: Arrays, step: int = 0) -> Any:
        return for_inference(self.module, weights, step)

    def plain_loss(self, model: Any, batch: Batch, step: Array) -> tuple[Array, list[Array]]:
        """What is minimized for a batch of one example, on one device: the objective, and what the blocks add to it."""
        objective, given = self.objective, self.objective.given(batch)
        if self._own.loss:
            stepped = jax.tree.map(lambda leaf: leaf[0], Stepped(given.inputs, step))
            return jnp.stack(means_of(self._own.loss, model, stepped)["loss"]), []
        steps, seeds = jnp.repeat(step, rows) if (rows := len(given.counts)) > 1 else step, jnp.zeros(rows, jnp.uint32)
        call = Call(objective.length, True, steps, seeds, given.documents, given.real, reports={})
        output = forward(model, given.inputs, call)
        loss, _ = objective(
            (output, output) if self.teacher or self.has_reference else output, batch, call, jnp.float32(1)
        )
        reports = chain.from_iterable((call.reports or {}).values())
        return loss, [found * weight for found, weight in reports if not isinstance(found, tuple)]

    @property
    def plain_inputs(self) -> tuple[Batch, jax.ShapeDtypeStruct]:
        """The types of that `batch` and `step`."""
        batch = jax.tree.map(lambda row: row.update(shape=(1, *row.shape)), self.objective.example)
        return batch, jax.ShapeDtypeStruct((1,), jnp.int32)

    def _require_all_read(self) -> None:
        """jaxhp calls a `Model`'s parts itself, so layers that are not among its `blocks` could go unnoticed."""
        template, params = Template(self.module), parameters(self.module)
        loss = jax.make_jaxpr(lambda params, *more: self.plain_loss(template.filled(params, 0, True), *more))
        traced = loss(params, *self.plain_inputs)
        _, is_read = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
        for name, read in zip(sorted(params), is_read, strict=False):
            if self.declared[name].trains and not read:
                raise InputError(
                    f"nothing in the loss reads {name}. jaxhp calls embed, each of the list named `blocks`, and "
                    "read_out. Use it in one of those, or name it in freeze."
                )

    def _decorated(self) -> nnx.Module:
        return self.module if self._recipe.compute == "float32" else decorate(nnx.clone(self.module), *self._rules)

    def _configured(self, kernels: Kernels) -> Model:
        """jaxhp's layers follow the dtype policy by their `Weight`s. This tells them the rest."""
        model, shapes = nnx.clone(self.module), self.attention()
        layers = dict(layers_of(model))
        decorated = dict(layers_of(self._decorated())) if any(one.wraps_module for one in layers.values()) else {}
        for path, layer in layers.items():
            if path in shapes:
                layer.implementation = kernels[shapes[path]].name  # type: ignore[attr-defined]
            elif isinstance(layer, Logits):
                layer.dtype = layer_rule(model, layer, *self._rules[:3]).compute
            elif layer.wraps_module:
                layer.module = decorated[path].module  # type: ignore[attr-defined]
        return cast(Model, model)

    def _stream_dtype(self) -> np.dtype:
        """The residual stream has one dtype: float32 if any of the blocks' layers writes to it in float32."""
        in_blocks = {path: layer for path, layer in layers_of(self.module) if split_name(path)[0] is not None}
        writers = tuple(f"{path}." for path, layer in in_blocks.items() if layer.writes_stream)
        asked = (name for name, rule in self.policy.items() if rule.reason.startswith(("keep-fp32", "fp32_scope")))
        is_wide = any(name.startswith(writers) and len(self.declared[name].shape) > 1 for name in asked)
        return FLOAT32 if is_wide else jnp.dtype(self._recipe.compute)
