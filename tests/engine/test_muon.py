"""Muon: optax's update on whole matrices, whatever the layout."""

import jax
import numpy as np
import optax
import pytest

from jaxhp.engine.step.traced import trace_step
from jaxhp.tools.plan.counts import count_step
from tests import runs, tiny

RATE, DECAY = 0.01, 0.1
TREES = ("params", "nu", "momentum")
MUON = {"optimizer__kind": "muon", "optimizer__lr": RATE, "optimizer__schedule": "constant"}
MUON |= {"optimizer__warmup_steps": 0, "optimizer__clip_norm": 0, "model__layers": 3}
EXPERTS = {"model__family": "llama", "model__kv_heads": 2, "model__experts": 4}


def gradients_of(program, step):
    """Each matrix has singular values that fall a hundredfold, as real gradients' do."""
    rng, found = np.random.default_rng(step), {}
    for name, declared in program.partition.declared.items():
        values = rng.standard_normal(declared.shape)
        if values.ndim > 1:
            left, singular, right = np.linalg.svd(values, full_matrices=False)
            values = (left * np.geomspace(1, 0.01, singular.shape[-1])) @ right
        found[name] = values.astype(np.float32)
    return found


def moved(program):
    """How far three updates move each parameter."""
    state = before = tiny.state_with(program)
    for step in range(3):
        state, _ = program.update(state, program.partition.stack(gradients_of(program, step)), tiny.MEASURED)
    return jax.tree.map(np.subtract, tiny.logical(program, state.params), tiny.logical(program, before.params))


@pytest.mark.parametrize("model", [{}, EXPERTS], ids=["gpt2", "experts"])
def test_updates_are_optaxs_muon_for_the_blocks_matrices_and_adamw_for_the_rest(model):
    program = tiny.program(**MUON, **model)
    params = before = tiny.random_weights(program)
    last_two = optax.contrib.MuonDimensionNumbers(-2, -1)
    muon = optax.contrib.muon(
        RATE,
        weight_decay=DECAY,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: last_two, tree),
    )
    adamw = optax.adamw(RATE, 0.9, 0.95, weight_decay=DECAY, mask=lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree))
    labels = {name: "muon" if name.endswith(".kernel") else "adamw" for name in params}
    reference = optax.partition({"muon": muon, "adamw": adamw}, labels)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        state, update = reference.init(params), jax.jit(reference.update)
        for step in range(3):
            steps, state = update(gradients_of(program, step), state, params)
            params = jax.tree.map(np.add, params, jax.device_get(steps))
    tiny.assert_same_gradients(moved(program), jax.tree.map(np.subtract, params, before), 1e-4, 0)


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("2x2x2", {}),
        ("data=3", {"batch__size": 12}),
        ("fsdp=4,context=2,tensor=2", {}),
        ("fsdp=2,pipe=3", {"parallel__zero": 1}),
        ("fsdp=2,expert=2,pipe=2,tensor=2", EXPERTS),
        pytest.param("fsdp=2,tensor=2", {"lora__rank": 4, "freeze": "blocks.1"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_no_layout_changes_the_update(mesh, settings):
    shared = {key: value for key, value in settings.items() if key.startswith(("model", "lora", "freeze"))}
    expected = moved(tiny.program(**MUON, **shared))
    tiny.assert_same_gradients(moved(tiny.program(mesh, **MUON, **settings)), expected, 1e-3, 0)


def test_the_work_is_divided_among_the_devices():
    def added_flops(mesh):
        muon, adamw = (tiny.program(mesh, optimizer__kind=kind, model__layers=8) for kind in ("muon", "adamw"))
        return count_step(trace_step(muon)).flops - count_step(trace_step(adamw)).flops

    assert added_flops("1x1x1") == 16 * added_flops("data=2,fsdp=2,pipe=2,tensor=2") > 0


def test_a_run_resumes_bit_for_bit_and_saves_no_second_moment_for_a_matrix(tmp_path, text, refusal):
    whole = runs.train(tmp_path / "whole", text, "--optimizer.kind muon")
    runs.train(tmp_path / "cut", text, "--optimizer.kind muon --stop-after 5")
    assert "optimizer.kind is 'adamw', but the run in --out has 'muon'" in refusal(
        runs.arguments(tmp_path / "cut", text, "--optimizer.kind adamw")
    )
    assert runs.timeless(runs.train(tmp_path / "cut", text, "--checkpoint.keep 1")) == runs.timeless(whole)
    assert [path.name for path in (tmp_path / "cut/checkpoints").iterdir()] == ["12"]
    params, nu, momentum = (set(runs.saved_arrays(tmp_path / "cut/checkpoints/12", tree)) for tree in TREES)
    assert momentum == params - nu == {name for name in params if name.endswith(".kernel")}


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_no_decay_exempts_what_it_names_also_within_a_stack(kind):
    settings = MUON | {"optimizer__kind": kind, "optimizer__no_decay": ("TokenEmbedding", "blocks.1.mlp")}
    program = tiny.program("1x3x1", **settings)
    before = tiny.state_with(program)
    after, _ = program.update(before, jax.tree.map(np.zeros_like, before.params), tiny.MEASURED)
    old, new = tiny.logical(program, before.params), tiny.logical(program, after.params)
    for name, weights in old.items():
        decays = weights.ndim > 1 and not name.startswith(("tokens.", "blocks.1.mlp."))
        np.testing.assert_allclose(new[name], weights * (1 - RATE * DECAY * decays), rtol=1e-6, err_msg=name)
