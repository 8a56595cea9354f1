"""The step as XLA's GPU compiler builds it. Needs the cuda extra, or its plugin in JAXHP_CUDA_FOLDER."""

import importlib.util
import io
import json
import multiprocessing
import os
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import pytest

from jaxhp.cli import main
from jaxhp.tools.plan.hlo import Module
from tests import runs
from tests.models.test_generate import copies_of_the_cache

FOLDER = os.environ.get("JAXHP_CUDA_FOLDER", "")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not FOLDER and not importlib.util.find_spec("jax_plugins"), reason="needs the cuda extra"),
]

MODEL = "--model.layers 4 --model.width 1024 --model.heads 8 --model.context 1024 --model.vocab 8001"
BATCH = "--batch.micro 16 --batch.accumulation 4 --precision.compute bfloat16"
HALF = "--model.layers 2 --model.vocab 4001"  # the same shares of memory, and half as much to compile
LLAMA = "--model.family llama --model.kv-heads 2"
EXPERTS = (
    f"{LLAMA} --model.layers 1 --model.experts 64 --model.experts-per-token 8 --model.mlp-width 256 --batch.micro 1"
)
ARITHMETIC = set("add subtract multiply divide reduce exponential log rsqrt sqrt sine cosine tanh power".split())  # noqa: SIM905


@pytest.fixture(scope="module")
def beside_the_plugin():
    """Calls a function in a process with the plugin and XLA's usual flags. It is slow to start, so one serves all."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XLA_FLAGS", "")
            patch.syspath_prepend(FOLDER)
            pool.submit(os.getpid).result()  # the first call starts it
        yield lambda function, *arguments: pool.submit(function, *arguments).result(timeout=600)


def plan(*words):
    with redirect_stdout(io.StringIO()) as output:
        assert main(["plan", *map(str, words), "--json"]) == 0
    return json.loads(output.getvalue())


@pytest.fixture(scope="module")
def compiled(beside_the_plugin, tmp_path_factory):
    """Returns the plan's figures and the program."""

    @cache
    def run(settings):
        hlo = tmp_path_factory.mktemp("hlo") / "step.hlo"
        found = beside_the_plugin(plan, *f"{MODEL} {BATCH} {settings}".split(), "--hlo", hlo)
        return found, Module(hlo.read_text())

    return run


# Each limit is 2% above what was measured. Lower it when the step gets leaner.
@pytest.mark.parametrize(
    ("settings", "most_mb_a_token"),
    [("", 1.23), (LLAMA, 1.17), ("--mesh fsdp=8", 1.19), ("--mesh 2x2x2", 3.43)],
)
def test_the_bytes_moved_do_not_grow_and_the_memory_is_as_estimated(compiled, settings, most_mb_a_token):
    found, _ = compiled(settings)
    assert found["attention"] == "cudnn" and found["moved_bytes"]["attention"] > 0
    assert sum(found["moved_bytes"].values()) * found["devices"] / found["step_tokens"] / 1e6 < most_mb_a_token
    assert found["memory_bytes"]["total"] == pytest.approx(found["compiled_peak_bytes"], rel=0.15)


def test_tokens_travel_to_their_experts_and_a_later_round_touches_only_its_own(compiled):
    found, module = compiled(f"{EXPERTS} --mesh expert=8")
    even, module.overflow_rounds = sum(found["moved_bytes"].values()), 1
    assert even * found["devices"] / found["step_tokens"] / 1e6 < 1.24  # 2% above what was measured
    assert even < sum(module.bytes_moved().values()) < 1.08 * even
    sent = sum(one.bytes * one.calls for one in module.collectives() if one.kind != "all-reduce")
    assert sent == pytest.approx(4 * found["step_tokens"] * 1024 * 2, rel=0.05)  # there and back, in both passes
    assert found["memory_bytes"]["total"] == pytest.approx(found["compiled_peak_bytes"], rel=0.15)


def test_zero_3_fetches_weights_and_scatters_gradients_beside_compute(compiled):
    found, _ = compiled("--mesh fsdp=8")
    shares = found["overlapped_share"]
    # The first layer's weights have nothing before them, and its and the embedding's gradients nothing after.
    assert shares["all-gather"] > 0.75 and shares["reduce-scatter"] > 1 / 3


def test_recompute_saves_memory_though_the_layers_are_unrolled(compiled):
    kept, recomputed = (compiled(f"--mesh fsdp=8{more}")[0] for more in ("", " --parallel.recompute full"))
    assert recomputed["compiled_peak_bytes"] < 0.5 * kept["compiled_peak_bytes"]
    assert recomputed["memory_bytes"]["total"] == pytest.approx(recomputed["compiled_peak_bytes"], rel=0.15)


def test_the_memory_is_as_estimated_with_blockwise_attention(compiled):
    found, _ = compiled(f"{HALF} --model.dropout 0.1")
    assert found["attention"] == "blockwise"
    assert found["memory_bytes"]["total"] == pytest.approx(found["compiled_peak_bytes"], rel=0.15)


def test_an_exact_step_has_the_estimated_memory_and_leaves_no_sum_to_atomics_or_to_nccl(compiled):
    found, module = compiled("--exact --model.layers 1 --mesh data=4,tensor=4")
    reductions = [one.instruction for one in module.collectives() if "reduce" in one.kind]
    assert reductions and all("/pmax" in one.attributes for one in reductions if re.search(r"f\d+\[", one.shape))
    everything = [one for computation in module._computations.values() for one in computation.values()]
    scatters = [one for one in everything if one.operation == "scatter"]
    assert scatters and all("unique_indices=true" in one.attributes for one in scatters)
    assert found["memory_bytes"]["total"] == pytest.approx(found["compiled_peak_bytes"], rel=0.15)


def arithmetic(module):
    """For each kernel in the loop over microbatches, the expressions of the floating arrays that it computes."""
    computations, found = module._computations, Counter()

    def expression(instruction, body):
        operands = [expression(body[name], body) for name in instruction.operands if name in body]
        return hash((instruction.operation, instruction.shape, *operands))

    for computation, _ in list(module._scheduled(module._entry, 1))[1:]:
        for kernel in computation.values():
            if "custom_call_target" in kernel.attributes:
                shapes = [computation[name].shape for name in kernel.operands]
                found[kernel.shape, *shapes, kernel.attributes.partition("backend_config=")[2]] += 1
            for body in map(computations.get, kernel.called("calls")):
                floating = [one for one in body.values() if re.match(r"b?f\d", one.shape)]
                if results := frozenset(expression(one, body) for one in floating if one.operation in ARITHMETIC):
                    found[results] += 1
    return found


@pytest.mark.parametrize("mesh", ["data=8", "fsdp=8"])
def test_an_exact_microbatch_has_the_same_kernels_on_one_gpu_and_on_eight(compiled, mesh):
    """Eight microbatches on one device, or one on each. Only what moves arrays, or sums their digits, may differ."""
    exact = f"--exact {LLAMA} --model.layers 2 --batch.micro 4"
    found, one = compiled(f"{exact} --batch.accumulation 8")
    _, eight = compiled(f"{exact} --batch.accumulation 1 --mesh {mesh}")
    assert found["attention"] == "cudnn" and arithmetic(one).total() > 100
    assert arithmetic(eight) == arithmetic(one)


def test_exact_moves_little_more_than_the_default_with_cudnn_and_with_its_fallback(compiled):
    shape = "--model.family llama --model.layers 2 --model.width 2048 --model.heads 16 --model.kv-heads 4"
    shape += " --model.context 4096 --model.vocab 1024 --batch.micro 4"
    plans = [compiled(f"{shape} {more}")[0] for more in ("", "--exact", "--exact --parallel.attention blockwise")]
    default, fused, blockwise = (sum(one["moved_bytes"].values()) + one["workspace_moved_bytes"] for one in plans)
    assert plans[1]["workspace_moved_bytes"] >= 2 * 4 * 2 * (4 * 16 * 4096**2)  # layers x microbatches x scores
    assert fused < 1.37 * default and blockwise < 3.98 * default  # 2% above what was measured


def test_packed_attention_in_several_calls_compiles_beside_its_fallback(compiled):
    shape = f"{HALF} --model.family llama --model.width 4096 --model.heads 32 --model.kv-heads 8"
    found, _ = compiled(f"{shape} --model.context 4096 --batch.micro 8 --data.separate-documents")
    assert found["attention"] == "cudnn" and found["memory_bytes"]["workspace"] == 2 * 2**30
    assert found["memory_bytes"]["total"] == pytest.approx(found["compiled_peak_bytes"], rel=0.15)


def test_no_product_sees_an_unpadded_vocabulary_or_float32_logits(compiled):
    shapes = {kernel.instruction.shape for kernel in compiled("")[1].kernels()}
    assert any(shape.startswith("(bf16[16384,8064]") for shape in shapes)
    assert not any("8001" in shape or "f32[16384,8064]" in shape for shape in shapes)


@pytest.mark.parametrize("target", ["A100", "B200"])
def test_other_gpus_keep_cudnn_beside_the_other_dropouts(compiled, target):
    found, _ = compiled(f"--target {target} --model.layers 1 --model.dropout 0.1 --model.attention-dropout 0")
    assert found["fits"] and found["attention"] == "cudnn" and found["moved_bytes"]["attention"] > 0


def test_twice_the_context_axis_nearly_halves_the_activations_of_32k_tokens_and_keeps_cudnn(compiled):
    long = f"{HALF} {LLAMA} --model.context 32768 --batch.micro 1 --optimizer.kind muon"
    plans = [compiled(f"{long} --mesh context={size}")[0] for size in (2, 4)]
    assert all(found["attention"] == "cudnn" and found["moved_bytes"]["attention"] > 0 for found in plans)
    assert all(one["memory_bytes"]["total"] == pytest.approx(one["compiled_peak_bytes"], rel=0.15) for one in plans)
    two, four = (found["memory_bytes"]["activations"] for found in plans)
    assert two > 1.8 * four


def test_lora_on_70_billion_parameters_in_nf4_fits_one_h100_as_estimated():
    """As a command in a process of its own, which must find the plugin by itself."""
    words = ["plan", Path(__file__).parents[2] / "configs/llama-3.1-70b-qlora.yaml", "--compile", "--json"]
    found = json.loads(runs.in_new_process(words, env=os.environ | {"XLA_FLAGS": "", "PYTHONPATH": FOLDER}).stdout)
    assert found["fits"] and (found["target"], found["devices"]) == ("H100", 1) and found["parameters"] > 70e9
    assert found["memory_bytes"]["total"] == pytest.approx(found["compiled_peak_bytes"], rel=0.05)


def test_no_generated_token_copies_the_cache(beside_the_plugin):
    assert beside_the_plugin(copies_of_the_cache, "gpu") == []
