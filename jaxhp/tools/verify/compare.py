"""Compares a few steps in a layout with the same steps on one device."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxhp.base.arithmetic import divisors
from jaxhp.base.config.layout import Layout
from jaxhp.base.config.settings import Config
from jaxhp.base.runtime.devices import make_mesh
from jaxhp.core.batches import Batch, Rows, Tokens
from jaxhp.core.weights import Arrays
from jaxhp.engine.step.step import State
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.setup.program import Program

STEPS = 3
LOSS_TOLERANCE, LEAF_TOLERANCE, GLOBAL_TOLERANCE = 1e-5, 1e-4, 1e-7
REPORT_TOLERANCE = 1e-2  # rounding can move a token across a threshold, which changes a share by a whole step
MUON_TOLERANCE = 1e-3  # its iteration magnifies rounding up to a hundred times
# What this machine is asked to do at most: bytes of all devices' weights together, and FLOPs a step.
BUDGETS = {"cpu": (1e9, 1e11), "gpu": (4e9, 1e14), "tpu": (4e9, 1e14)}


@dataclass(frozen=True)
class Difference:
    step: int
    kind: str  # initial weights, loss, report, gradient norm or update; or bits
    name: str
    error: float
    allowed: float

    @property
    def ratio(self) -> float:
        return math.inf if math.isnan(self.error) else self.error and self.error / (self.allowed or math.ulp(0))


def narrowed(recipe: Recipe) -> Recipe:
    """With the model as it asks to be verified on this machine."""
    config, model = recipe.config.model_copy(deep=True), recipe.model.narrowed(recipe.layout, *BUDGETS[recipe.platform])
    if model.sizes().get("layers") != recipe.model.sizes().get("layers"):  # these may name blocks that are gone
        config.freeze = [pattern for pattern in config.freeze if not re.match(r"blocks\.[\d[]", pattern)]
        if config.freeze != recipe.config.freeze and not config.lora.rank:  # no matrix may be left to quantise
            config.precision.frozen = "compute"
        config.optimizer.no_decay = config.precision.keep_fp32 = config.precision.allow_half = []
    teacher = recipe.teacher and (Config(), model)  # the real one may be too large, and have another vocabulary now
    return replace(recipe, config=config, model=model, teacher=teacher)


def in_float32(recipe: Recipe) -> Recipe:
    config = recipe.config.model_copy(deep=True)
    config.precision.keep_fp32 = config.precision.allow_half = []  # idle in float32
    return replace(recipe, config=config, compute="float32", scale_mode="off")


def one_device_for(layout: Layout, own: OwnParts) -> Layout:
    """A `Model` sees whole microbatches, so it gets other ones there. That shows if one example affects another."""
    alone = layout.on_one_device()
    if own.loss or alone.micro != layout.micro or layout.batch == 1:
        return alone
    micro = 1 if layout.micro > 1 else divisors(layout.batch)[1]
    return replace(alone, micro=micro, accumulation=layout.batch // micro)


def compare(recipe: Recipe, devices: list[jax.Device], own: OwnParts) -> Iterator[Difference]:
    """Both sides begin each step from one device's state, and update with its gradient: Adam would magnify rounding."""
    alone = replace(recipe, layout=one_device_for(recipe.layout, own))
    ours, one = (Program(each, make_mesh(each.layout.mesh, devices), own) for each in (recipe, alone))

    def logical(program: Program, stored: Arrays) -> dict[str, np.ndarray]:
        return program.partition.unstack(jax.device_get(stored))

    def moved(stored: Arrays) -> Any:
        """From one device's stored form to ours."""
        return ours.partition.stack(logical(one, stored))

    def moved_state(state: State) -> State:
        trees = one.optimizer.to_trees(state.optimizer)
        for name, part in one.optimizer.partitions.items():
            trees[name] = ours.optimizer.partitions[name].stack(part.unstack(trees[name]))
        frozen = ours.frozen.stack(one.frozen.unstack(state.frozen))
        optimizer = ours.optimizer.from_trees(trees, state.updates)
        average = state.average and moved(state.average)
        second = ours.second.stack(one.second.unstack(state.second))
        return state._replace(
            params=moved(state.params), frozen=frozen, optimizer=optimizer, average=average, second=second
        )

    tolerance = MUON_TOLERANCE if recipe.config.optimizer.kind == "muon" else LEAF_TOLERANCE  # of an update
    state = jax.device_get(one.first_state())
    yield from _leaves(0, "initial weights", logical(ours, ours.first_state().params), logical(one, state.params))
    for step, batch in enumerate(_batches(recipe, own), 1):
        ours_before = moved_state(state)
        found, (loss, _, statistics, *_) = ours.gradients(ours_before, batch)
        expected, measured = jax.device_get(one.gradients(state, batch))
        error, allowed = abs(float(loss - measured.loss)), LOSS_TOLERANCE * abs(float(measured.loss))
        yield Difference(step, "loss", "loss", error, allowed)
        for name, theirs in measured.statistics.sums.items():
            values = [np.where(one.count == 0, 0, one.value) for one in jax.device_get((statistics.sums[name], theirs))]
            yield Difference(step, "report", name, _norm(values[0] - values[1]), REPORT_TOLERANCE * _norm(values[1]))
        yield from _leaves(step, "gradient", logical(ours, found), logical(one, expected))

        before = logical(one, state.params)
        ours_after, our_report = ours.update(ours_before, moved(expected), measured)
        state, report = jax.device_get(one.update(state, expected, measured))
        norm = float(report.grad_norm)
        yield Difference(step, "gradient norm", "norm", abs(float(our_report.grad_norm) - norm), LOSS_TOLERANCE * norm)
        after = logical(one, state.params)
        for name, weights in logical(ours, ours_after.params).items():
            allowed = tolerance * _norm(after[name] - before[name]) + GLOBAL_TOLERANCE * _norm(after[name])
            yield Difference(step, "update", name, _norm(weights - after[name]), allowed)


def other_replicas(layout: Layout) -> Layout | None:
    """The layout to compare bits with: with no `data` and `fsdp` or, if this has none, with the fewest replicas."""
    count = layout.accumulation * layout.mesh.data * layout.mesh.fsdp
    group = layout.mesh.pipe if layout.interleave > 1 else 1
    sizes = (size for size in divisors(count) if size != count // layout.accumulation and count // size % group == 0)
    if (data := next(sizes, None)) is None:
        return None
    return replace(layout, mesh=replace(layout.mesh, data=data, fsdp=1), accumulation=count // data)


def compare_bits(recipe: Recipe, other: Layout, devices: list[jax.Device], own: OwnParts) -> Iterator[Difference]:
    """Each side trains on its own. An `error` is the number of values that differ."""

    def trained(layout: Layout) -> Iterator[dict[str, np.ndarray]]:
        program = Program(replace(recipe, layout=layout), make_mesh(layout.mesh, devices), own)
        state = program.first_state()
        for batch in _batches(recipe, own):
            state, report = program.step(state, batch)
            report = jax.device_get(report)
            found = {"loss": report.measured.loss, "gradient norm": report.grad_norm} | report.measured.metrics
            found |= program.partition.unstack(jax.device_get(state.params))
            yield found | {"optimizer's state": report.checksum}

    for step, (ours, theirs) in enumerate(zip(trained(recipe.layout), trained(other), strict=True), 1):
        for name, array in ours.items():
            yield Difference(step, "bits", name, int((array.view(np.uint32) != theirs[name].view(np.uint32)).sum()), 0)


def _batches(recipe: Recipe, own: OwnParts) -> Iterator[Batch]:
    """A language model gets random tokens, of which uneven numbers count. Any other gets the run's first batches."""
    size, seed, text = recipe.layout.batch, recipe.config.seed, recipe.model.text
    if text is None or own.example(recipe) is not None:
        corpus = own.corpus(recipe)
        yield from (corpus.batch(seed, step * size + np.arange(size)) for step in range(STEPS))
        return
    rng = np.random.default_rng(seed)
    for _ in range(STEPS):
        ids = rng.integers(text.vocab, size=(size, text.context + 1), dtype=np.int32)
        places, lengths = np.arange(text.context)[None], 1 + rng.integers(text.context, size=(size, 1))
        positions = (places % (1 + lengths // 2)).astype(np.int32) if text.separate_documents else None
        weights = (places < lengths).astype(np.float32)
        if recipe.draws:
            advantage = {"advantage": rng.standard_normal(size, np.float32)} if recipe.draws.are_rewarded else {}
            yield Rows({"ids": ids, "loss_weights": weights} | advantage, np.ones(size, bool))
        elif (rows := recipe.layout.rows) > 1:
            yield Tokens(*(np.stack([np.roll(array, row) for row in range(rows)], 1) for array in (ids, weights)))
        else:
            yield Tokens(ids, weights, positions)


def _leaves(
    step: int, kind: str, found: dict[str, np.ndarray], expected: dict[str, np.ndarray]
) -> Iterator[Difference]:
    whole = math.hypot(*map(_norm, expected.values()))
    for name, leaf in expected.items():
        yield Difference(
            step, kind, name, _norm(found[name] - leaf), LEAF_TOLERANCE * _norm(leaf) + GLOBAL_TOLERANCE * whole
        )


def _norm(array: np.ndarray) -> float:
    return math.sqrt(np.square(array, dtype=np.float64).sum())
