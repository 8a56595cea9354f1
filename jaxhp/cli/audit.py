import argparse
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING

from jaxhp.cli.output import add_json, print_json, print_table
from jaxhp.cli.settings import add_settings, read_arguments
from jaxhp.terminal import say, warn

if TYPE_CHECKING:
    from jaxhp.training.advice import Advice
    from jaxhp.training.audit import Audit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    given = read_arguments(arguments)
    from jaxhp.training.setup import set_up

    job = set_up(given)
    if job.directory and not job.directory.steps():
        warn(f"{job.directory.path} holds no checkpoint, so this audits the weights that a run would start from.")
    from jaxhp.training.advice import advise
    from jaxhp.training.audit import Auditor
    from jaxhp.training.checkpoints import Checkpointer
    from jaxhp.training.program import Program
    from jaxhp.training.start import find_start

    # The run's own microbatch may fill the device's memory, and the float32 reference needs twice as much.
    recipe = replace(job.recipe, layout=replace(job.recipe.layout, micro=1, accumulation=job.recipe.layout.local))
    program = Program(recipe, job.mesh, watching=True)
    start = find_start(job, program, Checkpointer(program))
    auditor = Auditor(recipe, job.mesh, start.state, program.place_batch(partial(job.read_rows, start.samples)))
    audit = auditor.measure(recipe, float(start.state.scale.scale))
    advice = advise(auditor, recipe, audit)
    if arguments.json:
        print_json({"step": start.step, **asdict(audit), **asdict(advice)})
    else:
        _print(start.step, audit, advice)


def _print(step: int, audit: "Audit", advice: "Advice") -> None:
    print_table(
        ["parameter", "dtype", "rule", "underflow", "headroom", "error"],
        [
            [
                name,
                p.dtype,
                p.rule,
                f"{p.underflow:.1%}",
                "none" if p.headroom is None else f"2^{p.headroom}",
                f"{p.error:.1e}",
            ]
            for name, p in audit.parameters.items()
        ],
    )
    print_table(
        ["largest activation", "attn", "mlp", "output"],
        [[block, *(f"{peak:.3g}" for peak in peaks.values())] for block, peaks in audit.blocks.items()],
    )
    say(
        f"{f'After step {step}' if step else 'With the initial weights'}, the loss is {audit.loss:.4f} in "
        f"{audit.compute} at loss scale {audit.loss_scale:g}, and {audit.float32_loss:.4f} in float32."
    )
    say("\n".join(advice.findings) or "Nothing overflows, and no gradient loses much to underflow.")
    if advice.flags:
        say(f"Train with: {advice.command_line}")
