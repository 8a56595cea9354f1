"""A MODEL argument: a run directory, one of its checkpoints, a Hugging Face model or a peft adapter."""

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, BinaryIO, cast

from jaxhp.base.config.families import FAMILIES
from jaxhp.base.config.flat import Flat, build, given
from jaxhp.base.errors import InputError, RunError
from jaxhp.base.files.hub import find_file, is_folder, pinned, read_json, read_optional
from jaxhp.base.files.paths import as_path
from jaxhp.base.files.remote import AnyPath, is_url
from jaxhp.base.terminal import warn
from jaxhp.data.tokenizers.files import has_tokenizer
from jaxhp.data.tokenizers.tokenizer import Tokenizer, load_saved, load_tokenizer
from jaxhp.models.hf.config import half_dtype, settings_from, text_part
from jaxhp.run.load.provenance import Provenance
from jaxhp.run.settings.resume import with_older
from jaxhp.run.store.failure import refuse_failed
from jaxhp.run.store.manifest import Manifest, read_manifest, unless_damaged
from jaxhp.run.store.run_directory import RunDirectory, backend_of

if TYPE_CHECKING:  # it loads JAX's compiler, which a refusal of bad input should not wait for
    from jaxhp.run.load.adapter import Adapter, Rows

CONFIGS = "config.json", "adapter_config.json"


@dataclass(frozen=True)
class ModelSource:
    name: str  # of a jaxhp checkpoint, its path
    settings: Flat  # a checkpoint's whole settings, or a Hugging Face model's `model.` ones
    manifest: Manifest | None
    provenance: Provenance
    run: str | None = None  # the run directory, if that was named and this is its newest checkpoint
    held: BinaryIO | None = None  # while it is open, the run does not prune the checkpoint
    files: str = ""  # of a Hugging Face model or an adapter: its folder, or its name at one commit
    adapter: "Adapter | None" = None
    base: "ModelSource | None" = None  # what the `adapter` goes on
    rows: "tuple[Mapping[str, Rows], ...]" = ()  # by table: rows that take other values, one change after another
    keeps_adapters: bool = False  # they are not merged: a new run goes on training them, or see `as_trained`
    averaged: bool = False  # of a checkpoint: its average of the weights is read

    @property
    def path(self) -> AnyPath:
        """Of a checkpoint."""
        return as_path(self.name)

    @property
    def expects_start(self) -> bool:
        """Whether the model has learned to see its tokenizer's start token, if that has one."""
        return "config" in self.provenance or bool(self.settings.get("data.start_token"))

    @property
    def settings_for_new_data(self) -> Flat:
        """Without a short context that suited only the run's own conversations."""
        return self.settings | ({"model.context": self.provenance["context"]} if "context" in self.provenance else {})

    @property
    def rounds_at_random(self) -> bool:
        """Whether its weights may lie just beside values of a half dtype, to which a cast would take them back."""
        is_tuned = self.adapter or (self.manifest and "config" in self.provenance)  # from values of any dtype
        return bool(is_tuned or half_dtype(self.provenance.get("config", {})))

    @property
    def as_trained(self) -> "ModelSource":
        """To evaluate or sample from. A quantised run keeps its adapters apart, so its matrices are quantised again."""
        return replace(self, keeps_adapters=self.settings.get("precision.frozen", "compute") != "compute")

    def release(self) -> None:
        """Lets the checkpoint be pruned."""
        if self.held:
            self.held.close()

    def reopened(self) -> "ModelSource":
        """This model, held again. If its run has pruned it meanwhile, that run's newest checkpoint."""
        if not self.manifest:
            return self
        try:
            return replace(self, held=backend_of(self.path).hold(self.path))
        except FileNotFoundError:
            if not self.run:
                raise RunError(f"{self.name} has been pruned or moved since it was opened.") from None
        newest = find_model(self.run)
        warn(f"{self.name} has been pruned or moved, so {newest.name} is read instead.")
        return replace(newest, averaged=self.averaged)

    def fingerprint(self) -> int:
        """Of its weights."""
        if self.manifest:
            return zlib.crc32(json.dumps(self.manifest.checksums, sort_keys=True).encode())
        from jaxhp.models.hf.tensors import fingerprint

        return (
            self.base.fingerprint() ^ self.adapter.fingerprint
            if self.base and self.adapter
            else fingerprint(self.files)
        )

    def tokenizer(self, named: str | None) -> Tokenizer | None:
        """The model's own, or a `named` one. That may have added tokens and another chat template, and no more."""
        own, other = self._own_tokenizer(), load_tokenizer(named) if named else None
        if not own or not named:
            return own or other
        if other and other.identity != own.identity and (other.matches(own.identity) or own.matches(other.identity)):
            return own  # the same files, read in the other way
        if other and other.identity == own.identity and not other.chat_templates:
            return own  # a template comes with the special tokens that it names
        if other and (other.identity == own.identity or other.extends(own)):
            return other.completed_by(own)
        raise InputError(
            f"the tokenizer is {named}, but {self.name} has another. Leave it out, or name one that only adds tokens."
        )

    def _own_tokenizer(self) -> Tokenizer | None:
        if not self.manifest and has_tokenizer(self.files):
            return load_tokenizer(self.files).named(self.name)  # type: ignore[union-attr]
        if not self.manifest:
            return self.base._own_tokenizer() if self.base else None
        if self.manifest.tokenizer is None:
            return None
        # The checkpoint may be a link out of its run, or a link into it.
        places = dict.fromkeys(path.parent.parent for path in (self.path, self.path.resolve()))
        runs = [RunDirectory(place) for place in places if place != place.parent]  # a bucket's top holds no run
        carried = next((run.tokenizer for run in runs if run.tokenizer.is_dir()), None)
        named = self.settings.get("data.tokenizer", "bytes")
        tokenizer = load_saved(carried) if carried else load_tokenizer(named)
        if not tokenizer or not tokenizer.matches(self.manifest.tokenizer):
            where = self.path.parent.parent / "tokenizer"
            raise InputError(f"{self.name} needs its run's tokenizer, which should be in {where}. Put it back.")
        return tokenizer


def find_model(name: str | os.PathLike) -> ModelSource:
    """Reads the model's settings, and none of its weights. A checkpoint is held until `release`."""
    name = os.fspath(name)
    run = RunDirectory(name) if is_folder(name) or is_url(name) else None
    if run and (is_url(name) or run.steps() or not any(find_file(name, config) for config in CONFIGS)):
        return _newest_checkpoint(run) if run.checkpoints.is_dir() else _checkpoint(run.path)
    name = str(run.path) if run else name
    files = pinned(name, *CONFIGS)
    return _adapter(name, files) if find_file(files, CONFIGS[1]) else _whole_model(name, files)


def holds_model(folder: str) -> bool:
    """Another config.json, such as a sweep's, is no model's."""
    if not is_folder(folder):
        return False
    config, adapter = (find_file(folder, name) for name in CONFIGS)
    return bool(adapter or (config and b'"model_type"' in config.read_bytes()))


def _whole_model(name: str, files: str) -> ModelSource:
    config = find_file(files, "config.json")
    if not config:
        raise InputError(f"{name} has no config.json, so it is no model that jaxhp can load.")
    described = read_json(config)
    found = settings_from(described, name)
    try:
        settings = given(build(found))
    except InputError as error:
        raise InputError(f"{config}: {error}") from None
    provenance = Provenance(config=text_part(described))
    if is_folder(files):
        provenance["name"] = os.path.abspath(os.path.expanduser(name))
    else:
        provenance["name"], provenance["revision"] = files.split("@")
    if provenance["config"] != described or FAMILIES[settings["model.family"]].untouched:
        provenance["origin"] = {"files": provenance["name"] if is_folder(files) else files, "config": described}
    if generation := read_optional(files, "generation_config.json"):
        provenance["generation"] = generation
    return ModelSource(name, settings, None, provenance, files=files)


def _adapter(name: str, files: str) -> ModelSource:
    """As in transformers, a folder that holds a whole model beside the adapter is its own base."""
    from jaxhp.models.gpt import types_for
    from jaxhp.models.hf.tensors import has_weights
    from jaxhp.models.hf.weights import shapes_of
    from jaxhp.run.load.adapter import TABLES, base_of, read_adapter

    config = read_optional(files, CONFIGS[1])
    is_own_base = is_folder(files) and find_file(files, "config.json") and has_weights(files)
    base_name = base_of(name, config | {"base_model_name_or_path": files, "revision": None} if is_own_base else config)
    try:
        base = _whole_model(base_name, pinned(base_name, "config.json"))
    except InputError as error:
        raise InputError(f"{name} is an adapter, whose base model cannot be loaded: {error}") from None
    shapes = shapes_of(types_for(base.settings))
    adapter = read_adapter(files, config, FAMILIES[base.settings["model.family"]], shapes)
    if adapter.base_fingerprint is not None and adapter.base_fingerprint != str(base.fingerprint()):
        raise InputError(f"{name} is an adapter for other weights than {base.name} has now. Put those back.")

    sizes = [len(adapter.replaced[table]) for table in TABLES if table in adapter.replaced]
    sizes = sizes or [base.settings["model.vocab"], *(max(rows.tokens) + 1 for rows in adapter.rows.values())]
    settings, provenance = base.settings | {"model.vocab": max(sizes)}, base.provenance.copy()
    if adapter.unties:
        settings["model.tie_embeddings"] = False
        provenance["config"] = provenance["config"] | {"tie_word_embeddings": False}
    if generation := read_optional(files, "generation_config.json"):
        provenance["generation"] = generation
    return ModelSource(name, settings, None, provenance, files=files, adapter=adapter, base=base, rows=(adapter.rows,))


def _newest_checkpoint(run: RunDirectory) -> ModelSource:
    while steps := run.steps():
        path = run.checkpoint(steps[-1])
        try:
            with unless_damaged(path):
                refuse_failed(run, manifest := run.manifest(steps[-1]))
                return replace(_held(path, manifest), run=str(run.path))
        except RunError:
            if path.is_symlink() or path.exists():  # or else the run has just pruned it, for a newer one
                raise
    raise InputError(f"the run in {run.path} has no checkpoint yet.")


def _checkpoint(path: AnyPath) -> ModelSource:
    if not (path / "params").is_dir() and not (path / "manifest").is_dir():
        steps = RunDirectory(path.parent.parent).steps() if path.parent.name == "checkpoints" else []
        fix = f"Its run has {', '.join(map(str, steps))}" if steps else "Check the path"
        raise InputError(f"{path} is no run directory, checkpoint or Hugging Face model. {fix}.")
    with unless_damaged(path):
        return _held(path, read_manifest(path))


def _held(path: AnyPath, manifest: Manifest) -> ModelSource:
    if manifest.failure:
        warn(f"{path} was saved after its run had failed: {manifest.failure['cause']}")
    return ModelSource(
        str(path), with_older(manifest.settings), manifest, cast(Provenance, manifest.provenance)
    ).reopened()
