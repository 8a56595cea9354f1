"""Fingerprints of the parts that a user gives in code, which a checkpoint cannot hold."""

from functools import partial
from typing import Any

import flax
import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxhp.core.build import built
from jaxhp.core.spmd.fingerprint import fingerprint
from jaxhp.engine.optimizers.own import OwnOptimizer
from jaxhp.engine.per_example.loss import means_of
from jaxhp.engine.step.program import Program
from jaxhp.layers.attention.heads import on_each_head
from jaxhp.models.custom import CustomGPT, Outputs
from jaxhp.run.setup.own import OwnParts


def code_of(own: OwnParts, program: Program) -> dict[str, str]:
    """By part, and the same on every layout. Two compare only if their `libraries` are equal."""
    code, model = {}, own.model
    if isinstance(program.optimizer, OwnOptimizer):
        code["optimizer"] = program.optimizer.fingerprint
    if isinstance(model, CustomGPT):
        code |= _parts_of(model, program)
    elif model is not None and (loss := own.loss):
        example = program.task.example.examples  # type: ignore[attr-defined]
        code["model or loss"] = fingerprint(lambda example: means_of(loss, built(model, 0), example)["loss"], example)
    versions = ", ".join(f"{library.__name__} {library.__version__}" for library in (jax, flax, optax))
    return code and code | {"libraries": versions}


def _parts_of(model: CustomGPT, program: Program) -> dict[str, str]:
    arch, code = program.recipe.architecture, {}

    def rows(width: int) -> Any:
        return jax.ShapeDtypeStruct((arch.context, width), jnp.float32)

    if model.attention:
        head = jax.ShapeDtypeStruct((1, arch.context, 1, arch.head_width), program.recipe.compute)
        code["attention"] = fingerprint(partial(on_each_head, model.attention), head, head, head)
    if mlp := model.mlp:
        code["mlp"] = fingerprint(lambda x: mlp(arch.width, nnx.Rngs(0))(x), rows(arch.width))  # type: ignore[operator]
    outputs = Outputs(rows(arch.width), rows(arch.vocab), jax.ShapeDtypeStruct((arch.context,), jnp.int32))  # type: ignore[arg-type]
    return code | {f"loss term {name}": fingerprint(term, outputs) for name, term in model.loss_terms.items()}
