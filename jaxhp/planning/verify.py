"""Compares a few steps in a layout with the same steps on one device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import optax

from jaxhp.config.layout import Layout, MeshShape
from jaxhp.config.recipe import Recipe
from jaxhp.parallel.devices import make_mesh
from jaxhp.training.program import Program
from jaxhp.training.step import State

STEPS = 3
DROPOUT = 0.1  # where the model has none
LOSS_TOLERANCE, LEAF_TOLERANCE, GLOBAL_TOLERANCE = 1e-5, 1e-4, 1e-7
# What this machine is asked to do at most: bytes of all devices' weights together, and FLOPs a step.
BUDGETS = {"cpu": (1e9, 1e11), "gpu": (4e9, 1e14), "tpu": (4e9, 1e14)}


@dataclass(frozen=True)
class Difference:
    step: int
    kind: str  # initial weights, loss, gradient, gradient norm or update
    name: str
    error: float
    allowed: float

    @property
    def ratio(self) -> float:
        return math.inf if math.isnan(self.error) else self.error and self.error / (self.allowed or math.ulp(0))


def narrowed(recipe: Recipe) -> Recipe:
    """In float32 with dropout. If the model is too big, a small one that splits over the mesh as it does."""
    shape, mesh = recipe.architecture, recipe.layout.mesh
    shape = replace(shape, dropout=shape.dropout or DROPOUT, attention_dropout=shape.attention_dropout or DROPOUT)
    weights = 4 * (shape.layers * shape.layer_flops()[0] / 2 * max(shape.experts, 1) + shape.vocab * shape.width)
    memory, flops = BUDGETS[recipe.platform]
    if weights * (mesh.replicas + 4) > memory or shape.token_flops() * recipe.layout.batch * shape.context > flops:
        group, chunks = min(shape.heads // shape.kv_heads, 2), mesh.pipe * recipe.layout.interleave
        kv_heads = mesh.tensor * (2 if mesh.tensor == 1 else 1)
        width = math.lcm(4 * kv_heads * group, mesh.fsdp, 32)
        unroll = recipe.layout.unroll
        depth = 2 if shape.layers <= unroll * chunks else unroll + 1  # a scanned chunk stays scanned
        context = math.lcm(16, mesh.tensor)
        shape = replace(
            shape,
            layers=min(shape.layers, chunks * depth + shape.layers % chunks),
            width=width,
            heads=kv_heads * group,
            kv_heads=kv_heads,
            mlp_width=2 * width,
            context=context,
            max_context=context,
            vocab=min(shape.vocab, 257),
        )
    config = recipe.config.model_copy(deep=True)
    config.precision.keep_fp32 = config.precision.allow_half = []  # idle in float32, and may name blocks that are gone
    return replace(recipe, config=config, architecture=shape, compute="float32", scale_mode="off")


def compare(recipe: Recipe, devices: list[Any]) -> Iterator[Difference]:
    """Both sides begin each step from one device's state, and update with its gradient: Adam would magnify rounding."""
    layout, shape = recipe.layout, recipe.architecture
    alone = replace(recipe, layout=Layout(MeshShape(), layout.local, layout.mesh.replicas))
    ours, one = (Program(each, make_mesh(each.layout.mesh, devices)) for each in (recipe, alone))

    def logical(program: Program, stored: Any) -> dict[str, np.ndarray]:
        return program.partition.unstack(jax.device_get(stored))

    def moved(stored: Any) -> Any:
        return ours.partition.stack(logical(one, stored))

    state, rng = jax.device_get(one.first_state()), np.random.default_rng(recipe.config.seed)
    yield from _leaves(0, "initial weights", logical(ours, ours.first_state().params), logical(one, state.params))
    for step in range(1, STEPS + 1):
        tokens = rng.integers(shape.vocab, size=(layout.batch, shape.context + 1), dtype=np.int32)
        live = (np.arange(shape.context) <= rng.integers(shape.context, size=(layout.batch, 1))).astype(np.float32)
        moments: Any = optax.ScaleByAdamState(state.moments.count, moved(state.moments.mu), moved(state.moments.nu))
        ours_before: State = state._replace(params=moved(state.params), moments=moments)
        found, loss, _ = ours.gradients(ours_before, tokens, live)
        expected, *rest = jax.device_get(one.gradients(state, tokens, live))
        yield Difference(step, "loss", "loss", abs(float(loss - rest[0])), LOSS_TOLERANCE * float(rest[0]))
        yield from _leaves(step, "gradient", logical(ours, found), logical(one, expected))

        before = logical(one, state.params)
        ours_after, our_report = ours.update(ours_before, moved(expected), *rest)
        state, report = jax.device_get(one.update(state, expected, *rest))
        norm = float(report.grad_norm)
        yield Difference(step, "gradient norm", "norm", abs(float(our_report.grad_norm) - norm), LOSS_TOLERANCE * norm)
        after = logical(one, state.params)
        for name, weights in logical(ours, ours_after.params).items():
            allowed = LEAF_TOLERANCE * _norm(after[name] - before[name]) + GLOBAL_TOLERANCE * _norm(after[name])
            yield Difference(step, "update", name, _norm(weights - after[name]), allowed)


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
