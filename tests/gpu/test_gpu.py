"""One real GPU against host devices. Run with `pytest -m gpu`, or with no GPU add `--rehearse`."""

import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxhp.base.runtime.devices import make_mesh
from jaxhp.run.setup.program import Program
from tests import runs, tiny
from tests.models import test_generate

pytestmark = pytest.mark.gpu

LLAMA = {"model__family": "llama", "model__kv_heads": 2}
MASKED = LLAMA | {"model__sliding_window": 100, "data__separate_documents": True}
FUSABLE = {"model__layers": 2, "model__width": 128, "model__context": 320, "model__dropout": 0.0}


@pytest.fixture(autouse=True)
def has_a_gpu(request):
    assert request.config.option.rehearse or jax.default_backend() == "gpu", "JAX finds no GPU: add --rehearse"


def gpu():
    """The platform and the kernel that it should use. In a rehearsal they are the host's."""
    return ("cpu", "blockwise") if jax.default_backend() == "cpu" else ("gpu", "cudnn")


def on_gpu(**settings):
    recipe = tiny.recipe(platform=gpu()[0], **settings)
    return Program(recipe, make_mesh(recipe.layout.mesh, jax.devices()))


def train_on(platform, out, text, more, after=0):
    """In a new process, where the GPU is the default device and gives the same bits every time."""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    environment["XLA_FLAGS"] = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"
    done = runs.in_new_process(runs.arguments(out, text, f"--platform {platform} {more}"), env=environment)
    assert done.returncode == 0, done.stderr
    assert not after or f"resumed after step {after}" in done.stdout, done.stdout  # and not from an earlier checkpoint
    return runs.metrics(out)


@pytest.mark.parametrize("model", [{"model__context": 320}, LLAMA | {"model__experts": 4}], ids=["strips", "experts"])
def test_float32_with_dropout_gives_the_gradients_of_a_host_mesh(model):
    expected_loss, expected = tiny.loss_and_gradients(tiny.program("2x2x2", **model))
    loss, gradients = tiny.loss_and_gradients(on_gpu(**model))
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)
    tiny.assert_same_gradients(gradients, expected)


@pytest.mark.parametrize(
    ("compute", "model", "recompute"),
    [("bfloat16", {}, "none"), ("float16", {}, "full"), ("float16", LLAMA, "selective"), ("bfloat16", MASKED, "none")],
)
def test_cudnn_in_half_precision_gives_the_float32_gradients_to_rounding(compute, model, recompute):
    expected_loss, expected = tiny.loss_and_gradients(tiny.program(**FUSABLE, **model))
    program = on_gpu(
        **FUSABLE, **model, precision__compute=compute, parallel__recompute=recompute, batch__accumulation=2
    )
    loss, gradients = tiny.loss_and_gradients(program)
    eps = float(jnp.finfo(compute).eps)
    np.testing.assert_allclose(loss, expected_loss, rtol=eps)
    tiny.assert_same_gradients(gradients, expected, leaf_tolerance=8 * eps, global_tolerance=eps / 8)
    (kernel,) = program.kernels.values()
    assert kernel.name == gpu()[1], kernel.why


def test_a_seeded_sample_is_the_hosts():
    program = on_gpu(**test_generate.MIXED)
    assert test_generate.sample_of(program, 5) == test_generate.seeded("1x1x1", 11)


def test_a_run_that_skips_steps_resumes_bit_for_bit(tmp_path, text):
    settings = (
        "--model.width 64 --model.context 128 --checkpoint.every 7 --precision.compute float16 "
        "--precision.loss-scale.initial 2^24 --precision.loss-scale.maximum 2^30 "
        "--precision.loss-scale.growth-interval 2"
    )
    straight = train_on(gpu()[0], tmp_path, text, settings)
    assert set(runs.column(straight, "skipped")) == {True, False}
    (tmp_path / "checkpoints/12").rename(tmp_path / "expected")
    assert runs.timeless(train_on(gpu()[0], tmp_path, text, settings, after=7)) == runs.timeless(straight)
    runs.assert_same_checkpoint(tmp_path / "checkpoints/12", tmp_path / "expected")


def test_an_exact_run_is_replayed_bit_for_bit_in_another_process(tmp_path, text):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    settings = f"--platform {gpu()[0]} --exact --model.dropout 0.1 --model.attention-dropout 0 --model.context 128"
    settings += " --precision.compute bfloat16"
    said = ""
    for words in (runs.arguments(tmp_path, text, settings), ["replay", tmp_path]):
        done = runs.in_new_process(words, env=environment)
        assert done.returncode == 0, done.stdout + done.stderr
        said += done.stdout
    assert "Comparing bits" in said and f"{gpu()[1]} attention" in said, said


def test_a_run_moves_from_a_host_mesh_to_the_gpu_and_back(tmp_path, text):
    settings = "--model.dropout 0.1 --precision.compute float32 --checkpoint.every 4 --checkpoint.keep 0"
    straight = train_on("cpu", tmp_path, text, f"{settings} --mesh 2x2x2")
    for step in (8, 12):
        shutil.rmtree(tmp_path / f"checkpoints/{step}")
    assert len(train_on(gpu()[0], tmp_path, text, f"{settings} --stop-after 8", after=4)) == 8
    moved = train_on("cpu", tmp_path, text, f"{settings} --mesh 2x2x2", after=8)
    np.testing.assert_allclose(runs.column(moved, "loss"), runs.column(straight, "loss"), rtol=1e-5)
