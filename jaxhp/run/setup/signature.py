"""An exact run's check on itself.

Nothing obliges a compiler to make the same kernels for two layouts, and no test can try every model. So each time that
an exact run starts, it trains a few test steps and throws them away. Their bits are its signature, which checkpoints
record. The steps start from the seed's random weights and the first batch, so any later start can compute them again,
before its checkpoint takes up the devices' memory.
"""

from dataclasses import replace

import jax
import numpy as np

from jaxhp.base.errors import RunError
from jaxhp.base.runtime import cluster
from jaxhp.base.terminal import say, warn
from jaxhp.run.feeds.rollouts import feed_for
from jaxhp.run.loop.evaluate import Snapshot
from jaxhp.run.settings import resume
from jaxhp.run.setup.job import Job
from jaxhp.run.setup.program import Program
from jaxhp.run.setup.start import Start, agreed_manifest, computes_otherwise, find_start, other_build
from jaxhp.run.store.checkpoints import Checkpointer
from jaxhp.run.store.manifest import Manifest

STEPS = 2  # the first may have a rate of 0, and gives half of LoRA's factors no gradient


def signature(job: Job, program: Program) -> str:
    """Of the program that will train, so it compiles nothing more. `job` has its data at the start."""
    state = program.first_state()
    fed = feed_for(job, program).trial(Snapshot.of(state, 0))
    batch = program.place_batch(fed.batch)
    # A scale that multiplies by 1, as steps that overflow would show no gradient.
    state = program.place(state._replace(scale=replace(state.scale, scale=np.float32(state.scale.unit))))
    train_step, parts = cluster.compiled(program.step, state, batch), []
    for _ in range(STEPS):
        state, report = train_step(state, batch)
        report = jax.device_get(report)
        parts += [report.measured.loss.view(np.uint32), report.checksum]
        cluster.progressed()
    return "".join(f"{int(part):08x}" for part in parts) + fed.metrics.get("completions/checksum", "")


def checked_start(job: Job, program: Program, checkpointer: Checkpointer) -> tuple[Job, Start]:
    """As `find_start`. An exact run that has steps left gets its signature, and must pass the check."""
    if not job.recipe.config.exact:
        return job, find_start(job, program, checkpointer)
    if job.directory and all(cluster.exchange(max(job.directory.steps(), default=0) >= job.last_step)):
        start = find_start(job, program, checkpointer)
        if start.step >= job.last_step:
            return job, start
        del start  # the last checkpoint is damaged, and the devices may have no room for two states
    signed = replace(job, signature=signature(job, program))
    start = find_start(signed, program, checkpointer)
    if job.directory and start.step:
        start = _checked(start, agreed_manifest(job.directory, start.step), signed)
    return signed, start


def _checked(start: Start, manifest: Manifest, job: Job) -> Start:
    """Stops an exact run that would go on from `manifest` with other bits, because it has other replicas."""
    if not manifest.settings.get("exact"):
        return start
    changes = resume.changes(manifest.settings, job.recipe.in_force())
    layout = ", ".join(f"{key} {changes[key]}" for key in ("mesh", "parallel.zero") if key in changes)
    if build := other_build(manifest, job):
        warn(f"the run had {build}, so it may have other bits here, and cannot be checked. It is exact from here.")
        return start
    if computes_otherwise(manifest, job):
        if layout:
            warn("other settings change too, so the run's bits on this mesh cannot be checked. It is exact from here.")
        return start
    if manifest.signature == job.signature:
        if layout:
            say(f"{'exact':<8}{STEPS} test steps have the same bits as they had on {manifest.settings['mesh']}")
        return start
    causes = ("your code or optimizer, " if job.recipe.own else "") + "the processors or the libraries"
    if layout:
        raise RunError(
            f"the run is exact, but with {layout} its test steps have other bits than it recorded. Either {causes} "
            "have changed too, or the compiler treats this layout differently. Nothing was trained. Go on with "
            f"{_flags_of(manifest)} until the next checkpoint and then try again, or go on here to within rounding "
            "with --no-exact."
        )
    warn(f"the run's test steps have other bits than it recorded: {causes} have changed. It is exact from here.")
    return replace(start, changed_after=manifest.step)


def _flags_of(manifest: Manifest) -> str:
    zero = manifest.settings.get("parallel.zero")
    return f"--mesh {manifest.settings['mesh']}" + (f" --parallel.zero {zero}" if zero else "")
