"""The options that jaxhp gives XLA's compiler. They hold for its own programs only.

The user's `XLA_FLAGS` win, except over what `exact` needs.
"""

import os
from contextlib import suppress
from pathlib import Path

import jax

Options = dict[str, bool | int | str]

_GPU_OPTIONS: Options = {
    # cuBLAS adds a bias or a running gradient sum inside the product. Once XLA has given a product to Triton, each of
    # those is a pass of its own through memory.
    "xla_gpu_enable_triton_gemm": False,
    # XLA would merge the products for queries, keys and values, and then copy each out of the result for attention.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # Values are rounded where the program says. Otherwise XLA skips a cast to half precision and back, and then
    # passes a float32 array between two kernels where one kernel with a half-precision result would do.
    "xla_allow_excess_precision": False,
    # It starts each collective early enough to run beside the products. XLA's default leaves it off before Hopper.
    "xla_gpu_enable_latency_hiding_scheduler": True,
}
# Before JAX 0.12, a YNNPACK fusion of a product with the broadcasts and reductions around it can give wrong numbers, as
# it does for attention with one key head on a device. So each product goes to that library alone.
_OLD_CPU_OPTIONS: Options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
# Under `exact`, besides rounding where the program says on every platform.
_EXACT_OPTIONS: dict[str, Options] = {
    # The first would remove the barriers between the step's phases before kernels are fused. The second runs only with
    # several devices, and by merging equal operations early it changes which divisions become products. The third
    # would move equal tables out of a loop as one array on one device, and as several arrays on more. The fourth makes
    # one kernel of a small loop, and fails on a barrier in it.
    "cpu": {
        "xla_disable_hlo_passes": "cse_barrier_expander,spmd-cleanup,while-loop-invariant-code-motion,"
        "small-while-loop-hoisting"
    },
    # No atomic additions, and no choice between kernels by their timings. Triton's products would be looked up in the
    # timings that earlier runs left on the host.
    "gpu": {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False},
}


def user_text() -> str:
    """What `XLA_FLAGS` holds or, if that is no flag, what the file that it names holds. XLA reads it so."""
    text = os.environ.get("XLA_FLAGS", "")
    if text.strip() and not text.lstrip().startswith("-"):
        with suppress(OSError):  # XLA says so
            return Path(text).read_text()
    return text


def user_flags() -> dict[str, str]:
    """`XLA_FLAGS` by name. A flag with no value has an empty one, and its last mention counts."""
    pairs = (word.lstrip("-").partition("=") for word in user_text().split())
    return {name: value for name, _, value in pairs}


def is_deterministic(exact: bool) -> bool:
    """Whether a GPU step is compiled with XLA's deterministic operations."""
    flags, names = user_flags(), ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")
    return exact or any(flags.get(name, "false").lower() not in ("false", "0") for name in names)


def compiler_options(platform: str, exact: bool = False, compares: bool = False) -> Options:
    """A step that `compares` two models must round alike in both, though only one pass keeps its activations."""
    ours = {"gpu": _GPU_OPTIONS, "cpu": _OLD_CPU_OPTIONS if jax.__version_info__ < (0, 12) else {}}.get(platform, {})
    needed: Options = {"xla_allow_excess_precision": False} if exact or compares else {}
    needed |= _EXACT_OPTIONS.get(platform, {}) if exact else {}
    return {name: value for name, value in ours.items() if name not in user_flags()} | needed
