"""The context axis does not change the run. `test_large_layouts.py` pairs it with every other axis and option."""

import jax
import numpy as np
import pytest

import jaxhp
from tests import own, tiny
from tests.models.test_custom_gpt import DATA, cross_entropy, hidden_size, linear_attention
from tests.models.test_experts import CROWDED

slow = pytest.mark.slow
GEMMA = {"model__family": "gemma3", "model__kv_heads": 2, "model__sliding_window": 6, "model__window_pattern": "SF"}


@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("data=2,context=2,tensor=2", {"parallel__sequence": True}),
        ("context=4", GEMMA | {"model__layers": 2, "data__separate_documents": True, "model__z_loss": 0.1}),
        pytest.param("context=2", {"model__layers": 1, "data__separate_documents": True}, marks=slow),
        pytest.param("expert=2,context=2", CROWDED | {"model__capacity_factor": 0}, marks=slow),
        # Three key heads on two devices, and several tiles of attention.
        pytest.param(
            "context=2",
            {"model__family": "llama", "model__layers": 1, "model__width": 24, "model__heads": 6, "model__kv_heads": 3}
            | {"model__context": 1100, "batch__size": 4},
            marks=slow,
        ),
    ],
    ids=str,
)
def test_masks_positions_and_dropout_are_those_of_one_device(mesh, settings):
    tiny.assert_matches_one_device(mesh, **settings)


@pytest.mark.every_jax
def test_experts_queue_and_balance_over_the_whole_sequence():
    """A capacity of 5, which the axis does not divide."""
    settings = CROWDED | {"model__capacity_factor": 0.6, "model__balance_weight": 1.0}
    tiny.assert_matches_one_device("context=2", **settings)
    found, expected = (
        program.gradients(tiny.state_with(program), tiny.batch(program))[1].statistics.sums
        for program in (tiny.program("context=2", **settings), tiny.program(**settings))
    )
    assert expected["dropped_tokens"].value > 0
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), found, expected)


@slow
def test_own_attention_and_loss_terms_see_whole_sequences():
    terms = {"each": cross_entropy, "one": hidden_size}
    parts = {"model": jaxhp.CustomGPT(attention=linear_attention, loss_terms=terms), "data": DATA}
    with own.default_promotion():
        measured, found = own.gradients(parts, "context=2,tensor=2", **own.GPT_SETTINGS)
        alone, expected = own.gradients(parts, **own.GPT_SETTINGS)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), measured.metrics, alone.metrics)
    tiny.assert_same_gradients(found, expected)


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ("context=3", "must divide both the 4 heads and the 16 positions. Make that axis one of 1, 2, 4"),
        ("context=4,tensor=2", "of the model's 4 heads each tensor device has 2, and it must divide both the 2 heads"),
    ],
)
def test_a_size_that_does_not_divide_the_heads_is_refused(mesh, message):
    with pytest.raises(jaxhp.InputError, match=message):
        tiny.recipe(mesh)
