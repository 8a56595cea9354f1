"""The public embedding table."""

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxhp.base.errors import InputError
from jaxhp.core.parameters import declare
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.tensor import require_divisible
from jaxhp.core.weights import product


class Embed(nnx.Module):
    """A table of vectors, like `nnx.Embed`. Each `tensor` device holds some of the features of every row.

    Args:
      num_embeddings: the number of rows, such as the size of a vocabulary.
      features: the size of each, which the `tensor` axis must divide.
      rngs: draws the table, which is normal with a variance of `1 / features`.
    """

    dtype: DTypeLike | None = None  # to compute in, as in Flax's layers

    def __init__(self, num_embeddings: int, features: int, *, rngs: nnx.Rngs) -> None:
        self.embedding = declare(0.0, features**-0.5, rngs, rows=num_embeddings, hidden=features)
        self.features = features

    def __call__(self, ids: Array) -> Array:
        """The rows with these numbers: `[..., features]`."""
        return c.gather(jnp.take(self._table(ids), ids, axis=0), "tensor", -1, to="invarying")

    def attend(self, x: Array) -> Array:
        """The product of `[..., features]` with every row, in float32: the logits of a tied output layer."""
        table = self._table(x)
        own = c.own_part(x.astype(table.dtype), "tensor", -1).reshape(-1, table.shape[1])
        return c.psum(product("tf,vf->tv", own, table, jnp.float32), "tensor").reshape(*x.shape[:-1], -1)

    def _table(self, given: Array) -> Array:
        if "tensor" in c.varying_axes(given):
            raise InputError(
                "parallel.sequence gives each tensor device other positions, but an Embed needs the same on all. Use "
                "TokenEmbedding, PositionEmbedding and Logits, or turn that off."
            )
        require_divisible("an Embed's number of features", self.features)
        return jnp.asarray(self.embedding.get_value(), self.dtype)
