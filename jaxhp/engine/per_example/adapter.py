"""`loss(model, example)` as a `Cut` and an `Objective`."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxhp.base.config.layout import Layout
from jaxhp.base.errors import InputError
from jaxhp.base.terminal import warn
from jaxhp.core.batches import Batch, Example, Tokens, real_tokens
from jaxhp.core.call import Call, cast, peak
from jaxhp.core.metrics import Mean, Means, joined
from jaxhp.core.per_example.refusals import require_stateless
from jaxhp.core.per_example.template import Template
from jaxhp.core.protocols import Given, Model
from jaxhp.core.weights import Weights
from jaxhp.engine.per_example.cut import why_not_cut
from jaxhp.engine.per_example.loss import Loss, Stepped, called, means_of, require_fixed_count
from jaxhp.engine.per_example.stand_ins import (
    BlockInputs,
    blocks_of,
    given_to_blocks,
    return_from_blocks,
    with_stand_ins,
)


class ExampleCut:
    """Each part calls the user's code on one example at a time. The stream is a `BlockInputs`, in float32.

    If the model's `blocks` can be cut out, they are run as a stack on every layout. Otherwise all of it is `read_out`.

    Args:
      model, decorated: without the dtype policy, and with it.
    """

    runs_user_code = True
    products = staticmethod(jax.checkpoint_policies.dots_with_no_batch_dims_saveable)

    def __init__(self, model: nnx.Module, decorated: nnx.Module, loss: Loss, example: Example) -> None:
        _refuse_batched_models(model)
        stepped = Stepped(example, jax.ShapeDtypeStruct((), jnp.int32))
        require_stateless(model, partial(means_of, loss), stepped)
        require_fixed_count(model, loss, stepped)
        _warn_of_eval_mode(model)
        self._loss, self._why_not_cut = loss, why_not_cut(model, loss, stepped)
        self._outside = Template(decorated if self._why_not_cut else with_stand_ins(decorated))
        self.blocks = [] if self._why_not_cut else list(map(Template, blocks_of(decorated)))

    def embed(self, shared: Weights, inputs: Example, call: Call) -> BlockInputs | None:
        if not self.blocks:
            return None
        found = self._block_inputs(shared, inputs, call)
        return replace(found, x=cast(found.x, jnp.float32), others=[])

    def beside(self, shared: Weights, inputs: Example, x: BlockInputs, call: Call) -> list[Array]:
        return self._block_inputs(shared, inputs, call).others if x.has_others else []

    def block(self, block: Template, weights: Weights, x: BlockInputs, beside: list[Array], call: Call) -> BlockInputs:
        y = _each(block, lambda module, inputs: inputs.pass_to(module), weights, call, replace(x, others=beside))
        call.peaks["output"] = peak(y)
        return replace(x, x=cast(y, jnp.float32))

    def read_out(self, shared: Weights, inputs: Example, y: BlockInputs | None, call: Call) -> Means:
        """Each example's part in each mean."""

        def loss(model: nnx.Module, stepped: Stepped, y: BlockInputs | None) -> Means:
            if y is not None:
                return_from_blocks(model, y.x)
            return means_of(self._loss, model, stepped)

        return _each(self._outside, loss, shared, call, Stepped(inputs, call.step), y)

    def has_loops(self, layout: Layout, length: int, training: bool) -> bool:
        return layout.mesh.tensor > 1  # the model may call jaxhp's layers in a scan of its own

    def require_fit(self, layout: Layout) -> None:
        if layout.mesh.context > 1:
            raise InputError(
                "the mesh has a context axis, but `loss(model, example)` is given whole examples. Drop that axis, or "
                "write the model as a jaxhp.Model."
            )
        if self._why_not_cut and (layout.mesh.pipe > 1 or layout.recompute != "none"):
            needs = "the mesh's pipe axis" if layout.mesh.pipe > 1 else "parallel.recompute"
            raise InputError(
                f"{needs} needs a model that passes its activations through a list of blocks, but "
                f"{self._why_not_cut}. Change the model, or do without."
            )

    def _block_inputs(self, shared: Weights, examples: Example, call: Call) -> BlockInputs:
        def embed(model: nnx.Module, stepped: Stepped) -> BlockInputs:
            called(self._loss, model, stepped)
            return given_to_blocks(model)

        return _each(self._outside, embed, shared, call, Stepped(examples, call.step))


class SumOverExamples:
    """The `Objective` that adds up what `ExampleCut.read_out` found. A batch is `Rows` or `Tokens`."""

    length = 0

    def __init__(self, example: Batch) -> None:
        self.example = example

    def given(self, batch: Batch) -> Given:
        if isinstance(batch, Tokens):
            return Given(batch, (batch.loss_weights != 0).any(-1))
        return Given(batch.examples, batch.present)

    def __call__(self, output: Means, batch: Batch, call: Call, factor: Array) -> tuple[Array, Means]:
        means = {name: joined(metric, self.given(batch).counts) for name, metric in output.items()}
        if isinstance(batch, Tokens) and call.training:
            counted = real_tokens(batch.loss_weights, jnp)[:, :-1], batch.loss_weights != 0
            means["tokens"] = Mean(*(part.sum(dtype=jnp.float32) for part in counted))
        return means["loss"][0] * factor, means


def _each(part: Template, function: Any, weights: Weights, call: Call, *inputs: object) -> Any:
    assert call.seeds is not None
    return part.on_each_example(function, weights, call.seeds, call.training, *inputs)


def _refuse_batched_models(model: nnx.Module) -> None:
    for _, part in nnx.iter_graph(model):
        if isinstance(part, Model) and not part.deterministic:
            raise InputError(
                f"loss is given, but {type(part).__name__} is a jaxhp.Model. Called by a loss, it would have no "
                "dropout, no auxiliary losses and no mask between documents. Leave loss out and give the class "
                "`loss_terms`, or call the model's eval() to do without those."
            )


def _warn_of_eval_mode(model: nnx.Module) -> None:
    """An earlier run's `Result.model` is in that mode. A part of a model may be so on purpose."""
    layers: list[Any] = [layer for _, layer in nnx.iter_graph(model) if hasattr(layer, "deterministic")]
    rates = [layer.rate if isinstance(layer, nnx.Dropout) else getattr(layer, "dropout_rate", 0) for layer in layers]
    dropping = [layer for layer, rate in zip(layers, rates, strict=True) if rate]
    if dropping and all(layer.deterministic for layer in dropping):
        warn("the model is built in eval mode, so it trains with no dropout. To turn that on, call its `train()`.")
