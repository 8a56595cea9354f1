"""Every private name of another library that jaxhp uses.

Nothing here falls back: `tests/core/test_private_names.py` fails when a new version moves one. Each function imports
what it needs, so that a moved name costs only the feature that uses it, and importing this file starts no JAX.
"""

from argparse import Action, ArgumentParser
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any


def flags_of(parser: ArgumentParser) -> dict[str, Action]:
    """What each of its flags does, by the flag as it is typed."""
    return parser._option_string_actions


def unchecked_vma() -> AbstractContextManager[Any]:
    """Turns off `shard_map`'s `check_vma` for what is traced or lowered in the block."""
    from jax._src.config import _check_vma

    return _check_vma(False)


def distributed_state() -> Any:
    """The `client`, `num_processes` and `process_id` of JAX's distributed runtime. Orbax reaches them so too."""
    from jax._src.distributed import global_state

    return global_state


@cache
def own_host_devices(count: int) -> list[Any]:
    """Host devices on a client of jaxhp's own, which `jax.devices()` does not list."""
    from jaxlib.xla_client import make_cpu_client

    client: Any = make_cpu_client(num_devices=count)  # jaxlib gives no usable type
    return client.devices()


def is_pytree_class(kind: type) -> bool:
    """What a Flax module's class was given as `pytree=`."""
    return kind._pytree__is_pytree  # type: ignore[attr-defined]


def packed_cudnn_attention(q: Any, k: Any, v: Any, lengths: Any, offsets: Any, window: int | None) -> Any:
    """Causal attention within each document of a sequence. The public function has no packed layout."""
    return _cudnn().dot_product_attention(
        q, k, v, q_seqlen=lengths, kv_seqlen=lengths, q_offsets=offsets, kv_offsets=offsets,
        scale=q.shape[-1] ** -0.5, mask_type=_cudnn().MaskType.PADDING_CAUSAL, sliding_window_length=window,
    )  # fmt: skip


def deterministic_cudnn() -> AbstractContextManager[Any]:
    """Marks each backward call of cuDNN's attention as deterministic while JAX lowers it.

    XLA does that itself, but only to the first of several equal calls. It files cuDNN's graph under the marked call,
    and then crashes when it finds none for the second layer. JAX has no argument for the mark.
    """
    unmarked: Callable[..., dict[str, Any]] = _cudnn().create_dot_product_attention_backend_config_base

    def configuration(*arguments: Any) -> dict[str, Any]:
        *_, is_backward = arguments
        found = unmarked(*arguments)
        found["cudnn_fmha_backend_config"]["force_deterministic"] = is_backward
        return found

    return _patched_cudnn({unmarked.__name__: configuration})


def absent_cudnn(version: int, capability: int, renamed: bool) -> AbstractContextManager[Any]:
    """JAX asks this machine's own cuDNN and GPU what they can do. Answers for such ones instead.

    With `renamed`, the calls go by names that the compiler does not know.
    """
    answers: dict[str, Any] = {
        "check_cudnn_version": lambda: version,
        "check_compute_capability": lambda least: capability >= float(least),
        "is_cuda_compute_capability_equal": lambda asked: capability == float(asked),
    }
    if renamed:
        answers["_custom_name_maps"] = {key: f"uncompiled{name}" for key, name in _cudnn()._custom_name_maps.items()}
    return _patched_cudnn(answers)


def _patched_cudnn(replacements: dict[str, Any]) -> AbstractContextManager[Any]:
    from unittest import mock  # it loads asyncio, which the command line need not wait for

    return mock.patch.multiple(_cudnn(), **replacements)


def _cudnn() -> Any:
    from jax._src.cudnn import fused_attention_stablehlo

    return fused_attention_stablehlo
