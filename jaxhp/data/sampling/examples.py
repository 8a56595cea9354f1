"""A user's data set as a `Source`: anything with a length whose items are pytrees of arrays."""

import hashlib
import threading
from collections.abc import Mapping
from numbers import Number
from typing import Protocol

import jax
import numpy as np
from jax.tree_util import KeyPath, keystr

from jaxhp.base.errors import InputError, first_line
from jaxhp.core.batches import Batch, Example, Rows, describe

FINGERPRINTED = 32  # examples, spread evenly through the data


class Indexed(Protocol):
    """A list, a Grain source, or a Hugging Face or PyTorch data set."""

    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> Example: ...


class Examples:
    """Checks each example against the first. `name` is what the user calls the data, such as `validation`."""

    def __init__(self, data: Indexed, name: str) -> None:
        if isinstance(data, tuple | Mapping):
            raise InputError(
                f"{name} is a {type(data).__name__}, which may hold columns, but must hold one example at each index. "
                "For arrays of inputs and targets, pass `list(zip(inputs, targets))`."
            )
        if isinstance(data, str | bytes) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
            raise InputError(
                f"{name} is a {type(data).__name__}, but must have a length and give an example for each index, as a "
                "list does. Only then can every layout, and a resumed run, see the same examples. Of a DataLoader, "
                "pass its `dataset`."
            )
        if len(data) == 0:
            raise InputError(f"{name} has no examples.")
        self._data, self._name, self._length = data, name, len(data)
        self._reading = threading.Lock()  # a data set may hold an open file
        self.first = self._read(0)
        self._first_type = _type(self.first)
        self._fingerprint: str | None = None

    def __len__(self) -> int:
        return self._length

    def batch(self, numbers: np.ndarray) -> Batch:
        examples = [self._checked(number) if number >= 0 else self.first for number in numbers.tolist()]
        return Rows(jax.tree.map(lambda *rows: np.stack(rows), *examples), numbers >= 0)

    def fingerprint(self) -> str:
        if self._fingerprint is None:
            self._fingerprint = self._digest()
            if self._digest() != self._fingerprint:
                raise InputError(
                    f"{self._name} gives another example when the same index is read again, so no run on it could be "
                    "repeated or resumed. Seed its randomness by the index, or augment inside the model, from its rngs."
                )
        return self._fingerprint

    def require_like(self, other: "Examples") -> None:
        other._require_like_first(self.first, f"{self._name}[0]")

    def _digest(self) -> str:
        digest = hashlib.sha256(str(self._length).encode())
        for number in np.unique(np.linspace(0, self._length - 1, FINGERPRINTED).astype(int)).tolist():
            for leaf in jax.tree.leaves(self._checked(number)):
                digest.update(leaf.tobytes())
        return digest.hexdigest()

    def _checked(self, number: int) -> Example:
        example = self._read(number)
        self._require_like_first(example, f"{self._name}[{number}]")
        return example

    def _require_like_first(self, example: Example, where: str) -> None:
        if _type(example) != self._first_type:
            raise InputError(
                f"{where} is {describe(example):.300}, but {self._name}[0] is {describe(self.first):.300}. "
                "Pad or convert the examples so that all are alike."
            )

    def _read(self, number: int) -> Example:
        where = f"{self._name}[{number}]"
        try:
            with self._reading:
                example = self._data[number]
                example = dict(example) if isinstance(example, Mapping) else example
                # Copied before the lock is released, in case the data set fills one buffer again and again.
                example = jax.tree.map(lambda leaf: np.asarray(leaf).copy(), example, is_leaf=_is_list_of_numbers)
        except Exception as error:
            raise InputError(f"{where} cannot be read ({type(error).__name__}: {first_line(error)}).") from error
        return jax.tree.map_with_path(lambda path, leaf: _narrowed(where, path, leaf), example)


def _type(example: Example) -> object:
    leaves, structure = jax.tree.flatten(example)
    return structure, [(leaf.dtype, leaf.shape) for leaf in leaves]


def _is_list_of_numbers(node: object) -> bool:
    """Hugging Face gives an array as a list, or as a list of lists."""
    return isinstance(node, list) and bool(node) and (isinstance(node[0], Number) or _is_list_of_numbers(node[0]))


def _narrowed(where: str, path: KeyPath, leaf: np.ndarray) -> np.ndarray:
    """In the dtype that JAX would give it: 64 bits become 32."""
    if leaf.dtype.kind in "OSUMm":
        raise InputError(f"{where}{keystr(path)} is {leaf.tolist()!r:.60}, but must be numbers. Encode it or drop it.")
    narrow = leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype), copy=False)
    if leaf.dtype.kind in "iu" and not np.array_equal(narrow, leaf):
        raise InputError(f"{where}{keystr(path)} holds an integer too large for {narrow.dtype}.")
    return narrow
