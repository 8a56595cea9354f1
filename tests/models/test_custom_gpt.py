"""The GPT with one part replaced."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxhp
from jaxhp.core.call import Call
from jaxhp.layers import MLP
from jaxhp.layers.per_example import PerExample
from jaxhp.run.setup.model import BuiltModel
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.setup.program import Program
from tests import own, tiny
from tests.own import as_users_have_it  # noqa: F401

DATA = np.random.default_rng(0).integers(65, size=(own.BATCH, 17))
LLAMA = own.GPT_SETTINGS | {"model__family": "llama", "model__kv_heads": 2}


def softmax_attention(q, k, v, head):
    return jax.nn.dot_product_attention(q[:, None], k[:, None], v[:, None], is_causal=True)[:, 0]


def linear_attention(q, k, v, head):
    """A scan from zeros, with a decay for each head."""

    def step(state, row):
        q, k, v = row
        state = state / (1 + head) + jnp.outer(k, v)
        return state, q @ state

    return jax.lax.scan(step, jnp.zeros((k.shape[1], v.shape[1])), (q, k, v))[1]


class MixedMLP(nnx.Module):
    def __init__(self, width, rngs):
        self.split, self.whole = MLP(width, 16, rngs=rngs), nnx.Linear(width, width, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.split(x) * self.whole(x))


def cross_entropy(outputs):
    return optax.softmax_cross_entropy_with_integer_labels(outputs.logits, outputs.targets)


def hidden_size(outputs):
    return 0.1 * jnp.square(outputs.hidden).mean()


def test_the_built_in_attention_and_loss_written_as_own_parts_give_its_gradients_twice():
    """On a mesh with grouped heads, a split residual stream, a padded vocabulary and uneven loss weights."""
    data = [(ids, np.arange(16) < 2 * row) for row, ids in enumerate(DATA)]
    custom = jaxhp.CustomGPT(attention=softmax_attention, loss_terms={"again": cross_entropy})
    measured, found = own.gradients({"model": custom, "data": data}, "1x2x2", parallel__sequence=True, **LLAMA)
    built_in, expected = own.gradients({"data": data}, **LLAMA)
    np.testing.assert_allclose([measured.loss, measured.metrics["again"]], built_in.loss, rtol=1e-5)
    tiny.assert_same_gradients(found, {name: 2 * leaf for name, leaf in expected.items()})


@pytest.mark.parametrize("mesh", ["1x1x1", pytest.param("data=2,tensor=2,context=2", marks=pytest.mark.slow)])
def test_an_own_attention_gets_the_window_and_the_documents_as_a_mask_or_is_refused(mesh):
    def masked(q, k, v, head, mask):
        return jax.nn.dot_product_attention(q[:, None], k[:, None], v[:, None], mask=mask[None])[:, 0]

    def program(attention):
        like = tiny.program(mesh, **settings)
        return Program(like.recipe, like.mesh, OwnParts(jaxhp.CustomGPT(attention=attention)))

    settings = {"model__family": "gemma3", "model__layers": 2, "model__dropout": 0.0, "data__separate_documents": True}
    settings |= {"model__sliding_window": 4, "model__window_pattern": "SF", "model__window_rope_theta": 9.0}
    built_in = tiny.program(**settings)
    tiny.assert_same_gradients(tiny.loss_and_gradients(program(masked))[1], tiny.loss_and_gradients(built_in)[1])
    with pytest.raises(jaxhp.InputError, match="takes no mask"):
        tiny.loss_and_gradients(program(softmax_attention))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "settings"),
    [("fsdp=2,pipe=2,tensor=2", {}), ("context=2,tensor=2", {"parallel__recompute": "selective"})],
    ids=str,
)
@pytest.mark.every_jax
def test_every_part_at_once_trains_as_on_one_device(mesh, settings):
    custom = jaxhp.CustomGPT(attention=linear_attention, mlp=MixedMLP, loss_terms={"size": hidden_size})
    parts = {"model": custom, "data": DATA}
    own.assert_same_step(own.gradients(parts, mesh, **LLAMA, **settings), own.gradients(parts, **LLAMA))


def test_an_own_mlp_drops_out_anew_for_each_example_and_only_in_training():
    mlp, x = PerExample(nnx.Dropout(0.5, rngs=nnx.Rngs(0))), jnp.ones((2, 4, 16))
    first, second = mlp(x, Call(seeds=jnp.arange(2, dtype=jnp.uint32), training=True))
    assert (first != second).any()
    np.testing.assert_array_equal(mlp(x, Call()), x)


def test_an_own_mlp_starts_from_its_own_weights_trains_in_float16_and_needs_its_code(tmp_path):
    settings = own.GPT_SETTINGS | {"steps": 2, "precision__compute": "float16", "precision__keep_fp32": "blocks.1"}
    still = optax.masked(
        optax.set_to_zero(), lambda params: jax.tree.map_with_path(lambda p, _: "whole" in str(p), params)
    )
    config = own.config(tmp_path, **settings)
    result = jaxhp.train(
        config, model=jaxhp.CustomGPT(mlp=MixedMLP), data=DATA, optimizer=optax.chain(optax.sgd(0.1), still)
    )
    rngs = nnx.Rngs(0)
    for block in result.model.blocks:
        built, trained = MixedMLP(32, rngs), block.mlp.module
        np.testing.assert_allclose(trained.whole.kernel[...], built.whole.kernel[...], atol=1e-7)
        assert 0 < np.abs(trained.split.up.kernel[...] - built.split.up.kernel[...]).max() < 0.1
    logits = jax.jit(lambda model: model(DATA[:2, :-1]))(result.model)
    assert logits.shape == (2, 16, 65) and np.isfinite(logits).all()
    with pytest.raises(jaxhp.InputError, match="its own mlp, whose code"):
        jaxhp.load(tmp_path)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"attention": lambda q, k, v, head: q @ k.T}, "attention returns the shape"),
        ({"mlp": lambda width, rngs: nnx.Linear(width, 3, rngs=rngs)}, "mlp returns the shape"),
        ({"mlp": lambda width, rngs: nnx.BatchNorm(width, rngs=rngs)}, "changes its mean"),
        ({"loss_terms": {"wide": lambda outputs: outputs.hidden}}, "wide returns the shape"),
        ({"loss_terms": {"loss": hidden_size}}, "a metric is named 'loss'"),
        ({"loss_terms": {"balance_loss": hidden_size}}, "a metric is named 'balance_loss'"),
        ({"attention": nnx.Linear(2, 2, rngs=nnx.Rngs(0))}, "must be a function, with no parameters"),
        ({"loss_terms": [hidden_size]}, "must be a dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_part_is_named(parts, message):
    with pytest.raises(jaxhp.InputError, match=message):
        experts = {"model__experts": 2} if "balance_loss" in message else {}
        program = own.program({"model": jaxhp.CustomGPT(**parts)}, **own.GPT_SETTINGS, **experts)
        program.gradients.trace(program.abstract_state(), program.abstract_batch())


@pytest.mark.parametrize("settings", [{"lora__rank": 2}, {"optimizer__kind": "muon"}], ids=str)
def test_a_run_goes_on_with_the_adapters_and_the_matrices_that_it_has(settings):
    """The last release gave an own MLP no adapters, and Muon none of its convolutions."""
    parts = OwnParts(jaxhp.CustomGPT(mlp=lambda width, rngs: nnx.Conv(width, width, 2, padding="CAUSAL", rngs=rngs)))
    saved = {"params": ["blocks.0.attn.key.lora_a"], "mu": ["blocks.0.mlp.module.kernel"]}
    declared = BuiltModel(replace(tiny.recipe(model__layers=1, **settings), saved=saved), parts).declared
    assert [name for name in declared if name.endswith("lora_a")] == saved["params"] * ("lora__rank" in settings)
    assert not declared["blocks.0.mlp.module.kernel"].matrix
    assert bool(declared["blocks.0.attn.key.kernel"].matrix) == ("optimizer__kind" in settings)
