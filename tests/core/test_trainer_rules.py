import collections
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxhp.cli import main
from jaxhp.core.call import Call
from jaxhp.core.parameters import bind
from jaxhp.core.weights import product
from jaxhp.engine.task import Task
from jaxhp.layers import TokenEmbedding
from jaxhp.layers.logits import Logits
from jaxhp.layers.norms import LayerNorm
from tests import runs, tiny, traced

HIDDEN = 40  # the MLP's width on a device of 2x2x2, and no other dimension's


def operands(of, **settings):
    program = tiny.program("2x2x2", precision__compute="float16", model__mlp_width=2 * HIDDEN, **settings)
    return traced.operands(program.gradients, program.abstract_state(), program.abstract_batch(), of=of)


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("settings", "in_mlp"),
    [
        ({}, {"float16"}),
        ({"precision__level": "O1", "precision__allow_half": "LayerNorm"}, {"float16"}),
        ({"precision__keep_fp32": "MLP"}, {"float32"}),
        ({"precision__keep_fp32": "blocks.0.mlp.*"}, {"float16", "float32"}),
    ],
    ids=["default", "half norms", "every MLP", "one MLP"],
)
def test_products_are_half_precision_except_in_kept_layers(settings, in_mlp):
    found = collections.defaultdict(set)
    for types in operands(("dot_general",), **settings):
        found[any(HIDDEN in operand.shape for operand in types)] |= traced.dtypes(types)
    assert found == {True: in_mlp, False: {"float16"}}


@pytest.mark.every_jax
def test_the_gradient_psum_is_float32():
    sums = [types for types in operands(("psum", "psum_invariant")) if HIDDEN in types[0].shape]
    assert sums and all(traced.dtypes(types) == {"float32"} for types in sums)


@pytest.mark.every_jax
def test_a_rule_for_one_block_applies_to_that_block_under_a_pipeline():
    """Block 0 shares its code with block 1 on the next stage. Only its weights would overflow float16."""
    two = {"model__layers": 2}
    weights = tiny.random_weights(tiny.program(**two))
    weights["blocks.0.mlp.up.kernel"] *= 2.0**20
    weights["blocks.0.mlp.down.kernel"] *= 2.0**-20
    kept = tiny.program("1x2x2", **two, precision__compute="float16", precision__keep_fp32="blocks.0.*")
    loss, gradients = tiny.loss_and_gradients(kept, weights)
    expected_loss, expected = tiny.loss_and_gradients(tiny.program(**two), weights)
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-3)
    tiny.assert_same_gradients(gradients, expected, 1e-2, 1e-9)
    weights["blocks.1.mlp.up.kernel"] *= 2.0**20
    assert not np.isfinite(tiny.loss_and_gradients(kept, weights)[0])


@pytest.mark.slow
def test_norm_weights_move_as_far_in_bfloat16_as_in_float32():
    def moved(compute):
        program = tiny.program(
            model__layers=1, precision__compute=compute, optimizer__lr=1e-4, optimizer__schedule="constant"
        )
        state = start = tiny.state_with(program)
        for seed in range(50):
            state, _ = jax.block_until_ready(program.step(state, tiny.batch(program, seed)))
        return np.linalg.norm(np.asarray(state.params["final_norm.scale"]) - start.params["final_norm.scale"])

    assert moved("bfloat16") == pytest.approx(moved("float32"), rel=0.02)


@pytest.mark.every_jax
def test_a_norm_takes_float16_activations_near_300():
    x = (300 + np.random.default_rng(0).standard_normal((1, 4, 64))).astype(np.float16)
    norm = bind(LayerNorm(64, 1e-5), {"scale": jnp.ones(64), "bias": jnp.zeros(64)})
    wide = x.astype(np.float64)
    expected = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(norm(jnp.asarray(x)), expected, atol=1e-4)


@pytest.mark.every_jax
@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
def test_the_loss_takes_large_logits_and_its_softmax_is_float32(stored):
    rng = np.random.default_rng(0)
    table, x = (jnp.asarray(20 * rng.standard_normal(shape), jnp.bfloat16) for shape in [(9, 16), (1, 9, 16)])
    layer, dtype, tokens = Logits(), jnp.dtype(stored), bind(TokenEmbedding(9, 16), {"embedding": table})
    layer.dtype = dtype

    def loss(loss_weights):
        return layer(x, tokens, Call(training=True)).cross_entropy(jnp.arange(9)[None], loss_weights[None], 0).total

    logits = np.asarray(x[0], np.float64) @ np.asarray(table, np.float64).T
    logits = logits.astype(dtype).astype(np.float64)
    assert logits.max() > 1000
    expected = np.logaddexp.reduce(logits, -1) - logits.diagonal()
    np.testing.assert_allclose(jax.vmap(loss)(jnp.eye(9)), expected, rtol=1e-5, atol=1e-3)


@pytest.mark.every_jax
@pytest.mark.parametrize(("rules", "dtype"), [({}, "float16"), ({"precision__keep_fp32": "Logits"}, "float32")])
def test_logits_are_half_precision_unless_a_rule_keeps_them(rules, dtype):
    program = tiny.program(precision__compute="float16", **rules)
    text = program.gradients.lower(program.abstract_state(), program.abstract_batch()).as_text()
    assert set(re.findall(r"dot_general.*x32xf16>\) -> tensor<256x65x(f\d+)>", text)) == {dtype.replace("loat", "")}


@pytest.mark.slow
def test_kept_logits_far_from_zero_give_one_devices_float32_gradients_on_a_mesh():
    model = {"model__layers": 2, "model__tie_embeddings": False}
    exact = tiny.program(**model)
    weights = tiny.random_weights(exact)
    # One constant channel adds exactly 256 to every logit, where bfloat16's steps are 2.
    weights["final_norm.scale"][0], weights["final_norm.bias"][0], weights["head.embedding"][:, 0] = 0, 16, 16
    kept = tiny.program("2x2x2", precision__compute="bfloat16", precision__keep_fp32="Logits", **model)
    (loss, gradients), (expected_loss, expected) = (tiny.loss_and_gradients(p, weights) for p in (kept, exact))
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-3)
    tiny.assert_same_gradients(gradients, expected, leaf_tolerance=0.03, global_tolerance=2e-3)


@pytest.mark.every_jax
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_product_that_returns_half_precision_sums_in_float32(dtype):
    ones = jnp.ones((8, 8192), dtype)  # a running sum in either dtype stops growing long before 8,192
    np.testing.assert_array_equal(np.float32(product("ti,oi->to", ones, ones, ones.dtype)), 8192)


def test_a_rule_that_matches_nothing_lists_near_paths(tmp_path, text, refusal):
    message = refusal(runs.arguments(tmp_path / "run", text, "--precision.keep-fp32 blocks.1.mpl"))
    assert "matches no layer" in message and "blocks.1.mlp" in message
    assert not (tmp_path / "run").exists()


def audit(capsys, *words):
    capsys.readouterr()
    assert main(["audit", "--json", *map(str, words)]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_audit_names_a_planted_overflow_and_its_flags_mend_the_run(tmp_path, text, refusal, monkeypatch, capsys):
    initial = Task.initial_params

    def planted(task, seed):
        weights = initial(task, seed)
        return weights | {"slots.0.mlp.up.kernel": weights["slots.0.mlp.up.kernel"].at[1].multiply(4e5)}

    with monkeypatch.context() as patch:
        patch.setattr(Task, "initial_params", planted)
        words = runs.arguments(tmp_path, text, "--mesh 2x2x2 --steps 40 --precision.loss-scale.max-skips 3")
        assert f"jaxhp audit --out {tmp_path}" in refusal(words, status=1)
    found = audit(capsys, "--out", tmp_path)
    assert found["step"] == 3 and found["loss"] is None
    assert found["blocks"]["blocks.1"]["mlp"] > 65504 > 1 > found["blocks"]["blocks.0"]["mlp"]
    assert found["flags"][:2] == ["--precision.keep-fp32", "blocks.1.mlp"]
    assert main(["train", "--out", str(tmp_path), *found["flags"]]) == 0
    lines = runs.metrics(tmp_path)[3:]
    assert not any(runs.column(lines, "skipped")) and lines[-1]["loss"] < lines[0]["loss"] - 0.1


def test_audit_measures_underflow_and_headroom(tmp_path, text, capsys):
    words = runs.arguments(tmp_path / "run", text, "--model.layers 1 --precision.loss-scale.mode static")[1:]
    low = audit(capsys, *words, "--precision.loss-scale.initial", "2^-10")
    assert not (tmp_path / "run").exists()
    mended = audit(capsys, *words, *low["flags"])
    before, after = (found["parameters"]["blocks.0.attn.query.kernel"] for found in (low, mended))
    assert (before["dtype"], before["rule"]) == ("float16", "O2")
    assert before["underflow"] > 0.9 and after["underflow"] < 0.01 and after["error"] < 0.01
    assert low["loss_scale"] * 2 ** before["headroom"] == mended["loss_scale"] * 2 ** after["headroom"]
    assert min(found["headroom"] for found in mended["parameters"].values()) == 2
    assert mended["findings"] == mended["flags"] == []
