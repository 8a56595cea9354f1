"""The figures of a plan, as `jaxhp plan --json` prints them and `jaxhp.plan` returns them."""

from typing import NotRequired, TypedDict

from jaxhp.tools.plan.hlo import Kind


class Compiled(TypedDict, total=False):
    """What a real compiler says. Only a GPU's gives the kernels' figures."""

    fits: bool
    compiler_error: str
    compiled_peak_bytes: int  # of the step or of generation, whichever is more
    compiled_generation_bytes: int
    launches: int
    moved_bytes: dict[Kind, int]
    workspace_moved_bytes: int  # cuDNN's, once for each backward call
    overlapped_share: dict[str, float]
    hlo: str


class Generation(TypedDict):
    """On one device, for prompts that fill the context."""

    weight_bytes: int
    cache_bytes: int  # of one prompt
    context: int
    prompts: int  # that `sample` takes at a time by default, or the run itself, on all devices together
    peak_bytes: NotRequired[int]  # in a run that generates: with its whole state


class SearchRow(TypedDict):
    mesh: str
    devices: int
    micro: int
    zero: int | None
    recompute: str
    interleave: int
    memory_bytes: int
    estimated_step_seconds: float


class Searched(TypedDict, total=False):
    ranked: list[SearchRow]
    on_fewer_devices: SearchRow | None
    command: str


class Figures(Compiled, Searched):
    """Bytes and FLOPs are for one device and one step. One that needs a model's formulas is None without them."""

    target: str
    mesh: str
    devices: int
    parameters: int
    padding_blocks: int  # of zeros, on all stages together, where they have no block for a slot
    trained_parameters: int
    checkpoint_bytes: int  # on all devices together; frozen weights are saved apart, once
    compute: str
    attention: str | None
    why_not_fused: str | None
    batch: dict[str, int]
    memory_bytes: dict[str, int]
    peak_bytes: int  # their total, or that of generation if it is more
    capacity_bytes: int
    generation: Generation | None  # None if the model cannot generate
    traffic_bytes: dict[str, int]
    collective_bytes: dict[str, dict[str, int]]
    model_flops: int | None
    executed_flops: int
    idle_share: float
    steps: int | None  # None if the size of the data decides
    step_tokens: int | None
    estimated_step_seconds: float | None
    estimated_tokens_per_second: float | None
    estimated_utilisation: float | None
    estimated_run_seconds: float | None
