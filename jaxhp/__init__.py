"""Trains Flax models, and a GPT of its own, with hybrid parallelism and mixed precision."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxhp import layers
    from jaxhp.base.config.settings import Config
    from jaxhp.base.errors import InputError, RunError
    from jaxhp.core.precision.casting import decorate, fp32_scope
    from jaxhp.core.precision.finite import all_finite
    from jaxhp.core.precision.loss_scale import LossScale
    from jaxhp.core.precision.masters import with_masters
    from jaxhp.core.precision.policy import dtype_policy
    from jaxhp.engine.step.accumulate import Accumulator
    from jaxhp.models.custom import CustomGPT
    from jaxhp.run.load.language_model import load
    from jaxhp.run.train import train
    from jaxhp.tools.plan.plan import plan
    from jaxhp.tools.replay.replay import replay
    from jaxhp.tools.verify.verify import verify

__all__ = [
    "Accumulator",
    "Config",
    "CustomGPT",
    "InputError",
    "LossScale",
    "RunError",
    "all_finite",
    "decorate",
    "dtype_policy",
    "fp32_scope",
    "layers",
    "load",
    "plan",
    "replay",
    "train",
    "verify",
    "with_masters",
]

# Names load on first use, so that `jaxhp --help` and a mistyped setting never wait for JAX.
_HOMES = {
    "Accumulator": "engine.step.accumulate",
    "Config": "base.config.settings",
    "CustomGPT": "models.custom",
    "InputError": "base.errors",
    "LossScale": "core.precision.loss_scale",
    "RunError": "base.errors",
    "all_finite": "core.precision.finite",
    "decorate": "core.precision.casting",
    "dtype_policy": "core.precision.policy",
    "fp32_scope": "core.precision.casting",
    "load": "run.load.language_model",
    "plan": "tools.plan.plan",
    "replay": "tools.replay.replay",
    "train": "run.train",
    "verify": "tools.verify.verify",
    "with_masters": "core.precision.masters",
}


def __getattr__(name: str) -> Any:
    if name == "layers":
        return importlib.import_module("jaxhp.layers")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxhp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxhp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
