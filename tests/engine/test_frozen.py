"""LoRA and `freeze`: the gradients of what trains, and no trace of the rest."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxhp
from jaxhp.base.errors import InputError
from jaxhp.engine.step.memory import state_memory
from jaxhp.engine.step.traced import trace_step
from jaxhp.layers.vocabulary import ROWS_SCALE
from jaxhp.run.setup.program import abstract_program
from jaxhp.tools.plan.counts import count_step
from tests import own, runs, tiny

LORA = {"lora__tokens": (0, 20, 64), "lora__rank": 2, "lora__alpha": 3.0, "model__layers": 2}
EXPERTS = {"model__experts": 4}  # `test_quantised.py` adapts gated ones
SOME = ("blocks.0", "blocks.3.attn", "LayerNorm", "positions")
SLOW = pytest.mark.slow


def test_adapters_have_the_gradients_that_the_chain_rule_gives_from_the_merged_model():
    adapted = tiny.program(**LORA)
    weights = tiny.random_weights(adapted)
    layers = [name.removesuffix(".lora_a") for name in weights if name.endswith(".lora_a")]
    assert len(layers) == 2 * 6
    changes = {f"{n}.kernel": 1.5 * weights[f"{n}.lora_a"] @ weights[f"{n}.lora_b"] for n in layers}
    merged = weights | {name: weights[name] + change for name, change in changes.items()}
    merged["tokens.embedding"] = weights["tokens.embedding"].copy()
    merged["tokens.embedding"][rows := list(LORA["lora__tokens"])] += ROWS_SCALE * weights["tokens.lora_rows"]
    expected_loss, whole = tiny.loss_and_gradients(tiny.program(model__layers=2), merged)
    expected = {f"{n}.lora_a": 1.5 * whole[f"{n}.kernel"] @ weights[f"{n}.lora_b"].T for n in layers}
    expected |= {f"{n}.lora_b": 1.5 * weights[f"{n}.lora_a"].T @ whole[f"{n}.kernel"] for n in layers}
    expected["tokens.lora_rows"] = ROWS_SCALE * whole["tokens.embedding"][rows]
    loss, gradients = tiny.loss_and_gradients(adapted, weights)
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)
    tiny.assert_same_gradients(gradients, expected)


@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("fsdp=2,pipe=2,tensor=2", {}),
        pytest.param("data=2,fsdp=2,context=2,tensor=2", {"parallel__zero": 1, "parallel__sequence": True}, marks=SLOW),
        pytest.param(
            "fsdp=2,expert=2,pipe=2,tensor=2",
            EXPERTS | {"parallel__zero": 2, "parallel__recompute": "full"},
            marks=SLOW,
        ),
    ],
)
def test_adapters_train_the_same_on_every_axis(mesh, settings):
    tiny.assert_matches_one_device(mesh, **LORA, **settings)


@pytest.mark.every_jax
def test_a_stack_with_frozen_and_trained_layers_updates_only_the_trained():
    program = tiny.program("fsdp=2,pipe=2", freeze=SOME)
    assert program.partition.stored.keys() & program.frozen.stored.keys()
    _, gradients = tiny.loss_and_gradients(program)
    _, whole = tiny.loss_and_gradients(tiny.program())
    trains = [name for name in whole if not name.startswith(SOME) and "norm" not in name]
    tiny.assert_same_gradients(gradients, {name: whole[name] for name in trains})

    before = tiny.state_with(program)
    stored, measured = program.gradients(before, tiny.batch(program))
    after, report = jax.device_get(program.update(before, stored, measured))
    assert report.grad_norm == pytest.approx(np.sqrt(sum((whole[name] ** 2).sum() for name in trains)), rel=1e-5)
    np.testing.assert_equal(after.frozen, before.frozen)
    np.testing.assert_equal(after.params, program.partition.stack(tiny.logical(program, after.params)))  # still zeros


def test_a_frozen_layer_is_rounded_alike_in_a_stack_with_a_float32_one():
    settings = {"precision__compute": "bfloat16", "precision__keep_fp32": ("blocks.0",), **LORA}
    alone, stacked = (tiny.program(mesh, **settings) for mesh in ("1x1x1", "1x2x1"))
    found, expected = (p.frozen.unstack(jax.device_get(p.first_state().frozen)) for p in (stacked, alone))
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name].astype("f4"), array.astype("f4"), err_msg=name)


def test_a_users_own_model_keeps_its_frozen_layer_through_a_resume(tmp_path):
    def build(rngs):
        return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs))

    def weights_after(steps):
        config = jaxhp.Config(mesh="fsdp=2", freeze=["layers.0"], batch={"size": 2}, steps=steps, out=tmp_path)
        parts = {"loss": lambda model, x: model(x).sum().astype("f4") ** 2, "optimizer": optax.adamw(0.1)}
        config.precision.compute = "float32"
        with own.default_promotion():
            model = jaxhp.train(config, model=build, data=[np.ones(4, "f4")] * 2, **parts).model
        return [np.asarray(layer.kernel[...]) for layer in model.layers]

    before, after = weights_after(1), weights_after(2)
    assert [np.array_equal(*pair) for pair in zip(before, after, strict=True)] == [True, False] and after[0].any()


@SLOW
def test_a_run_with_frozen_adapters_resumes(tmp_path, text):
    runs.train(tmp_path, text, "--lora.rank 2 --freeze blocks.0 --steps 2 --stop-after 1")
    assert runs.column(runs.train(tmp_path, text, "--steps 2"), "step") == [1, 2]


def test_a_frozen_weight_is_held_once_and_has_no_gradient_product():
    size = {"model__width": 1024, "model__heads": 8, "model__vocab": 4096, "precision__compute": "bfloat16"}
    full, lora = (abstract_program(tiny.recipe(**size, **more)) for more in ({}, {"lora__rank": 8}))
    parameters = full.partition.parameters
    assert sum(state_memory(full).values()) == 12 * parameters
    assert 2 < sum(state_memory(lora).values()) / parameters < 2.2
    assert count_step(trace_step(lora)).flops / count_step(trace_step(full)).flops == pytest.approx(2 / 3, abs=0.02)


@pytest.mark.parametrize(
    ("targets", "layers"),
    [
        (["q_proj", "value"], {"attn.query", "attn.value"}),
        (["all-linear"], {"attn.query", "attn.key", "attn.value", "attn.out", "mlp.gate", "mlp.up", "mlp.down"}),
        (["MLP"], {"mlp.gate", "mlp.up", "mlp.down"}),
        (["*.out", "blocks.*.mlp.up"], {"attn.out", "mlp.up"}),
    ],
)
def test_targets_go_by_our_names_and_by_hugging_faces(targets, layers):
    declared = tiny.declared(tiny.recipe(model__family="llama", lora__rank=2, lora__targets=targets))
    assert {".".join(name.split(".")[2:4]) for name, one in declared.items() if one.trains} == layers


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora__rank": 2, "lora__targets": ["blocks.0.*"]}, "leave whole blocks out with --freeze"),
        ({"lora__rank": 2, "lora__tokens": [65]}, "ids end at 64"),
        ({"lora__alpha": 2}, "no effect: lora.rank is not set"),
        ({"freeze": ["*"]}, "covers every parameter"),
        ({"freeze": ["block.0"]}, "freeze rule block.0 matches no layer.* blocks.0"),
    ],
)
def test_what_cannot_be_meant_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        tiny.declared(tiny.recipe(**settings))
