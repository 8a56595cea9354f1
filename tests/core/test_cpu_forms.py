"""The forms that operations take on CPU. On small whole numbers every sum is exact, so they must change no bit."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxhp.base.runtime.flags import compiler_options
from jaxhp.core.spmd.cpu_forms import in_fast_forms
from jaxhp.core.weights import product
from tests import tiny

pytestmark = pytest.mark.every_jax

SIZES = {"b": 2, "h": 3, "o": 1, "t": 40, "i": 24, "n": 32, "r": 2, "s": 2}
FORMULAS = ["ti,in->tn", "tn,in->ti", "ti,tn->in", "ti,tr->ir", "ti,rt->ir", "bti,in->btn", "bti,btn->in", "si,in->sn"]
FORMULAS += ["bhti,bhni->bhtn", "bhtn,bhtr->bhnr", "thbi,bnhi->bhtn", "oti,oin->otn"]


def whole_numbers(shape, dtype):
    return np.random.default_rng(shape).integers(-15, 16, shape).astype(dtype)


def compiled(function, *args):
    function = in_fast_forms(function, "cpu", exact=False)
    return jax.jit(function, compiler_options=compiler_options("cpu")).lower(*args).compile()


@pytest.mark.parametrize(("dtype", "has_bfloat16"), [(jnp.bfloat16, True), (jnp.float32, True), (jnp.bfloat16, False)])
def test_a_bfloat16_product_is_rounded_once_and_not_widened_unless_that_is_faster(dtype, has_bfloat16, monkeypatch):
    monkeypatch.setattr("jaxhp.core.spmd.cpu_forms.multiplies_bfloat16", lambda: has_bfloat16)
    sides = [formula.partition("->")[0].split(",") for formula in FORMULAS]
    operands = [[whole_numbers([SIZES[dim] for dim in side], jnp.bfloat16) for side in pair] for pair in sides]
    program = compiled(lambda pairs: [product(f, *p, dtype) for f, p in zip(FORMULAS, pairs, strict=True)], operands)
    for formula, pair, found in zip(FORMULAS, operands, program(operands), strict=True):
        expected = np.einsum(formula, *(x.astype(np.float32) for x in pair)).astype(dtype)
        np.testing.assert_array_equal(found, expected, formula, strict=True)
    dtypes = dict(re.findall(r"(%\S+) = (\w+)", program.as_text()))
    multiplied = {dtypes[left] for left in re.findall(r" dot\((%\S+),", program.as_text())}
    assert multiplied == {"bf16" if has_bfloat16 or jax.__version_info__ >= (0, 12) else "f32"}


def test_an_exact_step_never_asks_the_processor(monkeypatch):
    monkeypatch.setattr("jaxhp.core.spmd.cpu_forms.multiplies_bfloat16", lambda: pytest.fail("it asked"))
    program = tiny.program(exact=True, precision__compute="bfloat16", model__layers=1)
    assert "bf16" in str(program.step.trace(program.abstract_state(), program.abstract_batch()).jaxpr)


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_a_product_with_transposed_operands_or_result_still_runs(has_bfloat16, monkeypatch):
    monkeypatch.setattr("jaxhp.core.spmd.cpu_forms.multiplies_bfloat16", lambda: has_bfloat16)

    def scores(q, k):
        turned = product("qc,ck->qk", q[0, 0], k[0, 0], jnp.float32).T
        return product("bhqc,bhkc->bhqk", q.transpose(0, 3, 2, 1), k.mT, jnp.float32), q[0, 0].T @ k[0, 0], turned

    q, k = whole_numbers((2, 24, 24, 24), jnp.bfloat16), whole_numbers((2, 24, 24, 32), jnp.bfloat16)
    for found, expected in zip(compiled(scores, q, k)(q, k), scores(np.float32(q), np.float32(k)), strict=True):
        np.testing.assert_array_equal(found, expected.astype(found.dtype))


def test_sums_and_maxima_are_those_of_numpy():
    def reductions(x):
        return [reduce(axes) for reduce in (x.sum, x.max) for axes in [2, (1, 2), (0, 1), 1, (0, 2), None]]

    x = whole_numbers((16, 17, 192), np.float32) + np.arange(16 * 17, dtype=np.float32).reshape(16, 17, 1)
    x[np.arange(16), 0, np.arange(16) * 12 + 5] = 1000  # in every quarter of a row
    x[0, 1, :100] = -np.inf
    for found, expected in zip(compiled(reductions, x)(x), reductions(x), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_a_stack_is_not_widened_to_read_or_write_a_row():
    def through_layers(x, kernels):
        y, inputs = lax.scan(lambda x, kernel: (product("ti,in->tn", x, kernel, x.dtype), x), x, kernels, reverse=True)
        return lax.dynamic_update_index_in_dim(inputs, y, 3, 0)

    x, kernels = (
        whole_numbers((8, 16), jnp.bfloat16),
        np.stack([np.eye(16, k=k) for k in range(5)]).astype(jnp.bfloat16),
    )
    program = compiled(through_layers, x, kernels)
    np.testing.assert_array_equal(program(x, kernels), jax.jit(through_layers)(x, kernels))
    assert "f32[5," not in program.as_text()
