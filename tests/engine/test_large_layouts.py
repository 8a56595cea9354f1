"""ZeRO, sequence parallelism, interleaving, uneven stages and experts: none changes the run."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

import jaxhp
from tests import tiny

MODELS = {
    "gpt2": {},
    "llama": {"model__family": "llama", "model__kv_heads": 2, "model__tie_embeddings": False, "model__layers": 5},
    "experts": {"model__experts": 4, "model__capacity_factor": 1.0},
}
OPTIONS = {
    "model": list(MODELS),
    "zero": [0, 1, 2, 3],  # 0: no fsdp axis
    "pipeline": ["off", "plain", "interleaved"],
    "tensor": ["off", "plain", "sequence"],
    "recompute": ["none", "selective", "full"],
}
# Every pair of values of two options is in some row. The first two run with the quick tests.
COVERING = [
    ("experts", 1, "interleaved", "sequence", "selective"),
    ("gpt2", 3, "plain", "plain", "none"),
    ("experts", 0, "plain", "plain", "full"),
    ("experts", 2, "off", "plain", "full"),
    ("experts", 3, "off", "off", "none"),
    ("gpt2", 0, "off", "off", "selective"),
    ("gpt2", 1, "off", "sequence", "none"),
    ("gpt2", 2, "interleaved", "off", "none"),
    ("gpt2", 3, "interleaved", "sequence", "full"),
    ("llama", 0, "interleaved", "sequence", "none"),
    ("llama", 1, "off", "plain", "selective"),
    ("llama", 1, "plain", "off", "full"),
    ("llama", 2, "plain", "sequence", "selective"),
    ("llama", 3, "interleaved", "plain", "selective"),
]


def layout(model, zero, pipeline, tensor, recompute):
    sizes = {"fsdp": 1 + (zero > 0), "expert": 1 + (model == "experts"), "pipe": 1 + (pipeline != "off")}
    sizes |= {"tensor": 1 + (tensor != "off"), "data": 1 + (model != "experts")}
    chosen = MODELS[model] | {"parallel__recompute": recompute, "batch__accumulation": 2}
    chosen |= {"parallel__sequence": tensor == "sequence", "parallel__interleave": 1 + (pipeline == "interleaved")}
    return ",".join(f"{axis}={size}" for axis, size in sizes.items()), chosen | (
        {"parallel__zero": zero} if zero else {}
    )


def test_the_rows_cover_every_pair():
    for (a, firsts), (b, seconds) in itertools.combinations(enumerate(OPTIONS.values()), 2):
        assert {(row[a], row[b]) for row in COVERING} == set(itertools.product(firsts, seconds))


@pytest.mark.parametrize(
    "row", [pytest.param(row, marks=[pytest.mark.slow] * (n > 1), id=str(row)) for n, row in enumerate(COVERING)]
)
def test_loss_and_every_gradient_match_one_device(row):
    mesh, chosen = layout(*row)
    tiny.assert_matches_one_device(mesh, **chosen)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=6, phases=[Phase.generate])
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
