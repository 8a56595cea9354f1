"""`jaxhp.CustomGPT`: the built-in GPT with some of its parts replaced."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from jaxhp.base.errors import InputError
from jaxhp.models.architecture import Architecture

if TYPE_CHECKING:
    from flax import nnx
    from jax import Array


@dataclass(frozen=True, kw_only=True)
class CustomGPT:
    """The built-in GPT with parts of your own. Pass it to `jaxhp.train` as `model`. The settings still apply.

    Each part sees one sequence, whole, so it trains the same on every mesh.

    Args:
      attention: `attention(q, k, v, head)`, in place of causal softmax attention and its dropout. It gets one head as
        `[position, channel]` arrays in the compute dtype, and the head's number. It must do its own causal masking.
        If it has an argument named `mask`, that gets a `[query, key]` array, true where the query may attend. A model
        with a sliding window or separate documents needs it to.
      mlp: `mlp(width, rngs)` builds an `nnx.Module` for each block, which is called on `[position, width]`.
      loss_terms: functions to add to the loss, by the name under which each is logged. Each gets an object with the
        sequence's `hidden`, `logits`, `targets` and `step`, and returns a value for each position, or one for all.

    Example:
      >>> def z_loss(outputs):
      ...     return 1e-4 * jax.nn.logsumexp(outputs.logits, axis=-1) ** 2
      >>> jaxhp.train(config, model=jaxhp.CustomGPT(loss_terms={"z_loss": z_loss}))
    """

    attention: "Callable[..., Array] | None" = None
    mlp: "Callable[[int, nnx.Rngs], nnx.Module] | None" = None
    loss_terms: "Mapping[str, Callable[[Any], Array]]" = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.loss_terms, Mapping):
            raise InputError("loss_terms must be a dict of functions, by the name under which each is logged.")
        parts: dict[str, object] = {"attention": self.attention, "mlp": self.mlp}
        parts |= {f"loss_terms[{name!r}]": term for name, term in self.loss_terms.items()}
        for name, part in parts.items():
            if part is not None and not callable(part):
                raise InputError(f"{name} is {part!r:.60}, but must be a function.")

    @property
    def replaced(self) -> frozenset[str]:
        return frozenset(name for name, part in vars(self).items() if part)

    def builder(self, arch: Architecture) -> "Callable[..., nnx.Module]":
        from flax import nnx  # a refusal of bad input should not wait for it

        from jaxhp.models.gpt import GPT

        if isinstance(self.attention, nnx.Module):
            raise InputError(
                "a CustomGPT's attention must be a function, with no parameters. For one that has some, build your own "
                "model with jaxhp.layers.Attention(attend=module)."
            )
        return partial(GPT, arch, self.attention, self.mlp)
