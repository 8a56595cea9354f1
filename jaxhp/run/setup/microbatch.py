"""Chooses an accelerator's microbatch from the memory estimate."""

from collections.abc import Collection
from dataclasses import replace

from jaxhp.base.config.layout import Layout, accumulations
from jaxhp.core.precision.policy import dtype_policy
from jaxhp.engine.layout.partition import Partition
from jaxhp.layers.lora import declare, with_adapters
from jaxhp.models.gpt import GPT
from jaxhp.models.memory import DeviceSizes, estimate_memory
from jaxhp.run.settings.recipe import Recipe

MOST_TOKENS = 2**16  # by then a microbatch's pass over the weights and gradient sums is a small part of its work
ALLOWED = 0.85  # of the capacity, since the estimate may be too low


def fit_microbatch(recipe: Recipe, capacity: float, kernel: str, inherited: Collection[str] = ()) -> Recipe:
    """The recipe with the largest microbatch that fits in `capacity` bytes on each device, or else the smallest.

    One that the user gave stays. So does one that is `inherited` from a run, unless it needs more than the capacity.
    """
    layout, arch, batch = recipe.layout, recipe.architecture, recipe.config.batch
    model = with_adapters(GPT(arch), recipe.config.lora, arch.family)
    held = DeviceSizes.of(Partition(declare(recipe, model), layout))
    compute = "float32" if _keeps_a_block_in_float32(recipe, model) else recipe.compute

    def needs(option: Layout) -> int:
        return estimate_memory(arch, option, held, compute, recipe.platform, kernel)["total"]

    if batch.micro or batch.accumulation:
        from_run = "batch.micro" in inherited
        if not from_run or needs(layout) <= capacity:
            return recipe
    counts = accumulations(layout.local, arch.context, layout.mesh, layout.interleave, MOST_TOKENS)
    options = [replace(layout, micro=layout.local // count, accumulation=count) for count in counts]
    fitting = [option for option in options if needs(option) <= ALLOWED * capacity]
    return replace(recipe, layout=fitting[0] if fitting else options[-1])


def _keeps_a_block_in_float32(recipe: Recipe, model: GPT) -> bool:
    """Or any product in one. The estimate knows a single dtype, so it then errs on the safe side."""
    precision = recipe.config.precision
    policy = dtype_policy(model, precision.level, recipe.compute, precision.keep_fp32, precision.allow_half)
    return any(name.endswith(".kernel") and rule.reason.startswith("keep-fp32") for name, rule in policy.items())
