"""Accelerator paths, as far as they go without an accelerator."""

import importlib.util
import json
import os
import subprocess
from dataclasses import replace

import jax
import pytest

from jaxhp.model.kernels import expected_kernel
from jaxhp.planning.plan import abstract_program
from tests import runs, tiny


@pytest.mark.parametrize(
    ("platform", "compute", "mesh", "settings"),
    [
        ("cuda", "float16", "2x2x2", {}),
        ("cuda", "bfloat16", "fsdp=2,tensor=2", {"parallel__sequence": True}),
        ("tpu", "float16", "2x2x2", {}),
        ("tpu", "bfloat16", "fsdp=2,pipe=2,tensor=2", {"parallel__recompute": "selective"}),
    ],
    ids=str,
)
def test_the_step_lowers(platform, compute, mesh, settings):
    recipe = tiny.recipe(mesh, precision__compute=compute, model__dropout=0.0, model__context=384, **settings)
    recipe = replace(recipe, platform="gpu" if platform == "cuda" else platform)
    # cuDNN's call is lowered only with the GPU compiler, as in test_gpu_compiler.py.
    kernel = expected_kernel(recipe.architecture, compute, "tpu").name if platform == "tpu" else "blockwise"
    program = abstract_program(recipe, kernel)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # as Pallas's kernel needs
        traced = program.step.trace(program.abstract_state(), *program.abstract_batch())
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert f"x{compute.replace('loat', '')}>" in text and "all_reduce" in text
    assert ("splash" in text) == ((platform, compute) == ("tpu", "bfloat16"))


@pytest.mark.slow
def test_2x2x2_compiles_for_a_tpu_with_no_network():
    """With the tpu extra, or with libtpu installed apart, in JAXHP_LIBTPU_FOLDER."""
    folder = os.environ.get("JAXHP_LIBTPU_FOLDER", "")
    if not folder and not importlib.util.find_spec("libtpu"):
        pytest.skip("needs the tpu extra")
    if subprocess.run("unshare -n true", shell=True, capture_output=True).returncode:
        pytest.skip("needs `unshare -n`")
    plan = "plan --mesh 2x2x2 --model.layers 2 --model.context 128 --target v5e:2x4 --compile --json"
    words = ["unshare", "-n", *runs.command(plan.split())]
    environment = os.environ | {"TPU_SKIP_MDS_QUERY": "1", "XLA_FLAGS": "", "PYTHONPATH": folder}
    done = subprocess.run(words, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["fits"] and found["compiled_peak_bytes"] > found["memory_bytes"]["moments"]
