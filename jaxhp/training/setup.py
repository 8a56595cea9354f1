"""From settings to a checked job. Refusals of bad input come from here, before anything compiles."""

import os
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh

from jaxhp.config import origin, resume
from jaxhp.config.flat import Flat, build
from jaxhp.config.layout import MeshShape, parse_mesh
from jaxhp.config.recipe import Recipe, resolve
from jaxhp.config.settings import Config
from jaxhp.data.corpus import Batch, Corpus
from jaxhp.data.sources import choose_tokenizer, open_corpus
from jaxhp.data.tokenizer import Tokenizer, load_tokenizer
from jaxhp.errors import InputError
from jaxhp.parallel.devices import device_memory, find_devices, make_mesh
from jaxhp.paths import absolute
from jaxhp.terminal import warn
from jaxhp.training.model_source import ModelSource, find_model
from jaxhp.training.run_directory import RunDirectory


@dataclass(frozen=True)
class Layered:
    """The user's settings over those of the run in `out` and of the model to start from."""

    config: Config
    inherited: Flat  # those that the user did not give
    directory: RunDirectory | None  # None until a run with no --out gets one
    stored: Flat  # the settings of the run in it; empty for a new one
    source: ModelSource | None  # of `init` or `fork`, unless there is a checkpoint to resume

    def recipe(self, mesh: MeshShape, device: jax.Device, vocab: int | None) -> Recipe:
        """For a mesh of devices like this process's own `device`."""
        recipe = resolve(self.config, mesh, device.platform, vocab, self.inherited)
        capacity = device_memory(device)
        if capacity is None:
            return recipe
        # These load Flax, which a refusal of bad input should not wait for.
        from jaxhp.model.kernels import choose_kernel
        from jaxhp.training.microbatch import fit_microbatch

        kernel = choose_kernel(recipe.architecture, recipe.compute, recipe.platform, device)
        return fit_microbatch(recipe, capacity, kernel.name, self.inherited)


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    mesh: Mesh
    idle_devices: int
    tokenizer: Tokenizer | None
    corpus: Corpus
    directory: RunDirectory | None
    stored: Flat
    source: ModelSource | None

    def read_rows(self, first_sample: int, rows: np.ndarray) -> Batch:
        """These rows of the batch that starts at that sample."""
        return self.corpus.batch(self.recipe.config.seed, first_sample + rows)


def set_up(given: Flat) -> Job:
    """Writes nothing in `out`."""
    layered = layer(given)
    config = layered.config
    if config.init and not config.data.train:
        raise InputError("init is given, so the run needs data of its own: set --data.train.")
    shape = parse_mesh(config.mesh)
    devices = find_devices(config.platform, shape, config.distributed.local_devices)
    shape = shape.filled(len(devices))
    tokenizer = find_tokenizer(layered)
    own_device = jax.local_devices(backend=devices[0].platform)[0]
    recipe = layered.recipe(shape, own_device, tokenizer.vocab if tokenizer else None)
    corpus = open_corpus(recipe.config.data, tokenizer, recipe.architecture.context, recipe.architecture.vocab)
    mesh, idle = make_mesh(shape, devices), len(devices) - shape.devices
    return Job(recipe, mesh, idle, tokenizer, corpus, layered.directory, layered.stored, layered.source)


def layer(given: Flat) -> Layered:
    given = _with_absolute_paths(given)
    if given.get("init") and given.get("fork"):
        raise InputError("init and fork are both given. Keep fork for the optimizer's state too, or init for none.")
    directory = RunDirectory(given["out"]) if given.get("out") else None
    stored = directory.stored_settings() if directory else {}
    if directory and directory.steps():
        given = _without_origin(given, stored)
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
        taken = (origin.from_fork if start.fork else origin.from_init)(source.settings, given)
        inherited = inherited or {key: value for key, value in taken.items() if key not in given}
        given = given | {"fork" if start.fork else "init": source.name}  # a run directory's newest checkpoint changes
    return Layered(build(inherited | given), inherited, directory, stored, source)


def find_tokenizer(layered: Layered) -> Tokenizer | None:
    """A run and a model carry their own, so that they need nothing that they were first made from."""
    data, directory, source = layered.config.data, layered.directory, layered.source
    if source and (own := source.tokenizer(None if "data.tokenizer" in layered.inherited else data.tokenizer)):
        return own
    if source and not data.tokenizer:
        raise InputError(f"{source.name} has no tokenizer. Name the one that it was trained with: --data.tokenizer.")
    unchanged = layered.stored and data.tokenizer == layered.stored.get("data.tokenizer")
    if directory and unchanged and directory.steps() and directory.tokenizer.is_dir():
        return load_tokenizer(str(directory.tokenizer))
    return choose_tokenizer(data)


def _without_origin(given: Flat, stored: Flat) -> Flat:
    """A run with a checkpoint has started. The command that started it resumes it."""
    for key in given.keys() & {"init", "fork"}:
        was = stored.get(key, "")
        if not {given[key], absolute(given[key])} & {
            was,
            os.path.dirname(os.path.dirname(was)),
        }:
            if key == "fork":
                raise InputError(
                    f"fork is {given[key]}, but --out holds a run that is no fork of it. Choose a new --out."
                )
            warn(f"--init {given[key]} is ignored: the run in --out goes on from its checkpoint.")
    return {key: value for key, value in given.items() if key not in ("init", "fork")}


def _with_absolute_paths(given: Flat) -> Flat:
    """So that a run resumes from any folder."""

    paths: Flat = {key: list(map(absolute, given[key])) for key in ("data.train", "data.validation") if key in given}
    if "data.cache" in given:
        paths["data.cache"] = absolute(given["data.cache"])
    if given.get("data.tokenizer", "none") not in ("none", "bytes") and os.path.exists(
        absolute(given["data.tokenizer"])
    ):
        paths["data.tokenizer"] = absolute(given["data.tokenizer"])
    return given | paths
