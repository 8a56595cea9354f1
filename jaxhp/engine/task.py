"""A model and its objective, for one layout and precision."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxhp.base.config.layout import Layout
from jaxhp.base.errors import InputError
from jaxhp.base.runtime.flags import is_deterministic
from jaxhp.core.call import Call
from jaxhp.core.metrics import Max, Mean, Means, Metric, joined
from jaxhp.core.parameters import Declared, by_block
from jaxhp.core.per_example.template import Template
from jaxhp.core.precision.policy import Rule
from jaxhp.core.protocols import Given, Objective, Stream
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd import noise
from jaxhp.core.spmd.opaque import barrier
from jaxhp.core.spmd.ordering import after
from jaxhp.core.spmd.tensor import Residual
from jaxhp.core.weights import Arrays, Weights
from jaxhp.engine.cut import Cut
from jaxhp.engine.layout.initialize import draw, draw_one
from jaxhp.engine.layout.partition import Partition
from jaxhp.engine.layout.slots import numbered
from jaxhp.engine.pipeline.stack import Extras, Stack
from jaxhp.engine.pipeline.stages import Microbatch, Statistics

READ_OUT_SITE = 2**16  # `embed` counts its sites and streams from 0, with the same seeds

Kind = tuple[dict[str, Rule], Template]  # all that decides what a block computes from its weights


class Task:
    """Raises InputError if the layout would change the run.

    Args:
      declared, policy: each parameter, and its dtype rule, by name.
      own_values: from the seed to the initial values of those that are not `drawn`. It is traced under a sharded `jit`.
      any_policy: place the blocks so that the stored form suits any dtype rules, as an audit needs.

    Attributes:
      partition: the declared parameters, whether each trains, and where it lives.
      second: a frozen model that runs forward beside it, for the objective. Set it to a teacher's task or, for a
        reference, to this one: the weights from before step 1 then stand in for those that train.
    """

    second: "Task | None" = None

    def __init__(
        self,
        cut: Cut,
        objective: Objective,
        declared: Mapping[str, Declared],
        policy: dict[str, Rule],
        own_values: Callable[[Array], Arrays],
        layout: Layout,
        platform: str,
        any_policy: bool = False,
    ) -> None:
        self.cut, self.objective, self.policy, self._own_values = cut, objective, policy, own_values
        count = len(cut.blocks)
        _require_fit(layout, count, objective.length, cut)
        self.kinds: list[Kind] = list(zip(by_block(policy, count), cut.blocks, strict=True))
        # On CPU a branch's collectives could overlap those of the next slot (`spmd.ordering`).
        lone_branches = platform == "cpu" and layout.mesh.pipe > 1
        kinds = tuple(range(count)) if any_policy else numbered(self.kinds)
        self.partition = Partition(declared, layout, kinds, lone_branches)
        split = {axis for leaf in self.partition.stored.values() for axes in leaf.splits for axis in axes}
        for axis, layers in {"tensor": "none of jaxhp.layers", "expert": "no jaxhp.layers.Experts"}.items():
            if layout.mesh.sizes[axis] > 1 and axis not in split:
                raise InputError(
                    f"the mesh's {axis} axis is {layout.mesh.sizes[axis]}, but the model has {layers}, which alone "
                    "split over it. Build it from those, or give the devices to data or fsdp."
                )

    def held(self, names: Collection[str]) -> Partition:
        """These parameters, frozen: in the dtypes that they compute in, or quantised."""
        partition = copy.copy(self.partition)
        partition.declared = {
            name: replace(partition.declared[name], dtype=self.policy[name].compute) for name in partition.declared
        }
        return partition.only(names)

    @property
    def second_partition(self) -> Partition:
        """Of the weights that only the second model has."""
        if self.second is self:
            return self.held(self.partition.trained.declared)
        return self.second.held(self.second.partition.declared) if self.second else self.partition.only(())

    def initial_params(self, seed: Array) -> Arrays:
        """The parameters before step 1, float32 or quantised, in stored form. Call it under a sharded `jit`."""
        stored, stages = self.partition.stored, self.partition.layout.mesh.pipe
        own = {} if all(leaf.declared.drawn for leaf in stored.values()) else self._own_values(seed)
        params = {}
        for key, leaf in stored.items():
            params[key] = draw(leaf, seed, stages) if leaf.declared.drawn else leaf.stack(own, jnp)
            if leaf.packing:  # or XLA may draw all the matrices before it packs any
                params[key], seed = barrier((params[key], after(params[key], seed)))
        return params

    def initial_values(self, seed: Array, names: Collection[str]) -> Arrays:
        """The same for some, by name and in float32. It compiles a draw for each."""
        declared = {name: self.partition.declared[name] for name in names}
        own = {} if all(one.drawn for one in declared.values()) else self._own_values(seed)
        return {name: draw_one(one, name, seed) if one.drawn else own[name] for name, one in declared.items()}

    def has_inner_loops(self, training: bool) -> bool:
        """Whether its stages hold a loop or a branch with collectives inside (see `spmd.ordering`)."""
        return self.cut.has_loops(self.partition.layout, self.objective.length, training)


class Stages:
    """A task as the pipeline runs it, inside `shard_map`. It makes each part's `Call`, and gathers what blocks report.

    Args:
      shared: the weights outside the blocks, for anything that needs no gradient.
      training: False for validation.
    """

    def __init__(self, task: Task, shared: Weights, training: bool) -> None:
        self._task, self._cut, self._objective, self._shared = task, task.cut, task.objective, shared
        self.runs_user_code, layout = task.cut.runs_user_code, task.partition.layout
        residual, deterministic = Residual(layout.sequence), is_deterministic(layout.exact)
        self._new_call = partial(Call, training=training, residual=residual, deterministic=deterministic)
        self._stack = Stack(task.partition, task.kinds, self._block, task.cut.products, self.runs_user_code)

    def embed(self, shared: Weights, microbatch: Microbatch) -> Stream:
        return self._cut.embed(shared, self._objective.given(microbatch.rows).inputs, self._call(microbatch))

    def stage(
        self, slots: list[Weights], x: Stream, microbatch: Microbatch, chunk: Array
    ) -> tuple[tuple[Stream, Array], Statistics]:
        """Runs one of this stage's chunks of blocks. Returns `(y, a summed loss of its own), statistics`."""
        if not self._cut.blocks:
            return (x, jnp.zeros(())), Statistics({}, {})
        given = self._objective.given(microbatch.rows)
        call = self._call(microbatch)
        extras = given._replace(inputs=None), call.step, self._cut.beside(self._shared, given.inputs, x, call)
        y, statistics = self._stack.run(slots, x, chunk, call.seeds, extras)  # type: ignore[arg-type]
        own_loss = statistics.sums.pop("loss", Mean(jnp.zeros(()), jnp.zeros(())))
        return (y, own_loss[0].sum()), statistics

    def read_out(self, shared: Weights, y: Stream, microbatch: Microbatch) -> Any:
        call = replace(self._call(microbatch), site=READ_OUT_SITE, streams=READ_OUT_SITE)
        return self._cut.read_out(shared, self._objective.given(microbatch.rows).inputs, y, call)

    def loss(self, output: Any, microbatch: Microbatch, factor: Array) -> tuple[Array, Means]:
        return self._objective(output, microbatch.rows, self._call(microbatch), factor)

    def _call(self, microbatch: Microbatch) -> Call:
        given, (_, seeds, steps) = self._objective.given(microbatch.rows), microbatch
        if (rows := len(given.counts) // len(seeds)) > 1:
            seeds, steps = noise.fold(seeds[:, None], jnp.arange(rows)[None]).ravel(), jnp.repeat(steps, rows)
        return self._call_on(given, steps, seeds)

    def _call_on(self, given: Given, steps: Array, seeds: Array) -> Call:
        length = 0 if given.real is None else given.real.shape[1]
        return self._new_call(length, step=steps, seeds=seeds, documents=given.documents, real=given.real)

    def _block(
        self, kind: Kind, weights: Weights, x: Stream, layer: Array, seeds: Array, extras: Extras
    ) -> tuple[Stream, Statistics]:
        (rules, block), (given, steps, beside) = kind, extras
        call = replace(self._call_on(given, steps, seeds), site=1, layer=layer, reports={})
        y = self._cut.block(
            block, {name: weight.under(rules[name]) for name, weight in weights.items()}, x, beside, call
        )
        return y, Statistics(call.peaks, _reported(call, given.counts))


def _reported(call: Call, counts: Array) -> Means:
    """A block's metrics on this device, and as "loss" what it adds to that. `counts` weighs the examples."""
    assert call.reports is not None
    found: Means = {}
    own_loss = []
    for name, reports in call.reports.items():
        each = [_by_example(name, reported, counts) for reported, _ in reports]
        together = jax.tree.map(lambda *parts: jax.lax.stop_gradient(jnp.concatenate(parts)), *each)
        found[name] = joined(together, jnp.tile(counts != 0, len(each)))
        weights = [weight for _, weight in reports]
        own_loss += [(one[0] * w).sum() for one, w in zip(each, weights, strict=True) if isinstance(w, Array) or w]
    return found | ({"loss": Mean(reduce(jnp.add, own_loss), jnp.zeros(()))} if own_loss else {})


def _by_example(name: str, reported: Array | Metric, counts: Array) -> Metric:
    """This device's share. It has the same positions as its `tensor` neighbours, or a part of them."""
    parts, axes = reported if isinstance(reported, Mean | Max) else (reported, 1), ("context", "tensor")
    if jnp.shape(parts[0]) != counts.shape:
        raise InputError(
            f"call.report({name!r}) is given the shape {jnp.shape(parts[0])}, but takes one value for each example."
        )
    value, count = (c.vary(jnp.broadcast_to(jnp.asarray(part, jnp.float32), counts.shape), axes) for part in parts)
    if isinstance(reported, Max):
        return Max(value, count / c.size(axes))
    share = 1 if isinstance(reported, Mean) else counts / c.size(axes)
    return Mean(value * share, count * share)


def _require_fit(layout: Layout, blocks: int, length: int, cut: Cut) -> None:
    cut.require_fit(layout)
    mesh = layout.mesh
    if mesh.pipe > 1 and blocks < mesh.pipe * layout.interleave:
        raise InputError(
            f"the model has {blocks} blocks, so the mesh's pipe axis times parallel.interleave must be "
            f"{blocks} or less."
        )
    if length % (parts := mesh.context * (mesh.tensor if layout.sequence else 1)):
        raise InputError(
            f"model.context is {length}, but must be a multiple of the {parts} devices that share a window."
        )
