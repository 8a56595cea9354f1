"""Where sequences are not packed, a batch is cut to the shortest of a few lengths that holds it."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxhp.base.arithmetic import round_up
from jaxhp.base.runtime import cluster
from jaxhp.core.batches import Batch, Rows
from jaxhp.run.settings.objective import form_for
from jaxhp.run.settings.recipe import Recipe

LENGTHS, SHORTEST = 4, 64  # each takes a compilation
UNIT, UNIT_ON_CPU = 128, 16  # the fused kernels work in such blocks


def lengths_for(recipe: Recipe) -> list[int]:
    """Ascending, up to the context. A user's layers may work at that length only."""
    context, mesh = recipe.context, recipe.layout.mesh
    if form_for(recipe.config) == "windows" or not recipe.costs:
        return [context]
    unit = np.lcm(UNIT_ON_CPU if recipe.platform == "cpu" else UNIT, mesh.context * mesh.tensor).item()
    shares = (max(context * share // LENGTHS, SHORTEST) for share in range(1, LENGTHS + 1))
    return sorted({min(round_up(share, unit), context) for share in shares})


def shortened(batch: Batch, lengths: Sequence[int]) -> Batch:
    """This process's rows of it. The length follows from the whole batch, and so is the same on any replicas."""
    if len(lengths) == 1:
        return batch
    weights = batch.examples["loss_weights"] if isinstance(batch, Rows) else batch.loss_weights
    needed = len(np.trim_zeros(weights.reshape(-1, lengths[-1]).any(0), "b"))
    needed = max(cluster.exchange(needed))
    return cut_by(batch, lengths[-1] - min(length for length in lengths if length >= needed))


def cut_by(batch: Batch, positions: int) -> Batch:
    return jax.tree.map(lambda leaf: leaf[..., : leaf.shape[-1] - positions] if leaf.ndim > 1 else leaf, batch)
