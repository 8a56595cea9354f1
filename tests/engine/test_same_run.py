"""The layout never changes the run: with dropout, uneven loss weights and a vocabulary that no mesh divides."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import tiny


@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("2x2x2", {}),
        ("8x1x1", {"batch__micro": 1}),
        ("1x4x2", {"batch__micro": 8, "parallel__recompute": "full"}),
        ("1x4x4", {"batch__micro": 1}),
        # As on a GPU: ZeRO 2 and 3 with unrolled layers. This vocabulary is large enough to be padded to tiles.
        ("fsdp=2,tensor=2", {"parallel__unroll": 64, "parallel__sequence": True, "model__vocab": 2101}),
        pytest.param(
            "2x2x2",
            {"model__vocab": 50257, "model__layers": 2, "model__attention_dropout": 0.3},
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_loss_and_every_gradient_match_one_device(mesh, settings):
    tiny.assert_matches_one_device(mesh, **settings)


@pytest.mark.every_jax
@pytest.mark.slow
def test_they_match_with_the_machine_code_that_users_get():
    """`conftest.py` switches its optimization off for the other tests, and XLA reads its flags once in a process."""
    code = "from tests import tiny; tiny.assert_matches_one_device('data=2,fsdp=2,pipe=2,tensor=2', model__layers=2)"
    usual = os.environ | {"XLA_FLAGS": "", "JAX_NUM_CPU_DEVICES": "16"}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=usual, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.every_jax
@pytest.mark.parametrize(("mesh", "settings"), [("2x2x2", {}), ("8x1x1", {"batch__micro": 1})], ids=str)
def test_evaluation_matches_one_device(mesh, settings):
    results = [
        program.evaluate(tiny.state_with(program).params, {}, {}, tiny.batch(program), 0, 0)["loss"]
        for program in (tiny.program(mesh, **settings), tiny.program())
    ]
    np.testing.assert_allclose(*results, rtol=1e-5)
    assert results[0].count == 3 * (1 + 3 + 9 + 16)


def test_a_batch_whose_targets_weigh_nothing_has_zero_loss_and_gradient():
    program = tiny.program("2x2x2")
    ids, loss_weights, _ = tiny.batch(program)
    loss, gradients = tiny.loss_and_gradients(program, data=(ids, 0 * loss_weights))
    assert loss == 0
    assert not any(leaf.any() for leaf in gradients.values())


@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        pytest.param("1x4x2", {"batch__micro": 8, "parallel__recompute": "full"}, marks=pytest.mark.every_jax),
        pytest.param("fsdp=2,pipe=2", {"model__layers": 2}, marks=pytest.mark.slow),
        pytest.param("data=2,fsdp=4", {"parallel__zero": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_step_gives_the_same_bits_every_time(mesh, settings):
    """Without `ordering`, JAX 0.10 hangs in the first, or lets devices meet in different collectives.

    The others end in a lone tick, which XLA inlines.
    """
    program = tiny.program(mesh, **settings)
    state, batch = program.place(tiny.state_with(program)), tiny.batch(program)
    assert len({np.asarray(program.gradients(state, batch)[0]["tokens.embedding"]).tobytes() for _ in range(200)}) == 1


@pytest.mark.every_jax
def test_one_key_head_on_a_device_with_one_long_sequence():
    """XLA's CPU compiler in JAX 0.10.2 gets this wrong by default."""
    model = {"model__family": "llama", "model__kv_heads": 2, "model__layers": 2, "model__context": 128}
    tiny.assert_matches_one_device("1x2x2", **model, model__dropout=0.0, batch__size=4)
