"""Between Hugging Face's safetensors and our parameters."""

import json
import math
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Protocol

import jax
import ml_dtypes
import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxhp.base.config.families import Family
from jaxhp.base.errors import InputError
from jaxhp.base.files.hub import find_file, read_json
from jaxhp.models.hf.places import EXPERT, HEAD, Place, other_place_of, place_of, usual_key

SHARD_BYTES = 5 * 10**9
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {"F64": np.float32, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}  # to read each as
_COMPARED_ROWS = 4096  # at a time

Types = Mapping[str, jax.ShapeDtypeStruct]  # by the parameters' names


class _LazyTensor(Protocol):
    """What safetensors' `get_slice` returns. It reads only the part that is indexed."""

    def get_shape(self) -> list[int]: ...

    def get_dtype(self) -> str: ...

    def __getitem__(self, index: slice | tuple[slice, ...]) -> np.ndarray: ...


class WeightFiles:
    """Reads any part of any parameter, so that a host reads only its devices' shards.

    Attributes:
      types: of the parameters that the model's config.json calls for, in the dtypes of the files.
    """

    def __init__(self, model: str, family: Family, types: Types) -> None:
        self._model, self.types = model, types
        self._tensors: dict[str, tuple[safe_open, str]] = {}  # by usual name: the file, and the name in it
        for path in weight_paths(model):
            try:
                file = safe_open(path, "np")
            except (SafetensorError, OSError) as error:
                raise InputError(f"{path} is not a whole safetensors file ({error}). Fetch it again.") from None
            self._tensors |= {key: (file, stored) for stored in file.keys() if (key := usual_key(stored, family))}  # noqa: SIM118
        self._places = {name: self._find(name, family) for name in types}
        self._check()
        self.types = {name: one.update(dtype=self._dtype(name)) for name, one in types.items()}

    def read(self, like: Types) -> dict[str, jax.Array]:
        """With the shardings of `like`."""
        return {
            name: jax.make_array_from_callback(
                one.shape, one.sharding, partial(self._part, name), self.types[name].dtype
            )
            for name, one in like.items()
        }

    def _dtype(self, name: str) -> np.dtype:
        dtypes = {_DTYPES[self._slice(key).get_dtype()] for key in self._places[name].keys(self.types[name].shape)}
        return np.dtype(dtypes.pop() if len(dtypes) == 1 else np.float32)

    def _part(self, name: str, index: tuple[slice, ...] | None) -> np.ndarray:
        assert index is not None
        place, shape = self._places[name], self.types[name].shape
        *rows, columns = (slice(*part.indices(length)[:2]) for part, length in zip(index, shape, strict=True))
        shift = place.part * shape[-1]
        parts = [*rows, slice(columns.start + shift, columns.stop + shift)]
        if place.transposed:
            parts[-2:] = parts[-1], parts[-2]
        if EXPERT in place.key:
            found = np.stack([self._slice(key)[tuple(parts[1:])] for key in place.keys(shape)[parts[0]]])
        else:
            found = self._slice(place.key)[tuple(parts)]
        return (found.mT if place.transposed else found).astype(self.types[name].dtype)

    def _slice(self, key: str) -> _LazyTensor:
        file, stored_key = self._tensors[key]
        return file.get_slice(stored_key)

    def _find(self, name: str, family: Family) -> Place:
        usual, other = place_of(name, family), other_place_of(name, family, "head.embedding" not in self.types)
        is_usual = usual.keys(self.types[name].shape)[0] in self._tensors
        return other if other and other.key in self._tensors and not is_usual else usual

    def _check(self) -> None:
        wanted = {
            key: place.tensor_shape(self.types[name].shape)
            for name, place in self._places.items()
            for key in place.keys(self.types[name].shape)
        }
        for key, expected in wanted.items():
            if key not in self._tensors:
                raise InputError(f"{self._model} has no tensor {key}, which its config.json calls for.")
            found = self._slice(key)
            if found.get_shape() != expected or found.get_dtype() not in _DTYPES:
                raise InputError(
                    f"{self._model}: {key} is {found.get_dtype()} {found.get_shape()}, but its config.json calls "
                    f"for floats of shape {expected}."
                )
        if (
            HEAD in self._tensors
            and HEAD not in wanted
            and not self._is_copy(HEAD, self._places["tokens.embedding"].key)
        ):
            raise InputError(f"{self._model}: {HEAD} is not the embedding. Set tie_word_embeddings to false.")
        if strangers := self._tensors.keys() - {HEAD, *wanted}:
            raise InputError(f"{self._model} has the tensor {min(strangers)}, which jaxhp's model has no place for.")

    def _is_copy(self, key: str, of: str) -> bool:
        one, other = self._slice(key), self._slice(of)
        rows = one.get_shape()[0]
        runs = (slice(first, min(first + _COMPARED_ROWS, rows)) for first in range(0, rows, _COMPARED_ROWS))
        return one.get_shape() == other.get_shape() and all(np.array_equal(one[run], other[run]) for run in runs)


def has_weights(model: str) -> bool:
    return any(find_file(model, name) for name in (_SINGLE, _INDEX))


def weight_paths(model: str) -> list[Path]:
    if single := find_file(model, _SINGLE):
        return [single]
    index = find_file(model, _INDEX)
    if not index:
        raise InputError(
            f"{model} has no {_SINGLE} within reach. jaxhp loads no pickles: convert such weights to safetensors."
        )
    found = {name: find_file(model, name) for name in sorted(set(read_json(index).get("weight_map", {}).values()))}
    if missing := [name for name, path in found.items() if not path]:
        raise InputError(f"{model} lacks {missing[0]}, which its {_INDEX} lists. Fetch it again.")
    return [path for path in found.values() if path]


def fingerprint(model: str) -> int:
    """Of a model's weights: of 4 KiB from each MiB, where they are large."""
    digest = 0
    for path in weight_paths(model):
        skipped = 2**20 if path.stat().st_size > 2**24 else 0
        with path.open("rb") as file:
            while piece := file.read(4096):
                digest = zlib.crc32(piece, digest)
                file.seek(skipped, os.SEEK_CUR)
    return digest


def write_weights(
    folder: Path, family: Family, types: Types, read: Callable[[Collection[str]], Mapping[str, np.ndarray]]
) -> None:
    """Writes one safetensors file, or shards with an index. `read(names)` is asked for one file's worth at a time."""
    sharing: defaultdict[str, list[str]] = defaultdict(list)  # the parameters of each place, in the order of its parts
    for name in sorted(types, key=lambda name: place_of(name, family).part):
        sharing[place_of(name, family).key].append(name)
    split = split_state_dict_into_shards_factory(
        dict(sorted(sharing.items())),
        get_storage_size=lambda names: sum(math.prod(types[name].shape) * types[name].dtype.itemsize for name in names),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    weight_map: dict[str, str] = {}
    for filename, keys in split.filename_to_tensors.items():
        arrays = dict(read([name for key in keys for name in sharing[key]]))
        tensors: dict[str, np.ndarray] = {}
        for key in keys:
            first = sharing[key][0]
            joined = np.concatenate([arrays.pop(name).astype(types[name].dtype) for name in sharing[key]], axis=-1)
            tensors |= as_tensors(joined, place_of(first, family))
        save_file(tensors, folder / filename, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, filename)
    if split.is_sharded:
        (folder / _INDEX).write_text(json.dumps({"metadata": split.metadata, "weight_map": weight_map}, indent=2))


def as_tensors(array: np.ndarray, place: Place) -> dict[str, np.ndarray]:
    """`array` holds all the place's parts."""
    array = array.mT if place.transposed else array
    pieces = array if EXPERT in place.key else [array]
    return {key: np.ascontiguousarray(piece) for key, piece in zip(place.keys(array.shape), pieces, strict=True)}
