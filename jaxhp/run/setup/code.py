"""Fingerprints of the parts that a user gives in code, which a checkpoint cannot hold."""

import flax
import jax
import optax

from jaxhp.core.build import built
from jaxhp.core.spmd.fingerprint import fingerprint
from jaxhp.engine.optimizers.own import OwnOptimizer
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.setup.program import Program

SCHEME = 2  # raise it when the same code comes to have another fingerprint


def code_of(own: OwnParts, program: Program) -> dict[str, str]:
    """By part, and the same on every layout. Two compare only if their `libraries` are equal."""
    code, model = {}, program.model
    if isinstance(program.optimizer, OwnOptimizer):
        code["optimizer"] = program.optimizer.fingerprint
    if parts := sorted(own.names - {"data", "optimizer"}):
        name = "model or loss" if own.loss else " or ".join(parts)
        code[name] = fingerprint(lambda *inputs: model.plain_loss(built(model.build, 0), *inputs), *model.plain_inputs)
    versions = ", ".join(f"{library.__name__} {library.__version__}" for library in (jax, flax, optax))
    return code and code | {"libraries": f"{versions}, scheme {SCHEME}"}
