import io
import json
import math
import shlex
from collections import Counter
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import pytest

from jaxhp.base.config.chips import CHIPS, peak_flops
from jaxhp.base.config.layout import parse_mesh
from jaxhp.cli import main
from jaxhp.engine.step.memory import state_memory
from jaxhp.engine.step.traced import trace_step
from jaxhp.models.counts import layer_flops, token_flops
from jaxhp.run.setup.program import abstract_program
from jaxhp.tools.plan.counts import Counts, count_step
from jaxhp.tools.plan.gpu import PROCESSORS
from jaxhp.tools.plan.plan import estimate
from jaxhp.tools.plan.timing import EFFICIENCY, approximate_counts, estimate_seconds
from tests import compiled, tiny

CONFIGS = Path(__file__).parents[2] / "configs"


@cache
def planned(*words):
    """Cached, since tracing a large model takes seconds."""
    with redirect_stdout(io.StringIO()) as output:
        assert main(["plan", *map(str, words), "--json"]) == 0
    return json.loads(output.getvalue())


@pytest.mark.parametrize(
    ("name", "target", "devices"),
    [
        ("gpt3-175b", "H100", 1024),
        ("gpt3-6.7b", "A100", 64),
        ("llama-7b-v5e-256", "v5e:16x16", 256),
        ("gpt3-1.3b", "V100", 8),
        pytest.param("llama-3.1-8b-chat", "H100", 8, marks=pytest.mark.slow),
    ],
)
def test_the_shipped_recipes_fit(name, target, devices):
    found = planned(CONFIGS / f"{name}.yaml", "--target", target, "--data.train", "not/here")
    assert found["fits"] and found["devices"] == devices
    assert found["model_flops"] < found["executed_flops"] < 2 * found["model_flops"]
    # All devices together hold at least one float32 copy of the weights and of Adam's two moments.
    assert 12 * found["parameters"] / devices < found["memory_bytes"]["total"] < found["capacity_bytes"]


def test_a_model_that_is_too_big_does_not_fit(refusal):
    scanned = ["--parallel.unroll", "1"]  # which is quicker to trace
    assert not planned(CONFIGS / "gpt3-1.3b.yaml", "--mesh", "8x1x1", "--target", "T4", *scanned)["fits"]
    assert "no layout fits" in refusal(["plan", CONFIGS / "gpt3-6.7b.yaml", "--devices", 2, "--target", "T4"], status=1)


def test_data_traffic_does_not_change_with_accumulation():
    recipes = (tiny.recipe("2x2x2", model__layers=2, batch__accumulation=count) for count in (1, 8))
    few, many = (estimate(recipe, CHIPS["h100"]) for recipe in recipes)
    assert few["traffic_bytes"]["data"] == many["traffic_bytes"]["data"]
    assert few["traffic_bytes"]["data"] == pytest.approx(few["memory_bytes"]["masters"], rel=0.01)
    assert (few["idle_share"], many["idle_share"]) == pytest.approx((1 / 2, 1 / 9))


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("2x3x2", {"batch__accumulation": 8, "model__layers": 3}),
        ("data=2,fsdp=2,tensor=2", {"model__layers": 2, "parallel__zero": 2, "parallel__sequence": True}),
    ],
    ids=str,
)
def test_counts_agree_with_the_compiled_program(mesh, settings):
    program = tiny.program(mesh, **settings)
    sizes, found, counts = program.partition.sizes, Counter(), count_step(trace_step(program))
    for collective in compiled.collectives(compiled.compile_step(program), sizes):
        # The embedding runs once for each microbatch: on every tick of the warm-up, and then under a condition.
        layout = program.recipe.layout
        runs = layout.accumulation - (layout.mesh.pipe - 1) if collective.conditional else collective.runs
        # A reduce-scatter returns a part.
        whole = sizes[min(collective.axes)] if collective.kind == "reduce-scatter" else 1
        found.update(dict.fromkeys(collective.axes, collective.bytes * whole * runs))
    assert {axis: sum(counts.by_axis(axis).values()) for axis in found} == found


@pytest.mark.every_jax
def test_executed_flops_are_exact_for_one_device():
    recipe = tiny.recipe()
    future_half = 3 * 4 * layer_flops(recipe.model.arch)[1]
    counts = count_step(trace_step(abstract_program(recipe)))
    assert counts.flops == 16 * 16 * (token_flops(recipe.model.arch) + future_half)


def test_the_searchs_quick_counts_and_the_states_size_are_close_to_the_steps():
    recipe = tiny.recipe("data=2,fsdp=2,pipe=2,tensor=2", model__width=512, parallel__recompute="full", batch__size=64)
    program = abstract_program(recipe)
    arguments = recipe.costs, tiny.placed(recipe)
    quick, exact = approximate_counts(*arguments), count_step(trace_step(program))
    assert quick.flops == pytest.approx(exact.flops, rel=0.15)
    for axis in ("data", "fsdp", "pipe", "tensor"):
        assert sum(quick.by_axis(axis).values()) == pytest.approx(sum(exact.by_axis(axis).values()), rel=0.25), axis
    stored = program.partition.stored
    shards = [sharding.shard_shape(stored[key].shape) for key, sharding in program.state_shardings.params.items()]
    by_formula = recipe.costs.memory(tiny.placed(recipe))
    assert by_formula["masters"] == 4 * sum(map(math.prod, shards))
    assert state_memory(program) == {kind: by_formula[kind] for kind in ("masters", "moments")}


@pytest.mark.slow
def test_a_search_prints_a_command_for_its_best_layout():
    found = planned(CONFIGS / "gpt3-6.7b.yaml", "--devices", 16, "--parallel.recompute", "full")
    seconds = [row["estimated_step_seconds"] for row in found["ranked"]]
    assert seconds[0] < 1.02 * min(seconds) and {row["recompute"] for row in found["ranked"]} == {"full"}
    again = planned(*shlex.split(found["command"])[2:])
    assert again["fits"] and again == {key: found[key] for key in again}


def test_a_search_shows_one_layout_of_each_kind_and_plain_data_parallelism_first_where_it_is_as_fast():
    found = planned(CONFIGS / "gpt2-124m.yaml", "--devices", 8)
    meshes = [parse_mesh(row["mesh"]).sizes for row in found["ranked"]]
    kinds = [tuple(axis for axis, size in sizes.items() if size > 1 and axis != "data") for sizes in meshes]
    assert len(set(kinds)) == len(kinds) >= 6 and kinds[0] == ()
    # ZeRO 1 is a little faster by the estimate and needs less memory, but is not simpler.
    assert found["ranked"][1]["estimated_step_seconds"] <= found["ranked"][0]["estimated_step_seconds"] * 1.02
    assert found["on_fewer_devices"] is None


def test_a_search_says_when_fewer_devices_are_as_fast(capsys):
    words = ["--model.width", "256", "--batch.size", "16", "--devices", "64"]
    found = planned(*words)
    fewer = found["on_fewer_devices"]
    assert fewer["devices"] < 64
    assert fewer["estimated_step_seconds"] < 1.1 * found["ranked"][0]["estimated_step_seconds"]
    assert main(["plan", *words]) == 0 and f"{fewer['devices']} x H100 would be about" in capsys.readouterr().out


def test_speed_and_duration_follow_from_the_steps_time():
    found = planned(CONFIGS / "gpt2-124m.yaml", "--mesh", "8x1x1")
    seconds, rate = found["estimated_step_seconds"], found["estimated_tokens_per_second"]
    assert found["batch"]["micro"] == 64  # from the memory estimate
    assert (rate * seconds, found["estimated_run_seconds"]) == pytest.approx((512 * 1024, 19073 * seconds))
    flops_a_token = 6 * (12 * (12 * 768 + 1024) + 50257) * 768
    assert found["estimated_utilisation"] == pytest.approx(rate * flops_a_token / (8 * 990e12), rel=0.01)


@pytest.mark.parametrize("flags", ["--model.dropout 0.1", "--parallel.unroll 1"])
def test_blockwise_attention_and_a_scan_are_planned_to_be_slower(flags):
    usual, found = (planned(CONFIGS / "gpt2-124m.yaml", "--mesh", "8x1x1", *words.split()) for words in ("", flags))
    assert found["estimated_step_seconds"] > 1.1 * usual["estimated_step_seconds"]
    assert ("attention-dropout 0" in (found["why_not_fused"] or "")) == ("dropout" in flags)


@pytest.mark.parametrize("name", PROCESSORS)
def test_float32_products_run_at_the_rate_of_a_gpus_cuda_cores(name):
    gpu, recipe = PROCESSORS[name], tiny.recipe()
    flops = round(2 * gpu.cores * gpu.fpus_per_core * gpu.gigahertz * 1e9 * EFFICIENCY)
    seconds = estimate_seconds(Counts(flops=flops), recipe.costs, tiny.placed(recipe), CHIPS[name.lower()], "float32")
    assert seconds == pytest.approx(1, rel=0.01)


def test_a_gpus_plan_does_not_pay_for_the_scan_that_precision_rules_need_on_cpu():
    words = "--mesh 1x2x1 --model.layers 4 --batch.micro 4 --precision.compute bfloat16"
    plain, ruled = (planned(*f"{words} {more}".split()) for more in ("", "--precision.keep-fp32 blocks.0"))
    assert ruled["memory_bytes"] == plain["memory_bytes"]


def test_the_program_replaces_no_other_file(refusal, tmp_path):
    (config := tmp_path / "mine.yaml").write_text("steps: 3")
    assert "is no compiled program" in refusal(["plan", "--hlo", config]) and config.read_text() == "steps: 3"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--target B900", "must be one of V100"),
        ("--target H100:2x4", "only a TPU takes a topology"),
        ("--target v5e:2x2 --mesh 2x2x2", "the target has 4"),
        ("--devices 7", "no layout of 7 devices"),
        ("--devices 16 --mesh 8x1x1", "has 8 devices, but --devices is 16"),
        ("--compile --target v5e", "needs a TPU topology"),
        ("--compile --target V100", "knows the GPUs A100, A100-40GB, H100, H200, B200"),
        ("--hlo no/such/folder/step.hlo", "a folder that can be written"),
    ],
)
def test_bad_input(refusal, words, message):
    assert message in refusal(["plan", *words.split()])


def test_a_peak_is_given_only_where_it_is_known():
    assert peak_flops("NVIDIA H100 80GB HBM3", "bfloat16") == 990e12
    assert peak_flops("TPU v5 lite", "bfloat16") == 197e12
    assert peak_flops("NVIDIA H100 PCIe", "float16") == 756e12
    assert peak_flops("NVIDIA GB200", "bfloat16") > peak_flops("NVIDIA B200", "bfloat16")
    for kind, compute in [
        ("cpu", "float16"),
        ("NVIDIA RTX A1000", "float16"),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", "float16"),
        ("NVIDIA H100 PCIe MIG 1g.10gb", "float16"),
        ("NVIDIA L40S", "float32"),
        ("TPU7x", "float16"),
        ("Tesla T4", "bfloat16"),
        ("TPU v4", "float32"),
    ]:
        assert peak_flops(kind, compute) is None


@pytest.mark.slow
def test_at_128k_tokens_four_times_the_chips_are_three_times_as_fast():
    recipe = CONFIGS / "llama-3.1-8b-128k.yaml"
    few, many = (planned(recipe, "--target", "v5p", "--devices", count) for count in (256, 1024))
    assert "context=" in many["mesh"] and few["estimated_step_seconds"] > 3 * many["estimated_step_seconds"]


@pytest.mark.slow
def test_muon_adds_little_to_a_large_step():
    recipe = CONFIGS / "gpt3-1.3b.yaml"
    adamw, muon = (planned(recipe, "--parallel.unroll", 1, "--optimizer.kind", kind) for kind in ("adamw", "muon"))
    assert 1 < muon["executed_flops"] / adamw["executed_flops"] < 1.02
    assert 1 < muon["estimated_step_seconds"] / adamw["estimated_step_seconds"] < 1.05
    assert muon["memory_bytes"]["moments"] < 0.6 * adamw["memory_bytes"]["moments"]


def test_a_devices_share_of_the_cache_is_counted():
    settings = {"model__family": "llama", "model__kv_heads": 2, "precision__compute": "bfloat16"}
    found = estimate(tiny.recipe("2x2x2", "gpu", **settings), CHIPS["h100"])["generation"]
    layers, heads, positions, channels = 2, 1, 16, 8  # on a device
    assert (found["cache_bytes"], found["prompts"]) == (layers * heads * positions * channels * 2 * 2, 2 * 64)
