import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxhp
from tests import traced

pytestmark = pytest.mark.every_jax

RNGS = nnx.Rngs(0)
X = np.random.default_rng(0).standard_normal((8, 3)).astype(np.float32)


class HandWritten(nnx.Module):
    def __init__(self, width, out):
        self.kernels = nnx.List([nnx.Param(jnp.full((width, out), 0.1))])

    def __call__(self, x):
        return x @ self.kernels[0][...]


class FusedNorm(nnx.Module):
    fp32_params = ("scale",)

    def __init__(self):
        self.scale, self.kernel = nnx.Param(jnp.ones((1, 3))), nnx.Param(jnp.eye(3))

    def __call__(self, x):
        x = x / jnp.sqrt((x * x).mean(-1, keepdims=True)) * self.scale[...]
        return x.astype(self.kernel.dtype) @ self.kernel[...]


class Net(nnx.Module):
    """Each layer's kernel has a shape of its own, by which its product is known."""

    def __init__(self):
        self.first = nnx.Linear(3, 4, rngs=RNGS)
        self.middle = nnx.Sequential(nnx.Linear(4, 5, rngs=RNGS), nnx.LayerNorm(5, rngs=RNGS), HandWritten(5, 6))
        self.last = nnx.Linear(6, 7, rngs=RNGS)

    def __call__(self, x):
        return self.last(self.middle(self.first(x)))


def product_dtypes(model, x=X):
    """By the width that each product gives."""
    return {types[1].shape[-1]: "/".join(traced.dtypes(types)) for types in traced.operands(lambda m: m(x), model)}


def stored(model, kind=nnx.Param):
    return {".".join(map(str, path)): v.dtype.name for path, v in nnx.to_flat_state(nnx.state(model, kind))}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(
    ("rule", "kept"),
    [
        (lambda net: None, set()),
        (lambda net: net.middle, {5, 6}),
        (lambda net: nnx.Sequential, {5, 6}),
        (lambda net: "middle.*.2", {6}),
        (lambda net: ["first.*", "last.kernel", "last.bias"], {4, 7}),
        (lambda net: [net.first, HandWritten, "last"], {4, 6, 7}),
    ],
    ids=["none", "instance", "type", "pattern", "parameters", "mix"],
)
def test_products_are_half_precision_except_in_excluded_layers(dtype, level, rule, kept):
    net = Net()
    assert jaxhp.decorate(net, level=level, dtype=dtype, excluded_layers=rule(net)) is net
    assert product_dtypes(net) == {width: "float32" if width in kept else dtype for width in (4, 5, 6, 7)}
    gradients = jax.eval_shape(jax.grad(lambda net: net(X).astype(jnp.float32).sum()), net)
    for name, variable in nnx.to_flat_state(nnx.state(gradients)):
        half = level == "O2" and variable.shape[-1] not in kept and name[:3] != ("middle", "layers", 1)
        assert variable.dtype == (dtype if half else "float32"), name


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("norm", [nnx.LayerNorm, nnx.RMSNorm, nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm])
def test_norms_stay_float32_until_released(norm, dtype):
    def make(**rules):
        layer = norm(4, rngs=RNGS, **({"num_groups": 2} if norm is nnx.GroupNorm else {}))
        return jaxhp.decorate(nnx.Sequential(layer), dtype=dtype, **rules)

    x = (300 + 20 * np.random.default_rng(0).standard_normal((2, 5, 4))).astype(jnp.dtype(dtype))
    kept = make()
    with jax.numpy_rank_promotion("allow"):
        np.testing.assert_allclose(kept(x), jaxhp.decorate(make(), dtype="float32")(x.astype("f4")), atol=1e-5)
    assert set(stored(kept, nnx.Variable).values()) == {"float32"}
    assert set(stored(make(allow_half=norm)).values()) == {dtype}


def test_a_declared_parameter_makes_a_fused_norm_safe():
    layer, x = jaxhp.decorate(FusedNorm()), jnp.full((2, 3), 300, jnp.float16)
    assert stored(layer) == {"scale": "float32", "kernel": "float16"}
    assert product_dtypes(layer, x) == {3: "float16"}
    np.testing.assert_array_equal(layer(x), 1)
    assert stored(jaxhp.decorate(FusedNorm(), allow_half="scale"))["scale"] == "float16"


def test_a_shared_layer_is_excluded_by_any_of_its_paths():
    net = Net()
    net.twin = net.last
    assert product_dtypes(jaxhp.decorate(net, excluded_layers="twin"))[7] == "float32"


def test_flaxs_attention_runs_in_float16():
    attention = jaxhp.decorate(nnx.MultiHeadAttention(1, 3, decode=False, rngs=RNGS))
    with jax.numpy_rank_promotion("allow"):
        assert np.isfinite(nnx.jit(lambda m: m(X[None]))(attention)).all()
        assert {d for types in traced.operands(attention, X[None]) for d in traced.dtypes(types)} == {"float16"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"excluded_layers": "midle"}, "matches no layer.* middle"),
        ({"excluded_layers": nnx.Conv}, "Conv matches no layer"),
        ({"excluded_layers": ["first", 3]}, "must be a layer, a type or a path"),
        ({"allow_half": "first"}, "covers no norm"),
        ({"level": "O3"}, "level is 'O3'"),
        ({"dtype": "fp16"}, "dtype is fp16"),
    ],
)
def test_a_bad_rule_is_an_error_and_changes_nothing(arguments, message):
    net = Net()
    with pytest.raises(jaxhp.InputError, match=message):
        jaxhp.decorate(net, **arguments)
    assert set(stored(net).values()) == {"float32"}


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_scopes_nest_survive_an_exception_and_outlast_a_clone(level):
    with jaxhp.fp32_scope():
        with jaxhp.fp32_scope():
            inner = HandWritten(4, 5)
        outer = nnx.Linear(5, 6, dtype=jnp.float16, param_dtype=jnp.float16, rngs=RNGS)
    assert outer(jnp.ones((1, 5), jnp.float16)).dtype == outer.kernel.dtype == jnp.float32
    with pytest.raises(KeyError), jaxhp.fp32_scope():
        raise KeyError
    net = nnx.clone(nnx.Sequential(nnx.Linear(3, 4, rngs=RNGS), inner, outer, nnx.Linear(6, 7, rngs=RNGS)))
    assert product_dtypes(jaxhp.decorate(net, level)) == {4: "float16", 5: "float32", 6: "float32", 7: "float16"}


def test_a_bare_parameter_built_in_a_scope_stays_float32():
    net = Net()
    with jaxhp.fp32_scope():
        net.temperature = nnx.Param(jnp.ones(()))
    assert jaxhp.dtype_policy(net)["temperature"].reason == "fp32_scope"
    assert stored(jaxhp.decorate(net))["temperature"] == "float32"


class Gained(nnx.Module):
    def __init__(self, normed):
        self.gain, self.norm = nnx.Param(jnp.ones(())), nnx.RMSNorm(3, rngs=RNGS) if normed else None

    def __call__(self, x, target):
        self.gain[...] *= 2
        return (self.norm(x) if self.norm else x).astype(jnp.float32), target


@pytest.mark.parametrize("normed", [True, False])
def test_a_modules_own_parameter_rounds_neither_its_targets_nor_its_norms_input(normed):
    module = pickle.loads(pickle.dumps(jaxhp.decorate(Gained(normed), "O1")))
    with jax.numpy_rank_promotion("allow"):
        y, target = module(np.full((1, 3), 1e5 if normed else 1, np.float32), np.float32([1e5]))
    np.testing.assert_allclose(y, 1, rtol=1e-6)
    assert (target, target.dtype, y.dtype) == (1e5, jnp.float32, jnp.float32)
    assert (module.gain[...], module.gain.dtype) == (2, jnp.float32)


def test_a_recurrent_cell_keeps_its_carrys_dtype():
    rnn = jaxhp.decorate(nnx.RNN(nnx.SimpleCell(3, 4, rngs=RNGS)))
    assert rnn(X[None]).dtype == jnp.float16


def test_a_misspelt_declaration_and_a_weight_too_large_are_errors():
    layer = HandWritten(3, 3)
    layer.kernels[0][...] *= 1e7
    with pytest.raises(jaxhp.InputError, match=r"kernels\.0 holds values too large"):
        jaxhp.decorate(layer)
    layer.fp32_params = ("kernel",)
    with pytest.raises(jaxhp.InputError, match="names 'kernel'"):
        jaxhp.decorate(layer)
