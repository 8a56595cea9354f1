"""Whatever a language model's `read_out` returns, as a `TokenOutput`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhp.base.errors import InputError
from jaxhp.core.call import Call
from jaxhp.core.outline import Text
from jaxhp.core.protocols import Losses, Parts, TokenOutput
from jaxhp.core.spmd import collectives as c


def token_output(output: TokenOutput | Array, text: Text, call: Call) -> TokenOutput:
    if isinstance(output, Array):
        if output.ndim != 3:
            raise InputError(f"read_out returns the shape {output.shape}, but must return [example, position, vocab].")
        is_part = output.shape[1] != call.length // c.size("context")  # `TokenOutput.whole` has gathered its positions
        output = Whole((call.residual.whole(output) if is_part else output).astype(jnp.float32))
    if output.vocab < text.vocab:
        raise InputError(
            f"the model has logits for {output.vocab:,} tokens, but the data has {text.vocab:,}. Build it "
            "with that many: a builder's argument `vocab` is given the number."
        )
    return output


@dataclass(frozen=True)
class Whole:
    """A `TokenOutput` of logits that the model has computed itself."""

    logits: Array
    hidden: None = None

    @property
    def vocab(self) -> int:
        return self.logits.shape[-1]

    def whole(self) -> Array:
        return self.logits

    def in_parts(self) -> Parts:
        return Parts(self.logits, lambda logits: logits)

    def cross_entropy(self, targets: Array, weights: Array, z_weight: float) -> Losses:
        if self.logits.shape[:-1] != targets.shape:
            raise InputError(
                f"read_out returns the shape {self.logits.shape}, but must return [example, position, vocab]."
            )
        log_total, top = jax.nn.logsumexp(self.logits, -1), self.logits.max(-1)
        chosen = jnp.take_along_axis(self.logits, targets[..., None], -1)[..., 0]
        z_loss = (z_weight * log_total**2 * jnp.abs(weights)).sum()
        ties = (self.logits == top[..., None]).sum(-1, jnp.float32)
        right = jnp.where((chosen == top) & (weights != 0), 1 / ties, 0).sum()
        return Losses(((log_total - chosen) * weights).sum() + z_loss, *lax.stop_gradient((z_loss, right)))
