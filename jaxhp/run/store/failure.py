"""That a run has failed, and which of its checkpoints is the last good one."""

import shlex

from jaxhp.base.errors import RunError
from jaxhp.run.store.manifest import Failure, Manifest
from jaxhp.run.store.run_directory import RunDirectory


def failure_at(directory: RunDirectory, manifest: Manifest) -> Failure | None:
    """How the run had failed when it saved this checkpoint. Formats 1 and 2 tell only by their skipped steps."""
    if manifest.failure or not manifest.skips:
        return manifest.failure
    step, settings = manifest.step, manifest.settings
    lines = directory.read_metrics() if step == settings["steps"] else ()
    has_no_loss = any(line["step"] == step and line["loss"] is None for line in lines)
    if has_no_loss or manifest.skips >= settings["precision.loss_scale.max_skips"]:
        cause = f"{manifest.skips} steps in a row were skipped, up to step {step}."
        return Failure(cause=cause, before=step - manifest.skips)
    return None


def way_back(directory: RunDirectory, failure: Failure) -> str:
    """A sentence on the last good checkpoint."""
    good = [step for step in directory.steps() if step < failure["before"]]
    if not good:
        return "No checkpoint is from before the trouble, so start again with a new --out."
    return f"The last good checkpoint is {shlex.quote(directory.spelled_out(str(directory.checkpoint(good[-1]))))}"


def refuse_failed(directory: RunDirectory, manifest: Manifest) -> None:
    if failure := failure_at(directory, manifest):
        raise RunError(f"the run in {directory.path} has failed: {failure['cause']} {way_back(directory, failure)}")
