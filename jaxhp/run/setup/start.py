"""The state that a run's next step starts from: a checkpoint, a fork, a pretrained model or initial weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from jaxhp.base.errors import RunError
from jaxhp.base.files.remote import AnyPath
from jaxhp.base.runtime import cluster
from jaxhp.base.runtime.devices import device_name
from jaxhp.base.terminal import counted, say, warn
from jaxhp.core.weights import Arrays
from jaxhp.data.sampling.corpus import Corpus
from jaxhp.data.sampling.cursors import Cursor
from jaxhp.data.sampling.examples import FINGERPRINTED
from jaxhp.engine.layout.reshard import Read, read_stored
from jaxhp.engine.step.step import State
from jaxhp.run.load.starting import first_weights, load_weights
from jaxhp.run.load.weights import ModelWeights
from jaxhp.run.settings import resume
from jaxhp.run.setup.job import Job
from jaxhp.run.setup.program import Program
from jaxhp.run.store.checkpoints import Checkpointer
from jaxhp.run.store.manifest import DamagedError, Frozen, Manifest, SpikeRecord, unless_damaged
from jaxhp.run.store.run_directory import RunDirectory
from jaxhp.run.store.saved_weights import SavedWeights


@dataclass(frozen=True)
class Start:
    state: State
    corpus: Corpus  # with each source at its own position
    step: int = 0
    samples: int = 0
    skips: int = 0
    set_aside: dict[int, str] = field(default_factory=dict)  # the newer checkpoints, and why each is of no use
    frozen: Frozen | None = None  # the frozen weights that the run has saved
    spikes: SpikeRecord | None = None
    changed_after: int = 0  # as in the manifest
    padding: int | None = 0  # likewise
    reference: Frozen | None = None  # as `frozen`


def find_start(job: Job, program: Program, checkpointer: Checkpointer, steps: Sequence[int] | None = None) -> Start:
    """From the newest checkpoint that can be read, of `steps` or of all. Writes nothing."""
    if job.directory and (steps := job.directory.steps() if steps is None else steps):
        for step in reversed(steps):
            path = job.directory.checkpoint(step)
            try:
                start = _resume(path, agreed_manifest(job.directory, step), job, program, checkpointer)
                return replace(start, set_aside={newer: "damaged" for newer in steps if newer > step})
            except DamagedError as error:
                warn(f"{path} is damaged: {error}.")
        # They stay where they are: moved aside, they would let the next attempt start from nothing.
        raise RunError(f"no checkpoint in {job.directory.checkpoints} can be read. Restore one from a copy.")
    if job.source and job.source.manifest and job.recipe.config.fork:
        with unless_damaged(path := job.source.path):
            return _fork(path, job.source.manifest, job, program, checkpointer)
    params, frozen = load_weights(job.source, program) if job.source else ({}, {})
    return Start(program.first_state(params, frozen, _second(job, program)), job.corpus)


def reference_weights(job: Job, program: Program) -> Read:
    """Those of a new run. A fork that goes on with its parent's objective keeps its parent's."""
    parent = job.source.manifest if job.source and job.recipe.config.fork else None
    if (
        job.source
        and parent
        and parent.reference
        and parent.settings["objective"] == job.recipe.in_force()["objective"]
    ):
        return SavedWeights(job.source.path, parent, {}, "reference").read
    return first_weights(job.source, program)


def _second(job: Job, program: Program, saved: Read | None = None) -> Arrays:
    """The teacher's weights or the reference's, which a run that goes on has `saved`."""
    if job.teacher:
        dtypes = {name: one.dtype for name, one in program.second.declared.items()}
        read = ModelWeights(job.teacher, dtypes).read
        return read_stored(read, program.second, program.mesh, job.teacher.rounds_at_random)
    if not program.model.has_reference:
        return {}
    return read_stored(saved or reference_weights(job, program), program.second, program.mesh)


def agreed_manifest(directory: RunDirectory, step: int) -> Manifest:
    """Raises DamagedError only if it is so on two readings, and for every process."""
    manifest, damage = None, None
    for _ in range(2):
        try:
            manifest = manifest or directory.manifest(step)
        except DamagedError as error:
            damage = error
    readable = cluster.exchange(manifest is not None)
    if manifest and all(readable):
        return manifest
    if damage and not any(readable):
        raise damage
    raise RunError(f"process {readable.index(False)} cannot read checkpoints/{step}, though others can. Try again.")


def _restore(path: AnyPath, manifest: Manifest, job: Job, checkpointer: Checkpointer, second: Arrays) -> State:
    return checkpointer.restore(
        path, manifest, resume.same_loss_scale(manifest.settings, job.recipe.in_force()), second
    )


def _resume(path: AnyPath, manifest: Manifest, job: Job, program: Program, checkpointer: Checkpointer) -> Start:
    resume.refuse_another_run(manifest.settings, job.recipe.in_force())
    if manifest.tokenizer != (job.tokenizer.identity if job.tokenizer else None):
        raise resume.another_run("data.tokenizer is not the tokenizer of the run in --out", can_fork=False)
    if manifest.data != job.corpus.fingerprint and job.own.data is not None:
        raise resume.another_run(
            f"data is not what the run in --out was trained on: that had {manifest.windows:,} examples, and this has "
            f"{len(job.corpus.train):,}, of which {FINGERPRINTED} are compared"
        )
    if manifest.data != job.corpus.fingerprint:
        source = "data.train" if job.recipe.config.data.train else "the built-in corpus of this Python (data.train)"
        cause = ""
        if manifest.settings.get("data.validation") != job.recipe.config.data.validation:
            cause = " (its folders and globs leave out the files of data.validation, which has changed)"
        if manifest.settings.get("data.weights", []) != job.recipe.config.data.weights:
            raise resume.another_run("data.weights is not the mix that the run in --out was trained on")
        raise resume.another_run(f"{source} gives other tokens than the run in --out was trained on{cause}")
    if manifest.windows != len(job.corpus.train):
        raise resume.another_run(
            f"data.validation changes what is held out: the run in --out trains on {manifest.windows:,} windows, "
            f"and these settings on {len(job.corpus.train):,}"
        )
    if job.teacher and job.teacher.fingerprint() != manifest.teacher:
        raise resume.another_run(f"{job.teacher.name} has other weights than the teacher of the run in --out had")
    if program.model.has_reference != bool(manifest.reference):
        raise resume.another_run(f"the loss of the run in --out has {'a' if manifest.reference else 'no'} reference")
    corpus = job.corpus.continued(_cursors(manifest, job.corpus), manifest.samples)
    second = _second(job, program, SavedWeights(path, manifest, {}, "reference").read)
    state = _restore(path, manifest, job, checkpointer, second)
    start = Start(
        state,
        corpus,
        manifest.step,
        manifest.samples,
        manifest.skips,
        frozen=manifest.frozen,
        reference=manifest.reference,
    )
    changed_after = manifest.step if computes_otherwise(manifest, job) else manifest.changed_after
    return replace(start, spikes=manifest.spikes, changed_after=changed_after, padding=manifest.padding)


def computes_otherwise(manifest: Manifest, job: Job) -> bool:
    """Whether a replay could not tell the steps after the checkpoint from those before by their settings."""
    changed = resume.changes(manifest.settings, job.recipe.in_force())
    if job.recipe.layout.exact and other_build(manifest, job):
        return True
    return any(key == "exact" or key.startswith(("optimizer.", "precision.")) for key in changed)


def other_build(manifest: Manifest, job: Job) -> str | None:
    """What, besides the settings, would give an exact run other bits here than it had."""
    if not manifest.signature:
        return "an older release of jaxhp"
    return manifest.device if manifest.device != device_name(job.mesh.devices.flat[0]) else None


def _fork(path: AnyPath, parent: Manifest, job: Job, program: Program, checkpointer: Checkpointer) -> Start:
    """Steps and the schedule start at zero. The optimizer goes on, as does each source that the parent had."""
    state = _restore(
        path, replace(parent, step=0, inherited_updates=parent.updates), job, checkpointer, _second(job, program)
    )
    state = program.place(state._replace(optimizer=program.optimizer.forked(state.optimizer)))
    same_mix = (parent.data, parent.windows) == (job.corpus.fingerprint, len(job.corpus.train))
    cursors, samples = _cursors(parent, job.corpus), parent.samples if same_mix else 0
    if unseen := job.corpus.unseen(cursors):
        others = f", like {counted(len(unseen) - 1, 'other source')}" if unseen[1:] else ""
        say(
            f"The data in {unseen[0]} starts at its first sample{others}: the parent had other tokens, context or tail."
        )
    if parent.settings["seed"] != job.recipe.config.seed and len(unseen) < len(job.corpus.names):
        warn("the new seed shuffles the data anew, so samples that the parent saw may come again within the epoch.")
    return Start(state, job.corpus.continued(cursors, samples), samples=samples)


def _cursors(manifest: Manifest, corpus: Corpus) -> list[Cursor]:
    if manifest.cursors is not None:
        return manifest.cursors
    weights = manifest.settings.get("data.weights", [])
    return corpus.released_cursors(manifest.data, manifest.windows, weights, manifest.samples)
