"""Under `exact` the replicas change no bit."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxhp
from jaxhp.core.batches import Tokens
from tests import own, runs, spiking, tiny

pytestmark = pytest.mark.every_jax

SMALL = {"model__layers": 1, "model__width": 24, "model__tie_embeddings": False, "batch__size": 12}
EXACT = SMALL | {"exact": True, "batch__micro": 1}


def bits(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf).tobytes(), tree)


def test_six_replicas_give_the_bits_of_one_and_the_gradient_of_the_default():
    tiny.assert_matches_one_device("data=2,fsdp=3", **EXACT)
    six, one = (tiny.loss_and_gradients(tiny.program(mesh, **EXACT)) for mesh in ("data=2,fsdp=3", "1x1x1"))
    assert bits(six) == bits(one)


def test_the_gradient_is_the_float64_sum_of_the_microbatches_rounded_once():
    """No float32 sum can be nearer, in any parameter or in a rare token's row."""
    program = tiny.program(**EXACT)
    ids, loss_weights, _ = tiny.batch(program)
    loss_weights = np.float32(2.0 ** -np.array([1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 11]))[:, None] + 0 * loss_weights

    def summed(weights):
        """Each count is a power of two, so the division by it is undone exactly."""
        _, gradients = tiny.loss_and_gradients(program, data=Tokens(ids, weights))
        return {name: gradient.astype(np.float64) * weights.sum() for name, gradient in gradients.items()}

    terms = [summed(loss_weights * (np.arange(12) == row)[:, None]) for row in range(12)]
    for name, found in summed(loss_weights).items():
        np.testing.assert_array_equal(found, sum(term[name] for term in terms).astype(np.float32), name)


def test_one_device_divides_as_two_do(tmp_path):
    """XLA can turn the division in a softmax's gradient into a product, on one device only."""

    def loss(model, example):
        return optax.l2_loss(jax.nn.softmax(model(example["x"])), example["y"]).mean()

    def trained(mesh):
        config = own.config(tmp_path / mesh, mesh, exact=True, steps=3, batch__micro=2)
        jaxhp.train(config, **spiking.parts() | {"loss": loss})
        return runs.timeless(runs.metrics(tmp_path / mesh))

    with own.default_promotion():
        assert trained("1x1x1") == trained("2x1x1")


def same_bits(words):
    """Compiled as users compile them: the other tests switch off the optimizations that fuse a product with a sum."""
    command = [sys.executable, Path(__file__).parents[2] / "scripts/same_bits.py", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"XLA_FLAGS": ""})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.count("same bits")


@pytest.mark.slow
def test_two_processes_give_the_bits_of_one():
    assert same_bits("--dtypes float16 --layouts data=1 fsdp=6/zero=1/processes=2 --steps 20 --model.layers 1") == 2


@pytest.mark.slow
@pytest.mark.parametrize(("first", "count"), [(0, 7), (15, 2)])
def test_drawn_runs_have_the_same_bits_on_two_layouts(first, count):
    """They have the delta rule, experts, conversations, Muon, LoRA, and users' models, attention and optimizer."""
    assert same_bits(f"--draws {count} --first {first}") == count
