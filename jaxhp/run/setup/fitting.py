"""A device's memory at the peak of any model's step, and the largest microbatch that fits in it."""

import bisect
from collections.abc import Collection
from dataclasses import replace
from functools import cache

import jax.numpy as jnp

from jaxhp.base.config.layout import Layout, accumulations
from jaxhp.core.outline import DeviceSizes, Placed
from jaxhp.engine.layout.partition import Partition
from jaxhp.engine.layout.sizes import device_sizes, second_bytes, sum_bytes
from jaxhp.engine.step.memory import state_memory, traced_memory
from jaxhp.engine.step.traced import trace_step
from jaxhp.layers.attention.kernels import AttentionShape, Kernels, workspace_of
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.setup.model import BuiltModel
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.setup.program import abstract_program

MOST_TOKENS = 2**16  # by then a microbatch's pass over the weights and gradient sums is a small part of its work
ALLOWED = 0.85  # of the capacity, since the estimate may be too low


def placed_model(recipe: Recipe, model: BuiltModel, kernels: Kernels) -> Placed:
    """For the formulas of a model that has them."""
    return placed(recipe, recipe.layout, device_sizes(Partition(model.declared, recipe.layout)), kernels)


def placed(recipe: Recipe, layout: Layout, held: DeviceSizes, kernels: Kernels) -> Placed:
    names = {shape._replace(windows=()): kernel.name for shape, kernel in kernels.items()}

    def kernel_of(shape: AttentionShape) -> str:
        return names.get(shape._replace(windows=()), "blockwise")

    size, averages = jnp.dtype(recipe.compute).itemsize, bool(recipe.config.eval.average)
    return Placed(layout, held, size, sum_bytes(layout), recipe.platform, kernel_of, averages)


def fit_microbatch(
    recipe: Recipe, own: OwnParts, model: BuiltModel, kernels: Kernels, capacity: float, inherited: Collection[str] = ()
) -> Recipe:
    """The recipe with the largest microbatch that fits in `capacity` bytes on each device, or else the smallest.

    One that the user gave stays. So does one that is `inherited` from a run, unless it needs more than the capacity.
    """
    layout, batch = recipe.layout, recipe.config.batch
    # The formulas know a single dtype, so they err on the safe side if any product of a block is kept in float32.
    is_wide = any(
        name.endswith(".kernel") and rule.reason.startswith("keep-fp32") for name, rule in model.policy.items()
    )

    has_second = model.teacher or model.has_reference
    second = sum(second_bytes(model.task(kernels).second_partition)) if has_second else 0

    @cache
    def needs(option: Layout) -> int:
        tried = replace(recipe, layout=option)
        if recipe.costs:
            tried = replace(tried, compute="float32") if is_wide else tried
            return recipe.costs.memory(placed_model(tried, model, kernels))["total"] + second
        program = abstract_program(tried, own)
        kinds = state_memory(program) | traced_memory(program, trace_step(program), recipe.compute)
        return sum(kinds.values()) + workspace_of(kernels, option)

    if (batch.micro or batch.accumulation) and ("batch.micro" not in inherited or needs(layout) <= capacity):
        return recipe
    counts = accumulations(layout.local, layout.rows * recipe.context, layout.mesh, layout.interleave, MOST_TOKENS)
    options = [replace(layout, micro=layout.local // count, accumulation=count) for count in counts]

    def fits(option: Layout) -> bool:
        return needs(option) <= ALLOWED * capacity

    # Tracing a step takes seconds, and most often the largest fits.
    first = 0 if fits(options[0]) else bisect.bisect_left(options, True, 1, key=fits)
    return replace(recipe, layout=options[min(first, len(options) - 1)])
