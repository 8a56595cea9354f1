"""Reading a model's weights straight onto a mesh."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxhp.base.config.families import FAMILIES
from jaxhp.base.config.flat import build
from jaxhp.base.errors import InputError
from jaxhp.base.runtime import cluster
from jaxhp.core.parameters import is_adapter, is_factor
from jaxhp.core.spmd.noise import rounded_at_random, seed_of
from jaxhp.core.weights import Arrays
from jaxhp.engine.layout.reshard import from_host
from jaxhp.layers.vocabulary import ROWS_SCALE
from jaxhp.models.gpt import types_for
from jaxhp.models.hf.weights import Types, WeightFiles
from jaxhp.run.load.adapter import HEAD, TABLES, TOKENS, Adapter
from jaxhp.run.load.model_source import ModelSource
from jaxhp.run.store.manifest import unless_damaged
from jaxhp.run.store.saved_weights import SavedWeights


def _weight_files(model: ModelSource) -> WeightFiles:
    return WeightFiles(model.files, FAMILIES[model.settings["model.family"]], types_for(model.settings))


class AdaptedFiles:
    """A base model's weights with a peft adapter's tensors among them, as a LoRA run holds its own."""

    def __init__(self, base: WeightFiles, adapter: Adapter) -> None:
        self._base, self._held = base, adapter.replaced | adapter.factors
        self.types = {**base.types, **({HEAD: base.types[TOKENS]} if adapter.unties else {})}
        self.types |= {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in self._held.items()}

    def read(self, like: Types) -> Arrays:
        found = from_host({name: self._held[name] for name in like if name in self._held}, like)
        for name in like.keys() - found.keys():
            in_base = name if name in self._base.types else TOKENS
            found[name] = self._base.read({in_base: like[name]})[in_base]
        return found


class ModelWeights:
    """A model's weights by name. Its adapters are merged into them, and its vocabulary grows if asked to.

    Args:
      computed_in: the dtype in which each weight will be used. One that has an adapter is rounded to it at random, as
        a cast would take most of its values back to those of the base.

    Attributes:
      stored: reads the arrays as the files have them.
      lora_scale: what the product of an adapter's factors is multiplied by.
    """

    def __init__(self, source: ModelSource, computed_in: Mapping[str, np.dtype] | None = None) -> None:
        config = build(source.settings)
        self._source, self._computed_in = source, computed_in or {}
        self._has_adapters = bool(config.lora.rank or source.adapter)
        self._lora_tokens, self.lora_scale = config.lora.tokens, 1.0 if source.adapter else config.lora.scale
        self.stored: WeightFiles | AdaptedFiles | SavedWeights
        if source.manifest:
            assumed = {} if source.manifest.types else types_for(source.settings)
            self.stored = SavedWeights(
                source.path, source.manifest, assumed, "average" if source.averaged else "params"
            )
        elif source.base and source.adapter:
            self.stored = AdaptedFiles(_weight_files(source.base), source.adapter)
        else:
            self.stored = _weight_files(source)

    def require_like(self, shapes: Mapping[str, tuple[int, ...]], adds_adapters: bool = False) -> None:
        """A model that is given in code can differ from the saved one, whatever the settings say.

        Adapters may come and go, and a table may grow.
        """
        theirs = {name: one.shape for name, one in self.stored.types.items()}
        for name in {**shapes, **theirs}:
            ours, saved = shapes.get(name, ()), theirs.get(name, ())
            grows = name in TABLES and ours[1:] == saved[1:] and ours[:1] > saved[:1]
            is_free = grows or (is_adapter(name) and (adds_adapters or self._has_adapters))
            if shapes.get(name) != theirs.get(name) and not is_free:
                raise InputError(
                    f"the model is not the one that was saved: for {name} it has {shapes.get(name, 'nothing')}, where "
                    f"{self._source.name} has {theirs.get(name, 'nothing')}. Pass that one, or start a new run."
                )

    def read(self, like: Types) -> Arrays:
        """With the shapes and shardings of `like`. Each keeps the dtype of its file, or is float32 if it changes."""
        wanted: dict[str, jax.ShapeDtypeStruct] = {}
        changed = {}
        for name, one in like.items():
            stored, sharding, adapters = self.stored.types[name], one.sharding, self._adapters(name)
            if stored.shape != one.shape:  # the mesh need not divide the old number of rows
                sharding = NamedSharding(sharding.mesh, jax.P(None, *sharding.spec[1:]))
            wanted |= {name: stored.update(sharding=sharding)} | self._whole(adapters, sharding.mesh)
            if adapters or stored.shape != one.shape or any(name in rows for rows in self._source.rows):
                changed[name] = one
        found = self._read_stored(wanted)
        if changed:
            inputs = {part: found[part] for name in changed for part in (name, *self._adapters(name))}
            shardings = {name: one.sharding for name, one in changed.items()}
            found |= cluster.call(jax.jit(partial(self._changed, changed), out_shardings=shardings), inputs)
        return {name: found[name] for name in like}

    def adapters(self, mesh: Mesh | AbstractMesh) -> dict[str, np.ndarray]:
        """The factors of its adapters, on the host."""
        names = list(filter(is_factor, self.stored.types))
        return {name: np.asarray(a, np.float32) for name, a in self._read_stored(self._whole(names, mesh)).items()}

    def _whole(self, names: list[str], mesh: Mesh | AbstractMesh) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: self.stored.types[name].update(sharding=NamedSharding(mesh, jax.P())) for name in names}

    def _read_stored(self, like: Types) -> Arrays:
        with unless_damaged(Path(self._source.name)):
            return self.stored.read(like)

    def _adapters(self, name: str) -> list[str]:
        """The stored arrays that are to be merged into this one."""
        layer, _, kind = name.rpartition(".")
        parts = ["lora_rows"] if self._source.keeps_adapters else ["lora_rows", "lora_a", "lora_b"]
        merged = [
            f"{layer}.{part}".lstrip(".") for part in parts if self._has_adapters and kind in ("kernel", "embedding")
        ]
        return [part for part in merged if part in self.stored.types]

    def _changed(self, like: Types, found: Arrays) -> Arrays:
        changed = {}
        for name, one in like.items():
            array = found[name].astype(jnp.float32)
            adapters = {part.rpartition(".")[2]: found[part].astype(jnp.float32) for part in self._adapters(name)}
            if "lora_a" in adapters:
                change = jnp.matmul(adapters["lora_a"], adapters["lora_b"], precision="highest")
                array += self.lora_scale * change.reshape(array.shape)
            if "lora_rows" in adapters:
                array = array.at[np.array(self._lora_tokens)].add(ROWS_SCALE * adapters["lora_rows"])
            if array.shape != one.shape:  # a row that no token has yet
                array = jnp.concatenate([array, jnp.tile(array.mean(0, keepdims=True), (one.shape[0] - len(array), 1))])
            for tokens, values in (rows[name] for rows in self._source.rows if name in rows):
                array = array.at[np.array(tokens)].set(values)
            if "lora_a" in adapters and name in self._computed_in:
                array = rounded_at_random(array, self._computed_in[name], seed_of(name)).astype(jnp.float32)
            changed[name] = array
        return changed
