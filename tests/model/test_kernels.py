"""Tiled attention, the chunked loss and the fused kernels give what the plain forms give."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxhp.model import blockwise, kernels, logits, noise
from jaxhp.training.program import Program
from tests import compiled, tiny


def both_ways(function, q, k, v, dy):
    y, pullback = jax.vjp(function, q, k, v)
    return jnp.concatenate([y, *pullback(dy)], 2)


@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.parametrize("tile", [8, 32], ids=["tiles", "halves"])
def test_tiles_give_whole_attention_with_the_same_dropout(rate, tile, monkeypatch):
    monkeypatch.setattr(blockwise, "TILE", tile)
    inputs = 2 * np.random.default_rng(0).standard_normal((4, 2, 3, 29, 4), np.float32)
    keys = noise.fold(1, np.arange(2 * 3 * 29).reshape(2, 3, 29)) if rate else None
    tiled, whole = (
        jax.jit(partial(both_ways, partial(form, keys=keys, rate=rate)))(*inputs)
        for form in (blockwise.attend, blockwise.attend_whole)
    )
    np.testing.assert_allclose(tiled, whole, atol=3e-5)


def test_tiles_and_chunks_on_a_mesh_match_one_device_without_them(monkeypatch):
    expected_loss, expected = tiny.loss_and_gradients(tiny.program())
    monkeypatch.setattr(blockwise, "TILE", 6)
    monkeypatch.setattr(logits, "MOST_CHUNK_LOGITS", 200)
    cached = tiny.program("fsdp=2,pipe=2,tensor=2")
    assert logits.loss_chunks(cached.recipe.layout.micro * 16, 17, 32) == 4
    loss, gradients = tiny.loss_and_gradients(Program(cached.recipe, cached.mesh))
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)
    tiny.assert_same_gradients(gradients, expected)


@pytest.mark.slow
def test_memory_is_linear_in_the_context_and_holds_no_whole_logits():
    short, long = (
        compiled.temporary_bytes(tiny.program(model__layers=1, model__context=context, batch__size=1))
        for context in (1024, 4096)
    )
    assert long < 4.5 * short
    wide = tiny.program(model__layers=1, model__context=256, model__vocab=50257, batch__size=32)
    assert compiled.temporary_bytes(wide) < 0.5 * 4 * 32 * 256 * 50257


@pytest.mark.slow
def test_splash_matches_the_blockwise_form_in_the_interpreter():
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((2, 384, heads, 64), np.float32) for heads in (4, 2, 2, 4)]  # with grouped keys
    mesh, spec = tiny.program("2x1x1").mesh, jax.P("data")
    on_mesh = jax.shard_map(
        partial(both_ways, partial(kernels.splash, interpret=True)),
        mesh=mesh,
        in_specs=spec,
        out_specs=spec,
    )
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        found = jax.jit(on_mesh)(*inputs)
    expected = both_ways(partial(kernels.attend, "blockwise", keys=None, rate=0), *inputs)
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("platform", "compute", "settings", "name", "why"),
    [
        ("cpu", "float16", {}, "blockwise", ""),
        ("tpu", "bfloat16", {}, "splash", ""),
        ("tpu", "bfloat16", {"model__dropout": 0.1}, "blockwise", "dropout"),
        ("tpu", "bfloat16", {"model__dropout": 0.1, "model__attention_dropout": 0.0}, "splash", ""),
        ("gpu", "bfloat16", {"model__attention_dropout": 0.1}, "blockwise", "attention-dropout 0"),
        ("gpu", "bfloat16", {"model__heads": 8}, "blockwise", "multiple of 8"),
        ("tpu", "bfloat16", {"model__context": 100}, "blockwise", "128"),
        ("gpu", "float32", {}, "blockwise", "float32"),
        ("gpu", "float16", {}, "blockwise", "cuDNN's kernel is unavailable"),  # tried on a CPU
    ],
)
def test_the_kernel_follows_the_platform_and_says_why_it_is_not_fused(platform, compute, settings, name, why):
    shape = tiny.recipe(**{"model__dropout": 0.0, "model__context": 128} | settings).architecture
    kernel = kernels.choose_kernel(shape, compute, platform, jax.devices()[0])
    assert kernel.name == name and why in kernel.why


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--xla_gpu_deterministic_ops=true", "blockwise"),
        ("--xla_gpu_autotune_level=0 --xla_gpu_exclude_nondeterministic_ops", "blockwise"),
        ("--xla_gpu_deterministic_ops=1 --xla_gpu_exclude_nondeterministic_ops=false", "blockwise"),
        ("--xla_gpu_deterministic_ops=true --xla_gpu_deterministic_ops=False", "cudnn"),
        ("--xla_gpu_deterministic_ops=0", "cudnn"),
        ("", "cudnn"),
    ],
)
def test_cudnn_is_not_chosen_with_deterministic_operations_though_its_trial_passes(flags, name, monkeypatch):
    device, shape = jax.devices()[0], tiny.recipe(model__dropout=0.0).architecture
    monkeypatch.setattr(kernels, "_try_cudnn", lambda *_: None)
    monkeypatch.setenv("XLA_FLAGS", flags)
    kernel = kernels.choose_kernel(shape, "float16", "gpu", device)
    assert kernel.name == name and ("deterministic" in kernel.why) == (name == "blockwise")


def test_cudnn_is_chosen_once_its_results_have_been_checked(monkeypatch):
    """A stand-in for the kernel, which needs a GPU: JAX's portable form of the same function."""
    portable = partial(jax.nn.dot_product_attention, is_causal=True)
    for context, options, name in [(8, {}, "cudnn"), (9, {"scale": 1.0}, "blockwise")]:

        def stand_in(*args, options=options, **_):
            return portable(*(x.astype(jnp.float32) for x in args), **options).astype(args[0].dtype)

        monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
        shape = tiny.recipe(model__dropout=0.0, model__context=context).architecture
        assert kernels.choose_kernel(shape, "float16", "gpu", jax.devices()[0]).name == name
