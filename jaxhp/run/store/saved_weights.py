"""A checkpoint's weights by name: those that it holds, and the frozen ones that its run holds once."""

import json
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxhp.base.errors import InputError
from jaxhp.base.files.remote import AnyPath
from jaxhp.base.files.runs import FROZEN
from jaxhp.core.weights import Arrays
from jaxhp.run.store.forms import PlainForm
from jaxhp.run.store.manifest import Manifest
from jaxhp.run.store.trees import read_tree


class SavedWeights:
    """Reads any of them, so that a model need not be in memory whole.

    Args:
      trained: which form of those that train: `params`, `average` or, with no others, `reference`.

    Attributes:
      types: the shape and dtype of each. Format 1 records none, so it is given the `assumed` ones.
    """

    def __init__(
        self,
        checkpoint: AnyPath,
        manifest: Manifest,
        assumed: Mapping[str, jax.ShapeDtypeStruct],
        trained: str = "params",
    ) -> None:
        self._trees, self.types = [], {}
        if trained != "reference":
            self._trees.append((checkpoint, trained, manifest.checksums[trained]))
            self.types = _parsed(manifest.types["params"]) if manifest.types else dict(assumed)
        if once := manifest.reference if trained == "reference" else manifest.frozen:
            folder = _frozen_folder(checkpoint)
            for tree, checksums in once["checksums"].items():
                self._trees.append((folder, tree, checksums))
                self.types |= _parsed(once["types"][tree])

    def read(self, like: Mapping[str, jax.ShapeDtypeStruct]) -> Arrays:
        """With the shardings of `like`, and in the dtypes that they were saved in."""
        found: Arrays = {}
        for folder, tree, checksums in self._trees:
            if shardings := {name: like[name].sharding for name in checksums if name in like}:
                mesh = next(iter(shardings.values())).mesh
                form = PlainForm({name: self.types[name] for name in shardings}, shardings, mesh)
                found |= read_tree(folder, tree, form, checksums)
        return found


def _frozen_folder(checkpoint: AnyPath) -> AnyPath:
    """The checkpoint may be a link out of its run, or a link into it."""
    places = [path.parent.parent / FROZEN for path in (checkpoint, checkpoint.resolve())]
    if folder := next((place for place in places if place.is_dir()), None):
        return folder
    raise InputError(f"{checkpoint} needs its run's frozen weights, which should be in {places[0]}. Put them back.")


def _parsed(types: Mapping[str, str]) -> dict[str, jax.ShapeDtypeStruct]:
    """From a manifest's `float32[3, 4]`."""
    parts = {name: text.partition("[") for name, text in types.items()}
    return {
        name: jax.ShapeDtypeStruct(json.loads(f"[{shape}"), jnp.dtype(dtype))
        for name, (dtype, _, shape) in parts.items()
    }
