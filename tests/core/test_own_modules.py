"""`decorate` on models as people write them: each gives float32's values, and multiplies in half precision."""

import dataclasses
import pickle
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxhp
from tests import traced

pytestmark = pytest.mark.every_jax

WIDTH = 8
X = np.random.default_rng(0).standard_normal((2, 3, WIDTH)).astype(np.float32)
OUTLIER = np.where(np.arange(WIDTH) == 0, 300, X).astype(np.float32)  # one large channel, as in trained models
LEVELS = pytest.mark.parametrize("level", ["O1", "O2"])


@pytest.fixture(autouse=True)
def promotion_as_users_have_it():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def random(*shape):
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32) / WIDTH**0.5)


def initial(key, shape, dtype=None):
    """Initial weights from NumPy, which compiles nothing."""
    return random(*shape)


def linear(out=WIDTH, **options):
    return nnx.Linear(WIDTH, out, kernel_init=initial, rngs=nnx.Rngs(0), **options)


def stacked(layer):
    return jax.tree.map(lambda leaf: jnp.asarray(np.stack([leaf, np.flip(leaf)])), layer)


def bridged(module, *inputs):
    return nnx.bridge.ToNNX(module, rngs=nnx.Rngs(0)).lazy_init(*inputs)


def dense(out=WIDTH, **options):
    return linen.Dense(out, kernel_init=initial, **options)


def rms(x):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def dtypes_of(function, *args, of=("dot_general",)):
    return ["/".join(sorted(traced.dtypes(types))) for types in traced.operands(function, *args, of=of)]


def products(model, x=X):
    return dtypes_of(lambda model: nnx.clone(model)(x), model)


def assert_near(found, expected, tolerance=5e-3):
    found, expected = (
        np.concatenate([np.ravel(leaf).astype(np.float32) for leaf in jax.tree.leaves(tree)])
        for tree in (found, expected)
    )
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)


@jax.jit
def forward(model, x):
    return model(x)


@jax.jit
def forward_and_backward(model, x):
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    y, pullback = jax.vjp(lambda params: nnx.merge(graph, params, rest, copy=True)(x), params)
    return y, pullback(random(*y.shape).astype(y.dtype))


class Custom(nnx.Module):
    """A hand-written module, from a function and its attributes."""

    def __init__(self, function, **attributes):
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def __call__(self, *args):
        return self.function(self, *args)


class RMSNorm(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(1 + random(WIDTH))

    def __call__(self, x):
        return (rms(x) * self.weight[...]).astype(x.dtype)


def own_matrix(function):
    return Custom(function, w=nnx.Param(random(WIDTH, WIDTH)))


NORMS = {
    "class": lambda: nnx.Sequential(RMSNorm(), linear()),
    "after a layer": lambda: nnx.Sequential(own_matrix(lambda m, x: 9 * x @ m.w[...]), RMSNorm()),
    "without parameters": lambda: nnx.Sequential(linear(), Custom(lambda m, x: rms(9 * x))),
    "function": lambda: Custom(lambda m, x: rms(9 * m.layer(x)), layer=linear()),
    "in a Sequential": lambda: nnx.Sequential(linear(), lambda x: x / jnp.linalg.norm(9 * x, axis=-1, keepdims=True)),
    "variance": lambda: Custom(lambda m, x: x / jnp.sqrt((9 * m.layer(x)).var(-1, keepdims=True)), layer=linear()),
    "recomputed": lambda: Custom(lambda m, x: recomputed(m.layer, x), layer=linear()),
}
recomputed = nnx.remat(lambda layer, x: rms(9 * layer(x)))


@pytest.mark.parametrize("name", NORMS)
def test_a_hand_written_norm_takes_a_large_channel(name):
    model = jaxhp.decorate(NORMS[name]())
    assert_near(forward(model, OUTLIER), forward(NORMS[name](), OUTLIER))
    assert products(model) == ["float16"]


@pytest.mark.parametrize(
    "function",
    [
        lambda y: jnp.exp(9 * y) / jnp.exp(9 * y).max(),
        lambda y: (size := abs(1e4 * y)) / size.sum(),
        lambda y: y * ((300 * y) ** 2.0).mean() ** -0.5,
        lambda y: jnp.log(jax.nn.relu(y) + 1e-10),
        lambda y: jax.nn.softmax(y + (X < 0).astype(y.dtype) * jnp.ones_like(y) * -1e9),
        lambda y: jax.nn.dot_product_attention(y, y, y),
    ],
    ids=["exp", "sum", "pow", "log", "mask", "fused attention"],
)
def test_arithmetic_that_float16_cannot_hold_is_right(function):
    plain = Custom(lambda m, x: function(m.layer(x)), layer=linear())
    assert_near(forward(jaxhp.decorate(nnx.clone(plain)), X), forward(plain, X))


@LEVELS
def test_a_hand_written_norm_keeps_float32_parameters_also_when_stacked(level):
    gain = Custom(lambda m, x: x * m.g[...], g=nnx.Param(jnp.ones((1, 1, WIDTH))))
    model = nnx.Sequential(RMSNorm(), stacked(RMSNorm()), gain)
    assert {(rule.stored.name, rule.compute.name) for rule in jaxhp.dtype_policy(model, level).values()} == {
        ("float32", "float32")
    }
    assert jaxhp.dtype_policy(model, allow_half=RMSNorm)["layers.0.weight"].stored == jnp.float16


def test_a_norm_inside_a_module_with_matrices_is_right():
    def make():
        return own_matrix(lambda m, x: rms(x) @ m.w[...])

    assert_near(forward(jaxhp.decorate(make()), OUTLIER), forward(make(), OUTLIER))


def test_attention_with_a_norm_that_minds_its_own_dtypes_stays_half_precision():
    def attend(m, x):
        q = m.norm(m.query(x))
        return jax.nn.softmax(q @ q.mT / jnp.sqrt(WIDTH)) @ q

    norm = Custom(lambda m, x: (rms(x.astype(jnp.float32)) * m.g[...]).astype(x.dtype), g=nnx.Param(jnp.ones(WIDTH)))
    assert products(jaxhp.decorate(Custom(attend, query=linear(), norm=norm))) == ["float16"] * 3


@LEVELS
def test_an_input_that_a_module_takes_to_float32_is_not_rounded_first(level):
    router = jaxhp.decorate(own_matrix(lambda m, x: x.astype(jnp.float32) @ m.w[...].astype(jnp.float32)), level)
    assert_near(router(1e5 * X), 1e5 * X @ random(WIDTH, WIDTH), 1e-6 if level == "O1" else 1e-3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("readings", "prepare"),
    [
        (1013 + 0.2 * X, lambda x: (x - 1013.25) / 0.2),
        (1013 + 0.2 * X, lambda x: (x.astype(jnp.float32)[..., ::-1] - 1013) * 5),
        (1013 + 0.2 * X, lambda x: jax.nn.standardize(x, algorithm="stable")),
        (1013 + 0.2 * X, lambda x: jnp.diff(x, append=x[..., :1])),
        (1013 + 0.2 * X, lambda x: jnp.where(x > 1013, 1.0, -1.0)),
        (1e6 * X, lambda x: x / 5e4),
    ],
    ids=["constants", "a cast first", "its own statistics", "differences", "a threshold", "a large unit"],
)
def test_an_input_keeps_its_dtype_until_a_product_takes_it(readings, prepare, dtype):
    def make():
        return own_matrix(lambda m, x: prepare(x) @ m.w[...])

    assert_near(forward(jaxhp.decorate(make(), dtype=dtype), readings), forward(make(), readings), 1e-2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_mean_that_is_a_parameter_beside_a_layer_is_not_rounded(dtype):
    class Regressor(nnx.Module):
        def __init__(self):
            self.mean, self.linear = nnx.Param(jnp.float32(101325)), nnx.Linear(WIDTH, 2, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.linear(x - self.mean[...])

    assert_near(forward(jaxhp.decorate(Regressor(), dtype=dtype), 101325 + X), forward(Regressor(), 101325 + X), 1e-2)


def test_an_input_that_goes_straight_to_a_product_is_rounded_for_it():
    model = own_matrix(lambda m, x: x + nnx.relu(x.reshape(-1, WIDTH)).reshape(x.shape) @ m.w[...])
    assert products(jaxhp.decorate(model)) == ["float16"]


@pytest.mark.parametrize(
    "angles",
    [
        lambda m, t: t[:, None] * np.ones(WIDTH, np.float32),
        lambda m, t: jnp.outer(t * 2, np.ones(WIDTH, np.float32)),
        lambda m, t: jnp.arange(999, 1001, dtype=t.dtype)[:, None] * np.ones(WIDTH, np.float32),
    ],
    ids=["times", "scaled times", "positions"],
)
def test_times_and_positions_are_not_rounded_to_bfloat16(angles):
    def make():
        return own_matrix(lambda m, t: jnp.sin(angles(m, t)) @ m.w[...])

    times = np.float32([999, 333])
    assert_near(forward(jaxhp.decorate(make(), dtype="bfloat16"), times), forward(make(), times))


class Defaulted(nnx.Module):
    def __init__(self, dtype=jnp.float32):
        self.dtype, self.layer = dtype, linear(dtype=dtype)

    def __call__(self, x):
        return self.layer(x.astype(self.dtype))


@LEVELS
def test_a_chosen_float32_is_kept_and_a_default_is_not(level):
    own = Custom(lambda m, x: x @ m.w[...].astype(m.dtype), w=nnx.Param(random(WIDTH, WIDTH)), dtype=jnp.float32)
    model = nnx.Sequential(linear(), Defaulted(), own, linear(dtype=jnp.float32))
    policy = jaxhp.dtype_policy(model, level)
    shown = [rule.compute.name for path, rule in policy.items() if not path.endswith("bias")]
    assert products(jaxhp.decorate(model, level)) == shown == ["float16", "float16", "float32", "float32"]
    assert policy["layers.3.kernel"].reason == "built with dtype=float32"
    assert model.layers[1].dtype is jnp.float32  # the policy has no row for it, so it has not changed
    assert products(jaxhp.decorate(model, level, allow_half="layers.3"))[3] == "float16"


def test_the_policy_has_a_row_for_every_dtype_that_changes():
    def dtypes(model):
        nodes = [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module | nnx.Variable)]
        return {".".join(map(str, path)): getattr(node, "dtype", None) for path, node in nodes}

    model = nnx.Sequential(
        Custom(None, dtype=jnp.bfloat16),
        Custom(None, dtype=jnp.float32),
        Custom(None, gain=nnx.Param(jnp.ones(2)), mean=nnx.BatchStat(jnp.ones(2, jnp.float16))),
        nnx.RMSNorm(WIDTH, use_scale=False, rngs=nnx.Rngs(0)),
    )
    policy, before = jaxhp.dtype_policy(model, excluded_layers="layers.2"), dtypes(model)
    after = dtypes(jaxhp.decorate(model, excluded_layers="layers.2"))
    changed = {path: dtype for path, dtype in after.items() if dtype is not before.get(path)}
    assert changed == {"layers.0": jnp.float16, "layers.2.mean": jnp.float32, "layers.3": jnp.float32}
    assert {path: rule.compute for path, rule in policy.items()} == changed | {"layers.2.gain": jnp.float32}


def test_a_float32_that_every_layer_has_or_that_decorate_set_is_no_choice():
    everywhere = nnx.Sequential(linear(dtype=jnp.float32), linear(dtype=jnp.float32))
    twice = jaxhp.decorate(nnx.Sequential(linear(), linear()), "O1", excluded_layers="layers.0")
    assert products(jaxhp.decorate(everywhere)) == products(jaxhp.decorate(twice)) == ["float16"] * 2


def scan_blocks(m, x):
    return nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(m.first(x), m.blocks)


def post_norm():
    norm = nnx.LayerNorm(WIDTH, rngs=nnx.Rngs(0))
    return Custom(lambda m, x: m.norm(x + m.layer(x)), layer=linear(), norm=norm)


def recur(m, x):
    return jax.lax.scan(lambda h, row: (jnp.tanh(m.layer(h + row)), None), jnp.zeros(x.shape[1:]), x)[0]


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        return linen.LayerNorm()(x + dense()(x)), None


class LinenStack(linen.Module):
    @linen.compact
    def __call__(self, x):
        blocks = linen.scan(linen.remat(LinenBlock), variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return blocks()(dense()(x), None)[0]


LOOPS = {
    "post-norm blocks": lambda: Custom(scan_blocks, first=linear(), blocks=stacked(post_norm())),
    "bare layers": lambda: Custom(scan_blocks, first=jnp.tanh, blocks=stacked(linear())),
    "recurrence": lambda: Custom(recur, layer=linear()),
    "branches": lambda: Custom(lambda m, x: jax.lax.cond(x.size > 0, m.layer, jnp.tanh, x), layer=linear()),
    "linen": lambda: bridged(LinenStack(), X),
}


@pytest.mark.parametrize(
    ("name", "level"),
    [
        pytest.param(name, level, marks=() if (name, level) == ("post-norm blocks", "O2") else pytest.mark.slow)
        for name in LOOPS
        for level in ("O1", "O2")
    ],
)
def test_a_carry_keeps_its_dtype_forward_and_backward(name, level):
    plain = LOOPS[name]()
    model = jaxhp.decorate(nnx.clone(plain), level)
    for found, expected in zip(forward_and_backward(model, X), forward_and_backward(plain, X), strict=True):
        assert_near(found, expected)
    assert set(products(model)) == {"float16"}


def attention():
    return nnx.MultiHeadAttention(2, WIDTH, decode=True, kernel_init=initial, rngs=nnx.Rngs(0))


@jax.jit
def decode_both_ways(model, x):
    """Scans over the positions, with the cache in the carry."""
    graph, params, cache = nnx.split(model, nnx.Param, ...)

    def decode(params):
        def step(cache, row):
            model = nnx.merge(graph, params, cache, copy=True)
            y = model(row[:, None])
            return nnx.split(model, nnx.Param, ...)[2], y

        return jax.lax.scan(step, cache, x.swapaxes(0, 1))[1]

    y, pullback = jax.vjp(decode, params)
    return y, pullback(random(*y.shape).astype(y.dtype))


@pytest.mark.parametrize(
    ("level", "cache_first"),
    [("O2", True), *(pytest.param(*c, marks=pytest.mark.slow) for c in [("O2", False), ("O1", True), ("O1", False)])],
)
def test_flaxs_decoding_cache_works_whenever_it_was_made(level, cache_first):
    plain = attention()
    plain.init_cache(X.shape)
    model = jaxhp.decorate(nnx.clone(plain) if cache_first else attention(), level)
    if not cache_first:
        model.init_cache(X.shape)
    for found, expected in zip(decode_both_ways(model, X), decode_both_ways(plain, X), strict=True):
        assert_near(found, expected)
    assert set(products(model, X[:, :1])) == {"float16"}


class Decoder(nnx.Module):
    def __init__(self):
        self.key, self.keys, self.last = linear(), nnx.Cache(jnp.zeros(X.shape)), nnx.Cache(jnp.zeros(X.shape))

    def write(self, x, position):
        self.keys[...] = jax.lax.dynamic_update_slice_in_dim(self.keys[...], self.key(x), position, 1)

    def remember(self, x):
        self.last.set_value(self.key(x))


def test_a_hand_written_cache_works_in_any_method_and_keeps_its_dtype():
    model, expected = pickle.loads(pickle.dumps(jaxhp.decorate(Decoder()))), linear()(X)
    for position in range(3):
        model.write(X[:, position, None], position)
    model.remember(X)
    assert_near((model.keys[...], model.last[...]), (expected, expected))
    assert model.keys.dtype == model.last.dtype == jnp.float32


class Graph(nnx.Module, pytree=False):
    def __init__(self):
        self.layers, self.tables = [linear()], {"w": nnx.Param(random(WIDTH, WIDTH))}

    def __call__(self, x):
        return self.layers[0](x @ self.tables["w"][...])


def test_a_module_that_is_no_pytree_holds_its_parts_in_plain_lists_and_dicts():
    model = jaxhp.decorate(Graph(), "O1")
    assert_near(nnx.jit(lambda model: model(X))(model), Graph()(X))
    assert dtypes_of(lambda x: nnx.clone(model)(x), X) == ["float16"] * 2


def test_the_probe_leaves_no_mark_on_the_model_or_its_arguments():
    @dataclasses.dataclass
    class Log:
        seen: list

    def count(m, x, log=None):
        m.calls[...] += 1
        if log:
            log.seen.append(x)
        return m.layer(x)

    model, log = jaxhp.decorate(Custom(count, calls=nnx.Variable(jnp.int32(0)), layer=linear())), Log([])
    model(X)
    model(X, log)
    assert (model.calls[...], len(log.seen)) == (2, 1)


def test_what_cannot_be_made_right_is_refused():
    writer = Custom(lambda m, cache: cache.update(key=2 * cache["key"]))
    with pytest.raises(jaxhp.InputError, match="changes a list or dict in place"):
        jaxhp.decorate(writer, excluded_layers=Custom)({"key": X.astype(np.float16)})
    with pytest.raises(jaxhp.InputError, match="Call lazy_init first"):
        jaxhp.decorate(nnx.bridge.ToNNX(dense(), rngs=nnx.Rngs(0))).lazy_init(X)
    with pytest.raises(jaxhp.InputError, match="ToNNX"):
        jaxhp.decorate(dense())


class LinenRMS(linen.Module):
    @linen.compact
    def __call__(self, x):
        return rms(x) * self.param("w", initial, (WIDTH,))


class LinenProjection(linen.Module):
    def setup(self):
        self.w = self.param("w", initial, (WIDTH, WIDTH))

    def __call__(self, x):
        return x @ self.w


class LinenNet(linen.Module):
    dtype: Any = jnp.float32  # handed down, as in Flax's examples

    @linen.compact
    def __call__(self, x):
        x = linen.LayerNorm(dtype=self.dtype, name="ln")(9 * dense(dtype=self.dtype)(x))
        return dense(name="head")(linen.BatchNorm(use_running_average=True)(LinenProjection()(x)))


@LEVELS
def test_linen_multiplies_in_half_precision_and_normalizes_in_float32(level):
    plain = bridged(LinenNet(), X)
    policy, model = jaxhp.dtype_policy(plain, level), jaxhp.decorate(nnx.clone(plain), level)
    assert products(model) == ["float16"] * 3
    assert dtypes_of(forward, model, X, of=("rsqrt",)) == ["float32"] * 2
    assert_near(forward(model, OUTLIER), forward(plain, OUTLIER))
    kept = {path.partition(".")[0] for path, rule in policy.items() if rule.compute == jnp.float32}
    assert kept == {"ln", "BatchNorm_0"}
    stored = {".".join(path): value.dtype for path, value in nnx.to_flat_state(nnx.state(model, nnx.Param))}
    assert stored == {path: rule.stored for path, rule in policy.items()}
    assert products(jaxhp.decorate(plain, level, excluded_layers="head")) == ["float16", "float16", "float32"]


def test_linen_keeps_a_hand_written_norm_and_a_chosen_float32():
    plain = bridged(linen.Sequential([dense(), lambda x: 9 * x, LinenRMS(), dense(dtype=jnp.float32)]), X)
    model = jaxhp.decorate(nnx.clone(plain), "O1")
    assert products(model) == ["float16", "float32"]
    assert_near(forward(model, OUTLIER), forward(plain, OUTLIER))
    with pytest.warns(UserWarning, match=r"Add '\*layers_3' to excluded_layers"):
        products(jaxhp.decorate(nnx.clone(plain), "O2"))
    assert jaxhp.decorate(plain, excluded_layers="*layers_3").layers_3["kernel"].dtype == jnp.float32


def test_linen_built_in_a_scope_is_float32():
    with jaxhp.fp32_scope():
        inner = bridged(dense(), X)
    assert products(jaxhp.decorate(nnx.Sequential(linear(), inner))) == ["float16", "float32"]


@pytest.mark.slow
@LEVELS
def test_linens_decoding_cache_works(level):
    plain = bridged(linen.MultiHeadDotProductAttention(2, decode=True), X)
    model = jaxhp.decorate(nnx.clone(plain), level)
    for position in range(3):
        assert_near(*(m(X[:, position, None], mutable=["cache"]) for m in (model, plain)))
    assert set(dtypes_of(lambda m: nnx.clone(m)(X[:, :1], mutable=["cache"]), model)) == {"float16"}


def test_flax_is_as_it_was_once_the_last_scope_of_any_thread_ends():
    def constructors():
        return [vars(type(kind)).get("__call__") for kind in (nnx.Module, nnx.Param)]

    def build_in_a_scope():
        with jaxhp.fp32_scope():
            entered.set()
            others_left.wait()
            built["inside"] = linear()

    entered, others_left, built = threading.Event(), threading.Event(), {}
    thread = threading.Thread(target=build_in_a_scope)
    with pytest.raises(KeyError), jaxhp.fp32_scope(), jaxhp.fp32_scope():
        thread.start()
        entered.wait()
        raise KeyError
    built["outside"] = linear()
    others_left.set()
    thread.join()
    assert {name: jaxhp.dtype_policy(layer)["kernel"].reason for name, layer in built.items()} == {
        "inside": "fp32_scope",
        "outside": "O2",
    }
    assert all(call is None or call.__module__.startswith("flax.") for call in constructors())
