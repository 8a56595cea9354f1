"""In half precision, the weights of a user's model get float32 gradients, however its code uses them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxhp
from jaxhp.base.config.flat import build
from jaxhp.base.config.layout import parse_mesh
from jaxhp.core.per_example.wide_gradients import with_wide_gradients
from jaxhp.core.spmd.products import product_rules
from jaxhp.core.spmd.rewrite import rewritten
from jaxhp.run.settings.recipe import resolve
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.setup.program import abstract_program
from tests import own, tiny
from tests.own import as_users_have_it  # noqa: F401

pytestmark = pytest.mark.every_jax

EXAMPLES = 64


@jax.custom_vjp
def fused(x, w):
    return x @ w


fused.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, dy: (dy @ saved[1].T, saved[0].T @ dy))

# Each takes `x`, [2, 4], and `w`, [4, 4].
USES = {
    "a product": lambda x, w: x @ w,
    "an einsum of its transpose": lambda x, w: jnp.einsum("ij,kj->ik", x, w.T),
    "a bias and a gain": lambda x, w: x * w[0] + w[1],
    "a table": lambda x, w: jnp.take(w, (x[:, 0] > 9).astype(int), axis=0),
    "a convolution": lambda x, w: lax.conv(x[None], w.reshape(4, 2, 2), (1,), "SAME"),
    "a first token": lambda x, w: jnp.concatenate([w[:1], x]),
    "a row that is set": lambda x, w: x.at[0].set(w[0]),
    "arithmetic on the weight": lambda x, w: x @ (w @ w.T / 4 + jnp.tanh(w)),
    "a product of weights, as in LoRA": lambda x, w: x @ (w[:, :2] @ w[:2]),
    "a product that returns float32": lambda x, w: jnp.dot(x, w, preferred_element_type=jnp.float32) * 32,
    "a product with a float32 operand": lambda x, w: jnp.einsum("ij,jk", x.astype(jnp.float32) * 2**17, w) / 2**12,
    "a convolution by FFT": lambda x, w: jnp.fft.ifft(jnp.fft.fft(x) * jnp.fft.fft(w[0])).real,
    "a function of the weight with its own gradient": lambda x, w: x @ jax.nn.relu(w),
    "a kernel with its own gradient": fused,
    "a checkpoint": jax.checkpoint(lambda x, w: x @ w),
    "a branch": lambda x, w: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: x + w[0]),
    "a scan over positions": lambda x, w: lax.scan(lambda h, row: ((row + h) @ w / 4,) * 2, w[0], x)[1],
    "a scan over layers": lambda x, w: lax.scan(lambda h, layer: (h * layer, None), x, w)[0],
    "the weight alone": lambda x, w: w[:2] * 2,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_sum_over_examples_that_float16_cannot_hold_is_right_and_no_value_changes(use):
    rng = np.random.default_rng(0)
    xs, w = (rng.uniform(0.5, 1, shape).astype(np.float16) for shape in [(EXAMPLES, 2, 4), (4, 4)])

    def loss_and_gradient(dtype, wrap=lambda function: function):
        def one(weights, seed, x):
            return use(x.astype(dtype), weights["w"].astype(dtype))

        def loss(w):
            ys = jax.vmap(wrap(one), (None, 0, 0))({"w": w}, jnp.arange(EXAMPLES), xs)
            return 4096 * ys.astype(jnp.float32).sum(), ys

        as_in_a_step = rewritten(jax.value_and_grad(loss, has_aux=True), product_rules("gpu"))
        (_, ys), gradient = jax.jit(as_in_a_step)(w.astype(np.float32))
        return ys, gradient

    plain_values, plain_gradient = loss_and_gradient(jnp.float16)
    values, gradient = loss_and_gradient(jnp.float16, with_wide_gradients)
    assert not np.isfinite(plain_gradient).all()
    np.testing.assert_allclose(gradient, loss_and_gradient(jnp.float32)[1], rtol=3e-3)
    np.testing.assert_array_equal(values, plain_values)


def test_a_callback_sees_a_weight_once():
    seen = []

    def one(weights, seed, x):
        jax.debug.callback(seen.append, w := weights["w"].astype(jnp.float16))
        return (x * w).astype(jnp.float32)

    batched = jax.vmap(with_wide_gradients(one), (None, 0, 0))
    gradient = jax.grad(lambda w: batched({"w": w}, jnp.arange(3), jnp.ones(3, jnp.float16)).sum())(2.0)
    jax.effects_barrier()
    assert (seen, gradient) == ([2], 3)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.stock, self.ours = nnx.Linear(8, 8, rngs=rngs), jaxhp.layers.MLP(8, 16, rngs=rngs)

    def __call__(self, x):
        return x + self.ours(self.stock(x))


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first, self.blocks = nnx.Linear(6, 8, rngs=rngs), nnx.List([Block(rngs), Block(rngs)])

    def __call__(self, x):
        return self.blocks[1](self.blocks[0](self.first(x)))


PARTS = {"model": Net, "loss": lambda model, x: model(x).astype("float32").sum(), "data": np.ones((8, 64, 6), "f4")}


@pytest.mark.parametrize("mesh", ["1x1x1", "fsdp=2,pipe=2,tensor=2"])
def test_a_step_whose_microbatch_would_overflow_gives_the_float32_gradients(mesh):
    """At this scale a bias has a gradient of 16,384 for each example."""
    found = own.gradients(PARTS, mesh, precision__compute="float16", precision__loss_scale__initial=2**18)
    tiny.assert_same_gradients(found[1], own.gradients(PARTS)[1], leaf_tolerance=8 * float(jnp.finfo("float16").eps))


def products_on_a_gpu(compute):
    """The operands' and the result's dtypes, and the precision, of each product in the step."""
    parts = OwnParts(**PARTS)
    config = build(own.flat("1x1x1", {"precision__compute": compute}))
    program = abstract_program(resolve(config, parse_mesh("1x1x1"), "gpu", None, own=parts.names), own=parts)
    text = program.step.trace(program.abstract_state(), program.abstract_batch()).lower(lowering_platforms=("cuda",))
    lines = [line for line in text.as_text().splitlines() if "stablehlo.dot_general" in line]
    return {(*re.findall(r"x(b?f\d+)>", line), "HIGHEST" in line) for line in lines}


def test_on_a_gpu_the_gradients_come_from_half_precision_products():
    assert products_on_a_gpu("float16") == {("f16", "f16", "f16", False), ("f16", "f16", "f32", False)}


def test_on_a_gpu_stock_layers_multiply_float32_in_full_precision():
    assert products_on_a_gpu("float32") == {("f32", "f32", "f32", True)}
