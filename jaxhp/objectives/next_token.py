"""The GPT cut for the pipeline: what one device does with its shards, inside `shard_map`."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhp.base.errors import InputError
from jaxhp.base.runtime.flags import is_deterministic
from jaxhp.core.call import LayerCall, peak
from jaxhp.core.parameters import bind
from jaxhp.core.per_example.template import Template
from jaxhp.core.precision.policy import FLOAT32, Rule
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.context import all_positions, own_positions
from jaxhp.core.spmd.one_device import as_on_one_device
from jaxhp.core.spmd.tensor import Residual
from jaxhp.core.weights import Weights
from jaxhp.data.sampling.windows import real_tokens
from jaxhp.engine.pipeline.stack import Stack, rules_by_layer
from jaxhp.engine.pipeline.stages import Mean, Means, Microbatch, Statistics
from jaxhp.layers.dense import PRODUCT
from jaxhp.layers.lora import with_rows
from jaxhp.models.architecture import LayerAttention
from jaxhp.models.custom import Outputs
from jaxhp.models.gpt import GPT, Block

if TYPE_CHECKING:
    from jaxhp.run.setup.program import GPTTask

Kind = tuple[dict[str, Rule], LayerAttention, Template | None]  # a block's dtype rules, attention and user's MLP


def stream_dtype(policy: dict[str, Rule]) -> np.dtype:
    """The residual stream has one dtype: float32 if any block writes to it in float32."""
    writers = [rule.compute for name, rule in policy.items() if name.endswith((".out.kernel", ".down.kernel"))]
    return FLOAT32 if FLOAT32 in writers else writers[0]


class GPTStages:
    """Implements `Stages`. What passes between the blocks is the residual stream, `[example, position, width]`."""

    def __init__(self, task: "GPTTask", training: bool) -> None:
        arch, custom, layout = task.arch, task.custom, task.partition.layout
        self._task, self._training = task, training
        self._draws = training and bool(arch.dropout or arch.attention_dropout or custom.mlp)
        self._outside = with_rows(GPT(arch, blocks=False), task.lora)
        self._residual = Residual(layout.sequence)
        self.runs_user_code = bool(custom.attention or custom.mlp)

        mlps = [Template(block.mlp) if custom.mlp else None for block in task.gpt.blocks]
        attentions = map(arch.attention_of, range(arch.layers))
        self._kinds: list[Kind] = list(zip(rules_by_layer(task.policy), attentions, mlps, strict=True))
        products = jax.checkpoint_policies.save_only_these_names(PRODUCT)
        self._stack = Stack(task.partition, self._kinds, self._block, products, self.runs_user_code)

    def embed(self, shared: Weights, microbatch: Microbatch) -> Array:
        call = LayerCall(self._residual, self._seeds(microbatch), positions=microbatch.rows.positions)
        tokens = own_positions(microbatch.rows.ids[:, :-1])
        return bind(self._outside, shared).embed(tokens, call, stream_dtype(self._task.policy))

    def stage(
        self, slots: list[Weights], x: Array, microbatch: Microbatch, chunk: Array
    ) -> tuple[tuple[Array, Array], Statistics]:
        counts = jnp.abs(microbatch.rows.loss_weights).sum(-1)  # [example]
        extras = counts, microbatch.rows.positions, _real_inputs(microbatch) if self._task.arch.experts else None
        y, statistics = self._stack.run(slots, x, chunk, self._seeds(microbatch), extras)
        balance = statistics.sums.get("balance_loss", jnp.zeros(())).sum()
        return (y, balance * self._task.arch.balance_weight), statistics

    def head(self, shared: Weights, y: Array, microbatch: Microbatch, factor: Array) -> tuple[Array, Means]:
        gpt = bind(self._outside, shared)
        all_targets = microbatch.rows.ids[:, 1:]
        targets, loss_weights = own_positions(all_targets), own_positions(microbatch.rows.loss_weights)
        hidden, count = gpt.final_norm(y), jnp.abs(loss_weights).sum()  # a negative weight turns the gradient round
        logits_dtype, z_weight = (self._task.logits, self._task.arch.z_loss) if self._training else (FLOAT32, 0)
        scaled = loss_weights * factor
        table, count_of_targets = gpt.table, (loss_weights != 0).sum(dtype=FLOAT32)
        loss, z_loss, right = gpt.output.losses(hidden, table, targets, scaled, self._residual, logits_dtype, z_weight)
        means = {"loss": Mean(loss / factor, count)}
        if z_weight:
            means = {"loss": Mean((loss - z_loss) / factor, count), "z_loss": Mean(z_loss / factor, count)}
        means["token_accuracy"] = Mean(right, count_of_targets)
        if self._training:
            means["tokens"] = Mean(own_positions(_real_inputs(microbatch)).sum(dtype=FLOAT32), count)

        for name, term in self._task.custom.loss_terms.items():
            logits = gpt.output.whole(hidden, table, self._residual)
            outputs = Outputs(all_positions(self._residual.whole(hidden)), all_positions(logits), all_targets)
            values = as_on_one_device(jax.vmap(term), c.EVERY)(outputs)
            if jnp.shape(values) not in (all_targets.shape, all_targets.shape[:1]):
                raise InputError(
                    f"the loss term {name} returns the shape {jnp.shape(values)[1:]}, but must return one number or "
                    f"one for each of the {all_targets.shape[1]} positions."
                )
            values = jnp.broadcast_to(values.reshape(len(targets), -1), all_targets.shape).astype(FLOAT32)
            means[name] = Mean((own_positions(values) * jnp.abs(loss_weights)).sum(), count)
            loss += means[name].total * factor
        return loss, means

    def _seeds(self, microbatch: Microbatch) -> Array | None:
        return microbatch.seeds if self._draws else None

    def _block(
        self,
        kind: Kind,
        weights: Weights,
        x: Array,
        seeds: Array | None,
        extras: tuple[Array, Array | None, Array | None],
    ) -> tuple[Array, Statistics]:
        task, (rules, *_), (counts, positions, real) = self._task, kind, extras
        call = LayerCall(
            self._residual,
            seeds,
            task.kernel.name,
            is_deterministic(task.partition.layout.exact),
            record_peaks=task.record_peaks,
            training=self._training,
            positions=positions,
            real=real,
        )
        block: Block = task.gpt.blocks[self._kinds.index(kind)]
        y = bind(block, {name: weight.under(rules[name]) for name, weight in weights.items()})(x, call)
        # A metric is a mean over a device's positions, and alike on every tensor device. So each reports its share.
        sums = {name: (values * counts).sum() / c.size(("context", "tensor")) for name, values in call.metrics.items()}
        return y, Statistics(call.peaks | {"output": peak(y)}, sums)


def _real_inputs(microbatch: Microbatch) -> Array:
    return real_tokens(microbatch.rows.loss_weights, jnp)[:, :-1]
