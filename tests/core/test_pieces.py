"""The loss scale, finite check, accumulator and masters in a user's own loop."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding

import jaxhp
from tests import traced

pytestmark = pytest.mark.every_jax

MESH = Mesh(np.array(jax.devices("cpu")[:8]).reshape(4, 2), ("data", "model"))


def test_the_example_in_the_docs_trains():
    (code,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/precision.md").read_text(), re.S)
    code += "assert state[0].conv.kernel.dtype == 'float16' and state[1].norm.mean[...].any()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ)
    assert done.returncode == 0, done.stderr
    losses = [float(line) for line in done.stdout.split()]
    assert losses[0] > 0.5 and losses[-1] < 0.05


def test_the_accumulator_gives_the_global_mean_with_one_float32_psum_for_scoped_and_half_layers_alike():
    rngs = nnx.Rngs(0)
    with jaxhp.fp32_scope():
        scoped = nnx.Linear(4, 2, rngs=rngs)
    net = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), scoped)
    exact_net, accumulator, scale = nnx.clone(net), jaxhp.Accumulator("data"), jaxhp.LossScale.create()
    rng = np.random.default_rng(0)
    xs, loss_weights = rng.standard_normal((3, 8, 3), np.float32), (rng.random((3, 8)) < 0.6).astype(np.float32)

    def summed(net, x, loss_weights):
        return (jnp.square(net(x).astype(jnp.float32)).sum(-1) * loss_weights).sum()

    @jax.shard_map(mesh=MESH, in_specs=(jax.P(), jax.P(None, "data"), jax.P(None, "data")), out_specs=jax.P())
    def mean_gradient(net, xs, loss_weights):
        def add(sums, batch):
            gradients = jax.grad(lambda net: scale.apply(summed(net, *batch)))(accumulator.local(net))
            return accumulator.add(sums, gradients, batch[1].sum()), None

        return accumulator.finish(jax.lax.scan(add, accumulator.init(net), (xs, loss_weights))[0], scale)

    found = jax.jit(mean_gradient)(jaxhp.decorate(net), xs, loss_weights)
    expected = jax.grad(lambda net: summed(net, xs, loss_weights) / loss_weights.sum())(exact_net)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(ours - theirs) < 3e-3 * np.linalg.norm(theirs)
    sums = traced.operands(mean_gradient, net, xs, loss_weights, of=("psum", "psum_invariant"))
    assert sums and all(traced.dtypes(types) == {"float32"} for types in sums)


@pytest.mark.parametrize(("axes", "message"), [("data", r"accumulator\.local"), (None, "which of the axes")])
def test_a_gradient_that_would_be_counted_many_times_is_refused(axes, message):
    accumulator = jaxhp.Accumulator(axes)

    def careless(w, x):
        return accumulator.finish(accumulator.add(accumulator.init(w), jax.grad(lambda w: (w * x).sum())(w), 1))

    with pytest.raises(jaxhp.InputError, match=message):
        jax.jit(jax.shard_map(careless, mesh=MESH, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P()))(
            1.0, np.ones(4)
        )


def test_small_bfloat16_gradients_add_up():
    accumulator = jaxhp.Accumulator()

    @jax.jit
    def total(gradients):
        sums, _ = jax.lax.scan(lambda s, g: (accumulator.add(s, g, 0), None), accumulator.init(gradients[0]), gradients)
        return accumulator.finish(sums)

    assert total(jnp.array([1] + 255 * [2.0**-10], jnp.bfloat16)) == 1 + 255 / 1024


@pytest.mark.parametrize("check_vma", [True, False])
def test_every_device_of_a_shard_map_gets_the_same_verdict(check_vma):
    specs = {"in_specs": jax.P("data", "model"), "out_specs": jax.P("data", "model"), "check_vma": check_vma}
    verdicts = jax.jit(jax.shard_map(lambda x: jaxhp.all_finite({"x": x, "n": 1}).reshape(1, 1), mesh=MESH, **specs))
    x = np.zeros((4, 2), np.float16)
    assert verdicts(x).all()
    x[2, 1] = np.nan
    assert not verdicts(x).any()


def on(devices, values):
    mesh = Mesh(np.array(jax.devices())[devices], ("x",))
    return jax.device_put(np.float16(values), NamedSharding(mesh, jax.P("x")))


@pytest.mark.parametrize("bad", [None, "first", "second", "unsharded"])
def test_arrays_on_separate_sub_meshes_reach_one_verdict(bad):
    values = {name: [64, np.inf if name == bad else 32] for name in ("first", "second", "unsharded")}
    tree = {
        "first": on([0, 1], values["first"]),
        "second": on([2, 3], values["second"]),
        "unsharded": jax.device_put(np.float16(values["unsharded"]), jax.devices()[0]),
    }
    scale = jax.device_put(jaxhp.LossScale.create(), NamedSharding(tree["second"].sharding.mesh, jax.P()))
    unscaled = scale.unscale(tree)
    assert all(unscaled[name].sharding == tree[name].sharding and unscaled[name][0] == 2 for name in tree)
    assert jaxhp.all_finite(unscaled) == (bad is None)
    for verdict in (jaxhp.all_finite(unscaled), [jaxhp.all_finite(leaf) for leaf in unscaled.values()]):
        assert scale.update(verdict).scale == (2.0**14 if bad else 2.0**15)


def test_meshes_that_partly_overlap_are_an_error():
    tree, scale = [on([0, 1], [1, 1]), on([1, 2], [1, 1])], jaxhp.LossScale.create()
    for call in (jaxhp.all_finite, scale.unscale, lambda tree: scale.update([leaf.all() for leaf in tree])):
        with pytest.raises(jaxhp.InputError, match=r"\[0, 1\] and others on \[1, 2\]"):
            call(tree)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.booleans(), max_size=40), st.integers(1, 4), st.integers(1, 3), st.sampled_from(["dynamic", "static"])
)
def test_the_scale_follows_its_history(verdicts, interval, hysteresis, mode):
    scale = jaxhp.LossScale.create(
        mode, initial=8, minimum=2, maximum=32, growth_interval=interval, hysteresis=hysteresis
    )
    expected, since_change = 8, []
    for finite in verdicts:
        scale, since_change = scale.update(finite), [*since_change, finite]
        if mode == "dynamic" and since_change[-interval:] == [True] * interval:
            expected, since_change = min(2 * expected, 32), []
        elif mode == "dynamic" and since_change[-hysteresis:] == [False] * hysteresis:
            expected, since_change = max(expected / 2, 2), []
        assert scale.scale == expected


@pytest.mark.parametrize(
    ("switches", "gradient", "expected"),
    [
        ({}, 1e-8, 0.99),
        ({"master_weights": False}, 1e-8, 1),  # each step is under half a unit in the last place
        ({"master_gradients": False}, 1e-8, 1),  # the gradient is zero in float16
        ({"master_gradients": False}, 1e-4, -99),
    ],
)
def test_masters_keep_what_float16_would_lose(switches, gradient, expected):
    optimizer = jaxhp.with_masters(optax.sgd(1e4), **switches)

    def step(_, carry):
        updates, state = optimizer.update(jnp.float32(gradient), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    with jax.numpy_dtype_promotion("standard"):  # as Optax needs
        weight, _ = jax.lax.fori_loop(0, 100, step, (jnp.float16(1), optimizer.init(jnp.float16(1))))
    assert weight.dtype == jnp.float16
    assert weight == np.float16(expected)


def test_adam_without_master_gradients_still_takes_a_step_of_its_rate():
    optimizer, weight = jaxhp.with_masters(optax.adam(2.0**-7), master_gradients=False), jnp.float16(1)
    with jax.numpy_dtype_promotion("standard"):
        assert optimizer.update(jnp.float16(1e-4), optimizer.init(weight), weight)[0] == -(2.0**-7)


def test_a_fractional_count_divides_too():
    assert jaxhp.LossScale.create("off").unscale(jnp.float32(0.25), 0.25) == 1


def test_the_accumulator_leaves_out_the_axes_that_a_parameter_is_split_over():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "expert"))
    specs = {"shared": jax.P(), "experts": jax.P("expert")}
    accumulator = jaxhp.Accumulator(("data", "expert"), specs)

    @jax.shard_map(mesh=mesh, in_specs=(specs, jax.P(("data", "expert"))), out_specs=specs)
    def mean_gradient(params, x):
        gradients = jax.grad(lambda p: ((p["shared"] + p["experts"]) * x).sum())(accumulator.local(params))
        return accumulator.finish(accumulator.add(accumulator.init(params), gradients, 1))

    found = jax.jit(mean_gradient)(
        {"shared": np.zeros(1, "f4"), "experts": np.zeros(2, "f4")}, np.float32([4, 8, 16, 32])
    )
    assert (found["shared"].tolist(), found["experts"].tolist()) == ([15], [5, 10])
