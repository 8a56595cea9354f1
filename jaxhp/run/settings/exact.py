"""What `exact` asks of a layout, and what it binds a run to."""

import math
from dataclasses import replace

from jaxhp.base.arithmetic import divisors, one_of
from jaxhp.base.config.flat import RULES, Flat
from jaxhp.base.config.layout import MICROBATCH_TOKENS, Layout, MeshShape, parse_mesh
from jaxhp.base.config.settings import BatchSettings
from jaxhp.base.errors import InputError
from jaxhp.run.settings.resume import changes

SHARED_BY = 24  # the default microbatch suits any number of replicas that divides this, if it divides the batch
MOST_TERMS = 2**18  # with more, the bins of an `ExactSum` would be too narrow to hold a float32


def with_microbatch(batch: BatchSettings, mesh: MeshShape, context: int) -> BatchSettings:
    """Chooses the microbatch, unless it is given, whatever `data` and `fsdp` are, and checks that they fit it."""
    if batch.local or batch.accumulation:
        return batch
    groups = mesh.data * mesh.fsdp
    micro = batch.micro or _default_microbatch(batch.size, mesh, context)
    count, left_over = divmod(batch.size, micro * mesh.expert)
    if not left_over and count % groups and batch.size % mesh.replicas == 0:
        smaller = math.gcd(micro, batch.size // mesh.replicas)
        raise InputError(
            f"under exact the microbatch belongs to the run. It has {micro} of the batch's {batch.size} examples, so "
            f"the mesh's data x fsdp ({groups}) must divide {count}. Make that {one_of(divisors(count))}, or start a "
            f"new run with --batch.micro {smaller}."
        )
    return batch.model_copy(update={"micro": micro})


def _default_microbatch(size: int, mesh: MeshShape, context: int) -> int:
    most = max(MICROBATCH_TOKENS * mesh.context // context, 1)
    share = size // math.gcd(size, SHARED_BY * mesh.expert * mesh.pipe)
    return max(micro for micro in divisors(share) if micro <= most)


def require_few_terms(layout: Layout) -> None:
    if layout.terms > MOST_TERMS:
        count = layout.batch // layout.micro
        raise InputError(
            f"a step has {count:,} microbatches, but on this mesh exact can sum {count * MOST_TERMS // layout.terms:,} "
            "at most. Raise --batch.micro."
        )


def other_bits(stored: Flat, in_force: Flat, platform: str) -> str | None:
    """Names a difference by which the two would give other bits, even under `exact`."""
    old, new = (replace(parse_mesh(settings["mesh"]), data=1, fsdp=1).sizes for settings in (stored, in_force))
    found = {f"the mesh's {axis} axis": f"{old[axis]} -> {new[axis]}" for axis in old if old[axis] != new[axis]}
    found |= {key: change for key, change in changes(stored, in_force).items() if RULES[key].get("decides_bits")}
    if platform == "gpu" and "parallel.attention" not in stored:  # this is the run's first trial of cuDNN
        found.pop("parallel.attention", None)
    return next((f"{what} ({change})" for what, change in found.items()), None)


def refuse_other_bits(stored: Flat, in_force: Flat, platform: str) -> None:
    if stored.get("exact") and in_force["exact"] and (difference := other_bits(stored, in_force, platform)):
        raise InputError(
            f"the run in --out is exact, and a change of {difference} would change its bits. Leave that as it was, or "
            "go on to within rounding with --no-exact."
        )
