"""The options that jaxhp gives XLA's compiler. They hold for its own programs only, and the user's `XLA_FLAGS` win."""

import os

_GPU_OPTIONS: dict[str, bool | int] = {
    # cuBLAS adds a bias, a residual or a running gradient sum inside the product. Once XLA has given a product to
    # Triton, each of those is a pass of its own through memory.
    "xla_gpu_enable_triton_gemm": False,
    # XLA would merge the products for queries, keys and values, and then copy each out of the result for attention.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # Values are rounded where the program says. Otherwise XLA skips a cast to half precision and back, and then
    # passes a float32 array between two kernels where one kernel with a half-precision result would do.
    "xla_allow_excess_precision": False,
    # It starts each collective early enough to run beside the products. XLA's default leaves it off before Hopper.
    "xla_gpu_enable_latency_hiding_scheduler": True,
}


def user_flags() -> dict[str, str]:
    """`XLA_FLAGS` by name. A flag with no value has an empty one, and its last mention counts."""
    pairs = (word.lstrip("-").partition("=") for word in os.environ.get("XLA_FLAGS", "").split())
    return {name: value for name, _, value in pairs}


def compiler_options(platform: str) -> dict[str, bool | int]:
    ours = _GPU_OPTIONS if platform == "gpu" else {}
    return {name: value for name, value in ours.items() if name not in user_flags()}
