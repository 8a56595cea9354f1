"""`jaxhp.audit`: what half precision loses on one batch, and the settings that mend it."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from jaxhp.base.config.flat import Flat, given
from jaxhp.base.config.settings import Config
from jaxhp.base.config.yaml_file import as_config
from jaxhp.base.runtime.host import settings_restored
from jaxhp.base.terminal import answer, print_table, warn
from jaxhp.run.setup.job import set_up
from jaxhp.run.setup.own import OwnParts

Findings = dict[str, Any]


@settings_restored()
def audit(
    config: Config | str | os.PathLike | None = None, *, callbacks: Sequence[object] = (), **parts: Any
) -> Findings:
    """Prints how one batch fares in the chosen precision against float32, as `jaxhp audit` does. It writes no file.

    Args:
      config, callbacks: as for `train`. If `out` holds a run, its newest checkpoint is audited. No callback is called.
      **parts: the `model`, `loss`, `data`, `validation`, `optimizer` and `rewards` of `train`.

    Returns:
      The dict that `jaxhp audit --json` prints.

    Raises:
      InputError: for whatever `train` would refuse.

    Example:
      >>> found = jaxhp.audit(jaxhp.Config(out="runs/mine"), model=build, loss=loss, data=examples)
      >>> print(found["flags"])
    """
    found = audit_settings(given(as_config(config)), OwnParts.given(**parts))
    print_audit(found)
    return found


def audit_settings(settings: Flat, own: OwnParts) -> Findings:
    job = set_up(_one_example_at_a_time(settings), own)
    if job.directory and not job.directory.steps():
        warn(f"{job.directory.path} holds no checkpoint, so this audits the weights that a run would start from.")
    # These load Flax, which a refusal of bad input should not wait for.
    from jaxhp.run.feeds.rollouts import feed_for
    from jaxhp.run.loop.evaluate import Snapshot
    from jaxhp.run.setup.program import Program
    from jaxhp.run.setup.start import find_start
    from jaxhp.run.store.checkpoints import Checkpointer
    from jaxhp.tools.audit.advice import advise
    from jaxhp.tools.audit.measure import Auditor

    recipe = job.recipe
    program = Program(recipe, job.mesh, own, audits=True)
    start = find_start(job, program, Checkpointer(program))
    feed = feed_for(replace(job, corpus=start.corpus), program)
    batch = feed.at(start.samples, Snapshot.of(start.state, start.step)).batch
    auditor = Auditor(recipe, job.mesh, own, start.state, program.place_batch(batch))
    measured = auditor.measure(recipe, float(start.state.scale.scale))
    return {"step": start.step, **asdict(measured), **asdict(advise(auditor, recipe, measured))}


def print_audit(found: Findings) -> None:
    def row(name: str, one: dict[str, Any]) -> list[str]:
        headroom = "none" if one["headroom"] is None else f"2^{one['headroom']}"
        return [name, one["dtype"], one["rule"], f"{one['underflow']:.1%}", headroom, f"{one['error']:.1e}"]

    header = ["parameter", "dtype", "rule", "underflow", "headroom", "error"]
    print_table(header, [row(*parameter) for parameter in found["parameters"].items()])
    if blocks := found["blocks"]:
        parts = [*dict.fromkeys(part for peaks in blocks.values() for part in peaks if part != "output"), "output"]
        rows = [[name, *(f"{peaks[p]:.3g}" if p in peaks else "-" for p in parts)] for name, peaks in blocks.items()]
        print_table(["largest activation", *parts], rows)
    when = f"After step {found['step']}" if found["step"] else "With the initial weights"
    answer(
        f"{when}, the loss is {found['loss']:.4f} in {found['compute']} at loss scale {found['loss_scale']:g}, and "
        f"{found['float32_loss']:.4f} in float32."
    )
    answer("\n".join(found["findings"]) or "Nothing overflows, and no gradient loses much to underflow.")
    if found["flags"]:
        answer(f"Train with: {shlex.join(found['flags'])}")


def _one_example_at_a_time(given: Flat) -> Flat:
    """The run's own microbatch may fill the device's memory, and the float32 reference needs twice as much.

    An exact run would refuse that change, and an audit has no use for its bits.
    """
    split = given | {"batch.micro": 1, "exact": False}
    if "batch.micro" in given and "batch.accumulation" in given:  # together they set the size of the batch
        split["batch.accumulation"] *= given["batch.micro"]
    else:
        split.pop("batch.accumulation", None)
    return split
