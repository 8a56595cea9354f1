"""From settings to a checked job. Refusals of bad input come from here, before anything compiles."""

from dataclasses import dataclass, field, replace
from typing import cast

import jax
import numpy as np
from jax.sharding import Mesh

from jaxhp.base.config.flat import Flat
from jaxhp.base.config.layout import parse_mesh
from jaxhp.base.errors import InputError
from jaxhp.base.files.hub import is_folder
from jaxhp.base.runtime import cluster
from jaxhp.base.runtime.devices import find_devices, make_mesh
from jaxhp.base.terminal import say, warn
from jaxhp.core.batches import Batch
from jaxhp.data.chat import ChatTemplate
from jaxhp.data.find.defaults import data_defaults, form_of
from jaxhp.data.find.sources import choose_tokenizer
from jaxhp.data.sampling.corpus import Corpus
from jaxhp.data.tokenizers.tokenizer import Tokenizer, load_saved
from jaxhp.run.load.model_source import ModelSource
from jaxhp.run.load.provenance import Provenance, stop_tokens, stopping_at
from jaxhp.run.settings.drafts import Drafts
from jaxhp.run.settings.exact import refuse_other_bits
from jaxhp.run.settings.merge import MergedSettings, merge_settings
from jaxhp.run.settings.objective import form_for
from jaxhp.run.settings.origin import LONGEST_CONTEXT
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.settings.sizing import sized
from jaxhp.run.settings.teacher import require_same_tokens
from jaxhp.run.setup.agreement import require_same_start
from jaxhp.run.setup.hardware import check_hardware, recipe_for
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.setup.post_training import rewards_for, with_objective
from jaxhp.run.setup.tuning import ready_to_tune
from jaxhp.run.store.parent import parent_at
from jaxhp.run.store.run_directory import RunDirectory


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
    own: OwnParts
    provenance: Provenance
    inherited: Flat  # the settings that the user did not give
    teacher: ModelSource | None = None
    signature: str | None = None  # of an exact run, once it has trained its test steps
    code: dict[str, str] = field(default_factory=dict)  # as in the manifest, once `own` has been traced

    @property
    def last_step(self) -> int:
        """The step after which this command stops."""
        config = self.recipe.config
        return min(config.steps, config.stop_after or config.steps)

    def read_samples(self, samples: np.ndarray) -> Batch:
        """The samples with these numbers, counted from the start of the run."""
        return self.corpus.batch(self.recipe.config.seed, samples)


def set_up(given: Flat, own: OwnParts | None = None, stored: Flat | None = None) -> Job:
    """Writes nothing in `out`. A replay gives the settings that the run had then as `stored`."""
    own = own or OwnParts()
    merged = merge_settings(own.implied(given), own.names, stored)
    config = merged.config
    if config.init and not config.data.train and own.data is None:
        raise InputError("init is given, so the run needs data of its own: set --data.train.")
    mesh_shape = parse_mesh(config.mesh)
    devices = find_devices(config.platform, mesh_shape, config.distributed.local_devices)
    cluster.require_all_joined()
    mesh_shape = mesh_shape.filled(len(devices))
    merged = with_objective(merged, form_of(config.data) if own.data is None and not merged.has_begun else "windows")
    tokenizer = find_tokenizer(merged)
    if merged.teacher:
        require_same_tokens(merged.teacher, tokenizer)
    merged = _with_room_for(tokenizer, merged)
    if own.data is None:
        merged = _with_data_defaults(merged, tokenizer)
    resumed = merged.directory.newest_manifest() if merged.directory else None
    goes_on_from = resumed or (merged.source.manifest if merged.source and config.fork else None)
    # From the user's own word alone: a run directory must never import code.
    own = replace(own, rewards=rewards_for(merged, own.rewards, given.get("grpo.rewards", []), goes_on_from))
    own_device, vocab = jax.local_devices(backend=devices[0].platform)[0], tokenizer.vocab if tokenizer else None
    drafts = Drafts(mesh_shape, own_device.platform, tokenizer, own, resumed.data if resumed else None)
    merged, corpus = sized(merged, drafts)
    require_same_start(merged)
    mesh, idle = make_mesh(mesh_shape, devices), len(devices) - mesh_shape.devices
    if merged.is_tuning:
        merged = ready_to_tune(merged, drafts, corpus, mesh)
    recipe = recipe_for(merged, own, mesh_shape, own_device, vocab, goes_on_from.names if goes_on_from else None)
    if resumed and stored is None:
        refuse_other_bits(resumed.settings, recipe.in_force(), recipe.platform)
    check_hardware(recipe, own_device, own)
    provenance = cast(Provenance, resumed.provenance) if resumed else _provenance(merged, corpus, tokenizer)
    if config.lora.rank and not (merged.source or resumed):
        warn("lora.rank is given without --init, so the adapters train on frozen random weights.")
    return Job(
        recipe=recipe,
        mesh=mesh,
        idle_devices=idle,
        tokenizer=tokenizer,
        corpus=corpus,
        directory=merged.directory,
        stored=merged.stored,
        source=merged.source,
        own=own,
        provenance=provenance,
        inherited=merged.inherited,
        teacher=merged.teacher,
    )


def _with_room_for(tokenizer: Tokenizer | None, merged: MergedSettings) -> MergedSettings:
    """Under `init`, the embedding grows to hold a tokenizer's added tokens."""
    vocab = merged.inherited.get("model.vocab")
    if not (merged.source and merged.config.init and tokenizer and vocab and tokenizer.vocab > vocab):
        return merged
    say(f"The embedding grows from {vocab:,} to the tokenizer's {tokenizer.vocab:,} tokens.")
    return merged.with_defaults({"model.vocab": tokenizer.vocab})


def _with_data_defaults(merged: MergedSettings, tokenizer: Tokenizer | None) -> MergedSettings:
    """A run that has begun keeps what it had."""
    if merged.has_begun:
        return merged
    expects_start = bool(merged.config.init and merged.source and merged.source.expects_start)
    return merged.with_defaults(data_defaults(merged.config.data, tokenizer, expects_start, form_for(merged.config)))


def _provenance(merged: MergedSettings, corpus: Corpus, tokenizer: Tokenizer | None) -> Provenance:
    """Of a new run."""
    source = merged.source
    provenance = source.provenance.copy() if source else Provenance()
    if source and source.manifest and merged.config.fork:
        provenance["parent"] = parent_at(source.name, source.manifest)
    elif source:
        provenance.pop("parent", None)
        if (source.manifest or source.adapter) and not source.keeps_adapters:  # its base is no longer that model
            for key in "name", "revision", "fingerprint":
                provenance.pop(key, None)  # type: ignore[misc]
        elif not source.manifest and is_folder((base := source.base or source).files):
            provenance["fingerprint"] = base.fingerprint()
        if not source.manifest and "origin" in provenance and is_folder((base := source.base or source).files):
            fingerprint = provenance.get("fingerprint") or base.fingerprint()
            provenance["origin"] = provenance["origin"] | {"fingerprint": fingerprint}
    provenance.pop("context", None)
    if source and "model.context" in merged.inherited:
        usual = source.settings_for_new_data["model.context"]
        usual = usual if source.manifest else min(usual, LONGEST_CONTEXT)
        if merged.config.model.context < usual:
            provenance["context"] = usual
    if corpus.conversations and tokenizer:  # a base model's own stop token is not the one that ends a turn
        if not stop_tokens(provenance):
            provenance = stopping_at(provenance, tokenizer.eot)
        provenance = stopping_at(provenance, ChatTemplate(tokenizer).end_of_turn())
    return provenance


def find_tokenizer(merged: MergedSettings) -> Tokenizer | None:
    """A run and a model carry their own, so that they need nothing that they were first made from."""
    data, directory, source = merged.config.data, merged.directory, merged.source
    if "model" in merged.own:
        return None
    if source and (own := source.tokenizer(None if "data.tokenizer" in merged.inherited else data.tokenizer)):
        return own
    if "data" in merged.own and not data.tokenizer:  # it is token ids already
        return None
    if source and not data.tokenizer:
        raise InputError(f"{source.name} has no tokenizer. Name the one that it was trained with: --data.tokenizer.")
    unchanged = merged.stored and data.tokenizer == merged.stored.get("data.tokenizer")
    if directory and unchanged and directory.steps() and directory.tokenizer.is_dir():
        return load_saved(directory.tokenizer)
    teachers = merged.teacher.tokenizer(None) if merged.teacher and not data.tokenizer else None
    return teachers or choose_tokenizer(data)
