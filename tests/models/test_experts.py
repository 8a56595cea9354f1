from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxhp.core.call import Call
from jaxhp.core.parameters import bind, declarations
from jaxhp.layers.experts import Experts
from jaxhp.models.gpt import GPT
from tests import compiled, tiny
from tests.models.test_reference import reference_loss

slow = pytest.mark.slow


@pytest.mark.parametrize("k", [1, 2])
def test_routing_matches_a_token_by_token_reference(k):
    rng = np.random.default_rng(0)
    layer = Experts(32, 128, experts=4, per_token=k, capacity_factor=0.75, activation=jax.nn.gelu, gated=False)
    w = {name: 0.2 * rng.standard_normal(d.shape, np.float32) for name, d in declarations(layer).items()}
    x = rng.standard_normal((3, 16, 32), np.float32)
    lengths = np.array([16, 13, 16])

    def run(layer, x):
        y = layer(x, call := Call(training=True, real=np.arange(16) < lengths[:, None], reports={}))
        return y, {name: by_example for name, [(by_example, _)] in call.reports.items()}

    found, metrics = jax.jit(run)(bind(layer, w), x)
    for row, length in enumerate(lengths):
        shares = np.asarray(jax.nn.softmax(x[row, :length] @ w["router.kernel"]))
        asked, expected = np.zeros(4), np.zeros((length, 32))
        for position, token in enumerate(x[row, :length]):
            chosen = np.argsort(-shares[position])[:k]
            for expert in chosen:
                asked[expert] += 1
                gate = shares[position, expert] / (shares[position, chosen].sum() if k > 1 else 1)
                if asked[expert] <= 3 * k:
                    expected[position] += gate * jax.nn.gelu(token @ w["up.kernel"][expert]) @ w["down.kernel"][expert]
        np.testing.assert_allclose(found[row, :length], expected, atol=1e-5)
        assert metrics["balance_loss"][row] == pytest.approx(4 * asked @ shares.mean(0) / (length * k))
        dropped = np.maximum(asked - 3 * k, 0).sum() / (length * k)
        assert metrics["dropped_tokens"][row] == pytest.approx(dropped) and dropped > 0


def test_the_gradient_includes_the_balancing_loss_weighted_by_the_loss_weights():
    """A directional derivative along the router's own gradient, against central differences."""
    program = tiny.program(model__experts=2, model__layers=1, model__balance_weight=10.0, model__experts_per_token=1)
    weights, name = tiny.random_weights(program), "blocks.0.mlp.router.kernel"
    batch = tiny.batch(program)

    def objective(change, ids=batch.ids):
        state = tiny.state_with(program, weights | {name: weights[name] + change})
        _, measured = program.gradients(state, batch._replace(ids=ids))
        return float(measured.loss) + 10 * float(measured.statistics.sums["balance_loss"].value[0])

    gradient = tiny.loss_and_gradients(program, weights)[1][name]
    step = 2e-4 * gradient / np.linalg.norm(gradient)
    assert (objective(step) - objective(-step)) / 4e-4 == pytest.approx(np.linalg.norm(gradient), rel=0.02)
    lengths = (batch.loss_weights > 0).sum(1, keepdims=True)
    assert objective(0, np.where(np.arange(17)[None] <= lengths, batch.ids, 0)) == objective(0)  # other padding


CROWDED = {"model__experts": 4, "model__layers": 1, "model__capacity_factor": 0.5, "model__dropout": 0.0}


def every_expert(w, x, name, k=2):
    """Runs every expert on every token, and mixes the best `k`."""
    probabilities = jax.nn.softmax(x @ w[f"{name}.router.kernel"])
    gates = probabilities * jax.nn.one_hot(jax.lax.top_k(probabilities, k)[1], probabilities.shape[-1]).sum(-2)
    hidden = jax.nn.gelu(jnp.einsum("btw,ewh->bteh", x, w[f"{name}.up.kernel"]))
    gates = gates / gates.sum(-1, keepdims=True) if k > 1 else gates
    return jnp.einsum("bteh,ehw,bte->btw", hidden, w[f"{name}.down.kernel"], gates)


@pytest.mark.parametrize(
    ("mesh", "k", "settings"),
    [
        ("1x1x1", 2, {"model__experts": 16}),
        ("expert=2", 1, {"model__experts": 128, "batch__micro": 1}),  # fewer tokens than experts
        ("expert=2,tensor=2", 2, {"model__experts": 16}),  # every token goes to every device
        ("fsdp=2,expert=4", 1, {"model__experts": 8}),  # and here to some, in rounds
        pytest.param("expert=8,context=2", 2, {"model__experts": 16, "parallel__recompute": "full"}, marks=slow),
    ],
)
@pytest.mark.every_jax
def test_gradients_equal_those_of_running_every_expert_however_the_tokens_are_routed(mesh, k, settings):
    shape = {"model__layers": 1, "model__dropout": 0.0, "model__balance_weight": 0.0, "model__experts_per_token": k}
    program = tiny.program(mesh, **shape, **settings)
    drawn, router = tiny.random_weights(program), "blocks.0.mlp.router.kernel"
    batch = tiny.batch(program)._replace(loss_weights=np.ones((16, 16), np.float32))
    reference = jax.jit(jax.value_and_grad(partial(reference_loss, layers=1, heads=4, mlp=partial(every_expert, k=k))))
    leaning = {"blocks.0.mlp_norm.bias": 8 * drawn["blocks.0.mlp_norm.bias"]}
    for weights in (drawn, drawn | leaning, drawn | {router: 0 * drawn[router]}):  # in a tie, the first are chosen
        loss, gradients = tiny.loss_and_gradients(program, weights, batch)
        with jax.numpy_rank_promotion("allow"):
            expected_loss, expected = reference(weights, batch)
        assert loss == pytest.approx(float(expected_loss), rel=1e-6)
        tiny.assert_same_gradients(gradients, expected)
    assert gradients["blocks.0.mlp.up.kernel"].any((1, 2)).sum() == k


def test_a_capacity_drops_no_token_in_evaluation_or_from_the_modules_logits():
    program = tiny.program(**CROWDED)
    weights, batch = tiny.random_weights(program), tiny.batch(program)
    with jax.numpy_rank_promotion("allow"):
        expected = float(jax.jit(partial(reference_loss, layers=1, heads=4, mlp=every_expert))(weights, batch))
    total, targets = program.evaluate(tiny.state_with(program).params, {}, {}, batch, 0, 0)["loss"]
    assert total / targets == pytest.approx(expected, rel=1e-6)

    def loss(gpt):
        losses = optax.softmax_cross_entropy_with_integer_labels(gpt(batch.ids[:, :-1]), batch.ids[:, 1:])
        return losses.mean(where=batch.loss_weights > 0)

    gpt = bind(GPT(program.recipe.model.arch), weights)
    assert jax.jit(loss)(gpt) == pytest.approx(expected, rel=1e-6)
    assert jax.eval_shape(jax.grad(loss), gpt).blocks[0].mlp.up.kernel.shape == (4, 32, 128)


@pytest.mark.slow
def test_evaluating_64_experts_takes_less_memory_than_training_them():
    program = tiny.program(model__experts=64, model__layers=1, model__context=256, model__dropout=0.0)
    params, batch = program.abstract_state().params, program.abstract_batch()
    evaluation = program.evaluate.lower(params, {}, {}, batch, 0, 0).compile()
    assert evaluation.memory_analysis().temp_size_in_bytes < compiled.temporary_bytes(program)
