"""What the step needs to know of a model and its loss."""

from collections.abc import Iterable
from typing import Protocol

from flax import nnx
from jax import Array

from jaxhp.base.errors import InputError
from jaxhp.core.precision.policy import Rule
from jaxhp.core.weights import Arrays, Weights
from jaxhp.data.sampling.source import Batch
from jaxhp.engine.layout.partition import Partition
from jaxhp.engine.pipeline.stages import Stages

# What a line of metrics holds whatever the task, besides names that begin with `val_`.
RESERVED = (
    *("step", "loss", "grad_norm", "lr", "loss_scale", "skipped", "overflow", "seconds", "tokens", "examples"),
    *("checksum", "spike", "rolled_back_from", "first_sample"),
)


class Task(Protocol):
    """A model and its loss, for one layout and precision. The GPT is one; a user's Flax module is another.

    Attributes:
      partition: the declared parameters, whether each trains, and where it lives.
      policy: the dtype rule of each parameter, by name.
      constants: the model's arrays that are neither trained nor saved, by name.
      example: the `jax.ShapeDtypeStruct`s of one row of a batch.
    """

    partition: Partition
    policy: dict[str, Rule]
    constants: Arrays
    example: Batch

    def initial_params(self, seed: Array) -> Arrays:
        """Returns the float32 parameters before step 1, in stored form. It is traced under a `jit` that shards them."""

    def stages(self, shared: Weights, training: bool) -> Stages:
        """Returns the loss, cut for the pipeline. It is called inside `shard_map`.

        Args:
          shared: the weights outside the blocks, for anything that needs no gradient.
          training: False for validation.
        """

    def has_inner_loops(self, training: bool) -> bool:
        """Whether its stages hold a loop or a branch with collectives inside (see `spmd.ordering`)."""

    def module(self, params: Arrays) -> nnx.Module:
        """Returns the Flax model with these whole parameters, by name, ready for inference."""

    def describe(self) -> dict[str, str]:
        """Returns the rows about the model that a run prints as it opens, by their heading."""


def require_metric_names(names: Iterable[object], taken: tuple[str, ...] = ()) -> None:
    """`taken` are the names that the task logs itself."""
    for name in names:
        if not isinstance(name, str) or name in RESERVED + taken or name.startswith("val_"):
            raise InputError(
                f"a metric is named {name!r}, but a name must be text, not begin with val_, and be none of jaxhp's "
                f"own: {', '.join(sorted(RESERVED + taken))}."
            )
