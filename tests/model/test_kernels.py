"""Tiled attention, the chunked loss and the fused kernels give what the plain forms give."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxhp.model import blockwise, fused, kernels, logits
from jaxhp.model.mask import Mask
from jaxhp.model.task import gpt_program
from jaxhp.spmd import noise
from tests import compiled, tiny


def both_ways(function, q, k, v, dy):
    y, pullback = jax.vjp(function, q, k, v)
    return jnp.concatenate([y, *pullback(dy)], 2)


def plain_attention(q, k, v, mask, seeds=None, rate=0):
    """On `[batch, head, position, channel]`, with every pair of a query and a key spelled out."""
    queries, keys = np.indices((q.shape[2],) * 2)[:, None, None]
    allowed = (keys <= queries) & (keys > queries - (mask.window or 10**6))
    if mask.positions is not None:
        documents = (mask.positions == 0).cumsum(1)[:, None]
        allowed = allowed & (documents[..., :, None] == documents[..., None, :])
    probabilities = jax.nn.softmax(jnp.where(allowed, q @ k.mT / q.shape[-1] ** 0.5, -jnp.inf))
    return (noise.dropout(probabilities, rate, seeds) if rate else probabilities) @ v


def positions_of(*lengths):
    return np.array([np.concatenate([np.arange(n) for n in row]) for row in lengths], np.int32)


DOCUMENTS = positions_of([19, 1, 9], [3, 26])  # some rows see nothing of their first tiles


@pytest.mark.parametrize(
    ("tile", "rate", "mask"),
    [
        *((tile, rate, Mask()) for tile in (8, 32) for rate in (0.0, 0.3)),
        (8, 0.3, Mask(DOCUMENTS)),
        (8, 0.0, Mask(window=10)),
        (8, 0.0, Mask(DOCUMENTS, 9)),
        (32, 0.3, Mask(DOCUMENTS, 9)),
    ],
)
def test_tiles_and_halves_give_plain_attention_with_the_same_dropout(tile, rate, mask, monkeypatch):
    monkeypatch.setattr(blockwise, "STRIP", tile)
    inputs = 2 * np.random.default_rng(0).standard_normal((4, 2, 3, 29, 4), np.float32)
    seeds = noise.fold(1, np.arange(2 * 3 * 29).reshape(2, 3, 29)) if rate else None
    tiled, whole = (
        jax.jit(partial(both_ways, partial(form, mask=mask, seeds=seeds, rate=rate)))(*inputs)
        for form in (blockwise.attend, plain_attention)
    )
    np.testing.assert_allclose(tiled, whole, atol=3e-5)


def test_cudnn_is_given_each_documents_length_and_start_as_its_docstring_shows_them(monkeypatch):
    monkeypatch.setattr(fused, "MOST_DOCUMENTS", 3)
    lengths, starts = fused.segments(DOCUMENTS)
    assert (lengths.tolist(), starts.tolist()) == ([[19, 1, 9], [3, 26, -1]], [[0, 19, 20, -1], [0, 3, -1, -1]])


def test_a_sequence_with_more_documents_than_cudnn_has_room_for_is_computed_in_blocks(monkeypatch):
    monkeypatch.setattr(kernels, "MOST_DOCUMENTS", 2)
    monkeypatch.setattr(fused, "cudnn_packed", lambda q, k, v, mask: jnp.zeros_like(q))
    q = np.random.default_rng(0).standard_normal((1, 29, 2, 8)).astype(np.float16)
    crowded, roomy = (kernels.attend("cudnn", q, q, q, Mask(DOCUMENTS[row, None]), None, 0) for row in (0, 1))
    np.testing.assert_array_equal(crowded, kernels.attend("blockwise", q, q, q, Mask(DOCUMENTS[:1]), None, 0))
    assert not roomy.any()


def test_tiles_and_chunks_on_a_mesh_match_one_device_without_them(monkeypatch):
    expected_loss, expected = tiny.loss_and_gradients(tiny.program())
    monkeypatch.setattr(blockwise, "STRIP", 6)
    monkeypatch.setattr(logits, "MOST_CHUNK_LOGITS", 200)
    cached = tiny.program("fsdp=2,pipe=2,tensor=2")
    assert logits.loss_chunks(cached.recipe.layout.micro * 16, 17, 32) == 4
    loss, gradients = tiny.loss_and_gradients(gpt_program(cached.recipe, cached.mesh))
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)
    tiny.assert_same_gradients(gradients, expected)


@pytest.mark.slow
def test_memory_is_linear_in_the_context_and_holds_no_whole_logits():
    masked = {"model__sliding_window": 700, "data__separate_documents": True}
    short, long = (
        compiled.temporary_bytes(tiny.program(model__layers=1, model__context=context, batch__size=1, **masked))
        for context in (1024, 4096)
    )
    assert long < 4.5 * short
    wide = tiny.program(model__layers=1, model__context=256, model__vocab=50257, batch__size=32)
    assert compiled.temporary_bytes(wide) < 0.5 * 4 * 32 * 256 * 50257


@pytest.mark.slow
@pytest.mark.parametrize(("window", "separate"), [(None, False), (150, True)])
def test_splash_matches_the_blockwise_form_in_the_interpreter(window, separate):
    rng, positions = np.random.default_rng(0), positions_of([300, 1, 83], [20, 364])
    inputs = [rng.standard_normal((2, 384, heads, 64), np.float32) for heads in (4, 2, 2, 4)]  # with grouped keys

    def with_mask(kernel, positions, *inputs):
        return both_ways(partial(kernel, mask=Mask(positions if separate else None, window)), *inputs)

    mesh, spec = tiny.program("2x1x1").mesh, jax.P("data")
    splash = partial(with_mask, partial(fused.splash, interpret=True))
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        found = jax.jit(jax.shard_map(splash, mesh=mesh, in_specs=spec, out_specs=spec))(positions, *inputs)
    expected = with_mask(partial(kernels.attend, "blockwise", seeds=None, rate=0), positions, *inputs)
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("platform", "compute", "settings", "name", "why"),
    [
        ("cpu", "float16", {}, "blockwise", None),
        ("tpu", "bfloat16", {}, "splash", None),
        ("tpu", "bfloat16", {"model__dropout": 0.1}, "blockwise", "dropout"),
        ("tpu", "bfloat16", {"model__dropout": 0.1, "model__attention_dropout": 0.0}, "splash", None),
        ("gpu", "bfloat16", {"model__attention_dropout": 0.1}, "blockwise", "attention-dropout 0"),
        ("gpu", "bfloat16", {"model__heads": 8}, "blockwise", "multiple of 8"),
        ("tpu", "bfloat16", {"model__context": 100}, "blockwise", "128"),
        ("gpu", "float32", {}, "blockwise", "float32"),
        ("gpu", "float16", {}, "blockwise", "cuDNN's kernel is unavailable"),  # tried on a CPU
    ],
)
def test_the_kernel_follows_the_platform_and_says_why_it_is_not_fused(platform, compute, settings, name, why):
    arch = tiny.recipe(**{"model__dropout": 0.0, "model__context": 128} | settings).architecture
    kernel = kernels.choose_kernel(arch, compute, platform, jax.devices()[0])
    assert kernel.name == name
    if why is None:
        assert kernel.why == ""
    else:
        assert why in kernel.why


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
    device, arch = jax.devices()[0], tiny.recipe(model__dropout=0.0).architecture
    monkeypatch.setattr(kernels, "_try_cudnn", lambda *_: None)
    monkeypatch.setenv("XLA_FLAGS", flags)
    kernel = kernels.choose_kernel(arch, "float16", "gpu", device)
    assert kernel.name == name and ("deterministic" in kernel.why) == (name == "blockwise")


def test_cudnn_is_chosen_once_its_results_have_been_checked(monkeypatch):
    """A stand-in for the kernel, which needs a GPU: JAX's portable form of the same function."""
    portable = partial(jax.nn.dot_product_attention, is_causal=True)
    for context, options, name in [(8, {}, "cudnn"), (9, {"scale": 1.0}, "blockwise")]:

        def stand_in(*args, options=options, **_):
            return portable(*(x.astype(jnp.float32) for x in args), **options).astype(args[0].dtype)

        monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
        arch = tiny.recipe(model__dropout=0.0, model__context=context).architecture
        assert kernels.choose_kernel(arch, "float16", "gpu", jax.devices()[0]).name == name
