"""A user's data set of token ids as a `Source` for a language model."""

import numpy as np

from jaxhp.base.errors import InputError
from jaxhp.core.batches import Tokens, describe
from jaxhp.data.sampling.examples import Examples, Indexed


class TokenExamples(Examples):
    """An example is `context + 1` token ids, alone or with a weight for each target."""

    def __init__(self, data: Indexed, name: str, context: int, vocab: int) -> None:
        self._context, self._vocab = context, vocab
        super().__init__(data, name)

    def batch(self, numbers: np.ndarray) -> Tokens:
        (ids, loss_weights, _), present = super().batch(numbers)
        return Tokens(ids, np.where(present[:, None], loss_weights, np.float32(0)))

    def _read(self, number: int) -> Tokens:
        example, context = super()._read(number), self._context
        parts = example if isinstance(example, tuple) else (example, np.ones(context, np.float32))
        if [np.shape(part) for part in parts] != [(context + 1,), (context,)] or parts[0].dtype.kind not in "iu":
            raise InputError(
                f"{self._name}[{number}] is {describe(example):.300}, but the model takes {context + 1} integer "
                f"token ids (model.context + 1), or a tuple of those and {context} loss weights."
            )
        return Tokens(*_checked(f"{self._name}[{number}]", parts[0], parts[1], self._vocab))


class TokenRecords(Examples):
    """An example is a dict with `ids`, of one sequence or of several as rows, and with any other numbers."""

    def __init__(self, data: Indexed, name: str, context: int, vocab: int) -> None:
        self._context, self._vocab = context, vocab
        super().__init__(data, name)

    def _read(self, number: int) -> dict[str, np.ndarray]:
        example, context, where = super()._read(number), self._context, f"{self._name}[{number}]"
        ids = np.asarray(example.get("ids", ()) if isinstance(example, dict) else ())
        targets = (*ids.shape[:-1], context)
        is_whole = ids.ndim in (1, 2) and ids.shape[-1] == context + 1 and ids.dtype.kind in "iu"
        if not is_whole or np.shape(weights := example.get("loss_weights", np.ones(targets))) != targets:
            raise InputError(
                f"{where} is {describe(example):.300}, but needs `ids`: {context + 1} integers (model.context + 1), or "
                f"rows of that many. `loss_weights`, if it has them, are {context} for each row."
            )
        ids, weights = _checked(where, ids, weights, self._vocab)
        return example | {"ids": ids, "loss_weights": weights}


def _checked(where: str, ids: np.ndarray, loss_weights: np.ndarray, vocab: int) -> tuple[np.ndarray, np.ndarray]:
    if ids.min() < 0 or ids.max() >= vocab:
        raise InputError(
            f"{where} holds token ids from {ids.min()} to {ids.max()}, but the vocabulary has "
            f"{vocab}. Set model.vocab or data.tokenizer."
        )
    if not np.isfinite(loss_weights).all():
        raise InputError(f"{where} has a loss weight that is not finite.")
    return ids.astype(np.int32), loss_weights.astype(np.float32)
