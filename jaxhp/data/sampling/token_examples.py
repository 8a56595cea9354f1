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
        ids, loss_weights = parts
        if ids.min() < 0 or ids.max() >= self._vocab:
            raise InputError(
                f"{self._name}[{number}] holds token ids from {ids.min()} to {ids.max()}, but the vocabulary has "
                f"{self._vocab}. Set model.vocab or data.tokenizer."
            )
        if not np.isfinite(loss_weights).all():
            raise InputError(f"{self._name}[{number}] has a loss weight that is not finite.")
        return Tokens(ids.astype(np.int32), loss_weights.astype(np.float32))
