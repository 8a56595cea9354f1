"""Between Hugging Face's safetensors and our parameters."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.numpy import save_file

from jaxhp.base.config.families import Family
from jaxhp.base.errors import InputError
from jaxhp.base.names import split_name
from jaxhp.models.hf.places import EXPERT, HEAD, TEXT, Place, is_derived, joined, places_of, text_keys
from jaxhp.models.hf.tensors import INDEX, Tensor, open_tensors

SHARD_BYTES = 5 * 10**9
_DTYPES = {"F64": np.float32, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}  # to read each as
_COMPARED_ROWS = 4096  # at a time
_TOKENS = "tokens.embedding"

Types = Mapping[str, jax.ShapeDtypeStruct]  # by the parameters' names


class WeightFiles:
    """Reads any part of any parameter, so that a host reads only its devices' shards.

    Attributes:
      types: of the parameters that the model's config.json calls for, in the dtypes of the files.
      untouched: the tensors that are none of those, such as a vision tower's, by their names in the files.
    """

    def __init__(self, model: str, family: Family, types: Types) -> None:
        self._model, self._family, self.types = model, family, types
        stored = {key: tensor for key, tensor in open_tensors(model).items() if not is_derived(key)}
        self._stored_keys = text_keys(stored, family)
        self._tensors = {usual: stored[key] for usual, key in self._stored_keys.items()}
        self._is_fused = any("gate_up_proj" in key for key in self._tensors if not self._is_unused(key))
        self._places = places_of(shapes_of(types), family, self._is_fused)
        if "head.embedding" not in types and self._places[_TOKENS].key not in self._tensors and HEAD in self._tensors:
            self._places[_TOKENS] = self._places[_TOKENS]._replace(key=HEAD)
        used = {self._stored_keys.get(key) for key in (HEAD, *self._checked_keys())}
        self.untouched = {key: tensor for key, tensor in stored.items() if key not in used}
        self.types = {name: one.update(dtype=self._dtype(name)) for name, one in types.items()}

    def read(self, like: Types) -> dict[str, jax.Array]:
        """With the shardings of `like`."""
        return {
            name: jax.make_array_from_callback(
                one.shape, one.sharding, partial(self._part, name), self.types[name].dtype
            )
            for name, one in like.items()
        }

    def places_for(self, types: Types) -> dict[str, Place]:
        """Where files in the same form as these would have such parameters."""
        places = places_of(shapes_of(types), self._family, self._is_fused)
        if not any(TEXT in key for key in self._stored_keys.values()):
            return places
        is_outermost = any(key.startswith(TEXT) for key in self._stored_keys.values())  # as transformers 4 has it
        old, new = ("^", TEXT) if is_outermost else (r"^model\.", f"model.{TEXT}")
        return {name: place._replace(key=re.sub(old, new, place.key)) for name, place in places.items()}

    def _dtype(self, name: str) -> np.dtype:
        dtypes = {_DTYPES[self._tensors[key].dtype] for key in self._places[name].keys(self.types[name].shape)}
        return np.dtype(dtypes.pop() if len(dtypes) == 1 else np.float32)

    def _part(self, name: str, index: tuple[slice, ...] | None) -> np.ndarray:
        assert index is not None
        place, shape = self._places[name], self.types[name].shape
        *rows, _ = (slice(*part.indices(length)[:2]) for part, length in zip(index, shape, strict=True))
        columns = place.columns[index[-1]]
        parts = tuple(place.turned([*rows, slice(columns[0], columns[-1] + 1)]))
        if EXPERT in place.key:
            found = np.stack([self._tensors[key].part(parts[1:]) for key in place.keys(shape)[parts[0]]])
        else:
            found = self._tensors[place.key].part(parts)
        return found.swapaxes(place.swapped, -1)[..., :: columns.step].astype(self.types[name].dtype)

    def _checked_keys(self) -> Collection[str]:
        """Those of the parameters."""
        wanted = {
            key: place.tensor_shape(self.types[name].shape)
            for name, place in self._places.items()
            for key in place.keys(self.types[name].shape)
        }
        for key, expected in wanted.items():
            if not (found := self._tensors.get(key)):
                raise InputError(f"{self._model} has no tensor {key}, which its config.json calls for.")
            if found.shape != expected or found.dtype not in _DTYPES:
                raise InputError(
                    f"{self._model}: {key} is {found.dtype} {found.shape}, but its config.json calls "
                    f"for floats of shape {expected}."
                )
        tokens = self._tensors[self._places[_TOKENS].key]
        if HEAD in self._tensors and HEAD not in wanted and not _are_equal(self._tensors[HEAD], tokens):
            raise InputError(f"{self._model}: {HEAD} is not the embedding. Set tie_word_embeddings to false.")
        if strangers := [key for key in self._tensors.keys() - {HEAD, *wanted} if not self._is_unused(key)]:
            raise InputError(f"{self._model} has the tensor {min(strangers)}, which jaxhp's model has no place for.")
        return wanted

    def _is_unused(self, key: str) -> bool:
        """Whether the family's files may hold such a tensor for other programs."""
        return bool(self._unused.fullmatch(key))

    @cached_property
    def _unused(self) -> re.Pattern[str]:
        layers = len({split_name(name)[0] for name in self.types} - {None})
        return re.compile(self._family.untouched.format(layers=layers))


def shapes_of(types: Types) -> dict[str, tuple[int, ...]]:
    return {name: one.shape for name, one in types.items()}


def _are_equal(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape:
        return False
    rows, width = one.shape
    runs = (
        (slice(first, min(first + _COMPARED_ROWS, rows)), slice(0, width)) for first in range(0, rows, _COMPARED_ROWS)
    )
    return all(np.array_equal(one.part(run), other.part(run)) for run in runs)


def write_weights(
    folder: Path,
    places: Mapping[str, Place],
    types: Types,
    read: Callable[[Collection[str]], Mapping[str, np.ndarray]],
    untouched: Mapping[str, Tensor],
) -> None:
    """Writes one safetensors file, or shards with an index. `read(names)` is asked for one file's worth at a time."""
    sharing: defaultdict[str, list[str]] = defaultdict(list)  # the parameters of each tensor
    for name in types:
        sharing[places[name].key].append(name)
    sizes = {key: sum(types[name].size * types[name].dtype.itemsize for name in sharing[key]) for key in sharing}
    sizes |= {key: tensor.bytes for key, tensor in untouched.items()}
    split = split_state_dict_into_shards_factory(
        {key: [sizes[key]] for key in sorted(sizes)},
        get_storage_size=sum,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    weight_map: dict[str, str] = {}
    for filename, keys in split.filename_to_tensors.items():
        tensors = {key: np.asarray(untouched[key].whole(), order="C") for key in keys if key in untouched}
        ours = [sharing[key] for key in keys if key not in untouched]
        arrays = dict(read([name for names in ours for name in names]))
        for names in ours:
            parts = {places[name]: arrays.pop(name).astype(types[name].dtype) for name in names}
            tensors |= places[names[0]].tensors(joined(parts))
        save_file(tensors, folder / filename, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, filename)
    if split.is_sharded:
        (folder / INDEX).write_text(json.dumps({"metadata": split.metadata, "weight_map": weight_map}, indent=2))
