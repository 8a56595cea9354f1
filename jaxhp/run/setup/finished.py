"""A run that has no step left to train gives its result only to a call that would have had that result."""

from jaxhp.base.config.flat import BINDINGS, RULES, Flat
from jaxhp.base.config.rules import Binding
from jaxhp.base.errors import InputError
from jaxhp.run.loop.evaluate import evaluated_on
from jaxhp.run.settings import resume
from jaxhp.run.setup.job import Job
from jaxhp.run.store.manifest import Manifest

# They say how long the run is, or what is recorded of it.
_LEAVE_THE_WEIGHTS = ("steps", "trackers", "tensorboard", "checkpoint.", "eval.", "data.cache")


def refuse_what_is_not_done(job: Job, manifest: Manifest) -> None:
    """`manifest` is of the step at which this call would end, or of a later one."""
    config, where = job.recipe.config, f"the run in --out is at step {manifest.step} already"
    if config.steps < manifest.step:
        raise InputError(f"steps is {config.steps}, but {where}. Choose a new --out, or end a phase with --stop-after.")
    if manifest.step > job.last_step:  # the call of an earlier phase, and later ones may have changed anything
        return
    if asked := _settings(manifest.settings, job.recipe.in_force()) or _code(job, manifest):
        raise InputError(f"{where}, so {asked} would change nothing. Choose a new --out, or train more steps.")
    validation = evaluated_on(job.corpus.validation, config.eval.batches, job.recipe.layout.batch)
    if job.corpus.validation and manifest.validation not in (None, validation):
        fix = "Train more steps" if job.own.data is not None else "Use `jaxhp eval`"
        raise InputError(f"{where}, so other validation data or eval.batches would not be evaluated. {fix}.")


def _settings(saved: Flat, in_force: Flat) -> str:
    acts_on_spikes = {saved.get("spikes.action"), in_force["spikes.action"]} & {"skip", "rollback"}

    def matters(key: str) -> bool:
        is_layout = RULES[key].get("planned") or RULES[key].get("may_differ_in_replay")
        if is_layout or BINDINGS[key] is Binding.BINDS_DATA or key.startswith(_LEAVE_THE_WEIGHTS):
            return False  # the data is compared by its content
        return bool(acts_on_spikes) or not key.startswith("spikes.")

    return ", ".join(f"{key} {change:.60}" for key, change in resume.changes(saved, in_force).items() if matters(key))


def _code(job: Job, manifest: Manifest) -> str:
    if manifest.code.get("libraries") != job.code.get("libraries"):
        return ""
    parts = [part for part in manifest.code | job.code if manifest.code.get(part) != job.code.get(part)]
    return " and ".join(f"another {part}" for part in parts)
