"""Accelerator paths, as far as they go without an accelerator."""

import importlib.util
import json
import os
import re
import subprocess
from dataclasses import replace

import jax
import pytest

from jaxhp.layers.attention.kernels import Kernel, expected_kernel
from jaxhp.run.setup.program import abstract_program
from jaxhp.tools.plan.gpu import PROCESSORS, pretending_to_have
from tests import runs, tiny

# The forward and backward kernels, as the lowered program names them.
CUDNN = {"fmhaSoftmax", "fmhaSoftmaxBackward"}
SPLASH = {"splash_mha_fwd", "splash_mha_dq", "splash_mha_dkv"}
MASKED = {"model__family": "mistral", "model__kv_heads": 2, "model__sliding_window": 200, "model__layers": 2}
MASKED |= {"data__separate_documents": True}


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("platform", "compute", "mesh", "settings", "fused"),
    [
        ("cuda", "float16", "2x2x2", {}, CUDNN),
        ("cuda", "bfloat16", "fsdp=2,tensor=2", {"parallel__sequence": True}, CUDNN),
        ("cuda", "bfloat16", "2x2x2", MASKED, CUDNN),
        ("cuda", "bfloat16", "fsdp=2,tensor=2", MASKED | {"exact": True}, CUDNN),
        ("tpu", "float16", "2x2x2", {}, set()),
        ("tpu", "bfloat16", "fsdp=2,tensor=2", MASKED, SPLASH),
        ("tpu", "bfloat16", "fsdp=2,tensor=4", {"exact": True, "model__layers": 1}, SPLASH),
        ("tpu", "bfloat16", "fsdp=2,pipe=2,tensor=2", {"parallel__recompute": "selective"}, SPLASH),
    ],
    ids=[
        "cuda-float16",
        "cuda-bfloat16",
        "cuda-masked",
        "cuda-exact",
        "tpu-float16",
        "tpu-masked",
        "tpu-exact",
        "tpu-bfloat16",
    ],
)
def test_the_step_lowers(platform, compute, mesh, settings, fused):
    recipe = tiny.recipe(mesh, precision__compute=compute, model__dropout=0.0, model__context=384, **settings)
    recipe = replace(recipe, platform="gpu" if platform == "cuda" else platform)
    kernel = expected_kernel(tiny.attention_shape(recipe), recipe.layout, compute, recipe.platform).name
    program = abstract_program(recipe, choose=lambda _: Kernel(kernel))
    with (
        jax.numpy_dtype_promotion("standard"),  # as Pallas's kernel needs
        jax.numpy_rank_promotion("allow"),
        pretending_to_have(PROCESSORS["H100"]),
    ):
        traced = program.step.trace(program.abstract_state(), program.abstract_batch())
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    operands = re.findall(r"stablehlo.dot_general .*: \(tensor<(\S*)x(\w+)>, tensor<(\S*)x(\w+)>\)", text)
    # Splash's backward pass sums the rows of two like arrays in float32, which is no product of matrices.
    dtypes = {(a, b) for a_shape, a, b_shape, b in operands if kernel != "splash" or a_shape != b_shape}
    assert dtypes == {(compute.replace("loat", ""),) * 2}, "every product takes half precision"
    assert set(re.findall(r"fmhaSoftmax\w*|splash_mha_(?:fwd|dq|dkv)", text)) == fused
    if fused == CUDNN:  # XLA crashes on a deterministic call that is not marked as one
        backward_calls = [line for line in text.splitlines() if "fmhaSoftmaxBackward" in line]
        assert {r"force_deterministic\22: true" in line for line in backward_calls} == {"exact" in settings}


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "--exact"], ids=["default", "exact"])
def test_2x2x2_compiles_for_a_tpu_with_no_network(more):
    """With the tpu extra, or with libtpu installed apart, in JAXHP_LIBTPU_FOLDER."""
    folder = os.environ.get("JAXHP_LIBTPU_FOLDER", "")
    if not folder and not importlib.util.find_spec("libtpu"):
        pytest.skip("needs the tpu extra")
    if subprocess.run("unshare -n true", shell=True, capture_output=True).returncode:
        pytest.skip("needs `unshare -n`")
    plan = "plan --mesh 2x2x2 --model.layers 2 --model.context 128 --target v5e:2x4 --compile --json"
    words = ["unshare", "-n", *runs.command(f"{plan} {more}".split())]
    environment = os.environ | {"TPU_SKIP_MDS_QUERY": "1", "XLA_FLAGS": "", "PYTHONPATH": folder}
    done = subprocess.run(words, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["fits"] and found["compiled_peak_bytes"] > found["memory_bytes"]["moments"]
