"""Attention in strips, the chunked loss and the fused kernels give what the plain forms give."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxhp.core.spmd import noise
from jaxhp.layers import vocabulary
from jaxhp.layers.attention import attend as attending
from jaxhp.layers.attention import blockwise, fused
from jaxhp.layers.attention.attend import attend
from jaxhp.layers.attention.mask import Mask
from jaxhp.run.setup.program import Program
from tests import compiled, tiny

pytestmark = pytest.mark.every_jax


def both_ways(function, q, k, v, dy):
    y, pullback = jax.vjp(function, q, k, v)
    return jnp.concatenate([part.ravel() for part in (y, *pullback(dy))])


def plain_attention(q, k, v, mask, seeds=None, rate=0, sinks=None):
    """On `[batch, head, position, channel]`, with every pair of a query and a key spelled out."""
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    queries, keys = np.indices((q.shape[2],) * 2)[:, None, None]
    allowed = (keys <= queries) & (keys > queries - (mask.window or 10**6))
    if mask.positions is not None:
        documents = (mask.positions == 0).cumsum(1)[:, None]
        allowed = allowed & (documents[..., :, None] == documents[..., None, :])
    scores = jnp.where(allowed, q @ k.mT / q.shape[-1] ** 0.5, -jnp.inf)
    if sinks is not None:
        scores = jnp.concatenate([scores, jnp.broadcast_to(sinks[None, :, None, None], (*q.shape[:3], 1))], -1)
    probabilities = jax.nn.softmax(scores)[..., : q.shape[2]]
    return (noise.dropout(probabilities, rate, seeds) if rate else probabilities) @ v


def positions_of(*lengths):
    return np.array([np.concatenate([np.arange(n) for n in row]) for row in lengths], np.int32)


DOCUMENTS = positions_of([19, 1, 9], [3, 26])


@pytest.mark.parametrize(
    ("strip", "rate", "mask"),
    [
        *((strip, rate, Mask()) for strip in (8, 32) for rate in (0.0, 0.3)),
        (8, 0.3, Mask(DOCUMENTS)),
        (8, 0.0, Mask(window=10)),
        (8, 0.0, Mask(DOCUMENTS, 9)),
        (32, 0.3, Mask(DOCUMENTS, 9)),
    ],
)
def test_strips_and_halves_give_plain_attention_with_the_same_dropout(strip, rate, mask, monkeypatch):
    monkeypatch.setattr(blockwise, "STRIP", strip)
    in_strips = partial(blockwise.attend, bands=2 if mask.positions is None else 1 if mask.window else 16)
    rng = np.random.default_rng(0)
    inputs = [2 * rng.standard_normal((2, heads, 29, 4), np.float32) for heads in (4, 2, 2, 4)]  # with grouped keys
    seeds = noise.fold(1, np.arange(2 * 4 * 29).reshape(2, 4, 29)) if rate else None
    tiled, whole = (
        jax.jit(partial(both_ways, partial(form, mask=mask, seeds=seeds, rate=rate)))(*inputs)
        for form in (in_strips, plain_attention)
    )
    np.testing.assert_allclose(tiled, whole, atol=3e-5)


@pytest.mark.parametrize("strip", [8, 32])
def test_a_sink_is_one_more_score_with_no_value(strip, monkeypatch):
    monkeypatch.setattr(blockwise, "STRIP", strip)
    rng, mask = np.random.default_rng(0), Mask(DOCUMENTS, 9)
    q, k, v, dy = (2 * rng.standard_normal((2, heads, 29, 4), np.float32) for heads in (4, 2, 2, 4))

    def in_strips(q, k, sinks):
        return blockwise.attend(q, k, v, mask, None, 0, 1, sinks)

    def plain(q, k, sinks):
        return plain_attention(q, k, v, mask, sinks=sinks)

    found, expected = (jax.jit(partial(both_ways, f))(q, k, np.float32([-3, 0, 2, 9]), dy) for f in (in_strips, plain))
    np.testing.assert_allclose(found, expected, atol=3e-5)


def test_strips_do_not_overflow_float16_where_only_the_probabilities_gradient_would():
    q, k, v, dy = np.random.default_rng(0).standard_normal((4, 1, 1, 300, 64), np.float32)
    inputs = [x.astype(np.float16) for x in (q, k, 4 * v, 1024 * dy)]
    found = jax.jit(partial(both_ways, partial(blockwise.attend, mask=Mask(), seeds=None, rate=0)))(*inputs)
    expected = jax.jit(partial(both_ways, partial(plain_attention, mask=Mask())))(*map(np.float32, inputs))
    assert np.linalg.norm(np.float32(found) - expected) < np.finfo(np.float16).eps * np.linalg.norm(expected)


def test_cudnn_is_given_each_documents_length_and_start_as_its_docstring_shows_them(monkeypatch):
    monkeypatch.setattr(fused, "MOST_DOCUMENTS", 3)
    lengths, starts = fused.segments(DOCUMENTS)
    assert (lengths.tolist(), starts.tolist()) == ([[19, 1, 9], [3, 26, -1]], [[0, 19, 20, -1], [0, 3, -1, -1]])


def test_a_sequence_with_more_documents_than_cudnn_has_room_for_is_computed_in_blocks(monkeypatch):
    monkeypatch.setattr(attending, "MOST_DOCUMENTS", 2)
    monkeypatch.setattr(fused, "cudnn", lambda q, k, v, **_: jnp.zeros_like(q))
    q = np.random.default_rng(0).standard_normal((1, 29, 2, 8)).astype(np.float16)
    crowded, roomy = (attend("cudnn", q, q, q, Mask(DOCUMENTS[row, None]), None, 0) for row in (0, 1))
    np.testing.assert_array_equal(crowded, attend("blockwise", q, q, q, Mask(DOCUMENTS[:1]), None, 0))
    assert not roomy.any()


def test_strips_and_chunks_on_a_mesh_match_one_device_without_them(monkeypatch):
    expected_loss, expected = tiny.loss_and_gradients(tiny.program())
    monkeypatch.setattr(blockwise, "STRIP", 6)
    monkeypatch.setattr(vocabulary, "MOST_CHUNK_LOGITS", 200)
    cached = tiny.program("fsdp=2,pipe=2,tensor=2")
    assert vocabulary.loss_chunks(cached.recipe.layout.micro * 16, 17, 32) == 4
    loss, gradients = tiny.loss_and_gradients(Program(cached.recipe, cached.mesh))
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
        y, pullback = jax.vjp(partial(kernel, mask=Mask(positions if separate else None, window)), *inputs[:3])
        return jnp.concatenate([y, *pullback(inputs[3])], 2)

    mesh, spec = tiny.program("2x1x1").mesh, jax.P("data")
    splash = partial(with_mask, partial(fused.splash, interpret=True))
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        found = jax.jit(jax.shard_map(splash, mesh=mesh, in_specs=spec, out_specs=spec))(positions, *inputs)
    expected = with_mask(partial(attend, "blockwise", seeds=None, rate=0), positions, *inputs)
    np.testing.assert_allclose(found, expected, atol=2e-5)
