import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING

from jaxhp.base.config.flat import Flat
from jaxhp.base.terminal import answer, print_table, warn
from jaxhp.cli.output import add_json, print_json
from jaxhp.cli.settings import add_settings, read_arguments

if TYPE_CHECKING:
    from jaxhp.tools.audit.advice import Advice
    from jaxhp.tools.audit.measure import Audit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    given = read_arguments(arguments)
    from jaxhp.run.setup.job import set_up

    job = set_up(_one_sequence_at_a_time(given))
    if job.directory and not job.directory.steps():
        warn(f"{job.directory.path} holds no checkpoint, so this audits the weights that a run would start from.")
    from jaxhp.run.setup.program import gpt_program
    from jaxhp.run.setup.start import find_start
    from jaxhp.run.store.checkpoints import Checkpointer
    from jaxhp.tools.audit.advice import advise
    from jaxhp.tools.audit.measure import Auditor

    recipe = job.recipe
    program = gpt_program(recipe, job.mesh, record_peaks=True)
    start = find_start(job, program, Checkpointer(program))
    batch = start.corpus.batch(recipe.config.seed, start.samples + program.own_rows)
    auditor = Auditor(recipe, job.mesh, start.state, program.place_batch(batch))
    audit = auditor.measure(recipe, float(start.state.scale.scale))
    advice = advise(auditor, recipe, audit)
    if arguments.json:
        print_json({"step": start.step, **asdict(audit), **asdict(advice)})
    else:
        _print(start.step, audit, advice)


def _one_sequence_at_a_time(given: Flat) -> Flat:
    """The run's own microbatch may fill the device's memory, and the float32 reference needs twice as much.

    An exact run would refuse that change, and an audit has no use for its bits.
    """
    split = given | {"batch.micro": 1, "exact": False}
    if "batch.micro" in given and "batch.accumulation" in given:  # together they set the size of the batch
        split["batch.accumulation"] *= given["batch.micro"]
    else:
        split.pop("batch.accumulation", None)
    return split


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
    answer(
        f"{f'After step {step}' if step else 'With the initial weights'}, the loss is {audit.loss:.4f} in "
        f"{audit.compute} at loss scale {audit.loss_scale:g}, and {audit.float32_loss:.4f} in float32."
    )
    answer("\n".join(advice.findings) or "Nothing overflows, and no gradient loses much to underflow.")
    if advice.flags:
        answer(f"Train with: {advice.command_line}")
