"""One device against a GPT-2 that shares no code with the package."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import tiny

pytestmark = pytest.mark.every_jax


def reference_loss(w, batch, layers, heads, mlp=None, z_weight=0):
    """`mlp(w, x, name)` takes the place of GPT-2's."""

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.scale"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"{name}.kernel"] + w[f"{name}.bias"]

    def dense_mlp(w, x, name):
        h = linear(x, f"{name}.up")
        return linear(h / 2 * (1 + jnp.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3))), f"{name}.down")

    ids, loss_weights, _ = batch
    size, length = loss_weights.shape
    x = w["tokens.embedding"][ids[:, :-1]] + w["positions.embedding"]
    for block in (f"blocks.{n}" for n in range(layers)):
        h = norm(x, f"{block}.attn_norm")
        q, k, v = (
            linear(h, f"{block}.attn.{name}").reshape(size, length, heads, -1).transpose(0, 2, 1, 3)
            for name in ("query", "key", "value")
        )
        scores = jnp.where(np.tri(length, dtype=bool), q @ k.mT / q.shape[-1] ** 0.5, -1e30)
        x = x + linear((jax.nn.softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(x.shape), f"{block}.attn.out")
        x = x + (mlp or dense_mlp)(w, norm(x, f"{block}.mlp_norm"), f"{block}.mlp")
    logits = norm(x, "final_norm") @ w["tokens.embedding"].T
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), ids[:, 1:, None], -1)[..., 0]
    losses += z_weight * jax.nn.logsumexp(logits, -1) ** 2
    return (losses * loss_weights).sum() / jnp.abs(loss_weights).sum()


def test_one_device_matches_an_independent_gpt():
    program = tiny.program(model__dropout=0.0, model__layers=2)
    batch = tiny.batch(program)
    batch.loss_weights[::3] *= -0.5  # these become less likely
    loss, gradients = tiny.loss_and_gradients(program, data=batch)
    with jax.numpy_rank_promotion("allow"):
        reference = jax.jit(jax.value_and_grad(reference_loss), static_argnums=(2, 3))
        expected_loss, expected = reference(tiny.random_weights(program), batch, 2, 4)
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)
    tiny.assert_same_gradients(gradients, jax.device_get(expected))


def test_z_loss_joins_the_gradient_and_is_logged_apart_on_a_split_vocabulary():
    program = tiny.program("1x1x2", model__dropout=0.0, model__layers=1, model__z_loss=0.1)
    weights, batch = tiny.random_weights(program), tiny.batch(program)
    gradients, measured = program.gradients(tiny.state_with(program), batch)
    with jax.numpy_rank_promotion("allow"):
        reference = jax.jit(jax.value_and_grad(partial(reference_loss, layers=1, heads=4)))
        (plain, _), (both, expected) = (reference(weights, batch, z_weight=weight) for weight in (0.0, 0.1))
    np.testing.assert_allclose([measured.loss, measured.metrics["z_loss"]], [plain, both - plain], rtol=1e-5)
    tiny.assert_same_gradients(tiny.logical(program, gradients), jax.device_get(expected))


def test_a_step_counts_its_real_tokens_and_targets_and_those_that_the_model_gets_right():
    program = tiny.program("1x1x2", model__dropout=0.0, model__layers=1, model__z_loss=0.1)
    weights, batch = tiny.random_weights(program), tiny.batch(program)
    guess = jax.jit(lambda gpt, ids: gpt(ids[:, :-1]).argmax(-1))
    for position in range(0, 16, 2):
        batch.ids[:, position + 1] = guess(program.model.with_weights(weights), batch.ids)[:, position]
    is_target = batch.loss_weights > 0
    right = (np.asarray(guess(program.model.with_weights(weights), batch.ids)) == batch.ids[:, 1:])[is_target].mean()
    _, measured = program.gradients(tiny.state_with(program, weights), batch)
    assert 0.5 < right < 0.7 and measured.metrics["token_accuracy"] == pytest.approx(right)
    assert measured.counts == {"target_tokens": 3 * (1 + 3 + 9 + 16), "tokens": 3 * (2 + 4 + 10 + 16)}
    blank = weights | {"tokens.embedding": 0 * weights["tokens.embedding"]}  # all 65 tokens tie
    assert program.gradients(tiny.state_with(program, blank), batch)[1].metrics["token_accuracy"] == pytest.approx(
        1 / 65
    )
