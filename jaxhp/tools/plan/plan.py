"""`jaxhp.plan`: what a run needs on a target, found without weights or the target's devices."""

import os
from collections.abc import Sequence

import optax
from jax.extend import core

from jaxhp.base.config.chips import Chip, Target, parse_target
from jaxhp.base.config.flat import Flat, given
from jaxhp.base.config.layout import AXES, parse_mesh
from jaxhp.base.config.settings import Config
from jaxhp.base.config.yaml_file import as_config
from jaxhp.base.errors import InputError
from jaxhp.base.runtime.host import settings_restored
from jaxhp.base.terminal import warn
from jaxhp.core.build import Build
from jaxhp.data.sampling.examples import Indexed
from jaxhp.engine.layout.sizes import second_bytes
from jaxhp.engine.per_example.loss import Loss
from jaxhp.engine.pipeline.schedule import PipelineSchedule
from jaxhp.engine.step.memory import state_memory, traced_memory
from jaxhp.engine.step.traced import trace_step
from jaxhp.layers.attention.kernels import Kernels, kernel_on, workspace_of
from jaxhp.models.custom import CustomGPT
from jaxhp.objectives.token_loss import TokenLoss
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.settings.recipes import merge_without_data
from jaxhp.run.setup.fitting import placed_model
from jaxhp.run.setup.hardware import recipe_for
from jaxhp.run.setup.model import Choose
from jaxhp.run.setup.own import BUILT_IN, OwnParts
from jaxhp.run.setup.program import Program, abstract_program
from jaxhp.run.store.checkpoints import Checkpointer
from jaxhp.tools.plan.counts import count_step
from jaxhp.tools.plan.figures import Compiled, Figures
from jaxhp.tools.plan.generation import generation_figures
from jaxhp.tools.plan.gpu import compile_for_gpu, tracing_for
from jaxhp.tools.plan.report import print_plan
from jaxhp.tools.plan.timing import estimate_seconds
from jaxhp.tools.plan.tpu import compile_for_tpu


@settings_restored()
def plan(
    config: Config | str | os.PathLike | None = None,
    *,
    model: Build | CustomGPT | None = None,
    loss: Loss | TokenLoss | None = None,
    data: Indexed | None = None,
    validation: Indexed | None = None,
    optimizer: optax.GradientTransformation | None = None,
    rewards: Sequence[object] = (),
    callbacks: Sequence[object] = (),
    target: str = "H100",
    compile: bool = False,
) -> Figures:
    """Prints the memory, traffic and FLOPs that `train` would need on each of a target's chips, as `jaxhp plan` does.

    It traces the step. It allocates no weights, needs none of the mesh's devices, and writes no file.

    Args:
      config, model, loss, data, validation, optimizer, rewards, callbacks: as for `train`. Only the shapes of the
        first example of `data` are used. The rewards and the callbacks are not called.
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
    own, chosen = OwnParts.given(model, loss, data, validation, optimizer, rewards), parse_target(target)
    recipe = recipe_on(chosen, given(as_config(config)), own)
    figures = estimate(recipe, chosen.chip, own)
    if compile:
        compiled, _ = compile_step(recipe, chosen, own)
        figures = {**figures, **compiled}
    print_plan(figures)
    return figures


def recipe_on(target: Target, settings: Flat, own: OwnParts = BUILT_IN) -> Recipe:
    """The recipe that `train` would use there."""
    merged, vocab = merge_without_data(own.implied(settings), own.names)
    mesh = parse_mesh(merged.config.mesh).filled(target.devices or 1)
    if target.devices and mesh.devices > target.devices:
        raise InputError(f"mesh {mesh} needs {mesh.devices} devices, but the target has {target.devices}.")
    return recipe_for(merged, own, mesh, target.chip, vocab)


def estimate(recipe: Recipe, chip: Chip, own: OwnParts = BUILT_IN) -> Figures:
    """All the figures that need no compiler."""
    if recipe.compute != "float32" and not chip.runs(recipe.compute):
        warn(f"{chip.name} has no fast {recipe.compute}, which the time ignores. Change --precision.compute.")
    # A fused kernel hides its products, so attention is counted in blockwise form.
    program, layout, costs = abstract_program(recipe, own), recipe.layout, recipe.costs
    step, kernels = trace_step(program), program.model.kernels(_chooser(recipe, chip))
    counts = count_step(step)
    by_collective = {axis: counts.by_axis(axis) for axis in AXES}

    tokens = layout.batch * layout.rows * recipe.context if recipe.model.text else None
    model_flops = seconds = token_rate = utilisation = None
    if tokens and costs:
        there = placed_model(recipe, program.model, kernels)
        kinds = costs.memory(there)
        memory = _with_state(program, kinds | {"weights": kinds["weights"] + second_bytes(program.second)[1]})
        if recipe.is_plain:
            model_flops = costs.token_flops(bool(recipe.config.lora.rank)) * tokens // layout.mesh.devices
            seconds = estimate_seconds(counts, costs, there, chip, recipe.compute)
            token_rate = tokens / seconds
            utilisation = model_flops / seconds / chip.flops if chip.runs(recipe.compute) else None
    else:
        memory = _with_state(program, _traced_memory(program, step, kernels, chip, own))
    follows_data = recipe.config.epochs or (recipe.config.init and "steps" not in recipe.config.model_fields_set)
    generation = generation_figures(program, chip)
    peak = max(memory["total"], generation.get("peak_bytes", 0) if generation else 0)
    steps = None if follows_data else recipe.config.steps
    return {
        "target": chip.name,
        "mesh": str(layout.mesh),
        "devices": layout.mesh.devices,
        "parameters": program.task.partition.parameters,
        "padding_blocks": int((program.task.partition.layers < 0).sum()),
        "trained_parameters": program.partition.parameters,
        "checkpoint_bytes": Checkpointer(program).size,
        "compute": recipe.compute,
        "attention": " and ".join(sorted({kernel.name for kernel in kernels.values()})) or None,
        "why_not_fused": next((kernel.why for kernel in kernels.values() if kernel.why), None),
        "batch": {"size": layout.batch, "micro": layout.micro, "accumulation": layout.accumulation},
        "memory_bytes": memory,
        "capacity_bytes": chip.memory,
        "peak_bytes": peak,
        "fits": peak <= chip.usable_memory,
        "generation": generation,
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
    compile_for = compile_for_gpu if target.chip.platform == "gpu" else compile_for_tpu
    return compile_for(recipe, target, own, _chooser(recipe, target.chip))


def _chooser(recipe: Recipe, chip: Chip) -> Choose:
    return lambda shape: kernel_on(chip, shape, recipe.layout, recipe.compute)


def _traced_memory(
    program: Program, step: core.ClosedJaxpr, kernels: Kernels, chip: Chip, own: OwnParts
) -> dict[str, int]:
    """`program` and its traced `step` have blockwise attention. A fused kernel keeps less for its backward pass."""
    if any(kernel.name != "blockwise" for kernel in kernels.values()):
        with tracing_for(chip, kernels):
            step = trace_step(abstract_program(program.recipe, own, kernels.__getitem__))
    workspace = workspace_of(kernels, program.layout)
    return traced_memory(program, step, program.recipe.compute) | ({"workspace": workspace} if workspace else {})


def _with_state(program: Program, estimated: dict[str, int]) -> dict[str, int]:
    state = state_memory(program)
    kinds = state | {kind: size for kind, size in estimated.items() if kind not in (*state, "total")}
    return kinds | {"total": sum(kinds.values())}
