"""What a run does about a spike: the warning, the limits, and going back to a checkpoint."""

import shlex
from dataclasses import replace

from jaxhp.base.config.settings import SpikeSettings
from jaxhp.base.errors import RunError
from jaxhp.base.runtime import cluster
from jaxhp.base.terminal import counted, warn
from jaxhp.run.loop.spikes import Leap, SpikeWatch
from jaxhp.run.setup.job import Job
from jaxhp.run.setup.program import Program
from jaxhp.run.setup.start import Start, find_start
from jaxhp.run.store.checkpoints import Checkpointer
from jaxhp.run.store.manifest import Rollback
from jaxhp.run.store.retention import ways_back
from jaxhp.run.store.run_directory import RunDirectory


def watch_from(start: Start, directory: RunDirectory, settings: SpikeSettings) -> SpikeWatch:
    """All processes call it. A checkpoint from before runs were watched is judged by its metrics."""
    if start.spikes or not start.step:
        return SpikeWatch(settings, start.spikes, start.step)
    lines = directory.read_metrics() if cluster.leads() else ()
    latest = [line for line in lines if start.step - settings.window < line["step"] <= start.step]
    return SpikeWatch.after_lines(settings, cluster.exchange(latest)[0], start.step)


def what_is_kept(directory: RunDirectory, first_suspect: int) -> str:
    """A sentence on the checkpoint from before the spike."""
    earlier = ways_back(directory.steps(), first_suspect)
    if not earlier:
        return "There is no checkpoint from before it."
    path = directory.spelled_out(str(directory.checkpoint(earlier[-1])))
    return f"The last checkpoint from before it is kept until the run recovers: {shlex.quote(path)}"


def past_the_limit(watch: SpikeWatch) -> str | None:
    """After a leap: what the run has done as often as it may."""
    settings, record = watch.settings, watch.record
    if settings.action == "skip" and record["skips"] >= settings.max_skips:
        return f"{record['skips']} steps in a row have been skipped for that (spikes.max_skips)"
    if settings.action == "rollback" and len(record["rollbacks"]) >= settings.max_rollbacks:
        return f"the run has gone back {counted(len(record['rollbacks']), 'time')} already (spikes.max_rollbacks)"
    return None


def giving_up(step: int, leap: Leap, limit: str) -> str:
    return (
        f"at step {step} {leap}, and {limit}. Start a new run from a good checkpoint, with --fork and a lower learning "
        f"rate, or raise that limit, or go on regardless with --spikes.action warn."
    )


def rolled_back(
    job: Job, directory: RunDirectory, program: Program, checkpointer: Checkpointer, rollbacks: list[Rollback]
) -> Start:
    """Restores the newest checkpoint from before the last of `rollbacks`. The later ones are to be moved aside."""
    *earlier, last = rollbacks
    steps = cluster.exchange(directory.steps())[0]
    candidates = ways_back(steps, last["step"])
    if not candidates:
        raise RunError(
            f"the run cannot go back from step {last['leap']}: it has no checkpoint up to step {last['step']}. "
            "Go on regardless with --spikes.action warn."
        )
    start = find_start(replace(job, directory=directory), program, checkpointer, candidates)
    last = Rollback(leap=last["leap"], step=max(last["step"], start.step + 1), sample=last["sample"])
    warn(f"going back to step {start.step}. From step {last['step']} the data goes on at sample {last['sample']:,}.")
    watch = watch_from(start, directory, job.recipe.config.spikes)
    watch.after_rollbacks([*earlier, last])
    abandoned = dict.fromkeys((step for step in steps if step > start.step), "abandoned")
    return replace(start, spikes=watch.record, set_aside=abandoned | start.set_aside)
