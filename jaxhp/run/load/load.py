"""`jaxhp.load`."""

import os
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxhp.base.config.flat import build
from jaxhp.base.config.layout import MeshShape
from jaxhp.base.errors import InputError
from jaxhp.base.runtime.devices import find_devices, make_mesh
from jaxhp.base.runtime.host import settings_restored
from jaxhp.core.build import with_vocab, without_weights
from jaxhp.core.parameters import constants, parameters
from jaxhp.core.protocols import Model
from jaxhp.run.load.language_model import LanguageModel
from jaxhp.run.load.model_source import ModelSource, find_model
from jaxhp.run.load.weights import ModelWeights
from jaxhp.run.load.writer import OwnWriter
from jaxhp.run.settings.recipe import outline_of
from jaxhp.run.setup.model import for_inference
from jaxhp.run.setup.own import check_builder, parts_of
from jaxhp.run.store.checkpoints import require_same_constants


@settings_restored()
def load(
    source: str | os.PathLike | None = None,
    /,
    *,
    model: Any = None,
    averaged: bool = False,
    tokenizer: str | None = None,
    platform: str = "auto",
) -> Any:
    """Opens a trained model. It needs none of the run's data.

    Args:
      source: a run directory, one of its `checkpoints/STEP`, or a Hugging Face model or peft adapter, by its folder
        or its name. `name@revision` is that branch, tag or commit.
      model: for a run of your own model, what `train` was given as that. With no `source`, it names the source.
      averaged: take the run's average of the weights, and not its last ones.
      tokenizer: for a model that carries none: `bytes`, a Hugging Face name, a folder or a `tokenizer.json`.
      platform: `auto`, `cpu`, `gpu` or `tpu`.

    Returns:
      A `LanguageModel`, whose weights are read when they are first needed. With `model`, your `nnx.Module` on one
      device, in float32, with dropout off and any adapters merged. A `Model` also has `generate`.

    Raises:
      InputError: there is no such model or tokenizer, or the model has a feature that jaxhp does not implement,
        or `model` is missing or is not the one that was trained.
      RunError: the checkpoint is damaged, or the storage failed.

    Example:
      >>> model = jaxhp.load("runs/first")
      >>> text = model.sample("Once", tokens=20)
    """
    name, model = (model, None) if source is None else (source, model)
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"load is given {name!r:.60}, but needs the path or the name of a model first.")
    if "model" in parts_of(model):
        check_builder(model)
    found = replace(find_model(name), averaged=averaged)
    try:
        if averaged and not (found.manifest and "average" in found.manifest.checksums):
            raise InputError(f"{found.name} has no average of its weights. A run keeps one with eval.average.")
        if found.manifest:
            found.manifest.require_model_code(parts_of(model), found.name)
        if model is None:
            return LanguageModel(found, tokenizer, platform)
        return _own_module(found, model, tokenizer, platform)
    finally:
        found.release()  # a model that is merely open must not stop its run from pruning


def _own_module(source: ModelSource, model: Any, tokenizer: str | None, platform: str) -> nnx.Module:
    config, own = build(source.settings), frozenset(source.manifest.own if source.manifest else ())
    if "model" in parts_of(model) and not own & {"model", "language model"}:
        raise InputError(f"model is given, but {source.name} was not trained with one of your own. Leave it out.")
    outline = outline_of(config, None, own)
    builder = with_vocab(outline.builder(model), outline.text.vocab if outline.text else None)
    module, weights = without_weights(builder, config.seed), ModelWeights(source)
    weights.require_like({name: one.shape for name, one in parameters(module).items()})
    if source.manifest:
        require_same_constants(constants(module), source.path, source.manifest)
    whole = jax.NamedSharding(make_mesh(MeshShape(), find_devices(platform, MeshShape())), jax.P())
    like = {
        name: jax.ShapeDtypeStruct(one.shape, jnp.float32, sharding=whole) for name, one in parameters(module).items()
    }
    step = source.manifest.step if source.manifest else 0
    loaded = for_inference(module, optax.tree.cast(weights.read(like), jnp.float32), step)
    if isinstance(loaded, Model) and outline.text:
        loaded.writer = OwnWriter(source, model, tokenizer, platform)
    return loaded
