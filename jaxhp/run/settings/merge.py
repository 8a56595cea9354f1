"""Merges the user's settings with those of the run that is resumed, or of the model that it starts from."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace

from jaxhp.base.config.flat import RULES, Flat, build
from jaxhp.base.config.flat import given as given_in
from jaxhp.base.config.rules import ANY_MODEL
from jaxhp.base.config.settings import Config
from jaxhp.base.errors import InputError
from jaxhp.base.files.paths import FileId, absolute, file_id
from jaxhp.base.terminal import warn
from jaxhp.data.find.inputs import find_inputs
from jaxhp.run.load.model_source import ModelSource, find_model, holds_model
from jaxhp.run.settings import origin, resume
from jaxhp.run.store.manifest import Manifest
from jaxhp.run.store.run_directory import RunDirectory


@dataclass(frozen=True)
class MergedSettings:
    """The user's settings over those of the run in `out` and of the model to start from."""

    config: Config
    inherited: Flat  # those that the user did not give
    directory: RunDirectory | None  # None until a run with no --out gets one
    stored: Flat  # the settings of the run in it; empty for a new one
    source: ModelSource | None  # of `init` or `fork`, unless there is a checkpoint to resume
    own: frozenset[str]  # the parts that the user gives in code
    teacher: ModelSource | None = None  # once the objective is known to be distillation

    def with_defaults(self, chosen: Flat) -> "MergedSettings":
        """With more settings that the user did not give."""
        return replace(self, config=build(given_in(self.config) | chosen), inherited=self.inherited | chosen)

    @property
    def is_tuning(self) -> bool:
        """Whether a model that its settings describe is about to start from `init`."""
        return bool(self.source and self.config.init and self.own.isdisjoint(ANY_MODEL))

    @property
    def has_begun(self) -> bool:
        return bool(self.directory and self.directory.steps())

    def is_free(self, key: str) -> bool:
        """Whether a new run may choose this setting: the user did not give it, and an earlier attempt stored none."""
        return key not in self.stored and (key in self.inherited or key not in given_in(self.config))


def merge_settings(given: Flat, own: frozenset[str] = frozenset(), stored: Flat | None = None) -> MergedSettings:
    """`stored` stands in for the settings of the run in `out`, to get those that it had at an earlier step."""
    given = _with_absolute_paths(given)
    if given.get("init") and given.get("fork"):
        raise InputError("init and fork are both given. Keep fork for the optimizer's state too, or init for none.")
    if given.keys() >= {"steps", "epochs"}:
        raise InputError("steps and epochs are both given. Keep one.")
    directory = RunDirectory(given["out"]) if given.get("out") else None
    if directory and holds_model(str(directory.path)) and not directory.steps():
        raise InputError(f"out is {directory.path}, which holds a model. Choose a folder of the run's own.")
    manifest = directory.newest_manifest() if directory else None
    if manifest:
        _require_same_parts(manifest, own)
    if stored is None:
        stored = _stored_settings(directory, manifest) if directory else {}
    if directory and directory.steps():
        given = _without_origin(given, stored, directory.steps()[-1])
    elif directory and (
        {"init", "fork"} & given.keys() or (resume.conflicts(stored, given) and not directory.has_work())
    ):
        stored = {}  # nothing was saved, and what was stored is another run's
    resume.refuse_another_run(stored, given)
    inherited = resume.inherit(stored, given) if stored else {}

    start, source = build(inherited | given), None
    if (name := start.fork or start.init) and not (directory and directory.steps()):
        source = find_model(name)
        if start.fork and not source.manifest:
            raise InputError(f"fork is {name}, which has no optimizer state. Use --init for a Hugging Face model.")
        if source.manifest:
            source.manifest.require_model_code(own, name)
            if start.init and source.run and source.manifest.step < source.settings["steps"]:
                warn(f"the run in {name} is only at step {source.manifest.step} of {source.settings['steps']}.")
        elif own & {*ANY_MODEL, "mlp"}:
            raise InputError(f"init is {name}, a Hugging Face model, whose weights fit only the built-in GPT.")
        theirs = source.settings_for_new_data if start.init or "data.train" in given else source.settings
        taken = (origin.from_fork if start.fork else origin.from_init)(theirs, given)
        if start.fork and _takes_in_validation(given, source.settings):
            taken["data.validation"] = source.settings["data.validation"]
        inherited = inherited or {key: value for key, value in taken.items() if key not in given}
        given = given | {"fork" if start.fork else "init": source.name}  # a run directory's newest checkpoint changes
    return MergedSettings(build(inherited | given), inherited, directory, stored, source, own)


def _require_same_parts(manifest: Manifest, own: frozenset[str]) -> None:
    if missing := sorted(set(manifest.own) - own):
        raise InputError(
            f"the run in --out has its own {' and '.join(missing)}, whose code jaxhp does not store. In Python, "
            "call jaxhp.train as it was started to resume it, or jaxhp.replay with the same parts."
        )
    if added := sorted(own.difference(manifest.own)):
        difference = f"your own {added[0]} is given, but the run in --out has none"
        raise InputError(
            f"{difference}. That is another run: choose a new --out, with --init to keep weights that fit."
        )


def _takes_in_validation(given: Flat, parent: Flat) -> bool:
    """Whether a fork's new training data holds its parent's validation files, which must then stay held out."""
    if "data.train" not in given or "data.validation_fraction" in given:
        return False

    def files(names: list[str]) -> set[FileId]:
        return {file_id(source.path) for source in find_inputs(names, note=lambda _: None)}

    with suppress(InputError):  # the parent's may be gone; the fork's own are refused later
        held_out = files(parent.get("data.validation", []))
        return bool(held_out and held_out & files(given["data.train"]))
    return False


def _without_origin(given: Flat, stored: Flat, step: int) -> Flat:
    """A run with a checkpoint has started. The command that started it resumes it."""
    is_finished = step >= (stored | given).get("steps", step + 1)
    for key in given.keys() & {"init", "fork"}:
        was, names = stored.get(key, ""), {given[key], absolute(given[key])}
        its_run, its_step = os.path.dirname(os.path.dirname(was)), os.path.basename(was)  # of RUN/checkpoints/STEP
        if key == "init" and is_finished and its_run in names:
            newest = RunDirectory(its_run).steps()[-1:]
            if newest and its_step != str(newest[0]):
                raise InputError(
                    f"init is {given[key]}, which is at step {newest[0]}, but the finished run in --out began from its "
                    f"step {its_step}. Choose a new --out."
                )
        if names & {was, its_run}:
            continue
        if key == "fork":
            raise InputError(f"fork is {given[key]}, but --out holds a run that is no fork of it. Choose a new --out.")
        if is_finished:  # or else it may be the same model, in this job's own folder
            raise InputError(f"init is {given[key]}, but the finished run in --out had another. Choose a new --out.")
        warn(f"--init {given[key]} is ignored: the run in --out goes on from its checkpoint.")
    return {key: value for key, value in given.items() if key not in ("init", "fork")}


def _stored_settings(directory: RunDirectory, manifest: Manifest | None) -> Flat:
    """config.yaml may have been edited. What binds the run and is missing there is taken from a checkpoint."""
    saved = manifest.settings if manifest else {}
    return {key: value for key, value in saved.items() if resume.defines_run(key)} | directory.stored_settings()


def _with_absolute_paths(given: Flat) -> Flat:
    """So that a run resumes from any folder."""
    paths: Flat = {}
    for key, value in given.items():
        names = RULES[key].get("names")
        if names == "path":
            paths[key] = [absolute(path) for path in value] if isinstance(value, list) else absolute(value)
        elif names == "tokenizer" and value not in ("none", "bytes") and os.path.exists(absolute(value)):
            paths[key] = absolute(value)
    return given | paths
