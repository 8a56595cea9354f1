"""A decorated call leaves half precision only where it has to, keeps its dtypes, and says so. Nothing compiles."""

import dataclasses
import logging

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxhp
from jaxhp.core.precision import probe
from tests import traced

pytestmark = pytest.mark.every_jax

X = jnp.ones((2, 2))


@pytest.fixture(autouse=True)
def as_users_have_it(caplog):
    probe._log.cache_clear()
    caplog.set_level(logging.INFO, "jaxhp.precision")
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@dataclasses.dataclass
class Config:
    width: int = 2


class Layer(nnx.Module):
    def __init__(self, function, **attributes):
        self.function, self.w, self.config = function, nnx.Param(X), Config()
        for name, value in attributes.items():
            setattr(self, name, value)

    def __call__(self, *args):
        return self.function(self, *args)


class RMSNorm(nnx.Module):
    def __init__(self, dtype=None):
        self.weight, self.dtype = nnx.Param(jnp.ones(2)), dtype

    def __call__(self, x):
        return (rms(x) * self.weight[...]).astype(self.dtype or jnp.float32)


def rms(x):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def between_products(function, **attributes):
    return Layer(lambda m, x: function(m, x @ m.w[...]) @ m.w[...], **attributes)


def dtypes(model, *args):
    """Those of the products, and that of the result."""
    results = []
    products = traced.operands(lambda x: results.append(nnx.clone(model)(x, *args)), X)
    return ["/".join(sorted(traced.dtypes(types))) for types in products], results[0].dtype.name


def logged(caplog):
    return [(record.levelname, record.message) for record in caplog.records if record.name == "jaxhp.precision"]


SAFE = {
    "tanh GELU": lambda m, x: 0.5 * x * (1 + jnp.tanh(0.8 * (x + 0.044715 * jnp.power(x, 3.0)))),
    "squared ReLU": lambda m, x: jnp.square(nnx.relu(x)),
    "softplus": lambda m, x: nnx.softplus(x),
    "log-softmax": lambda m, x: nnx.log_softmax(x),
    "a norm inside": lambda m, x: m.norm(x),
    "a cache": lambda m, x: m.last.set_value(x) or x,
}


@pytest.mark.parametrize("name", SAFE)
def test_products_stay_half_precision_around(name, caplog):
    model = between_products(SAFE[name], norm=RMSNorm(), last=nnx.Cache(X))
    assert dtypes(jaxhp.decorate(model)) == (["float16"] * 2, "float16")
    assert "WARNING" not in dict(logged(caplog))


def test_bfloat16_has_the_range_for_an_exponential():
    model = jaxhp.decorate(between_products(lambda m, x: jnp.exp(x)), dtype="bfloat16")
    assert dtypes(model) == (["bfloat16"] * 2, "bfloat16")


def test_a_modules_own_float32_does_not_spread_to_its_other_products():
    def block(m, x):
        gate = x.astype(jnp.float32) @ m.w[...].astype(jnp.float32)
        return gate.astype(x.dtype) * (rms(x.astype(jnp.float32)).astype(x.dtype) @ m.w[...])

    assert dtypes(jaxhp.decorate(Layer(block))) == (["float32", "float16"], "float16")


def test_a_fallback_that_slows_a_product_warns_once_and_returns_half_precision(caplog):
    model = jaxhp.decorate(nnx.Sequential(*(between_products(lambda m, x: rms(x)) for _ in range(2))))
    assert dtypes(model) == (["float32"] * 4, "float16")
    [(level, message)] = logged(caplog)
    assert level == "WARNING"
    assert message.startswith("Layer.__call__ runs in float32, because it would compute a square")


def test_a_fallback_that_slows_nothing_is_information_and_leaves_a_loss_in_float32(caplog):
    assert dtypes(jaxhp.decorate(Layer(lambda m, x: (x**2).sum()))) == ([], "float32")
    assert [level for level, _ in logged(caplog)] == ["INFO"]


def test_a_call_that_runs_only_in_half_precision_does_so_with_a_warning(caplog):
    model = between_products(lambda m, x: jax.lax.add(rms(x), jnp.ones(x.shape, jnp.float16)))
    assert dtypes(jaxhp.decorate(model)) == (["float16"] * 2, "float16")
    assert "computes a square in half precision, which is not safe" in dict(logged(caplog))["WARNING"]


def test_a_call_that_cannot_be_traced_stays_half_precision_with_a_warning(caplog):
    assert dtypes(jaxhp.decorate(Layer(lambda m, x, config: x @ m.w[...])), Config()) == (["float16"], "float16")
    assert "cannot be checked for unsafe half precision (it takes a mutable Config)" in dict(logged(caplog))["WARNING"]


def test_the_probe_runs_once_and_leaves_a_modules_plain_list_alone():
    calls = []
    model = jaxhp.decorate(Layer(lambda m, x: (calls.append(x.dtype), m.seen.append(x.dtype)), seen=[]))
    jax.eval_shape(lambda x: model(x), X)
    assert (len(model.seen), len(calls)) == (1, 2)
    model.seen.clear()
    jax.eval_shape(lambda x: model(x), X)
    assert len(calls) == 3
