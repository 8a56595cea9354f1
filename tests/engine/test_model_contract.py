"""A `jaxhp.Model` of one's own gets all that the GPT gets. The model is that of examples/hybrid_lm.py."""

import json
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxhp
from examples.hybrid_lm import AttentionBlock, Hybrid
from jaxhp.cli import main
from jaxhp.layers import MLP, Attention, Embed, Experts, Linear, Logits, PerExample, TokenEmbedding
from tests import own, tiny
from tests.own import as_users_have_it  # noqa: F401

TEXT = {"model__context": 16, "model__vocab": 65, "data__separate_documents": True}


def hybrid(pattern="CA", dropout=0.1):
    return {"model": partial(Hybrid, width=16, pattern=pattern, dropout=dropout)}


def step(parts, mesh="1x1x1", **settings):
    """What the first step measures, and its gradients by name."""
    program = own.program(parts, mesh, **TEXT | settings)
    found, measured = program.gradients(tiny.state_with(program), tiny.batch(program))
    return jax.device_get(measured), tiny.logical(program, found)


@cache
def on_one_device(pattern):
    return step(hybrid(pattern))


def assert_same_step(found, expected):
    own.assert_same_step(found, expected)
    for name, by_layer in expected[0].statistics.sums.items():
        np.testing.assert_allclose(found[0].statistics.sums[name].value, by_layer.value, rtol=1e-5, err_msg=name)


class Small(jaxhp.Model):
    """Around the blocks that `make(rngs)` gives."""

    splits_positions = True

    def __init__(self, make, vocab, rngs):
        self.tokens, self.output = TokenEmbedding(vocab, 16, rngs=rngs), Logits()
        self.blocks = nnx.List(make(rngs))

    def embed(self, tokens, call):
        return self.tokens(tokens, call)

    def read_out(self, x, call):
        return self.output(x, self.tokens, call)


class Around(nnx.Module):
    """A block that adds `use(layer, x, call)` to the stream."""

    def __init__(self, layer, use=lambda layer, x, call: layer(x, call), splits_positions=True):
        self.layer, self.use, self.splits_positions = layer, use, splits_positions

    def __call__(self, x, call):
        return x + self.use(self.layer, x, call)


def small(make):
    return {"model": partial(Small, make)}


def test_an_activations_own_parameter_has_its_gradient_from_every_round_of_the_experts():
    parts = small(lambda r: [Around(Experts(16, 8, experts=8, per_token=1, activation=nnx.PReLU(), rngs=r))])
    expected = step(parts)
    assert expected[1]["blocks.0.layer.activation.negative_slope"] != 0
    assert_same_step(step(parts, "fsdp=2,expert=2,tensor=2"), expected)


def test_one_device_has_the_gradient_of_the_plain_loss_and_the_balancing_loss():
    parts = hybrid(dropout=0.0)
    program = own.program(parts, **TEXT)
    ids, weights, positions = tiny.batch(program)

    def loss(params):
        model = program.model.with_weights(params)
        real = np.arange(16) <= np.where(weights != 0, np.arange(1, 17), -1).max(1, keepdims=True)
        call = jaxhp.Call(16, documents=jnp.asarray(positions), real=real, reports={})
        x = model.embed(ids[:, :-1], call)
        for block in model.blocks:
            x = block(x, call)
        losses = optax.softmax_cross_entropy_with_integer_labels(model.read_out(x, call).whole(), ids[:, 1:])
        [(balance, _)] = call.reports["balance_loss"]
        return ((losses + 0.01 * balance[:, None]) * weights).sum() / weights.sum()

    tiny.assert_same_gradients(step(parts)[1], jax.device_get(jax.jit(jax.grad(loss))(tiny.random_weights(program))))


@pytest.mark.every_jax
def test_the_hybrid_trains_as_on_one_device_with_its_two_kinds_on_different_stages():
    found, expected = step(hybrid(), "expert=2,pipe=2,context=2,tensor=2"), on_one_device("CA")
    assert_same_step(found, expected)
    assert {name: (by_layer.count != 0).tolist() for name, by_layer in found[0].statistics.sums.items()} == {
        "open_gates": [True, False],
        "balance_loss": [False, True],
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "mesh", "settings"),
    [
        ("CACA", "data=2,fsdp=2", {"parallel__unroll": 1, "parallel__recompute": "selective", "batch__micro": 1}),
        ("AAC", "fsdp=2,pipe=2,tensor=2", {"parallel__zero": 2}),
        ("CACA", "pipe=2,expert=2", {"parallel__interleave": 2, "parallel__recompute": "full"}),
        ("AA", "tensor=2,context=2", {"parallel__sequence": True}),
    ],
    ids=str,
)
def test_other_patterns_and_layouts_train_as_on_one_device(pattern, mesh, settings):
    assert_same_step(step(hybrid(pattern), mesh, **settings), on_one_device(pattern))


def reporting(layer, x, call):
    y = layer(x)  # a stock layer
    call.report("size", jnp.square(y).mean((1, 2)), loss_weight=0.5 * call.step)
    call.report("lowest", jaxhp.Max(-1 - jnp.abs(y).min((1, 2))))
    call.report("positive", jaxhp.Mean((y > 0).sum((1, 2)), jnp.full(len(y), y[0].size)))
    return y


class Stock(Small):
    """Its ends are stock layers too."""

    def __init__(self, vocab, rngs):
        self.tokens, self.head = Embed(vocab, 16, rngs=rngs), nnx.Linear(16, vocab, rngs=rngs)
        self.blocks = nnx.List([Around(nnx.Linear(16, 16, rngs=rngs), reporting), Around(MLP(16, 8, rngs=rngs))])

    def embed(self, tokens, call):
        return self.tokens(tokens)

    def read_out(self, x, call):
        return self.head(x)


@pytest.mark.every_jax
def test_stock_layers_and_reports_are_the_same_on_a_mesh_and_the_reports_are_what_they_say():
    expected = measured, gradients = step({"model": Stock})
    assert_same_step(step({"model": Stock}, "fsdp=2,pipe=2,tensor=2", parallel__sequence=True), expected)

    program = own.program({"model": Stock}, **TEXT)
    ids, weights, _ = tiny.batch(program)

    def plain(params):
        y = (x := params["tokens.embedding"][ids[:, :-1]]) @ params["blocks.0.layer.kernel"]
        y += params["blocks.0.layer.bias"]
        x += y
        x += program.model.with_weights(params).blocks[1].layer(x)
        losses = optax.softmax_cross_entropy_with_integer_labels(
            x @ params["head.kernel"] + params["head.bias"], ids[:, 1:]
        )
        size = (jnp.square(y).mean((1, 2))[:, None] * weights).sum() / weights.sum()
        y = y[weights.any(1)]
        found = {"size": size, "lowest": -1 - jnp.abs(y).min(), "positive": (y > 0).mean()}
        return (losses * weights).sum() / weights.sum() + 0.5 * size, found

    plain_gradients, reports = jax.jit(jax.grad(plain, has_aux=True))(tiny.random_weights(program))
    tiny.assert_same_gradients(gradients, jax.device_get(plain_gradients))
    for name, value in reports.items():
        np.testing.assert_allclose(measured.statistics.sums[name].value[0], value, rtol=1e-5, err_msg=name)


def running_sum(_, x, call):
    start = jnp.zeros((len(x), x.shape[-1]))
    return jax.lax.scan(lambda total, row: (total + row,) * 2, start, x.swapaxes(0, 1))[1].swapaxes(0, 1)


def twice(block):
    return [block, block]


@pytest.mark.parametrize(
    ("make", "mesh", "message"),
    [
        (lambda r: [Around(MLP(16, 8, rngs=r), lambda layer, x, _: layer(x))], "1x1x1", "must be passed the call"),
        (lambda r: [Around(Attention(16, 2, rngs=r))], "1x1x1", "Give it causal=True"),
        (lambda r: [Around(Attention(16, 3, head_width=4, causal=True, rngs=r))], "context=2", "context axis"),
        (lambda r: [Around(MLP(16, 8, rngs=r), splits_positions=False)], "context=2", "splits_positions = True"),
        (lambda r: [Around(MLP(16, 8, rngs=r))], "expert=2", "no jaxhp.layers.Experts"),
        (lambda r: [AttentionBlock(16, 0.0, r)], "expert=8", "number of experts is 4"),
        (lambda r: [Around(MLP(16, 8, rngs=r))], "pipe=2", "the model has 1 blocks"),
        (lambda r: twice(Around(MLP(16, 8, rngs=r))), "1x1x1", "shares a parameter"),
        (lambda r: [Around(nnx.Dropout(0.1, rngs=r))], "1x1x1", "Use call.dropout"),
        (
            lambda r: [Around(nnx.BatchNorm(16, rngs=r), lambda layer, x, _: layer(x))],
            "1x1x1",
            "changes its layer.mean",
        ),
        (
            lambda r: [Around(MLP(16, 16, rngs=r), lambda m, x, call: m(x, call) + x @ m.up.kernel[...])],
            "1x1x1",
            "only a shard",
        ),
        (lambda r: [Around(None, lambda _, x, call: call.report("a", x.mean()) or x)], "1x1x1", "for each example"),
        (lambda r: [Around(None, running_sum)], "2x1x1", "inside jaxhp.layers.PerExample"),
        (lambda r: [Around(None, lambda _, x, call: x[None])], "1x1x1", "a block returns the shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_layout_could_change_is_refused(make, mesh, message):
    with pytest.raises(jaxhp.InputError, match=message):
        program = own.program(small(make), mesh, **TEXT)
        program.gradients.trace(program.abstract_state(), program.abstract_batch())


def test_a_model_with_too_few_logits_for_the_data_is_refused():
    with pytest.raises(jaxhp.InputError, match="logits for 64 tokens, but the data has 65"):
        own.program({"model": partial(Small, lambda _: [], 64)}, **TEXT)


class Unlisted(Small):
    def __init__(self, vocab, rngs):
        super().__init__(lambda _: [], vocab, rngs)
        self.layers = nnx.List([Around(MLP(16, 8, rngs=rngs))])


class WithIds(Small):
    def embed(self, tokens, call):
        return self.tokens(tokens, call), tokens

    def read_out(self, x, call):
        return self.output(x[0], self.tokens, call)


class TiedEmbed(Stock):
    def read_out(self, x, call):
        return self.tokens.attend(x) + self.head(x)


@pytest.mark.parametrize(
    ("parts", "settings", "message"),
    [
        ({"model": lambda vocab_size, rngs: None}, {}, "builder needs vocab_size"),
        ({"model": Unlisted}, {}, "nothing in the loss reads layers.0.layer"),
        ({"model": partial(WithIds, lambda _: [])}, {}, "only floating arrays"),
        ({"model": TiedEmbed}, {"parallel__sequence": True}, "an Embed needs the same on all"),
        (small(lambda r: [Around(TokenEmbedding(9, 16, rngs=r), lambda t, x, c: t(c.positions, c))]), {}, "in a block"),
        (hybrid() | {"loss": lambda model, window: model(window.ids[None]).sum()}, {}, "would have no dropout"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_would_silently_train_otherwise_is_refused(parts, settings, message):
    with pytest.raises(jaxhp.InputError, match=message):
        program = own.program(parts, "tensor=2", **TEXT, **settings)
        program.gradients.trace(program.abstract_state(), program.abstract_batch())


@pytest.mark.parametrize("dimension", [0, 1], ids=["examples", "positions"])
def test_verify_fails_a_block_that_mixes_examples_and_no_other(dimension):
    parts = small(lambda _: [Around(None, lambda _, x, call: x.mean(dimension, keepdims=True), False)])
    assert jaxhp.verify(own.config(None, "2x1x1", model__context=8), **parts).ok == (dimension == 1)


def test_verify_fails_a_report_that_depends_on_the_layout():
    parts = small(lambda _: [Around(None, lambda _, x, call: call.report("sum", jnp.abs(x).sum((1, 2))) or x)])
    assert jaxhp.verify(own.config(None, "context=2", model__context=8), **parts).worst.kind == "report"


def test_stock_layers_compute_in_float32_and_only_a_rule_widens_the_stream():
    def dtypes(**rules):
        seen = []

        def use(layer, x, call):
            seen.append(x.dtype.name)
            return layer[0](x) + layer[1](x, call)

        parts = small(lambda r: [Around(nnx.List([nnx.Linear(16, 16, rngs=r), Linear(16, 16, rngs=r)]), use)])
        program = own.program(parts, **TEXT, precision__compute="float16", **rules)
        program.gradients.trace(program.abstract_state(), program.abstract_batch())
        return seen[-1], *(program.task.policy[f"blocks.0.layer.{n}.kernel"].compute.name for n in (0, 1))

    assert dtypes() == ("float16", "float32", "float16")
    assert dtypes(precision__keep_fp32="blocks.0") == ("float32",) * 3


class Stepping(Small):
    loss_terms = {"term_at": lambda outputs: outputs.step}  # noqa: RUF012

    def __init__(self, vocab, rngs):
        def use(layer, x, call):
            call.report("block_at", call.step)
            return layer(x, call) * call.step[:, None, None]

        super().__init__(lambda r: [Around(MLP(16, 8), use)], vocab, rngs)


def test_a_run_with_lora_tells_the_step_and_a_trained_model_that_is_passed_on_keeps_its_weights(tmp_path, text):
    settings = {"data__train": text, "model__context": 16, "steps": 3, "lora__rank": 2, "optimizer__lr": 0.05}
    result = jaxhp.train(own.config(tmp_path, **settings), model=Stepping)
    lines = list(map(json.loads, (tmp_path / "metrics.jsonl").open()))
    assert [(line["block_at"], line["term_at"]) for line in lines] == [(1, 1), (2, 2), (3, 3)]
    merged, tokens = jaxhp.load(tmp_path, model=Stepping), np.arange(16)[None]
    np.testing.assert_allclose(merged(tokens), result.model(tokens), atol=1e-5)

    assert merged.trained_steps == result.model.trained_steps == 3

    trained = own.weights_of(result.model)  # its MLP has no rngs, so the first run drew that
    assert trained["blocks.0.layer.up.lora_b"].any()
    for more in {}, {"loss": lambda model, window: model(window.ids[None]).sum()}:
        program = own.program({"model": lambda rngs: result.model} | more, model__vocab=257)
        np.testing.assert_equal(tiny.logical(program, program.first_state().params), trained)


def test_an_outer_stream_and_two_inner_ones_never_share_their_masks():
    layer, x = PerExample(nnx.Dropout(0.5, rngs=nnx.Rngs(0))), jnp.ones((1, 8, 16))
    call = jaxhp.Call(8, training=True, seeds=jnp.zeros(1, jnp.uint32))
    masks = [layer(x, call), layer(x, call), call.dropout(x, 0.5), call.dropout(x, 0.5)]
    assert len({np.asarray(mask).tobytes() for mask in masks}) == 4


def test_plan_counts_the_padding_of_blocks_that_differ_and_fuses_the_attention(capsys):
    def planned(pattern):
        return jaxhp.plan(own.config(None, "pipe=2", model__context=16, batch__micro=1), **hybrid(pattern))

    even, padded = planned("CACA"), planned("CCAA")
    assert (even["padding_blocks"], padded["padding_blocks"], even["parameters"]) == (0, 4, padded["parameters"])
    assert padded["executed_flops"] > 1.5 * even["executed_flops"]
    assert padded["memory_bytes"]["masters"] > 1.5 * even["memory_bytes"]["masters"]
    config = own.config(None, model__context=128, precision__compute="bfloat16", batch__micro=1)
    assert jaxhp.plan(config, model=partial(Hybrid, pattern="A"))["attention"] == "cudnn"


@pytest.mark.slow
@pytest.mark.every_jax
def test_the_hybrid_trains_from_prepared_tokens_keeps_its_bits_and_loads_without_its_data(tmp_path, text, capsys):
    assert main(["prepare", str(text), "--out", str(tmp_path / "tokens")]) == 0
    settings = {"data__train": tmp_path / "tokens", "model__context": 16, "optimizer__kind": "muon", "steps": 4}
    settings |= {"exact": True, "batch__micro": 2, "precision__compute": "bfloat16", "checkpoint__every": 2}
    lines = {}
    for mesh in "1x1x1", "data=2,fsdp=2":
        result = jaxhp.train(own.config(tmp_path / mesh, mesh, **settings), **hybrid())
        lines[mesh] = [json.loads(line) | {"seconds": 0} for line in (result.out / "metrics.jsonl").open()]
    assert lines["1x1x1"] == lines["data=2,fsdp=2"] and {"checksum", "balance_loss"} <= lines["1x1x1"][0].keys()

    found = jaxhp.audit(jaxhp.Config(out=result.out), **hybrid())
    assert [set(peaks) for peaks in found["blocks"].values()] == [
        {"convolution", "mlp", "output"},
        {"attention", "experts", "output"},
    ]
    assert found["step"] == 4 and all(one["error"] < 0.2 for one in found["parameters"].values())

    (tmp_path / "tokens").rename(tmp_path / "gone")
    last, earlier = (jaxhp.load(path, **hybrid()) for path in (result.out, result.out / "checkpoints/2"))
    np.testing.assert_equal(own.weights_of(last), own.weights_of(result.model))
    tokens = np.arange(16)[None]
    assert last(tokens).shape == (1, 16, 257) and (last(tokens) != earlier(tokens)).any()
    with pytest.raises(jaxhp.InputError, match="not the one that was saved"):
        jaxhp.load(result.out, **hybrid("AC"))
    with pytest.raises(jaxhp.InputError, match=r"jaxhp.load\(run, model="):
        jaxhp.load(result.out)
