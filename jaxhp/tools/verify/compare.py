"""Compares a few steps in a layout with the same steps on one device."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxhp.base.config.layout import Layout
from jaxhp.base.runtime.devices import make_mesh
from jaxhp.core.weights import Arrays
from jaxhp.data.sampling.source import Batch
from jaxhp.data.sampling.windows import Tokens
from jaxhp.engine.step.program import Program
from jaxhp.engine.step.step import State
from jaxhp.models.architecture import Architecture, divisors
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.setup.own import OwnParts

STEPS = 3
DROPOUT = 0.1  # where the model has none
LOSS_TOLERANCE, LEAF_TOLERANCE, GLOBAL_TOLERANCE = 1e-5, 1e-4, 1e-7
MUON_TOLERANCE = 1e-3  # its iteration magnifies rounding up to a hundred times
# What this machine is asked to do at most: bytes of all devices' weights together, and FLOPs a step.
BUDGETS = {"cpu": (1e9, 1e11), "gpu": (4e9, 1e14), "tpu": (4e9, 1e14)}


@dataclass(frozen=True)
class Difference:
    step: int
    kind: str  # initial weights, loss, gradient, gradient norm or update; or bits
    name: str
    error: float
    allowed: float

    @property
    def ratio(self) -> float:
        return math.inf if math.isnan(self.error) else self.error and self.error / (self.allowed or math.ulp(0))


def narrowed(recipe: Recipe) -> Recipe:
    """The built-in GPT gets dropout and, if it is too big, smaller sizes."""
    config = recipe.config.model_copy(deep=True)
    gpt = _narrowed_gpt(recipe) if recipe.gpt else None
    if gpt and gpt.layers < recipe.architecture.layers:  # these may name blocks that are gone
        config.freeze = [pattern for pattern in config.freeze if not re.match(r"blocks\.[\d[]", pattern)]
        config.optimizer.no_decay = config.precision.keep_fp32 = config.precision.allow_half = []
    return replace(recipe, config=config, gpt=gpt)


def in_float32(recipe: Recipe) -> Recipe:
    config = recipe.config.model_copy(deep=True)
    config.precision.keep_fp32 = config.precision.allow_half = []  # idle in float32
    return replace(recipe, config=config, compute="float32", scale_mode="off")


def _narrowed_gpt(recipe: Recipe) -> Architecture:
    """One that fits this machine, and splits over the mesh as the recipe's does."""
    arch, mesh = recipe.architecture, recipe.layout.mesh
    arch = replace(arch, dropout=arch.dropout or DROPOUT, attention_dropout=arch.attention_dropout or DROPOUT)
    weights = 4 * (arch.layers * arch.layer_flops()[0] / 2 * max(arch.experts, 1) + arch.vocab * arch.width)
    memory, flops = BUDGETS[recipe.platform]
    if (
        weights * (mesh.replicas * mesh.context + 4) > memory
        or arch.token_flops() * recipe.layout.batch * arch.context > flops
    ):
        group, chunks = min(arch.heads // arch.kv_heads, 2), mesh.pipe * recipe.layout.interleave
        kv_heads = mesh.tensor * (2 if mesh.tensor == 1 else 1)
        group = math.lcm(kv_heads * group, mesh.tensor * mesh.context) // kv_heads
        width = math.lcm(4 * kv_heads * group, mesh.fsdp, 32)
        unroll = recipe.layout.unroll
        depth = 2 if arch.layers <= unroll * chunks else unroll + 1  # a scanned chunk stays scanned
        context, head_width = math.lcm(16, mesh.tensor * mesh.context), width // (kv_heads * group)
        arch = replace(
            arch,
            layers=min(arch.layers, chunks * depth + arch.layers % chunks),
            width=width,
            heads=kv_heads * group,
            kv_heads=kv_heads,
            head_width=head_width,
            score_width=head_width if arch.score_width == arch.head_width else 2 * head_width,
            sliding_window=arch.sliding_window and min(arch.sliding_window, context // 2),
            mlp_width=2 * width,
            context=context,
            max_context=context,
            vocab=min(arch.vocab, 257),
        )
    return arch


def compare(recipe: Recipe, devices: list[jax.Device], own: OwnParts) -> Iterator[Difference]:
    """Both sides begin each step from one device's state, and update with its gradient: Adam would magnify rounding."""
    alone = replace(recipe, layout=recipe.layout.on_one_device())
    ours, one = (own.program(each, make_mesh(each.layout.mesh, devices)) for each in (recipe, alone))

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
        return state._replace(params=moved(state.params), frozen=frozen, optimizer=optimizer)

    tolerance = MUON_TOLERANCE if recipe.config.optimizer.kind == "muon" else LEAF_TOLERANCE  # of an update
    state = jax.device_get(one.first_state())
    yield from _leaves(0, "initial weights", logical(ours, ours.first_state().params), logical(one, state.params))
    for step, batch in enumerate(_batches(recipe, own), 1):
        ours_before = moved_state(state)
        found, (loss, *_) = ours.gradients(ours_before, batch)
        expected, measured = jax.device_get(one.gradients(state, batch))
        error, allowed = abs(float(loss - measured.loss)), LOSS_TOLERANCE * abs(float(measured.loss))
        yield Difference(step, "loss", "loss", error, allowed)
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
        program = own.program(replace(recipe, layout=layout), make_mesh(layout.mesh, devices))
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
    """A user's model gets the run's first batches. The GPT gets random tokens, of which uneven numbers count."""
    size, seed, arch = recipe.layout.batch, recipe.config.seed, recipe.gpt
    if arch is None:
        corpus = own.corpus(recipe)
        yield from (corpus.batch(seed, step * size + np.arange(size)) for step in range(STEPS))
        return
    rng = np.random.default_rng(seed)
    for _ in range(STEPS):
        ids = rng.integers(arch.vocab, size=(size, arch.context + 1), dtype=np.int32)
        places, lengths = np.arange(arch.context)[None], 1 + rng.integers(arch.context, size=(size, 1))
        positions = (places % (1 + lengths // 2)).astype(np.int32) if arch.separate_documents else None
        yield Tokens(ids, (places < lengths).astype(np.float32), positions)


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
