"""The public dense layer."""

from flax import nnx
from jax import Array

from jaxhp.core.call import Call
from jaxhp.core.spmd import collectives as c
from jaxhp.layers.dense import Dense, residual_of


class Linear(Dense):
    """`x @ kernel + bias`, like `nnx.Linear`. Each `tensor` device computes some of the outputs, and all gather them.

    Args:
      in_features: the size of the input's last dimension.
      out_features: that of the output. The `tensor` axis need not divide it.
      use_bias: whether to add a bias.
      std: the kernel's initial deviation. By default, 1 over the root of `in_features`.
      rngs: draws the kernel. Without it, the layer has values only in a run.
    """

    writes_stream = True

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        std: float | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(
            use_bias, in_features**-0.5 if std is None else std, rngs, width=in_features, hidden=out_features
        )
        self.out_features = out_features

    def __call__(self, x: Array, call: Call | None = None) -> Array:  # type: ignore[override]
        """From `[..., in_features]` to `[..., out_features]`. In a `Model`, pass the `call`."""
        residual = residual_of(call, self)
        columns = super().__call__(residual.enter(x))
        return residual.own(c.gather(columns, "tensor", -1, to="invarying")[..., : self.out_features])
