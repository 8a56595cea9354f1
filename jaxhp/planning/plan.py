"""What a recipe needs on a target, found without weights, data or devices."""

from typing import Any

from jax.sharding import AbstractMesh, AxisType

from jaxhp.config.chips import Chip
from jaxhp.config.layout import AXES
from jaxhp.config.recipe import Recipe
from jaxhp.model.kernels import Kernel, kernel_on
from jaxhp.parallel.schedule import PipelineSchedule
from jaxhp.planning.counts import count_step
from jaxhp.planning.timing import estimate_seconds
from jaxhp.training.memory import Share, estimate_memory
from jaxhp.training.program import Program


def abstract_program(recipe: Recipe, kernel: str = "blockwise") -> Program:
    mesh = AbstractMesh(tuple(recipe.layout.mesh.sizes.values()), AXES, (AxisType.Auto,) * len(AXES))
    return Program(recipe, mesh, kernel=Kernel(kernel))


def plan(recipe: Recipe, chip: Chip) -> dict[str, Any]:
    """Bytes and FLOPs are for one device and one step."""
    shape, layout = recipe.architecture, recipe.layout
    program = abstract_program(recipe)  # a fused kernel hides its products, so attention is counted in blockwise form
    share, counts = Share.of(program.partition), count_step(program)
    kernel = kernel_on(chip, shape, recipe.compute)
    memory = estimate_memory(shape, layout, share, recipe.compute, chip.platform, kernel.name)
    by_collective = {axis: counts.by_axis(axis) for axis in AXES}
    tokens, seconds = layout.batch * shape.context, estimate_seconds(counts, shape, layout, share, chip, recipe.compute)
    model_flops = shape.token_flops() * tokens // layout.mesh.devices
    return {
        "target": chip.name,
        "mesh": str(layout.mesh),
        "devices": layout.mesh.devices,
        "parameters": program.partition.parameters,
        "compute": recipe.compute,
        "attention": kernel.name,
        "why_not_fused": kernel.why or None,
        "batch": {"size": layout.batch, "micro": layout.micro, "accumulation": layout.accumulation},
        "memory_bytes": memory,
        "capacity_bytes": chip.memory,
        "fits": memory["total"] <= chip.usable_memory,
        "traffic_bytes": {axis: sum(kinds.values()) for axis, kinds in by_collective.items()},
        "collective_bytes": by_collective,
        "model_flops": model_flops,
        "executed_flops": counts.flops,
        "idle_share": PipelineSchedule(layout.mesh.pipe, layout.accumulation, layout.interleave).idle_share(),
        "steps": recipe.config.steps,
        "step_tokens": tokens,
        "estimated_step_seconds": seconds,
        "estimated_tokens_per_second": tokens / seconds,
        "estimated_utilisation": model_flops / seconds / chip.flops if chip.runs(recipe.compute) else None,
        "estimated_run_seconds": seconds * recipe.config.steps,
    }
