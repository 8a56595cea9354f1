"""Modules as users write them get the gradients of plain JAX, on any layout that is not refused."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxhp
from jaxhp.core.per_example.template import Template
from jaxhp.layers import MLP, Attention, Linear
from tests import own, tiny, traced
from tests.compiled import carried_bytes, compile_step
from tests.own import as_users_have_it  # noqa: F401

pytestmark = pytest.mark.every_jax


class Recurrent(nnx.Module):
    """A scan from zeros, a scalar parameter, a constant, and sizes that no mesh divides."""

    def __init__(self, rngs):
        self.inward, self.state = nnx.Linear(6, 5, rngs=rngs), nnx.Linear(5, 5, rngs=rngs)
        self.gain = nnx.Param(jnp.ones(()))
        self.table = nnx.Variable(jax.random.normal(jax.random.key(7), (3, 5)))

    def __call__(self, x):
        def cell(state, x):
            return jnp.tanh(self.state(state) + x), None

        return (1 + self.gain) * jax.lax.scan(cell, jnp.zeros(5), self.inward(x) + self.table[...])[0]


class Conditioned(nnx.Module):
    """Differs from the other blocks in a static rate, and takes further arguments of every kind."""

    def __init__(self, rate, rngs):
        self.attention, self.mlp = Attention(6, 2, rngs=rngs), MLP(6, 4, activation=jax.nn.sigmoid, rngs=rngs)
        self.rate = rate

    def __call__(self, x, condition, *, mask, sign):
        x = x + self.rate * self.attention(x + sign * condition, mask)
        return jax.lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros(6), self.mlp(x))[1] + x


class Conditional(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.condition = nnx.Linear(6, 6, rngs=rngs), nnx.Linear(6, 6, rngs=rngs)
        self.blocks = nnx.List([Conditioned(rate, rngs) for rate in (1.0, 0.5, 1.0)])
        self.head = Linear(6, 3, rngs=rngs)

    def __call__(self, inputs):
        x = embedded = self.embed(inputs)
        condition, mask = self.condition(inputs.mean(0)), (inputs[None, :, 0] > 0) | jnp.eye(3, dtype=bool)
        for block in self.blocks:
            x = block(x, condition, mask=mask, sign=-1)
        return self.head(x + embedded)


class LinenNet(linen.Module):
    rate: float = 0.0

    @linen.compact
    def __call__(self, x):
        x = linen.Dropout(self.rate, deterministic=False)(linen.LayerNorm()(linen.Dense(8)(x)))
        return linen.Dense(2)(x)


def bridged(module):
    return lambda rngs: nnx.bridge.ToNNX(module, rngs).lazy_init(jnp.zeros((3, 6)))


def uneven(model, example):
    """Examples count unequally, and some not at all."""
    count = (example["x"][:, 0] > 0).sum()
    return own.squared_error(model, example) * count, count, {"count": count}


class Chain(nnx.Module):
    def __init__(self, rngs, forward=None, width=6):
        self.blocks = nnx.List([nnx.Linear(width, width, rngs=rngs) for _ in range(2)])
        self.forward = forward or (lambda blocks, x: blocks[1](blocks[0](x)))

    def __call__(self, x):
        return self.forward(self.blocks, x)


def with_penalty(model, example):
    squares = sum((leaf**2).sum() for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))
    return own.squared_error(model, example) + squares


class Offset(nnx.Module):
    """Has a constant, and a gradient of NaN where its weights are zero."""

    def __init__(self, offset, rngs):
        self.linear, self.offset = nnx.Linear(6, 6, rngs=rngs), nnx.Variable(jnp.asarray(offset))

    def __call__(self, x):
        y = self.linear(x)
        return x + y / (jnp.linalg.norm(y) + 1e-6) + self.offset[...]


class ThreeOffsets(nnx.Module):
    def __init__(self, *, rngs):
        self.blocks = nnx.List([Offset(offset, rngs) for offset in (0.0, 1.0, 0.0)])

    def __call__(self, x):
        return self.blocks[2](self.blocks[1](self.blocks[0](x)))


class Rematerialized(nnx.Module):
    """A scan over stacked layers, each with a constant."""

    def __init__(self, rngs):
        self.layers = nnx.vmap(lambda rngs: Offset(rngs.normal((6,)), rngs))(rngs.split(2))

    def __call__(self, x):
        apply = nnx.remat(lambda x, layer: layer(x))
        return nnx.scan(apply, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)


def under_remat(model, example):
    return nnx.remat(own.squared_error)(model, example)


class RelativeBias(nnx.Module):
    def __init__(self):
        self.table = nnx.Param(jnp.zeros((2, 3, 3)))

    def __call__(self, q, k, v, head):
        return jax.nn.softmax(q @ k.T + self.table[head]) @ v


def parts_of(model, loss=own.squared_error):
    return {"model": model, "loss": loss, "data": own.regression()}


@pytest.mark.parametrize(
    ("model", "loss", "mesh", "settings"),
    [
        (Recurrent, uneven, "data=2,fsdp=2", {"batch__micro": 1}),
        (bridged(LinenNet()), own.squared_error, "fsdp=2", {"parallel__zero": 1}),
        (Chain, with_penalty, "fsdp=2", {"parallel__zero": 2}),
        (Conditional, uneven, "fsdp=2,pipe=2,tensor=2", {}),
        (ThreeOffsets, own.squared_error, "1x2x1", {}),
        (Rematerialized, own.squared_error, "fsdp=2", {}),
        (lambda rngs: Attention(6, 2, attend=RelativeBias(), rngs=rngs), own.squared_error, "1x1x2", {}),
    ],
    ids=["recurrent", "linen", "penalty", "conditional", "uneven pipeline", "remat", "attention with parameters"],
)
def test_gradients_equal_those_of_plain_jax(model, loss, mesh, settings):
    parts = parts_of(model, loss)
    measured, gradients = own.gradients(parts, mesh, **settings)
    expected_loss, expected = own.plain_gradients(parts)
    np.testing.assert_allclose(measured.loss, expected_loss, rtol=1e-5)
    tiny.assert_same_gradients(gradients, expected)
    _, in_half = own.gradients(
        parts, mesh, precision__compute="float16", precision__loss_scale__initial=1024, **settings
    )
    tiny.assert_same_gradients(in_half, expected, leaf_tolerance=8 * 2**-10, global_tolerance=2**-10)
    if loss is uneven:
        assert measured.metrics["count"] == np.mean([(example["x"][:, 0] > 0).sum() for example in parts["data"]])


def test_a_linen_module_drops_out_alike_on_a_mesh():
    parts = parts_of(bridged(LinenNet(0.5)))
    on_mesh = own.gradients(parts, "data=2,fsdp=2", batch__micro=1)
    own.assert_same_step(on_mesh, own.gradients(parts))
    assert on_mesh[0].loss != pytest.approx(own.plain_gradients(parts_of(bridged(LinenNet())))[0], rel=1e-3)


def test_each_stream_layer_example_and_step_draws_its_own_numbers_and_validation_drops_nothing():
    class Noisy(nnx.Module):
        def __init__(self, rngs):
            self.weight = nnx.Param(jnp.zeros((2, 64)))
            self.drops = nnx.List([nnx.Dropout(0.5, rngs=rngs) for _ in range(2)])

        def __call__(self, x):
            return x + (1 + self.weight[...]) * jnp.stack([drop(jnp.ones(64)) for drop in self.drops])

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.blocks = nnx.List([Noisy(rngs), Noisy(rngs)])

    def loss(model, weight):
        return weight * model.blocks[1](model.blocks[0](jnp.zeros((2, 64)))).sum()

    parts = {"model": Model, "loss": loss, "data": [1.0, 2.0]}  # so each gradient spells out both examples' masks
    program = own.program(parts, batch__size=2)
    state, batch = program.first_state(), own.first_batch(parts, program)
    masks = []
    for step in (0, 1):
        found = tiny.logical(program, program.gradients(state._replace(step=np.int32(step)), batch)[0])
        masks += [(row.astype(int) & bit) > 0 for leaf in found.values() for row in leaf for bit in (1, 2)]
    assert len({mask.tobytes() for mask in masks}) == 16
    assert np.mean(masks) == pytest.approx(0.5, abs=0.06)
    assert program.evaluate(state.params, {}, {}, batch, 0, 0)["loss"].value == 1.5 * 2 * 128


def test_stacked_layers_draw_their_own_numbers():
    stack = nnx.vmap(lambda rngs: nnx.Dropout(0.5, rngs=rngs))(nnx.Rngs(0).split(2))
    first, second = nnx.vmap(lambda drop: drop(jnp.ones(64)))(Template(stack).filled({}, 0, training=True))
    assert (first != second).any()


def test_a_batched_loss_is_told_that_it_gets_one_example():
    with pytest.raises(TypeError, match=r"on one example, .*y: float32\[\]"):
        own.program(parts_of(own.linear, lambda model, batch: model(batch["x"]).sum() / len(batch["y"])))


class Sowing(nnx.Module):
    def __init__(self, sows, rngs):
        self.linear, self.sows = nnx.Linear(6, 6, rngs=rngs), sows

    def __call__(self, x):
        if self.sows:
            self.size = nnx.Intermediate(jnp.abs(x).mean())
        return self.linear(x)


def changed(change):
    def build(rngs):
        change(model := Chain(rngs), rngs)
        return model

    return build


def sowing_first(model, rngs):
    """Only the first block sows, and only its input, which depends on no block's weights."""
    model.blocks = nnx.List([Sowing(True, rngs), Sowing(False, rngs)])


def with_sown(model, example):
    return own.squared_error(model, example) + sum(jax.tree.leaves(nnx.state(model, nnx.Intermediate)))


def chain(forward):
    return lambda rngs: Chain(rngs, forward)


class Scaled(nnx.Module):
    """Leaves a term behind, has a gain to set, and keeps the first block's input in `shared`."""

    def __init__(self, rngs):
        self.linear, self.dropout, self.gain = nnx.Linear(6, 6, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), 1.0

    def __call__(self, x, shared=None):
        self.term = nnx.Intermediate(jnp.abs(x).mean())
        return self.gain * self.dropout(self.linear(x)) + (0 if shared is None else shared.setdefault("v", x))


def scaled_chain(forward=None):
    def build(rngs):
        model = Chain(rngs, forward)
        model.blocks = nnx.List([Scaled(rngs), Scaled(rngs)])
        return model

    return build


def with_optional_term(model, example):
    return own.squared_error(model, example) + sum(b.term[...] for b in model.blocks if hasattr(b, "term"))


def setting_a_gain(blocks, x):
    blocks[0].gain = 0.25
    return blocks[1](blocks[0](x))


def in_eval_mode(model, example):
    model.eval()
    return own.squared_error(model, example)


def sharing_a_dict(blocks, x):
    shared = {}
    return blocks[1](blocks[0](x, shared), shared)


def tied(model, rngs):
    model.blocks[1].kernel = model.blocks[0].kernel


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        (parts_of(own.linear), "no attribute `blocks`"),
        (parts_of(changed(tied)), "shares a parameter"),
        (parts_of(chain(lambda b, x: b[1](x + b[0](x)))), "does more with its blocks"),
        (parts_of(chain(lambda b, x: b[1](jnp.tanh(b[0](x))))), "does more with its blocks"),
        (parts_of(chain(lambda b, x: b[0](b[1](x)))), "blocks.1 is not called on the result of blocks.0"),
        (parts_of(chain(lambda b, x: b[1](b[0](x)) + b[1](b[0](-x)))), "more than once"),
        (parts_of(chain(lambda b, x: b[1](b[0](x)) @ b[0].kernel[...])), "does more with its blocks"),
        (parts_of(Chain, with_penalty), "reads their parameters"),
        (parts_of(changed(sowing_first), with_sown), "what they leave behind"),
        (parts_of(scaled_chain(), with_optional_term), "what they leave behind"),
        (parts_of(scaled_chain(setting_a_gain)), "sets their attributes"),
        (parts_of(scaled_chain(), in_eval_mode), "sets their attributes"),
        (parts_of(scaled_chain(sharing_a_dict)), "change an argument"),
        (parts_of(scaled_chain(lambda b, x: b[1](b[0](x, {"v": x}), {"v": -x}))), "given other arguments"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_a_pipeline_would_change_is_refused_there_and_only_there(parts, reason):
    with pytest.raises(jaxhp.InputError, match=f"pipe axis needs .*{reason}"):
        own.program(parts, "1x2x1")
    assert own.program(parts, "fsdp=2").partition.depth == 0


def test_blocks_that_share_a_stream_compute_in_half_precision_or_are_linen_can_be_cut():
    class DropPath(nnx.Module):
        def __init__(self, rngs):
            self.linear, self.rngs = nnx.Linear(6, 6, dtype=jnp.bfloat16, rngs=rngs), rngs

        def __call__(self, x):
            return self.linear(x) * self.rngs.bernoulli(0.5)

    for block in (DropPath, bridged(linen.Dense(6))):

        def replace_blocks(model, rngs, block=block):
            model.blocks = nnx.List([block(rngs), block(rngs)])

        assert own.program(parts_of(changed(replace_blocks)), "1x2x1").partition.depth == 2


class LinenBatchNorm(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.BatchNorm(use_running_average=False)(x)


def reads_a_shard(model, example):
    return own.squared_error(model, example) + model.kernel[...].sum()


@pytest.mark.parametrize(
    ("parts", "mesh", "message"),
    [
        (parts_of(lambda rngs: nnx.BatchNorm(6, rngs=rngs)), "1x1x1", "changes its mean .*layout would change"),
        (parts_of(lambda rngs: nnx.BatchNorm(6, rngs=rngs), under_remat), "1x1x1", "changes its mean"),
        (parts_of(own.linear, lambda m, e: (own.squared_error(m, e), m(e["x"]).argmax() == 1)), "1x1x1", "in a dict"),
        (parts_of(lambda rngs: Offset(np.random.default_rng().random(6), rngs)), "1x1x1", "each time that it is built"),
        (parts_of(bridged(LinenBatchNorm())), "1x1x1", "changes a variable .*mean"),
        (parts_of(Chain), "1x1x2", "none of jaxhp.layers"),
        (parts_of(Chain), "expert=2", "expert axis"),
        (parts_of(Chain), "1x4x1", "has 2 blocks"),
        (parts_of(lambda rngs: MLP(6, 5, rngs=rngs)), "1x1x2", "hidden width is 5"),
        (parts_of(lambda rngs: Attention(6, 3, rngs=rngs)), "1x1x2", "number of heads is 3"),
        (parts_of(lambda rngs: Linear(6, 4, rngs=rngs), reads_a_shard), "1x1x2", "reads a weight"),
        (parts_of(own.linear, lambda model, example: model(example["x"])), "1x1x1", r"loss has the shape \(3, 4\)"),
        (parts_of(own.linear, lambda *_: (1.0, {"step": 2})), "1x1x1", "a metric is named 'step'"),
        (parts_of(lambda rngs: nnx.Dropout(0.1)), "1x1x1", "no nnx.Param"),
        (parts_of(lambda rngs: LinenNet()), "1x1x1", "ToNNX"),
        (parts_of(lambda rngs: nnx.Linear(int(jnp.sqrt(36)), 2, rngs=rngs)), "1x1x1", "built under jax.jit"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_refusals_name_the_reason(parts, mesh, message):
    with pytest.raises(jaxhp.InputError, match=message):
        program = own.program(parts, mesh)
        program.step.trace(program.abstract_state(), program.abstract_batch())


def test_frozen_batch_statistics_are_welcome():
    parts = parts_of(lambda rngs: nnx.BatchNorm(6, use_running_average=True, rngs=rngs))
    assert sorted(own.program(parts).partition.declared) == ["bias", "scale"]


def wide_chain(width):
    data = own.regression(width=width)
    return {"model": lambda rngs: Chain(rngs, width=width), "loss": own.squared_error, "data": data}


def test_under_zero_3_no_device_holds_whole_weights_at_rest_or_at_initialisation():
    program = own.program(wide_chain(512) | {"optimizer": optax.lamb(1e-3)}, "fsdp=8")
    matrix = 4 * 512 * 512
    begin = program.begin.lower(np.uint32(0), {}, {}, {}).compile()
    assert "all-gather" not in begin.as_text() and "[512,512]" not in begin.as_text()
    assert begin.memory_analysis().output_size_in_bytes < 1.1 * 3 * 2 * matrix / 8
    state = program.first_state()
    assert sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(state)) < 1.1 * 3 * 2 * matrix / 8
    built = own.weights_of(Chain(nnx.Rngs(0), width=512))
    for name, values in tiny.logical(program, state.params).items():
        np.testing.assert_allclose(values, built[name], atol=1e-7)


@pytest.mark.parametrize("compute", ["float32", "float16"])
def test_the_ring_of_a_pipeline_holds_no_gathered_weights(compute):
    program = own.program(wide_chain(256), "fsdp=2,pipe=2", precision__compute=compute)
    shard = 4 * 256 * 256 / 2
    assert carried_bytes(compile_step(program)) < 3 * shard  # the weights and their gradient sums; a ring adds 6


def test_the_dtype_policy_reaches_stock_layers():
    parts = parts_of(Chain)
    program = own.program(parts, precision__compute="float16", precision__keep_fp32="blocks.1")
    assert {name: rule.compute.name for name, rule in program.task.policy.items() if "kernel" in name} == {
        "blocks.0.kernel": "float16",
        "blocks.1.kernel": "float32",
    }
    found = traced.used_operands(program.gradients, program.abstract_state(), program.abstract_batch())
    kinds = [traced.dtypes(operands) for operands in found]
    assert sorted(map(sorted, kinds)) == [["float16"]] * 2 + [["float32"]] * 3  # the data needs no gradient
