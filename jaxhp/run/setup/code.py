"""Fingerprints of the parts that a user gives in code, which a checkpoint cannot hold."""

from typing import Any

import flax
import jax
import jax.numpy as jnp
import optax

from jaxhp.core.batches import Batch
from jaxhp.core.build import built
from jaxhp.core.call import Call
from jaxhp.core.spmd.fingerprint import fingerprint
from jaxhp.engine.optimizers.own import OwnOptimizer
from jaxhp.engine.per_example.loss import Stepped, means_of
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.setup.program import Program


def code_of(own: OwnParts, program: Program) -> dict[str, str]:
    """By part, and the same on every layout. Two compare only if their `libraries` are equal."""
    code, objective = {}, program.task.objective

    def loss(batch: Batch, step: jax.Array) -> Any:
        """Of one example on one device, with all that is added to it."""
        model: Any = built(program.model.build, 0)
        given = objective.given(batch)
        if own.loss:
            return means_of(own.loss, model, jax.tree.map(lambda leaf: leaf[0], Stepped(given.inputs, step)))["loss"]
        call = Call(objective.length, True, step, jnp.zeros(1, jnp.uint32), given.documents, given.real, reports={})
        x = model.embed(given.inputs, call)
        for block in model.blocks:
            x = block(x, call)
        added = [
            found * weight
            for reports in (call.reports or {}).values()
            for found, weight in reports
            if not isinstance(found, tuple)
        ]
        return objective(model.read_out(x, call), batch, call, jnp.float32(1))[0], added

    if isinstance(program.optimizer, OwnOptimizer):
        code["optimizer"] = program.optimizer.fingerprint
    if parts := sorted(own.names - {"data", "optimizer"}):
        batch = jax.tree.map(lambda row: row.update(shape=(1, *row.shape)), objective.example)
        name = "model or loss" if own.loss else " or ".join(parts)
        code[name] = fingerprint(loss, batch, jax.ShapeDtypeStruct((1,), jnp.int32))
    versions = ", ".join(f"{library.__name__} {library.__version__}" for library in (jax, flax, optax))
    return code and code | {"libraries": versions}
