"""Runs the real TPU compiler with no TPU present."""

import importlib.util
import os
import re
from unittest import mock

import jax
from jax.experimental import topologies

from jaxhp.base.config.chips import Target
from jaxhp.base.errors import InputError, RunError, first_line
from jaxhp.base.runtime.devices import make_mesh
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.setup.model import Choose
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.setup.program import Program
from jaxhp.tools.plan.figures import Compiled


@mock.patch.dict(os.environ)  # puts back the caller's environment
def compile_for_tpu(recipe: Recipe, target: Target, own: OwnParts, choose: Choose) -> tuple[Compiled, str | None]:
    """The compiler's peak memory on one device and the program's text, or why the step does not fit."""
    if not target.topology or target.devices != recipe.layout.mesh.devices:
        raise InputError(
            f"--compile needs a TPU topology of the mesh's {recipe.layout.mesh.devices} devices as its --target, "
            "such as v5e:2x4 for 8."
        )
    if not importlib.util.find_spec("libtpu"):
        raise InputError("--compile needs the TPU compiler: run `pip install 'jax[tpu]'`, or install the tpu extra.")
    # With these libtpu asks no metadata server what machine it is on, and takes no lock on a real TPU.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-8")
    try:
        devices = topologies.get_topology_desc(f"{target.chip.name}:{target.topology}", platform="tpu").devices
    except (RuntimeError, ValueError) as error:
        raise InputError(f"the TPU compiler does not know that target ({first_line(error)}).") from None
    program = Program(recipe, make_mesh(recipe.layout.mesh, devices), own, choose)
    try:
        compiled = program.step.lower(program.abstract_state(), program.abstract_batch()).compile()
    except jax.errors.JaxRuntimeError as error:
        cause = re.sub(r"\s+", " ", str(error).split("\n\n")[0])[:300]
        if "RESOURCE_EXHAUSTED" not in cause:
            raise RunError(f"the TPU compiler failed: {cause}") from None
        return {"fits": False, "compiler_error": cause}, None
    peak = compiled.memory_analysis().peak_memory_in_bytes
    return {"fits": True, "compiled_peak_bytes": peak}, compiled.as_text()
