"""Where the work goes: the mesh and the split of the batch. None of it changes the run."""

import math
import re
from dataclasses import dataclass

from jaxhp.base.arithmetic import divisors, one_of, round_up
from jaxhp.base.config.fields import MAX_BATCH, MAX_DEVICES
from jaxhp.base.config.settings import BatchSettings, ParallelSettings
from jaxhp.base.errors import InputError

AXES = ("data", "fsdp", "expert", "pipe", "context", "tensor")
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
    context: int = 1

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
        if self.fsdp == self.expert == self.context == 1:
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
    if sizes.keys() - set(AXES):
        raise InputError(f"mesh is {text!r}, but the axes are {', '.join(AXES)}.")
    if len(sizes) < len(pairs) or list(sizes.values()).count(-1) > 1:
        raise InputError(f"mesh is {text!r}, but may name each axis once and hold one -1 at most.")
    mesh = MeshShape(**sizes)
    if mesh.devices > MAX_DEVICES:
        raise InputError(f"mesh is {text!r}, which has {mesh.devices:,} devices. The limit is {MAX_DEVICES:,}.")
    return mesh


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
    attention: str | None = None
    exact: bool = False
    rows: int = 1  # the sequences in an example, such as the two of a pair

    @property
    def local(self) -> int:
        return self.micro * self.accumulation

    @property
    def batch(self) -> int:
        return self.local * self.mesh.replicas

    @property
    def terms(self) -> int:
        """The most terms in any of a step's sums. A microbatch can give one at the embedding and one at the head."""
        return 2 * self.batch // self.micro * self.mesh.context * self.mesh.tensor

    @property
    def micro_rows(self) -> int:
        return self.micro * self.rows

    def micro_tokens(self, context: int) -> int:
        """The tokens of a microbatch that one device works on, where each sequence has `context`."""
        return self.micro_rows * context // self.mesh.context

    def on_one_device(self) -> "Layout":
        """The same global batch, with a microbatch for each replica."""
        return Layout(MeshShape(), self.local, self.mesh.replicas, rows=self.rows)

    @property
    def zero_stage(self) -> int:
        """The ZeRO stage in effect: 0 on a mesh with no fsdp axis."""
        return self.zero if self.mesh.fsdp > 1 else 0


def resolve_layout(
    mesh: MeshShape,
    batch: BatchSettings,
    parallel: ParallelSettings,
    context: int,
    platform: str,
    exact: bool = False,
) -> Layout:
    """`context` is the tokens in an example, or 1 if it is no text."""
    local = _local_batch(batch, mesh)
    if local * mesh.replicas > MAX_BATCH:
        raise InputError(f"the batch has {local * mesh.replicas:,} examples in a step. The limit is {MAX_BATCH:,}.")
    group = _group(mesh, parallel.interleave)
    for key, value in {"micro": batch.micro, "accumulation": batch.accumulation}.items():
        if value and local % value:
            counts = [count for count in divisors(local) if count % group == 0] or divisors(local)
            sizes = sorted(local // count for count in counts) if key == "micro" else counts
            raise InputError(
                f"batch.{key} is {value}, but must divide the {local} examples that each replica gets. "
                f"Use {one_of(sizes)}."
            )
    if batch.micro:
        accumulation = local // batch.micro
    else:
        accumulation = batch.accumulation or accumulations(local, context, mesh, parallel.interleave)[0]
    if accumulation % group:
        raise InputError(
            f"parallel.interleave is {parallel.interleave}, so the microbatches in a step ({accumulation}) must be "
            f"a multiple of the pipeline's stages ({group}). Change the microbatches, or use --parallel.interleave 1."
        )
    unroll = parallel.unroll or _default_unroll(
        platform, splits_gradients=mesh.fsdp > 1 and parallel.zero > 1 and not exact
    )
    options = parallel.model_dump(exclude={"unroll"})
    return Layout(mesh, local // accumulation, accumulation, **options, unroll=unroll, exact=exact)


def _default_unroll(platform: str, splits_gradients: bool) -> int:
    if platform == "gpu":
        return UNROLL_ON_GPU
    # Elsewhere it takes a scan to hold ZeRO 2 and 3 to one layer's whole gradient, and gathered weights, at a time.
    return 1 if splits_gradients else UNROLL


def _local_batch(batch: BatchSettings, mesh: MeshShape) -> int:
    product = batch.micro * batch.accumulation if batch.micro and batch.accumulation else None
    if product and batch.local and product != batch.local:
        raise InputError(
            f"batch.local is {batch.local}, but batch.micro x batch.accumulation is {product}. Leave one out."
        )
    local = batch.local or product
    if local is None:
        if batch.size % mesh.replicas:
            fewer = [count for count in divisors(batch.size) if count < mesh.replicas][-4:]
            raise InputError(
                f"batch.size is {batch.size}, but must be a multiple of the mesh's replicas ({mesh.replicas}). "
                f"Make the mesh's data x fsdp x expert {one_of(fewer)}, or start a new run with "
                f"--batch.size {round_up(batch.size, mesh.replicas)}."
            )
        return batch.size // mesh.replicas
    if "size" in batch.model_fields_set and local * mesh.replicas != batch.size:
        source = "batch.local" if batch.local else "batch.micro x batch.accumulation"
        raise InputError(
            f"batch.size is {batch.size}, but {source} ({local}) x {mesh.replicas} replicas is "
            f"{local * mesh.replicas}. Give batch.size alone, or with batch.micro."
        )
    return local


def accumulations(
    local: int, context: int, mesh: MeshShape, interleave: int, most_tokens: int = MICROBATCH_TOKENS
) -> list[int]:
    """The counts of microbatches, fewest first, that keep each within `most_tokens` and a pipeline at least 80% busy.

    If there is none, the count that gives each microbatch one sequence.
    """
    least = max(4 * (mesh.pipe - 1), local * context / mesh.context / most_tokens)
    return [n for n in divisors(local) if n >= least and n % _group(mesh, interleave) == 0] or [local]


def _group(mesh: MeshShape, interleave: int) -> int:
    """An interleaved schedule moves microbatches in groups of this many."""
    return mesh.pipe if interleave > 1 else 1
