"""What a batch looks like, to the data that gives it and to the objective that reads it."""

from types import ModuleType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

Example: TypeAlias = Any  # a pytree of arrays
Batch: TypeAlias = Any  # a pytree of arrays, each [example, ...]
AnyArray = TypeVar("AnyArray")

MOST_DOCUMENTS = 64  # in a window, for cuDNN's attention


class Tokens(NamedTuple):
    """A batch for a language model."""

    ids: np.ndarray  # int32 [example, context + 1]
    loss_weights: np.ndarray  # float32 [example, context]: one for each target
    positions: np.ndarray | None = None  # int32 [example, context]: each input's, in its document, if they are separate


class Rows(NamedTuple):
    """A batch of any other examples."""

    examples: Example  # each leaf is [example, ...]
    present: np.ndarray  # bool [example]: False for padding


def real_tokens(loss_weights: AnyArray, xp: ModuleType) -> AnyArray:
    """Which of the `ids` are not padding, which is all that follows a row's last target. With NumPy or `jax.numpy`."""
    ids = xp.arange(xp.shape(loss_weights)[1] + 1)[None]
    last = xp.where(loss_weights != 0, ids[:, 1:], -1).max(1, keepdims=True)
    return ids <= last


def describe(example: Example) -> str:
    """Its structure, dtypes and shapes, as in `{image: float32[8, 8], label: int32[]}`."""
    import jax  # preparing data does without it

    return repr(jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", example)).replace("'", "")
