"""Trains Flax models, and a GPT of its own, with hybrid parallelism and mixed precision."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxhp import layers
    from jaxhp.base.config.settings import Config
    from jaxhp.base.errors import InputError, RunError
    from jaxhp.core.call import Call
    from jaxhp.core.metrics import Max, Mean
    from jaxhp.core.precision.casting import decorate, fp32_scope
    from jaxhp.core.precision.finite import all_finite
    from jaxhp.core.precision.loss_scale import LossScale
    from jaxhp.core.precision.masters import with_masters
    from jaxhp.core.precision.policy import dtype_policy
    from jaxhp.core.protocols import Model
    from jaxhp.engine.step.accumulate import Accumulator
    from jaxhp.models.custom import CustomGPT
    from jaxhp.objectives.token_loss import TokenLoss
    from jaxhp.run.load.load import load
    from jaxhp.run.loop.hooks import Hook
    from jaxhp.run.train import train
    from jaxhp.tools.audit.audit import audit
    from jaxhp.tools.plan.plan import plan
    from jaxhp.tools.replay.replay import replay
    from jaxhp.tools.verify.verify import verify

__all__ = [
    "Accumulator",
    "Call",
    "Config",
    "CustomGPT",
    "Hook",
    "InputError",
    "LossScale",
    "Max",
    "Mean",
    "Model",
    "RunError",
    "TokenLoss",
    "all_finite",
    "audit",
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
    "Call": "core.call",
    "Config": "base.config.settings",
    "CustomGPT": "models.custom",
    "Hook": "run.loop.hooks",
    "InputError": "base.errors",
    "LossScale": "core.precision.loss_scale",
    "Max": "core.metrics",
    "Mean": "core.metrics",
    "Model": "core.protocols",
    "RunError": "base.errors",
    "TokenLoss": "objectives.token_loss",
    "all_finite": "core.precision.finite",
    "audit": "tools.audit.audit",
    "decorate": "core.precision.casting",
    "dtype_policy": "core.precision.policy",
    "fp32_scope": "core.precision.casting",
    "load": "run.load.load",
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
