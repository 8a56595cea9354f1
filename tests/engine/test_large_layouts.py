"""ZeRO, sequence and context parallelism, interleaving, uneven stages and experts: none changes the run."""

import itertools
import math

import jax
import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

import jaxhp
from tests import drawn, tiny

MODELS = {
    "gpt2": {},
    "llama": {"model__family": "llama", "model__tie_embeddings": False, "model__layers": 5}
    | {"model__heads": 8, "model__kv_heads": 2},
    "experts": {"model__experts": 4, "model__capacity_factor": 1.0},
}
OPTIONS = {
    "model": list(MODELS),
    "zero": [0, 1, 2, 3],  # 0: no fsdp axis
    "pipeline": ["off", "plain", "interleaved"],
    "tensor": ["off", "plain", "sequence"],
    "recompute": ["none", "selective", "full"],
    "context": [1, 2, 4],
    "microbatches": ["one", "two", "many"],
    "unrolled": [False, True],  # as on a GPU
}
TOGETHER = [
    *drawn.pairs(OPTIONS, "model", "zero", "pipeline", "tensor", "recompute", "context"),
    *({"microbatches": count, "pipeline": kind} for count in ("one", "many") for kind in ("off", "plain")),
    {"microbatches": "many", "pipeline": "plain", "recompute": "full"},
    {"unrolled": True, "zero": 3, "recompute": "full"},
    {"unrolled": True, "zero": 2, "pipeline": "plain"},
    *({"microbatches": "two", "zero": stage} for stage in OPTIONS["zero"]),
    *({"unrolled": False, "zero": stage} for stage in OPTIONS["zero"]),
]
DEVICES = 16


def axes(model, zero, pipeline, tensor, context, **_):
    doubled = {"fsdp": zero > 0, "expert": model == "experts", "pipe": pipeline != "off", "tensor": tensor != "off"}
    return {axis: 1 + is_used for axis, is_used in doubled.items()} | {"context": context}


def is_possible(**case):
    sizes, heads = axes(**case), MODELS[case["model"]].get("model__heads", 4)
    has_groups = case["pipeline"] != "interleaved" or case["microbatches"] != "one"
    return math.prod(sizes.values()) <= DEVICES and sizes["context"] * sizes["tensor"] <= heads and has_groups


def layout(model, zero, pipeline, tensor, recompute, context, microbatches, unrolled):
    sizes = axes(model, zero, pipeline, tensor, context)
    sizes["data"] = min(2, DEVICES // math.prod(sizes.values()))
    chosen = MODELS[model] | {"parallel__recompute": recompute, "parallel__sequence": tensor == "sequence"}
    chosen |= {"one": {"batch__accumulation": 1}, "two": {"batch__accumulation": 2}, "many": {"batch__micro": 1}}[
        microbatches
    ]
    chosen |= {"parallel__interleave": 1 + (pipeline == "interleaved")}
    chosen |= ({"parallel__zero": zero} if zero else {}) | ({"parallel__unroll": 64} if unrolled else {})
    return ",".join(f"{axis}={size}" for axis, size in sizes.items()), chosen


CASES = drawn.cases(OPTIONS, TOGETHER, is_possible, seed=4)


@pytest.mark.every_jax
@pytest.mark.parametrize("case", drawn.first_quick(CASES, 2))
def test_loss_and_every_gradient_match_one_device(case):
    mesh, chosen = layout(**case)
    tiny.assert_matches_one_device(mesh, **chosen)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=4, phases=[Phase.generate])
@given(st.randoms(use_true_random=True))
def test_drawn_layouts_match_one_device(rng):
    model = rng.choice(list(MODELS))
    sizes = {axis: rng.choice([1, 2, 4]) for axis in ("data", "fsdp", "expert")[: 2 + (model == "experts")]}
    sizes |= {"pipe": rng.choice([1, 2, 3, 4]), "tensor": rng.choice([1, 2])}
    chosen = MODELS[model] | {
        "parallel__recompute": rng.choice(OPTIONS["recompute"]),
        "batch__micro": rng.choice([1, 2]),
    }
    chosen |= {"parallel__sequence": sizes["tensor"] > 1 and rng.random() < 0.5}
    chosen |= {"parallel__interleave": rng.choice([1, 2]) if sizes["pipe"] == 2 else 1}
    chosen |= {"parallel__zero": rng.choice([1, 2, 3])} if sizes["fsdp"] > 1 else {}
    mesh = ",".join(f"{axis}={size}" for axis, size in sizes.items())
    assume(1 < np.prod(list(sizes.values())) <= 16)
    try:
        tiny.recipe(mesh, **chosen)
    except jaxhp.InputError:
        assume(False)
    tiny.assert_matches_one_device(mesh, **chosen)


@pytest.mark.slow
def test_all_30_layers_run_on_4_stages_with_fewer_microbatches_than_stages():
    tiny.assert_matches_one_device("1x4x1", model__layers=30, batch__accumulation=2)


@pytest.mark.slow
def test_llama_experts_match_with_a_data_axis_and_one_overflowing_expert_skips_the_whole_step():
    settings = {"model__family": "llama", "model__experts": 2, "model__layers": 2}
    tiny.assert_matches_one_device(mesh := "data=2,fsdp=2,expert=2,pipe=2", **settings)
    program = tiny.program(mesh, **settings, precision__compute="float16")
    weights = tiny.random_weights(program)
    weights["blocks.1.mlp.down.kernel"][1, :, -1] = 6e4  # the second expert's, in the second fsdp shard
    before = tiny.state_with(program, weights)
    after, report = program.step(before, tiny.batch(program))
    assert all(shard.data for shard in report.skipped.addressable_shards)
    jax.tree.map(np.testing.assert_array_equal, (after.params, after.optimizer), (before.params, before.optimizer))


@pytest.mark.every_jax
@pytest.mark.parametrize("key", ["slots.0.mlp.up.kernel", "tokens.embedding"], ids=["expert", "fsdp shard"])
def test_an_overflow_in_one_shard_skips_the_step_everywhere(key):
    program = tiny.program("fsdp=2,expert=2,pipe=2", model__experts=2, model__layers=2)
    state = tiny.state_with(program)
    gradients = jax.tree.map(np.ones_like, state.params)
    gradients[key].flat[gradients[key].size // 2 - 1] = np.inf
    after, report = program.update(state, gradients, tiny.MEASURED)
    assert all(shard.data for shard in report.skipped.addressable_shards)
    assert list(itertools.compress(program.partition.declared, report.overflow)) == [key.replace("slots", "blocks")]
    jax.tree.map(np.testing.assert_array_equal, after.params, state.params)
