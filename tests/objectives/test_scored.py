"""Losses on log-probabilities, against whole logits on one device."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxhp
from jaxhp.base.config.flat import build
from jaxhp.base.runtime.devices import make_mesh
from jaxhp.core.batches import Rows, Tokens
from jaxhp.core.protocols import NO_LOGIT, Parts
from jaxhp.objectives import log_probs
from jaxhp.run.feeds.advantages import advantages
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.setup.program import Program
from tests import tiny
from tests.traced import operands

pytestmark = pytest.mark.every_jax

TEACHER = {"model__family": "llama", "model__layers": 8, "model__width": 16, "model__tie_embeddings": False}
DISTILL = {"objective": "distill", "distill__teacher": "any", "distill__beta": 0.3, "distill__temperature": 1.5}
GRPO = {"objective": "grpo", "grpo__beta": 0.5, "grpo__tokens": 8, "grpo__loss": "grpo", "model__experts": 4}


def program_for(mesh="1x1x1", loss=None, **settings):
    recipe = tiny.recipe(mesh, **settings)
    if "distill__teacher" in settings:
        teacher = tiny.recipe(mesh, **TEACHER, data__separate_documents=True)
        recipe = replace(recipe, teacher=(build(tiny.TINY | tiny.dotted(TEACHER)), teacher.model))
    return Program(recipe, make_mesh(recipe.layout.mesh, jax.devices()), OwnParts.given(loss=loss))


def state_of(program):
    """The second model differs from the first."""
    rng = np.random.default_rng(2)
    second = {
        name: (one.mean + 0.1 * rng.standard_normal(one.shape)).astype(np.float32)
        for name, one in program.second.declared.items()
    }
    return tiny.state_with(program)._replace(second=program.second.stack(second))


def batch_for(program):
    ids, weights, _ = tokens = tiny.batch(program)
    if program.recipe.config.objective == "dpo":
        return Tokens(*(np.stack([array, np.roll(array, 1, 1)], 1) for array in (ids, weights)))
    if program.recipe.draws:
        fields = {"ids": ids, "loss_weights": weights, "advantage": np.cos(np.arange(len(ids)), dtype=np.float32)}
        return Rows(fields, np.arange(len(ids)) < len(ids) - 1)
    return tokens


def measured(program):
    gradients, found = program.gradients(state_of(program), batch_for(program))
    return tiny.logical(program, gradients), jax.tree.map(float, {"loss": found.loss, **found.metrics})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "layout", "settings"),
    [
        ("fsdp=2,context=2,tensor=2", {"parallel__sequence": True}, {"objective": "dpo", "lora__rank": 2}),
        (
            "fsdp=2,pipe=2",
            {"parallel__interleave": 2, "parallel__unroll": 1},
            DISTILL | {"data__separate_documents": True},
        ),
        ("fsdp=2,expert=2", {"parallel__zero": 1, "parallel__unroll": 1}, GRPO | {"freeze": "blocks.1"}),
    ],
    ids=["dpo", "distill", "grpo"],
)
def test_the_layout_changes_no_gradient(mesh, layout, settings):
    """With dropout, the experts' own loss, padding, and stacks whose rows are trained and frozen."""
    gradients, metrics = measured(program_for(mesh, batch__micro=1, **layout, **settings))
    expected, expected_metrics = measured(program_for(**settings))
    assert metrics == pytest.approx(expected_metrics, rel=1e-5)
    tiny.assert_same_gradients(gradients, expected)


def test_a_batch_is_cut_to_a_length_that_holds_it_and_keeps_its_gradient():
    program = program_for(objective="dpo", model__context=128, model__layers=1, batch__size=2)
    ids, weights, _ = batch_for(program)
    lengths = []
    for last in 63, 64, 127:
        batch = Tokens(ids, np.maximum(weights, np.arange(128) == last))
        lengths.append(program.place_batch(batch).loss_weights.shape[-1])
    assert lengths == [64, 96, 128]
    batch = Tokens(ids, np.maximum(weights, np.arange(128) == 63))
    cut, whole = (program.gradients(state_of(program), one)[0] for one in (program.place_batch(batch), batch))
    tiny.assert_same_gradients(tiny.logical(program, cut), tiny.logical(program, whole))


def test_a_users_loss_has_the_gradient_that_whole_logits_give_and_never_holds_them(monkeypatch):
    def of_scores(log_probs, reference, weights):
        return (jnp.sin(log_probs - reference) * weights).sum() ** 2

    def loss(scores):
        return (
            of_scores(scores.log_probs, scores.reference, scores.weights),
            scores.weights.sum(),
            {"h": scores.entropy[0]},
        )

    monkeypatch.setattr(log_probs, "LEAST_CHUNK", 24)  # 5 chunks, the last with padding, of which some are passed over
    settings = {"model__layers": 1, "model__dropout": 0.0, "batch__size": 8}
    program = program_for("tensor=2", jaxhp.TokenLoss(loss, reference=True, temperature=0.7), **settings)
    state, (ids, weights, _) = state_of(program), tiny.batch(program)

    def plain(params):
        both = (program.model.with_weights(one)(ids[:, :-1]) for one in (params, program.second.unstack(state.second)))
        ours, theirs = (jax.nn.log_softmax(logits / 0.7) for logits in both)
        chosen = (jnp.take_along_axis(one, ids[:, 1:, None], -1)[..., 0] for one in (ours, theirs))
        entropy = -(jnp.exp(ours) * ours).sum(-1)[weights.any(1), 0].mean()
        return jax.vmap(of_scores)(*chosen, weights).sum() / weights.sum(), entropy

    (expected_loss, entropy), expected = jax.jit(jax.value_and_grad(plain, has_aux=True))(tiny.random_weights(program))
    gradients, metrics = measured(program)
    assert metrics == pytest.approx({"loss": float(expected_loss), "h": float(entropy)}, rel=1e-5)
    tiny.assert_same_gradients(gradients, expected)

    rows = program.task.partition.stored["tokens.embedding"].shape[0] // 2
    exponents = operands(program.gradients, state, tiny.batch(program), of=("exp",))
    assert max(one.size for (one,) in exponents if one.shape[-1] == rows) < weights.size * rows / 4


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_a_divergence_is_the_plain_one_and_padding_has_no_part_in_it(beta):
    ours, theirs = jax.random.normal(jax.random.key(0), (2, 3, 5, 7))
    wanted = jnp.arange(15).reshape(3, 5) % 4 > 0

    def found(logits):
        padded = (
            Parts(one, lambda x: jnp.pad(x, ((0, 0), (0, 2)), constant_values=NO_LOGIT), chunks=4)
            for one in (logits, theirs)
        )
        both = (log_probs.softmax(parts, jnp.zeros((3, 5), jnp.int32), wanted, 2.0) for parts in padded)
        return jnp.where(wanted, log_probs.divergence(*both, wanted, beta), 0).sum()

    def plain(logits):
        student, teacher = jax.nn.softmax(logits / 2), jax.nn.softmax(theirs / 2)
        mixture, kl = (1 - beta) * student + beta * teacher, jax.scipy.special.rel_entr
        ends = {0: kl(teacher, student), 1: kl(student, teacher)}
        return ends.get(beta, beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)).sum(
            where=wanted[..., None]
        )

    for value, expected in zip(*(jax.jit(jax.value_and_grad(one))(ours) for one in (found, plain)), strict=True):
        np.testing.assert_allclose(value, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_equal_rewards_have_no_advantage_though_their_mean_is_another_number(scale):
    rewards = np.array([[0.1, 0.1, 0.1], [0.7, np.nan, 0.7], [np.nan, 1, np.nan], [np.nan] * 3, [0, 1, np.nan]])
    assert rewards[0].mean() != 0.1
    found = advantages(rewards, scale)
    assert not found[:4].any() and found[4, 0] == -found[4, 1] < 0 == found[4, 2]


def test_under_lora_the_reference_is_the_adapters_alone_and_grpo_has_none_without_its_term():
    program = program_for(objective="dpo", lora__rank=2)
    assert program.second.declared.keys() == program.partition.declared.keys()
    assert all("lora" in name for name in program.second.declared)
    assert not program_for(objective="grpo", grpo__tokens=8).second.declared


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda scores: (scores.log_probs.sum(), scores.log_probs.max()), "second number that depends on the model"),
        (lambda scores: scores.log_probs, r"the loss has the shape \(16,\)"),
        (lambda scores: (scores.log_probs - scores.reference).sum(), "None unless the TokenLoss has reference=True"),
    ],
)
def test_a_wrong_loss_is_refused(function, message):
    with pytest.raises((jaxhp.InputError, TypeError), match=message):
        program_for(loss=jaxhp.TokenLoss(function))
