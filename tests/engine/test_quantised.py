"""`precision.frozen`: the gradients are those of the model with the rounded matrices, which is never held whole."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxhp
from jaxhp.base.errors import InputError
from jaxhp.engine.layout import reshard
from jaxhp.engine.step.memory import state_memory
from jaxhp.run.setup.program import abstract_program
from tests import compiled, own, tiny
from tests.core.test_quantisation import quantised
from tests.engine.test_exact import EXACT, bits
from tests.models.test_generate import PROMPTS, generated, telling

SLOW, EVERY_JAX = pytest.mark.slow, pytest.mark.every_jax

# `tensor` cuts through blocks, and `fsdp` pads the words.
LORA = {"model__family": "llama", "model__layers": 2, "model__mlp_width": 76, "lora__rank": 2}
NF4 = LORA | {"precision__frozen": "nf4"}
EXPERTS = {"model__family": "qwen3_moe", "model__experts": 4, "precision__frozen": "int8"}
SOME = {"lora__rank": None, "freeze": ("blocks.0", "blocks.1.attn")}


def rounded(program, weights):
    codecs = {name: one.codec for name, one in program.frozen.declared.items() if one.codec}
    return weights | {name: quantised(weights[name], codec) for name, codec in codecs.items()}


def unquantised(settings):
    return tiny.program(**{key: value for key, value in settings.items() if key != "precision__frozen"})


@pytest.mark.parametrize(
    ("mesh", "model", "layout"),
    [
        pytest.param("fsdp=2,pipe=2,tensor=2", NF4, {}, marks=EVERY_JAX),
        pytest.param("fsdp=2,expert=2,tensor=2", NF4 | EXPERTS, {"parallel__sequence": True}, marks=SLOW),
        pytest.param("fsdp=2,context=2", NF4 | SOME, {"parallel__zero": 1, "parallel__recompute": "full"}, marks=SLOW),
    ],
)
def test_on_every_axis_the_gradients_are_those_of_one_device_with_the_rounded_matrices(mesh, model, layout):
    program = tiny.program(mesh, **model, **layout)
    weights = tiny.random_weights(program)
    loss, gradients = tiny.loss_and_gradients(program, weights)
    expected_loss, expected = tiny.loss_and_gradients(unquantised(model), rounded(program, weights))
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)
    tiny.assert_same_gradients(gradients, expected)


@SLOW
def test_six_exact_replicas_give_the_bits_of_one():
    settings = EXACT | {"lora__rank": 2, "precision__frozen": "nf4", "precision__compute": "bfloat16"}
    six, one = (tiny.loss_and_gradients(tiny.program(mesh, **settings)) for mesh in ("data=2,fsdp=3", "1x1x1"))
    assert bits(six) == bits(one)


@SLOW
def test_experts_generate_as_with_the_rounded_matrices():
    program = tiny.program("fsdp=2,expert=2", **NF4 | EXPERTS)
    weights = telling(program)
    expected = generated(unquantised(NF4 | EXPERTS), rounded(program, weights), PROMPTS[:4], 4)
    assert generated(program, weights, PROMPTS[:4], 4) == expected


def test_only_the_frozen_kernels_of_the_blocks_dense_layers_are_quantised():
    settings = EXPERTS | {"model__tie_embeddings": False, "freeze": ["blocks.1", "tokens", "head"]}
    names = {name for name, one in tiny.declared(tiny.recipe(**settings)).items() if one.codec}
    layers = "attn.query attn.key attn.value attn.out mlp.gate mlp.up mlp.down"
    assert names == {f"blocks.1.{layer}.kernel" for layer in layers.split()}


def test_a_stack_is_read_a_matrix_at_a_time_and_has_the_values_that_one_device_draws(monkeypatch):
    monkeypatch.setattr(reshard, "PIECE_BYTES", 0)
    settings = {"model__layers": 3, "freeze": ("MLP",), "precision__frozen": "nf4"}
    program, plain = tiny.program("fsdp=2,pipe=2,tensor=2", **settings, parallel__unroll=1), unquantised(settings)
    weights, asked = plain.frozen.unstack(jax.device_get(plain.first_state().frozen)), []

    def read(like):
        asked.extend(len(like) for name in like if name.endswith("kernel"))
        return reshard.from_host({name: weights[name] for name in like}, like)

    stored = jax.device_get(reshard.read_stored(read, program.frozen, program.mesh))
    assert asked == [1] * 6
    drawn = jax.device_get(program.first_state().frozen)
    np.testing.assert_equal(*(jax.device_get(program.frozen.unstack(one)) for one in (drawn, stored)))
    expected = rounded(program, weights)
    for name, found in jax.device_get(program.unstack_frozen(stored)).items():
        np.testing.assert_allclose(found, expected[name], rtol=2e-6, err_msg=name)


@pytest.mark.parametrize(("layers", "unroll"), [pytest.param(8, 1, marks=EVERY_JAX), pytest.param(4, 4, marks=SLOW)])
def test_neither_a_step_nor_the_first_state_holds_the_matrices_unpacked(layers, unroll):
    sizes = {"model__layers": layers, "model__width": 512, "model__mlp_width": 1024, "model__dropout": 0}
    program = tiny.program(
        **NF4 | sizes, lora__targets=("query",), parallel__unroll=unroll, batch__size=2, batch__micro=1
    )
    unpacked = 4 * program.frozen.parameters
    assert compiled.temporary_bytes(program) < 0.3 * unpacked
    assert program.begin.lower(np.uint32(0), {}, {}, {}).compile().memory_analysis().temp_size_in_bytes < 0.3 * unpacked


@pytest.mark.parametrize("mesh", ["1x1x1", "fsdp=8"])
def test_the_formulas_count_the_bytes_that_the_state_has(mesh):
    recipe = tiny.recipe(mesh, **NF4 | {"model__width": 512, "model__mlp_width": 1536})
    program = abstract_program(recipe)
    frozen = state_memory(program)["frozen"]
    assert recipe.costs.memory(tiny.placed(recipe))["frozen"] == frozen
    assert frozen * program.mesh.size < 0.6 * program.frozen.parameters


@pytest.mark.parametrize(
    ("settings", "why"), [({}, "neither lora.rank nor freeze is set"), ({"freeze": ["tokens"]}, ".* freezes none")]
)
def test_it_is_refused_where_no_matrix_is_frozen(settings, why):
    with pytest.raises(InputError, match=f"precision.frozen is 'int8', but can have no effect: {why}"):
        tiny.declared(tiny.recipe(precision__frozen="int8", **settings))


def test_it_is_refused_for_a_model_with_its_own_loss():
    config = jaxhp.Config(mesh="1x1x1", lora={"rank": 2}, precision={"frozen": "nf4"})
    parts = {"model": lambda rngs: nnx.Linear(4, 4, rngs=rngs), "loss": lambda model, x: model(x).sum()}
    with own.default_promotion(), pytest.raises(InputError, match="with no loss of its own"):
        jaxhp.plan(config, data=[np.ones(4, "f4")] * 32, **parts)
