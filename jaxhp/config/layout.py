"""Where the work goes: the mesh and the split of the batch. None of it changes the run."""

import math
import re
from dataclasses import dataclass

from jaxhp.config.architecture import Architecture, require_multiple
from jaxhp.config.settings import BatchSettings, ParallelSettings
from jaxhp.errors import InputError, nearest

AXES = ("data", "fsdp", "expert", "pipe", "tensor")
MICROBATCH_TOKENS = 8192  # the most in a microbatch that is chosen without knowing the device's memory
# Unrolled layers run faster than a scan, which copies weights, activations and gradients in and out of stacks. But each
# adds to the compile time.
UNROLL, UNROLL_ON_GPU = 12, 64


@dataclass(frozen=True)
class MeshShape:
    data: int = 1
    fsdp: int = 1
    expert: int = 1
    pipe: int = 1
    tensor: int = 1

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXES}

    @property
    def devices(self) -> int:
        """How many devices the mesh needs; before `filled`, the fewest that would do."""
        return abs(math.prod(self.sizes.values()))

    @property
    def replicas(self) -> int:
        return self.data * self.fsdp * self.expert

    def filled(self, available: int) -> "MeshShape":
        """Gives the axis of size -1 all the devices that the others leave."""
        rest = max(available // self.devices, 1)
        return MeshShape(**{axis: rest if size == -1 else size for axis, size in self.sizes.items()})

    def __str__(self) -> str:
        if self.fsdp == self.expert == 1:
            return f"{self.data}x{self.pipe}x{self.tensor}"
        return ",".join(f"{axis}={size}" for axis, size in self.sizes.items() if size != 1)


def parse_mesh(text: str | None) -> MeshShape:
    if text is None:
        return MeshShape(data=-1)
    compact, size = text.lower().replace(" ", ""), r"(-1|[1-9]\d{0,5})"
    if short := re.fullmatch(f"{size}x{size}x{size}", compact):
        pairs = list(zip(("data", "pipe", "tensor"), short.groups(), strict=True))
    elif re.fullmatch(f"[a-z_]+={size}(,[a-z_]+={size})*", compact):
        pairs = re.findall(f"([a-z_]+)={size}", compact)
    else:
        raise InputError(
            f"mesh is {text!r}, but must be three positive sizes, data by pipe by tensor, such as 2x2x2, "
            "or named sizes, such as data=2,tensor=4."
        )
    sizes = {axis: int(size) for axis, size in pairs}
    for axis in sizes.keys() - set(AXES):
        raise InputError(f"mesh is {text!r}, but the axes are {', '.join(AXES)}. Did you mean {nearest(axis, AXES)}?")
    if len(sizes) < len(pairs) or list(sizes.values()).count(-1) > 1:
        raise InputError(f"mesh is {text!r}, but may name each axis once and hold one -1 at most.")
    return MeshShape(**sizes)


@dataclass(frozen=True)
class Layout:
    mesh: MeshShape
    micro: int
    accumulation: int
    recompute: str = "none"
    zero: int = 3
    sequence: bool = False
    interleave: int = 1
    unroll: int = UNROLL

    @property
    def local(self) -> int:
        return self.micro * self.accumulation

    @property
    def batch(self) -> int:
        return self.local * self.mesh.replicas


def resolve_layout(
    mesh: MeshShape, batch: BatchSettings, parallel: ParallelSettings, shape: Architecture, platform: str
) -> Layout:
    _check_model_fits(mesh, parallel, shape)
    local = _local_batch(batch, mesh)
    for key, value in {"micro": batch.micro, "accumulation": batch.accumulation}.items():
        if value and local % value:
            raise InputError(
                f"batch.{key} is {value}, but must divide the {local} sequences that each replica gets. "
                f"Use one of {', '.join(map(str, divisors(local)))}."
            )
    group = _group(mesh, parallel.interleave)
    if batch.micro:
        accumulation = local // batch.micro
    else:
        accumulation = batch.accumulation or accumulations(local, shape.context, mesh, parallel.interleave)[0]
    if accumulation % group:
        raise InputError(
            f"parallel.interleave is {parallel.interleave}, so the microbatches in a step ({accumulation}) must be "
            f"a multiple of the pipeline's stages ({group}). Change the batch, or drop parallel.interleave."
        )
    unroll = parallel.unroll or _default_unroll(mesh, parallel.zero, platform)
    return Layout(mesh, local // accumulation, accumulation, **parallel.model_dump(exclude={"unroll"}), unroll=unroll)


def _default_unroll(mesh: MeshShape, zero: int, platform: str) -> int:
    if platform == "gpu":
        return UNROLL_ON_GPU
    # Elsewhere it takes a scan to hold ZeRO 2 and 3 to one layer's whole gradient, and gathered weights, at a time.
    return 1 if mesh.fsdp > 1 and zero > 1 else UNROLL


def _local_batch(batch: BatchSettings, mesh: MeshShape) -> int:
    product = batch.micro * batch.accumulation if batch.micro and batch.accumulation else None
    if product and batch.local and product != batch.local:
        raise InputError(
            f"batch.local is {batch.local}, but batch.micro x batch.accumulation is {product}. Leave one out."
        )
    local = batch.local or product
    if local is None:
        require_multiple("batch.size", batch.size, "the mesh's replicas", mesh.replicas)
        return batch.size // mesh.replicas
    if "size" in batch.model_fields_set and local * mesh.replicas != batch.size:
        source = "batch.local" if batch.local else "batch.micro x batch.accumulation"
        raise InputError(
            f"batch.size is {batch.size}, but {source} ({local}) x {mesh.replicas} replicas is "
            f"{local * mesh.replicas}. Give batch.size alone, or with batch.micro."
        )
    return local


def round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def accumulations(
    local: int, context: int, mesh: MeshShape, interleave: int, most_tokens: int = MICROBATCH_TOKENS
) -> list[int]:
    """The counts of microbatches, fewest first, that keep each within `most_tokens` and a pipeline at least 80% busy.

    If there is none, the count that gives each microbatch one sequence.
    """
    least = max(4 * (mesh.pipe - 1), local * context / most_tokens)
    return [n for n in divisors(local) if n >= least and n % _group(mesh, interleave) == 0] or [local]


def _group(mesh: MeshShape, interleave: int) -> int:
    """An interleaved schedule moves microbatches in groups of this many."""
    return mesh.pipe if interleave > 1 else 1


def _check_model_fits(mesh: MeshShape, parallel: ParallelSettings, shape: Architecture) -> None:
    for key in ("heads", "kv_heads", "mlp_width", *(["context"] if parallel.sequence else [])):
        require_multiple(f"model.{key}", getattr(shape, key), "the mesh's tensor axis", mesh.tensor)
    require_multiple("model.width", shape.width, "the mesh's fsdp axis", mesh.fsdp)
    if mesh.expert > 1 and not shape.experts:
        raise InputError(f"the mesh's expert axis is {mesh.expert}, but the model has no experts. Set --model.experts.")
    require_multiple("model.experts", shape.experts, "the mesh's expert axis", mesh.expert)
    if shape.layers < mesh.pipe * parallel.interleave:
        chunks = f" of {parallel.interleave} chunks" if parallel.interleave > 1 else ""
        raise InputError(
            f"model.layers is {shape.layers}, too few for {mesh.pipe} pipeline stages{chunks}. "
            f"Use {mesh.pipe * parallel.interleave} layers or more, or a shorter pipeline."
        )
