"""Ranks the layouts of a number of devices that fit."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from jaxhp.base.arithmetic import divisors
from jaxhp.base.config.chips import Chip
from jaxhp.base.config.flat import RULES, Flat
from jaxhp.base.config.layout import Layout, MeshShape, parse_mesh, resolve_layout
from jaxhp.base.config.settings import BatchSettings, ParallelSettings
from jaxhp.base.errors import InputError
from jaxhp.core.outline import Costs, DeviceSizes
from jaxhp.engine.layout.partition import Partition
from jaxhp.engine.layout.sizes import device_sizes
from jaxhp.layers.attention.kernels import kernel_on
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.setup.fitting import ALLOWED, MOST_TOKENS, placed
from jaxhp.run.setup.model import BuiltModel
from jaxhp.run.setup.own import BUILT_IN
from jaxhp.tools.plan.figures import SearchRow
from jaxhp.tools.plan.timing import approximate_counts, estimate_seconds

TIE = 0.02  # times this close are as good as equal: the simpler layout wins
ABOUT_AS_FAST = 1.1  # times the step's time, on fewer devices
LAYOUT_KEYS = tuple(key for key, rules in RULES.items() if rules.get("planned"))


@dataclass(frozen=True)
class Candidate:
    layout: Layout
    memory: int
    seconds: float

    @property
    def kind(self) -> tuple[str, ...]:
        """The axes that it uses to split the model."""
        return tuple(axis for axis, size in self.layout.mesh.sizes.items() if size > 1 and axis != "data")

    @property
    def techniques(self) -> int:
        """How many things it does beyond data parallelism. Each is a way for the estimate to be wrong."""
        layout = self.layout
        extras = [layout.recompute != "none", layout.interleave > 1, layout.zero_stage > 1]
        return len(self.kind) + sum(extras)

    def row(self) -> SearchRow:
        layout = self.layout
        return {
            "mesh": str(layout.mesh),
            "devices": layout.mesh.devices,
            "micro": layout.micro,
            "zero": layout.zero_stage or None,
            "recompute": layout.recompute,
            "interleave": layout.interleave,
            "memory_bytes": self.memory,
            "estimated_step_seconds": self.seconds,
        }


def layout_settings(layout: Layout) -> Flat:
    """Without those that would have no effect."""
    settings: Flat = {"mesh": str(layout.mesh), "batch.size": layout.batch, "batch.micro": layout.micro}
    settings |= {"parallel.recompute": layout.recompute} | ({"parallel.zero": layout.zero} if layout.zero_stage else {})
    return settings | {"parallel.sequence": layout.sequence, "parallel.interleave": layout.interleave}


def search(recipe: Recipe, chip: Chip, devices: int, pinned: Flat) -> list[Candidate]:
    """The best layout of each kind, best first. `pinned` holds the layout settings that may not vary."""
    batch, compute, costs = recipe.layout.batch, recipe.compute, recipe.costs
    assert costs, "the command takes no code of the user's"
    if not recipe.is_plain:
        raise InputError(
            f"--devices ranks layouts by their time, which is not known for {recipe.config.objective}. Give --mesh."
        )
    model, found = BuiltModel(recipe, BUILT_IN), []
    shapes = set(model.attention().values())
    sizes: dict[tuple[MeshShape, int, bool, int], DeviceSizes] = {}
    for layout in _layouts(recipe, _meshes(devices, costs, pinned.get("mesh")), pinned):
        layout = replace(layout, attention=recipe.layout.attention)
        key = (layout.mesh, layout.interleave, layout.zero > 1, layout.unroll)
        if key not in sizes:
            sizes[key] = device_sizes(Partition(model.declared, layout))
        there = placed(recipe, layout, sizes[key], {shape: kernel_on(chip, shape, layout, compute) for shape in shapes})
        seconds = estimate_seconds(approximate_counts(costs, there), costs, there, chip, compute)
        memory = costs.memory(there)["total"]
        found.append(Candidate(layout, memory, seconds))
    if not found:
        raise InputError(f"no layout of {devices} devices divides this model and a batch of {batch}. Change one.")
    fitting = [candidate for candidate in found if candidate.memory <= chip.usable_memory]
    # If it can, it leaves the margin that `train` leaves when it chooses a microbatch.
    fitting = [candidate for candidate in fitting if candidate.memory <= ALLOWED * chip.usable_memory] or fitting
    fastest = min((candidate.seconds for candidate in fitting), default=1)
    best: dict[tuple[str, ...], Candidate] = {}
    for candidate in sorted(fitting, key=lambda c: ((c.seconds / fastest - 1) // TIE, c.techniques, c.seconds)):
        best.setdefault(candidate.kind, candidate)
    return list(best.values())


def on_fewer_devices(best: Candidate, search_on: Callable[[int], list[Candidate]]) -> Candidate | None:
    """Halves the devices for as long as some layout stays about as fast as `best`, and returns the last."""
    found, devices = None, best.layout.mesh.devices
    while devices % 2 == 0:
        devices //= 2
        try:
            ranked = search_on(devices)
        except InputError:  # no layout divides the model, or has what is pinned
            break
        if not ranked or ranked[0].seconds > ABOUT_AS_FAST * best.seconds:
            break
        found = ranked[0]
    return found


def _meshes(devices: int, costs: Costs, pinned: str | None) -> Iterator[MeshShape]:
    if pinned:
        mesh = parse_mesh(pinned).filled(devices)
        if mesh.devices != devices:
            raise InputError(f"mesh {mesh} has {mesh.devices} devices, but --devices is {devices}. Leave one out.")
        yield mesh
        return
    inner_axes = itertools.product(*map(costs.axis_sizes().__getitem__, ("tensor", "pipe", "expert", "context")))
    for tensor, pipe, expert, context in inner_axes:
        rest, left_over = divmod(devices, tensor * pipe * expert * context)
        if not left_over:
            yield from (MeshShape(rest // fsdp, fsdp, expert, pipe, tensor, context) for fsdp in divisors(rest))


def _layouts(recipe: Recipe, meshes: Iterator[MeshShape], pinned: Flat) -> Iterator[Layout]:
    batch, context = recipe.layout.batch, recipe.context
    for mesh in meshes:
        options: dict[str, list] = {
            "recompute": ["none", "selective", "full"],
            "zero": [1, 2, 3] if mesh.fsdp > 1 else [3],
            # It moves the same bytes and holds fewer, so it is on wherever it can be.
            "sequence": [mesh.tensor > 1 and context % (mesh.tensor * mesh.context) == 0],
            "interleave": [1, 2, 4] if mesh.pipe > 1 else [1],
            "unroll": [None],  # it is never searched, but may be pinned
        }
        asked = {name: pinned[f"parallel.{name}"] for name in options if f"parallel.{name}" in pinned}
        needs = {"fsdp": "zero" in asked, "tensor": asked.get("sequence"), "pipe": asked.get("interleave", 1) > 1}
        if any(needed and mesh.sizes[axis] == 1 for axis, needed in needs.items()):
            continue
        options |= {name: [value] for name, value in asked.items()}
        split = {name: pinned.get(f"batch.{name}") for name in ("local", "accumulation")}
        micros = [pinned["batch.micro"]] if "batch.micro" in pinned else divisors(max(batch // mesh.replicas, 1))
        if "batch.micro" not in pinned and not split["accumulation"]:
            micros = [micro for micro in micros if micro * context <= MOST_TOKENS * mesh.context] or [1]
        for micro, *chosen in itertools.product(micros, *options.values()):
            parallel = ParallelSettings(**dict(zip(options, chosen, strict=True)))
            try:
                recipe.model.require_fit(mesh, parallel)
                settings = BatchSettings(size=batch, micro=micro, **split)
                yield resolve_layout(mesh, settings, parallel, context, recipe.platform, recipe.layout.exact)
            except InputError:
                continue
