"""Chooses an accelerator's microbatch from the memory estimate."""

from collections.abc import Collection
from dataclasses import replace

from jaxhp.config.chips import USABLE
from jaxhp.config.layout import Layout, accumulations
from jaxhp.config.recipe import Recipe
from jaxhp.model.gpt import GPT
from jaxhp.model.layers import declarations
from jaxhp.parallel.partition import Partition
from jaxhp.training.memory import Share, estimate_memory

MOST_TOKENS = 2**16  # by then a microbatch's pass over the weights and gradient sums is a small part of its work
ALLOWED = 0.85  # of the capacity, since the estimate may be too low


def fit_microbatch(recipe: Recipe, capacity: float, inherited: Collection[str] = ()) -> Recipe:
    """The recipe with the largest microbatch that fits in `capacity` bytes on each device, or else the smallest.

    One that the user gave stays. So does one that is `inherited` from a run, unless the whole chip could not hold it.
    """
    layout, shape, batch = recipe.layout, recipe.architecture, recipe.config.batch
    share = Share.of(Partition(declarations(GPT(shape)), layout))
    # The estimate knows one dtype, so with float32 rules it errs on the safe side.
    compute = "float32" if recipe.config.precision.keep_fp32 else recipe.compute

    def needs(option: Layout, compute: str) -> int:
        return estimate_memory(shape, option, share, compute, recipe.platform)["total"]

    if batch.micro or batch.accumulation:
        from_run = "batch.micro" in inherited
        if not from_run or needs(layout, recipe.compute) <= capacity / USABLE:
            return recipe
    counts = accumulations(layout.local, shape.context, layout.mesh, layout.interleave, MOST_TOKENS)
    options = [replace(layout, micro=layout.local // count, accumulation=count) for count in counts]
    fitting = [option for option in options if needs(option, compute) <= ALLOWED * capacity]
    return replace(recipe, layout=fitting[0] if fitting else options[-1])
