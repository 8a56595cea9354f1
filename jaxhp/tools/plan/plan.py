"""`jaxhp.plan`: what a run needs on a target, found without weights or the target's devices."""

import os
from collections.abc import Sequence

import optax
from jax.extend import core
from jax.sharding import AbstractMesh

from jaxhp.base.config.chips import Chip, Target, parse_target
from jaxhp.base.config.flat import Flat, given
from jaxhp.base.config.layout import AXES, parse_mesh
from jaxhp.base.config.settings import Config
from jaxhp.base.config.yaml_file import as_config
from jaxhp.base.errors import InputError
from jaxhp.base.runtime.devices import AXIS_TYPES
from jaxhp.base.runtime.host import settings_restored
from jaxhp.base.terminal import warn
from jaxhp.core.build import Build
from jaxhp.data.sampling.examples import Indexed
from jaxhp.engine.per_example.loss import Loss
from jaxhp.engine.pipeline.schedule import PipelineSchedule
from jaxhp.engine.step.program import Program
from jaxhp.engine.step.traced import trace_step
from jaxhp.layers.attention.kernels import Kernel, cudnn_call, kernel_on
from jaxhp.models.custom import CustomGPT
from jaxhp.models.memory import DeviceSizes, estimate_memory
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.settings.recipes import merge_without_data
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.store.checkpoints import Checkpointer
from jaxhp.tools.plan.counts import count_step
from jaxhp.tools.plan.figures import Compiled, Figures
from jaxhp.tools.plan.gpu import compile_for_gpu, tracing_for
from jaxhp.tools.plan.memory import state_memory, traced_memory
from jaxhp.tools.plan.report import print_plan
from jaxhp.tools.plan.timing import estimate_seconds
from jaxhp.tools.plan.tpu import compile_for_tpu

BUILT_IN = OwnParts()


@settings_restored()
def plan(
    config: Config | str | os.PathLike | None = None,
    *,
    model: Build | CustomGPT | None = None,
    loss: Loss | None = None,
    data: Indexed | None = None,
    validation: Indexed | None = None,
    optimizer: optax.GradientTransformation | None = None,
    callbacks: Sequence[object] = (),
    target: str = "H100",
    compile: bool = False,
) -> Figures:
    """Prints the memory, traffic and FLOPs that `train` would need on each of a target's chips, as `jaxhp plan` does.

    It traces the step. It allocates no weights, needs none of the mesh's devices, and writes no file.

    Args:
      config, model, loss, data, validation, optimizer, callbacks: as for `train`. Only the shapes of the first
        example of `data` are used. The callbacks are not called.
      target: a chip, such as "A100", or a TPU topology, such as "v5e:2x4".
      compile: also run the target's real compiler, whose peak memory then decides `fits`. That needs the `cuda` or
        `tpu` extra, but no accelerator.

    Returns:
      The dict that `jaxhp plan --json` prints. A figure that cannot be known for your model, such as `model_flops`
      or `estimated_step_seconds`, is None.

    Raises:
      InputError: for a bad setting or target, and for a model that `train` would refuse on this layout.
      RunError: if the compiler fails.

    Example:
      >>> config = jaxhp.Config(mesh="fsdp=64", batch={"size": 4096, "micro": 16})
      >>> figures = jaxhp.plan(config, model=build, loss=loss, data=examples, target="A100")
      >>> assert figures["fits"]
    """
    if not isinstance(target, str):
        raise InputError(f"target is {target!r:.60}, but must be the name of a chip, such as 'H100'.")
    own, chosen = OwnParts(model, loss, data, validation, optimizer), parse_target(target)
    recipe = recipe_on(chosen, given(as_config(config)), own)
    figures = estimate(recipe, chosen.chip, own)
    if compile:
        compiled, _ = compile_step(recipe, chosen, own)
        figures = {**figures, **compiled}
    print_plan(figures)
    return figures


def recipe_on(target: Target, settings: Flat, own: OwnParts = BUILT_IN) -> Recipe:
    """The recipe that `train` would use there."""
    merged, vocab = merge_without_data(settings, own.names)
    mesh = parse_mesh(merged.config.mesh).filled(target.devices or 1)
    if target.devices and mesh.devices > target.devices:
        raise InputError(f"mesh {mesh} needs {mesh.devices} devices, but the target has {target.devices}.")
    return merged.recipe(mesh, target.chip, vocab)


def abstract_program(recipe: Recipe, kernel: str = "blockwise", own: OwnParts = BUILT_IN) -> Program:
    mesh = AbstractMesh(tuple(recipe.layout.mesh.sizes.values()), AXES, AXIS_TYPES)
    return own.program(recipe, mesh, Kernel(kernel))


def estimate(recipe: Recipe, chip: Chip, own: OwnParts = BUILT_IN) -> Figures:
    """All the figures that need no compiler."""
    if recipe.compute != "float32" and not chip.runs(recipe.compute):
        warn(f"{chip.name} has no fast {recipe.compute}, which the time ignores. Change --precision.compute.")
    # A fused kernel hides its products, so attention is counted in blockwise form.
    program, layout, kernel = abstract_program(recipe, own=own), recipe.layout, _kernel(recipe, chip)
    step = trace_step(program)
    counts, memory = count_step(step), _memory(program, step, chip, own)
    by_collective = {axis: counts.by_axis(axis) for axis in AXES}

    tokens = layout.batch * recipe.gpt.context if recipe.gpt else None
    model_flops = seconds = token_rate = utilisation = None
    if tokens and _formulas_apply(recipe):
        arch, held = recipe.architecture, DeviceSizes.of(program.task.partition)
        model_flops = recipe.token_flops * tokens // layout.mesh.devices
        seconds = estimate_seconds(counts, arch, layout, held, chip, recipe.compute)
        token_rate = tokens / seconds
        utilisation = model_flops / seconds / chip.flops if chip.runs(recipe.compute) else None
    follows_data = recipe.config.epochs or (recipe.config.init and "steps" not in recipe.config.model_fields_set)
    steps = None if follows_data else recipe.config.steps
    return {
        "target": chip.name,
        "mesh": str(layout.mesh),
        "devices": layout.mesh.devices,
        "parameters": program.task.partition.parameters,
        "trained_parameters": program.partition.parameters,
        "checkpoint_bytes": Checkpointer(program).size,
        "compute": recipe.compute,
        "attention": kernel.name if kernel else None,
        "why_not_fused": kernel.why if kernel and kernel.why else None,
        "batch": {"size": layout.batch, "micro": layout.micro, "accumulation": layout.accumulation},
        "memory_bytes": memory,
        "capacity_bytes": chip.memory,
        "fits": memory["total"] <= chip.usable_memory,
        "traffic_bytes": {axis: sum(kinds.values()) for axis, kinds in by_collective.items()},
        "collective_bytes": by_collective,
        "model_flops": model_flops,
        "executed_flops": counts.flops,
        "idle_share": PipelineSchedule(layout.mesh.pipe, layout.accumulation, layout.interleave).idle_share(),
        "steps": steps,
        "step_tokens": tokens,
        "estimated_step_seconds": seconds,
        "estimated_tokens_per_second": token_rate,
        "estimated_utilisation": utilisation,
        "estimated_run_seconds": seconds * steps if seconds and steps else None,
    }


def compile_step(recipe: Recipe, target: Target, own: OwnParts = BUILT_IN) -> tuple[Compiled, str | None]:
    """Runs the target's compiler. Returns one device's figures, and the optimised program if there is one."""
    kernel = _kernel(recipe, target.chip) or Kernel("blockwise")  # which a user's own attention never calls
    if target.chip.platform == "gpu":
        return compile_for_gpu(recipe, target.chip, own, kernel)
    return compile_for_tpu(recipe, target, own, kernel)


def _formulas_apply(recipe: Recipe) -> bool:
    """Whether the forward and backward passes are the built-in GPT's, with no code of the user's in them."""
    return recipe.own <= {"data", "optimizer"}


def _kernel(recipe: Recipe, chip: Chip) -> Kernel | None:
    """That of the GPT's attention, if the model uses it."""
    if recipe.gpt is None or "attention" in recipe.own:
        return None
    return kernel_on(chip, recipe.gpt, recipe.layout, recipe.compute)


def _memory(program: Program, step: core.ClosedJaxpr, chip: Chip, own: OwnParts) -> dict[str, int]:
    """`program` and its traced `step` have blockwise attention."""
    recipe, kernel = program.recipe, _kernel(program.recipe, chip)
    if kernel and _formulas_apply(recipe):
        arch, held = recipe.architecture, DeviceSizes.of(program.task.partition)
        kinds = estimate_memory(arch, recipe.layout, held, recipe.compute, chip.platform, kernel.name)
        del kinds["total"]
    else:
        if kernel and kernel.name != "blockwise":  # a fused kernel keeps less for its backward pass
            with tracing_for(chip, kernel):
                step = trace_step(abstract_program(recipe, kernel.name, own))
        kinds = traced_memory(program, step)
        if kernel and kernel.name == "cudnn":
            kinds["workspace"] = cudnn_call(recipe.architecture, recipe.layout).workspace
    state = state_memory(program)
    kinds = state | {kind: size for kind, size in kinds.items() if kind not in state}
    return kinds | {"total": sum(kinds.values())}
