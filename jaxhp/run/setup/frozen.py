"""Marking the parameters that do not train, or do not decay."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from flax import nnx

from jaxhp.base.errors import InputError
from jaxhp.core.precision.policy import FLOAT32, covered_paths, dtype_policy
from jaxhp.core.precision.recognition import ELEMENTWISE, recognize
from jaxhp.core.precision.tree import walk
from jaxhp.engine.layout.partition import Declared
from jaxhp.run.settings.recipe import Recipe


def frozen_by(patterns: Sequence[str], model: nnx.Module) -> set[str]:
    """The paths that the `freeze` setting covers."""
    return covered_paths(model, patterns, "freeze") if patterns else set()


def with_frozen(
    declared: dict[str, Declared], frozen: Collection[str], model: nnx.Module, recipe: Recipe
) -> dict[str, Declared]:
    """Marks the `frozen` ones, each with the dtype that it computes in."""
    if not frozen:
        return declared
    if all(name in frozen for name in declared):
        raise InputError("freeze covers every parameter that could train. Narrow its patterns.")
    precision = recipe.config.precision
    policy = dtype_policy(model, precision.level, recipe.compute, precision.keep_fp32, precision.allow_half)
    dtypes = {name: policy[name].compute if name in policy else FLOAT32 for name in declared if name in frozen}
    return declared | {name: replace(declared[name], trains=False, dtype=dtype) for name, dtype in dtypes.items()}


def with_no_decay(declared: dict[str, Declared], model: nnx.Module, recipe: Recipe) -> dict[str, Declared]:
    """Marks those of norms, whatever their shape, and those that `optimizer.no_decay` covers."""
    patterns = recipe.config.optimizer.no_decay
    covered = covered_paths(model, patterns, "optimizer.no_decay") if patterns else set()
    nodes = list(walk(model))
    recognized = recognize(nodes)
    covered |= {node.path for node in nodes if recognized.get(id(node.value)) in ELEMENTWISE}
    return {name: replace(one, decays=False) if name in covered else one for name, one in declared.items()}
