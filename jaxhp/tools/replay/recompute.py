"""Computes the steps between two of a run's checkpoints again, with the settings and decisions that it had."""

import math
import time
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import partial

import jax

from jaxhp.base.config.flat import Flat, build
from jaxhp.base.config.layout import MeshShape, parse_mesh
from jaxhp.base.config.rules import ANY_MODEL
from jaxhp.base.errors import InputError, RunError
from jaxhp.base.runtime import cluster
from jaxhp.base.runtime.devices import find_devices
from jaxhp.base.terminal import progress
from jaxhp.run.feeds.rollouts import feed_for
from jaxhp.run.load.model_source import ModelSource, find_model
from jaxhp.run.loop.evaluate import Snapshot
from jaxhp.run.loop.metrics import Pace, metrics_line
from jaxhp.run.settings.elastic import largest_mesh
from jaxhp.run.settings.exact import other_bits
from jaxhp.run.setup.job import Job, set_up
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.setup.program import Program
from jaxhp.run.setup.signature import signature
from jaxhp.run.setup.start import Start, find_start, other_build
from jaxhp.run.setup.tuning import prepared
from jaxhp.run.store.checkpoints import Checkpointer
from jaxhp.run.store.manifest import Manifest, unless_damaged
from jaxhp.run.store.metrics_file import Line
from jaxhp.run.store.run_directory import RunDirectory


@dataclass(frozen=True)
class Stretch:
    """The steps after a checkpoint, up to the next at most."""

    job: Job
    program: Program
    start: Start
    why_not_exact: str | None
    recorded: Manifest | None  # the checkpoint that tells how the run computed these steps

    @property
    def compute(self) -> str:
        return self.job.recipe.compute

    @property
    def mesh(self) -> str:
        return str(self.job.recipe.layout.mesh)

    def lines(self, recorded: list[Line]) -> Generator[Line, None, None]:
        """Skips the steps that the run skipped, and passes over the samples that it did, whatever rounding says now."""
        program, state, size = self.program, self.start.state, self.job.recipe.layout.batch
        firsts, position = [], self.start.samples
        for line in recorded:
            firsts.append(line.get("first_sample", position))
            position = firsts[-1] + size
        pace = Pace(self.job.recipe, "", self.job.corpus.epoch, self.start.padding)
        feed, parameters = (
            feed_for(replace(self.job, corpus=self.start.corpus), program),
            list(program.partition.declared),
        )
        with feed.read(firsts) as batches, progress("step", self.start.step, recorded[-1]["step"]) as show:
            train_step = partial(cluster.call, program.step)
            for line, read in zip(recorded, batches, strict=True):
                began, ceiling = time.perf_counter(), -math.inf if line["skipped"] else math.inf
                fed = feed.fed(read, Snapshot.of(state, line["step"] - 1))
                state, report = train_step(
                    program.with_ceilings(state, ceiling, ceiling), program.place_batch(fed.batch)
                )
                report = jax.device_get(report)
                cluster.progressed()
                show(line["step"], "")
                replayed = metrics_line(report, parameters, line["step"], pace, time.perf_counter() - began)
                replayed |= fed.metrics | ({"completions": fed.completions} if fed.completions else {})
                yield replayed | {"skipped": replayed["skipped"] or line["skipped"]}

    def likely_cause(self) -> str:
        """Of other bits in an exact run. Call it once `lines` is closed, as it needs the devices' memory."""
        if not self.recorded or not self.recorded.signature:
            return (
                "No checkpoint has recorded the run's test steps yet, so a faulty chip cannot be told from another "
                "layout or processor. Compare with --tolerance."
            )
        if signature(self.job, self.program) != self.recorded.signature:
            mesh = self.recorded.settings["mesh"]
            causes = [f"the mesh (the run had {mesh})"] if mesh != self.mesh else []
            causes += ["your code"] if self.job.recipe.own else []
            return (
                "The run's test steps have other bits here too, so this is no sign of a faulty chip. Look to "
                f"{', '.join([*causes, 'the model of processor'])} or a library's version, or compare with --tolerance."
            )
        has_code = self.job.recipe.own or self.job.own.rewards
        code = ", unless your code or data has changed in a way that shows only later" if has_code else ""
        return (
            f"The run's test steps have the same bits here, so the likely cause is a faulty chip{code}. If a replay on "
            "other devices agrees with this one, the fault was in the run's."
        )


def _first_weights(origin: str, job: Job) -> ModelSource:
    is_the_base = origin == job.provenance.get("name") and "revision" in job.provenance
    try:
        source = find_model(f"{origin}@{job.provenance['revision']}" if is_the_base else origin)
    except InputError:
        raise InputError(
            f"the run began from {origin}, which cannot be read now. Replay steps after one of its own checkpoints."
        ) from None
    is_tuning = job.recipe.config.init and job.recipe.own.isdisjoint(ANY_MODEL)
    return prepared(source, job.recipe, job.own, job.tokenizer, job.corpus, job.mesh)[0] if is_tuning else source


class Recomputer:
    """Makes the `Stretch`es of one run. `given` holds the settings in which the replay differs from it."""

    def __init__(self, directory: RunDirectory, given: Flat, own: OwnParts) -> None:
        self._directory, self._given, self._own = directory, given, own
        self._last: tuple[Flat, Job, Program, Checkpointer] | None = None

    def stretch(self, begin: int, recorded: list[Line]) -> Stretch:
        """From the checkpoint at `begin`, or from the initial weights if that is 0."""
        settings, manifest = self._in_force_between(begin, recorded[-1]["step"])
        with cluster.no_timeout():
            job, program, checkpointer = self._set_up(settings)
            if begin:
                start = find_start(job, program, checkpointer, [begin])
            elif origin := settings.get("fork") or settings.get("init"):
                start = find_start(replace(job, source=_first_weights(origin, job)), program, checkpointer, [])
            else:
                start = find_start(job, program, checkpointer, [])

        why_not_exact = None
        if not all("checksum" in line for line in recorded) or not job.recipe.layout.exact:
            why_not_exact = "the run was not exact there"
        elif difference := other_bits(settings, job.recipe.in_force(), job.recipe.platform):
            why_not_exact = f"the replay changes {difference}"
        elif manifest and manifest.settings.get("exact") and (build := other_build(manifest, job)):
            why_not_exact = f"the run had {build}"
        return Stretch(job, program, start, why_not_exact, manifest)

    def _in_force_between(self, begin: int, end: int) -> tuple[Flat, Manifest | None]:
        """The settings as the next checkpoint has them, and that checkpoint or else the last."""
        directory = self._directory
        later = [saved for saved in directory.steps() if saved >= end]
        if not later:
            return directory.stored_settings(), directory.newest_manifest()
        with unless_damaged(directory.checkpoint(later[0])):
            manifest = directory.manifest(later[0])
        if manifest.changed_after > begin:
            raise InputError(
                f"the run changed its settings or devices after step {manifest.changed_after}, and that checkpoint is "
                f"gone. So steps {begin + 1} to {later[0]} cannot be replayed, but later ones can."
            )
        return manifest.settings, manifest

    def _set_up(self, settings: Flat) -> tuple[Job, Program, Checkpointer]:
        if not settings:
            raise RunError(f"{self._directory.path} has lost its config.yaml, so its last steps cannot be replayed.")
        if not self._last or self._last[0] != settings:
            platform = "cpu" if settings.get("platform") == "cpu" else "auto"
            given = {"platform": platform} | self._given | {"out": str(self._directory.path)}
            given["mesh"] = given.get("mesh") or str(self._mesh_here(given, settings))
            job = set_up(given, self._own, settings)
            program = Program(job.recipe, job.mesh, self._own)
            self._last = settings, job, program, Checkpointer(program)
        return self._last[1:]

    def _mesh_here(self, given: Flat, settings: Flat) -> MeshShape:
        """The run's, with no more replicas than there are devices for."""
        recorded, config = parse_mesh(settings["mesh"]), build(given)
        replica = replace(recorded, data=-1, fsdp=1)
        devices = len(find_devices(config.platform, replica, config.distributed.local_devices))
        if cluster.size() == 1:  # several processes must use all their devices
            devices = min(devices, recorded.devices)
        mesh = replace(replica, fsdp=math.gcd(recorded.fsdp, devices // replica.devices))
        return largest_mesh(given, mesh, devices, own=self._own.names, stored=settings)
