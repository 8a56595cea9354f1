"""Runs XLA's real GPU compiler with no GPU present."""

import importlib.metadata
import math
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import jax
from jax.experimental import topologies

from jaxhp.base.config.chips import HOST_GPUS, Chip, Target
from jaxhp.base.errors import InputError, RunError, first_line
from jaxhp.base.private import absent_cudnn
from jaxhp.base.runtime.devices import make_mesh
from jaxhp.layers.attention.kernels import Kernels, workspace_of
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.setup.model import Choose
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.setup.program import Program
from jaxhp.tools.plan.figures import Compiled
from jaxhp.tools.plan.generation import compiled_generation_bytes
from jaxhp.tools.plan.hlo import Module


class Processor(NamedTuple):
    """What the compiler asks of a GPU beyond `Chip`. From XLA's `backends/gpu/target_config/specs`."""

    name: str
    capability: int  # the major number of its CUDA compute capability
    cores: int
    fpus_per_core: int
    gigahertz: float
    shared_kib: int  # in a core; a block may use all but one
    l2_bytes: int


PROCESSORS = {
    "A100": Processor("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 164, 41_943_040),
    "A100-40GB": Processor("NVIDIA A100-SXM4-40GB", 8, 108, 64, 1.41, 164, 41_943_040),
    "H100": Processor("NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 228, 52_428_800),
    "H200": Processor("NVIDIA H200", 9, 132, 128, 1.98, 228, 52_428_800),
    "B200": Processor("NVIDIA B200", 10, 148, 128, 1.965, 228, 132_644_864),
}
CUDNN_VERSION = 91200  # the oldest that JAX's CUDA 13 plugin installs
# From this version on XLA needs a GPU to build cuDNN's graphs. The calls then go by another name, and it skips them.
RENAMES_CUDNN = jax.__version_info__ >= (0, 12)


def compile_for_gpu(recipe: Recipe, target: Target, own: OwnParts, choose: Choose) -> tuple[Compiled, str]:
    """Compiles the training step for the recipe's mesh of such chips. Returns one device's figures, and the HLO."""
    chip = target.chip
    if chip.name not in PROCESSORS:
        raise InputError(f"--compile knows the GPUs {', '.join(PROCESSORS)}, and not {chip.name}. Change --target.")
    mesh = make_mesh(recipe.layout.mesh, _absent_devices(chip, recipe.layout.mesh.devices))
    program = Program(recipe, mesh, own, choose)
    with tracing_for(chip, program.kernels):
        lowered = program.step.lower(program.abstract_state(), program.abstract_batch())
    try:
        compiled = lowered.compile({"xla_gpu_mock_custom_calls": True} if RENAMES_CUDNN else None)
        generating = compiled_generation_bytes(program, chip)
    except jax.errors.JaxRuntimeError as error:
        raise RunError(f"the GPU compiler failed: {first_line(error)}") from None
    peak, text = compiled.memory_analysis().peak_memory_in_bytes, compiled.as_text()
    module = Module(text)
    workspace = workspace_of(program.kernels, recipe.layout)
    backward_calls = sum(
        launched.launches for launched in module.kernels() if launched.kind == "attention" and launched.is_backward
    )
    peak = max(peak + workspace, generating)  # with no GPU to ask, the compiler gives a workspace no room
    return {
        "fits": peak <= chip.usable_memory,
        "compiled_peak_bytes": peak,
        **({"compiled_generation_bytes": generating} if generating else {}),  # type: ignore[typeddict-item]
        "launches": sum(launched.launches for launched in module.kernels()),
        "moved_bytes": module.bytes_moved(),
        "workspace_moved_bytes": workspace * backward_calls,
        "overlapped_share": _overlapped_share(module),
    }, text


def _overlapped_share(module: Module) -> dict[str, float]:
    """For each kind of collective, the share of its bytes that is scheduled beside kernels."""
    total: Counter[str] = Counter()
    overlapped: Counter[str] = Counter()
    for collective in module.collectives():
        total[collective.kind] += collective.bytes * collective.calls
        if collective.overlapped:
            overlapped[collective.kind] += collective.bytes * collective.calls
    return {kind: overlapped[kind] / size for kind, size in total.items()}


def _absent_devices(chip: Chip, count: int) -> list[jax.Device]:
    if not any(importlib.metadata.entry_points(group="jax_plugins", name=f"xla_cuda{n}") for n in (12, 13)):
        raise InputError(
            "--compile needs the GPU compiler: run `pip install 'jax[cuda13]'`, or install the cuda extra."
        )
    hosts, per_host = math.ceil(count / HOST_GPUS), min(count, HOST_GPUS)
    topology = f"{hosts}x1x{per_host}"  # NVLink domains x hosts in each x GPUs in each
    try:
        return topologies.get_topology_desc(
            platform="cuda", target_config=_description(chip), topology=topology
        ).devices
    except NotImplementedError:  # the plugin looked for a GPU and its libraries as JAX started, and gave up
        raise InputError(
            "JAX's CUDA plugin did not load. With no GPU, set JAX_PLATFORMS=cpu before Python starts."
        ) from None


def _description(chip: Chip) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    gpu = PROCESSORS[chip.name]
    features = "ACCELERATED_FEATURES" if gpu.capability >= 9 else "NONE"
    cudnn_minor = CUDNN_VERSION % 10000 // 100
    return f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.name}"
        dnn_version_info {{ major: 9 minor: {cudnn_minor} }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {gpu.capability} feature_extension: {features} }}
            driver_version: "13.0.0" runtime_version: "13.0.0" dnn_version: "9.{cudnn_minor}.0"
            device_memory_size: {chip.memory} memory_bandwidth: {round(chip.memory_rate)} l2_cache_size: {gpu.l2_bytes}
            core_count: {gpu.cores} fpus_per_core: {gpu.fpus_per_core} clock_rate_ghz: {gpu.gigahertz}
            shared_memory_per_core: {gpu.shared_kib * 1024}
            shared_memory_per_block: 49152 shared_memory_per_block_optin: {(gpu.shared_kib - 1) * 1024}
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
            thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
            block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}"""


def tracing_for(chip: Chip, kernels: Kernels) -> AbstractContextManager[None]:
    """Lets a step with these attention kernels be traced and lowered, though the chip is absent."""
    return (
        pretending_to_have(PROCESSORS[chip.name])
        if any(kernel.name == "cudnn" for kernel in kernels.values())
        else nullcontext()
    )


def pretending_to_have(gpu: Processor) -> AbstractContextManager[None]:
    return absent_cudnn(CUDNN_VERSION, gpu.capability, RENAMES_CUDNN)
