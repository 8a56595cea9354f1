"""Ranks the layouts of a number of devices that fit."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jaxhp.config.architecture import Architecture
from jaxhp.config.chips import Chip
from jaxhp.config.flat import Flat
from jaxhp.config.layout import Layout, MeshShape, divisors, parse_mesh, resolve_layout
from jaxhp.config.settings import BatchSettings, ParallelSettings
from jaxhp.errors import InputError
from jaxhp.model.gpt import GPT
from jaxhp.model.kernels import kernel_on
from jaxhp.model.layers import declarations
from jaxhp.parallel.partition import Partition
from jaxhp.planning.timing import approximate_counts, estimate_seconds
from jaxhp.training.memory import Share, estimate_memory
from jaxhp.training.microbatch import ALLOWED, MOST_TOKENS

TIE = 0.02  # times this close are as good as equal: the simpler layout wins
ABOUT_AS_FAST = 1.1  # times the step's time, on fewer devices
LAYOUT_KEYS = (
    "mesh",
    *(f"batch.{name}" for name in ("local", "micro", "accumulation")),
    *(f"parallel.{name}" for name in ("recompute", "zero", "sequence", "interleave")),
)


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
        extras = [layout.recompute != "none", layout.interleave > 1, layout.mesh.fsdp > 1 and layout.zero > 1]
        return len(self.kind) + sum(extras)


def layout_settings(layout: Layout) -> Flat:
    """Without those that would have no effect."""
    mesh = layout.mesh
    settings: Flat = {"mesh": str(mesh), "batch.size": layout.batch, "batch.micro": layout.micro}
    settings |= {"parallel.recompute": layout.recompute} | ({"parallel.zero": layout.zero} if mesh.fsdp > 1 else {})
    return settings | {"parallel.sequence": layout.sequence, "parallel.interleave": layout.interleave}


def search(shape: Architecture, batch: int, compute: str, chip: Chip, devices: int, pinned: Flat) -> list[Candidate]:
    """The best layout of each kind, best first. `pinned` holds the layout settings that may not vary."""
    declared, kernel, found = declarations(GPT(shape)), kernel_on(chip, shape, compute).name, []
    shares: dict[tuple, Share] = {}
    for layout in _layouts(shape, batch, chip.platform, devices, pinned):
        key = (layout.mesh, layout.interleave, layout.zero > 1, layout.unroll)
        share = shares[key] = shares.get(key) or Share.of(Partition(declared, layout))
        counts = approximate_counts(shape, layout, share, compute)
        seconds = estimate_seconds(counts, shape, layout, share, chip, compute)
        memory = estimate_memory(shape, layout, share, compute, chip.platform, kernel)["total"]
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


def _meshes(devices: int, experts: int, pinned: str | None) -> Iterator[MeshShape]:
    if pinned:
        mesh = parse_mesh(pinned).filled(devices)
        if mesh.devices != devices:
            raise InputError(f"mesh {mesh} has {mesh.devices} devices, but --devices is {devices}. Leave one out.")
        yield mesh
        return
    for tensor in divisors(devices):
        for pipe in divisors(devices // tensor):
            for expert in divisors(devices // tensor // pipe) if experts else [1]:
                rest = devices // tensor // pipe // expert
                yield from (MeshShape(rest // fsdp, fsdp, expert, pipe, tensor) for fsdp in divisors(rest))


def _layouts(shape: Architecture, batch: int, platform: str, devices: int, pinned: Flat) -> Iterator[Layout]:
    for mesh in _meshes(devices, shape.experts, pinned.get("mesh")):
        options: dict[str, list] = {
            "recompute": ["none", "selective", "full"],
            "zero": [1, 2, 3] if mesh.fsdp > 1 else [3],
            # It moves the same bytes and holds fewer, so it is on wherever it can be.
            "sequence": [mesh.tensor > 1 and shape.context % mesh.tensor == 0],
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
            micros = [micro for micro in micros if micro * shape.context <= MOST_TOKENS] or [1]
        for micro, *chosen in itertools.product(micros, *options.values()):
            parallel = ParallelSettings(**dict(zip(options, chosen, strict=True)))
            try:
                yield resolve_layout(mesh, BatchSettings(size=batch, micro=micro, **split), parallel, shape, platform)
            except InputError:
                continue
