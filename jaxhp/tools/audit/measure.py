"""Measures one batch in the chosen precision against float32."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxhp.core.batches import Batch
from jaxhp.engine.step.step import State
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.setup.program import Program

LOWEST_POWER, HIGHEST_POWER = -16, 100  # the loss scales that are tried, as powers of two
NEGLIGIBLE = 1e-6  # of the global norm: a key bias has a true gradient of zero, and so only noise to compare


@dataclass(frozen=True)
class ParameterAudit:
    dtype: str
    rule: str
    largest: float  # of its values
    underflow: float  # the share of its gradient's entries that are zero, but not in float32
    headroom: int | None  # doublings of the loss scale before its gradient overflows; None if it always does
    error: float  # of its gradient against float32, relative


@dataclass(frozen=True)
class Audit:
    compute: str
    loss_scale: float
    loss: float
    float32_loss: float
    parameters: dict[str, ParameterAudit]
    blocks: dict[str, dict[str, float]]  # the largest activation in each of its layers and in its `output`, in float32


class Auditor:
    """Holds the float32 reference for one state and batch, to measure any precision against."""

    def __init__(self, recipe: Recipe, mesh: Mesh, own: OwnParts, state: State, batch: Batch) -> None:
        self.mesh, self.own, self.state, self.batch = mesh, own, state, batch
        reference = Program(replace(recipe, compute="float32", scale_mode="off"), mesh, own, audits=True)
        self.partition = reference.partition
        self.exact, (loss, _, statistics, *_) = reference.gradients(state._replace(scale=reference.first_scale), batch)
        self.loss, peaks = float(loss), jax.device_get(statistics.peaks)
        order = sorted(peaks, key=lambda name: name == "output")
        self.blocks = {
            f"blocks.{layer}": {
                name: float(peaks[name][layer]) for name in order if peaks[name][layer] or name == "output"
            }
            for layer in range(self.partition.depth)
        }

    def measure(self, recipe: Recipe, scale: float | None = None) -> Audit:
        """At the loss scale `scale`, or else at the one that the recipe starts with."""
        program = Program(recipe, self.mesh, self.own, audits=True)
        scale = scale or float(program.first_scale.scale)

        @cache
        def at(doublings: int) -> tuple[float, dict[str, Any]]:
            scaled = replace(program.first_scale, scale=np.float32(scale * 2.0**doublings))
            gradients, (loss, *_) = program.gradients(self.state._replace(scale=scaled), self.batch)
            return float(loss), self.partition.by_parameter(jax.device_get(compare(gradients, self.exact, params)))

        params = self.state.params
        compare = jax.jit(partial(self.partition.reduce_rows, _compare), out_shardings=program.shardings(jax.P()))
        loss, found = at(0)
        whole = math.sqrt(sum(float(row["exact"]) for row in found.values()))
        lowest, highest = (power - round(math.log2(scale)) for power in (LOWEST_POWER, HIGHEST_POWER))
        parameters = {}
        for name, row in found.items():
            norm = math.sqrt(row["exact"])
            matters = norm > NEGLIGIBLE * whole or not name.endswith(".key.bias")
            parameters[name] = ParameterAudit(
                dtype=program.task.policy[name].stored.name,
                rule=program.task.policy[name].reason if recipe.compute != "float32" else "float32",
                largest=float(row["largest"]),
                underflow=float(row["lost"] / max(row["nonzero"], 1)) * matters,
                headroom=_last(lambda n, name=name: at(n)[1][name]["finite"], lowest, highest),  # type: ignore[misc]
                error=math.sqrt(row["error"]) / ((norm if matters else whole) or 1),
            )
        return Audit(recipe.compute, scale, loss, self.loss, parameters, self.blocks)


def _compare(dims: tuple[int, ...], found: Array, exact: Array, values: Array) -> dict[str, Array]:
    return {
        "finite": jnp.isfinite(found).all(dims),
        "nonzero": (exact != 0).sum(dims),
        "lost": ((exact != 0) & (found == 0)).sum(dims),
        "exact": jnp.square(exact).sum(dims),
        "error": jnp.square(found - exact).sum(dims),
        "largest": jnp.abs(values).max(dims),
    }


def _last(holds: Callable[[int], bool], low: int, high: int) -> int | None:
    """The largest number from `low` to `high` for which `holds`, by bisection."""
    if not holds(low):
        return None
    return low + bisect.bisect_left(range(low + 1, high + 1), True, key=lambda number: not holds(number))
