"""What settings and arguments offer to any model. The models here are of stock layers, with `loss(model, example)`."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxhp
from tests import own, tiny
from tests.own import as_users_have_it  # noqa: F401


def lines(result):
    return [json.loads(line) for line in (result.out / "metrics.jsonl").open()]


class Chain(nnx.Module):
    """Its blocks differ."""

    def __init__(self, rngs):
        self.first = nnx.Linear(6, 8, rngs=rngs)
        attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.blocks = nnx.List([attention, nnx.Conv(8, 8, 2, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)])

    def __call__(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return x


CHAIN = {"model": Chain, "loss": own.squared_error, "data": own.regression()}


@pytest.mark.every_jax
def test_blocks_that_differ_train_on_a_pipeline_as_plain_jax_does():
    measured, found = own.gradients(CHAIN, "fsdp=2,pipe=2")
    loss, expected = own.plain_gradients(CHAIN)
    assert measured.loss == pytest.approx(loss, rel=1e-5)
    tiny.assert_same_gradients(found, expected)


@pytest.mark.every_jax
def test_muon_takes_each_kernel_of_the_blocks_as_the_matrix_that_it_is():
    settings = {"optimizer__kind": "muon", "optimizer__weight_decay": 0.0, "optimizer__clip_norm": 0.0}
    program = own.program(CHAIN, "fsdp=2", optimizer__warmup_steps=0, **settings)
    weights, rng = tiny.random_weights(program), np.random.default_rng(2)
    gradients = {name: rng.standard_normal(array.shape, np.float32) for name, array in weights.items()}
    after, _ = program.update(tiny.state_with(program), program.partition.stack(gradients), tiny.MEASURED)

    rows = {f"blocks.0.{name}.kernel": 8 for name in ("query", "key", "value", "out")}
    rows |= {"blocks.1.kernel": 16, "blocks.2.kernel": 8}
    assert {name for name, one in program.partition.declared.items() if one.matrix} == rows.keys()
    matrices = {name: gradients[name].reshape(count, -1) for name, count in rows.items()}
    muon = optax.contrib.muon(1e-3, consistent_rms=0.2)
    expected, _ = muon.update(matrices, muon.init(matrices), matrices)
    moved = tiny.logical(program, after.params)
    moved = {name: (moved[name] - weights[name]).reshape(count, -1) for name, count in rows.items()}
    tiny.assert_same_gradients(moved, jax.device_get(expected), 1e-3, 0)


class Bare(nnx.Module):
    def __init__(self, rngs, **metadata):
        self.dense, self.mix = nnx.Linear(6, 4, rngs=rngs), nnx.Param(rngs.normal((2, 4, 4)), **metadata)

    def __call__(self, x):
        return self.dense(x) @ self.mix[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"optimizer__kind": "muon"}, "mix is no kernel"), ({"lora__rank": 2}, "cannot adapt mix")],
)
def test_a_parameter_that_cannot_be_placed_is_named_until_it_says_what_it_is(settings, message):
    with pytest.raises(jaxhp.InputError, match=message):
        own.program(CHAIN | {"model": Bare}, **settings)
    declared = own.program(CHAIN | {"model": lambda rngs: Bare(rngs, matrix=False)}, **settings).partition.declared
    assert not ("mix" in declared and declared["mix"].matrix)


@pytest.mark.parametrize("compute", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_lora_adapts_stock_layers_and_a_loaded_run_has_the_adapters_merged(tmp_path, compute):
    base = own.train(tmp_path / "base", settings={"steps": 1}, **CHAIN)
    settings = {"init": base.out, "lora__rank": 2, "lora__targets": ["query", "out", "Linear"], "optimizer__lr": 0.05}
    tuned = own.train(tmp_path / "tuned", "fsdp=2", settings | {"precision__compute": compute}, **CHAIN)
    assert lines(tuned)[-1]["loss"] < lines(tuned)[0]["loss"]
    before, merged = own.weights_of(base.model), own.weights_of(loaded := jaxhp.load(tuned.out, model=Chain))
    changed = {name: merged[name] - before[name] for name in before if (merged[name] != before[name]).any()}
    assert changed.keys() == {"first.kernel", "blocks.0.query.kernel", "blocks.0.out.kernel", "blocks.2.kernel"}
    assert np.linalg.matrix_rank(changed["blocks.0.out.kernel"].reshape(8, 8), 1e-5) == 2
    x = CHAIN["data"][0]["x"]
    np.testing.assert_allclose(loaded(x), tuned.model(x), atol=1e-5)


class Squashed(nnx.Linear):
    def __call__(self, x):
        return jnp.tanh(super().__call__(x))


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = nnx.Linear(6, 4, rngs=rngs), Squashed(4, 4, rngs=rngs)

    def __call__(self, x):
        return self.second(self.first(x)) @ self.first.kernel[...].T


def test_an_adapter_counts_wherever_its_kernel_is_read(tmp_path):
    result = own.train(tmp_path, settings={"lora__rank": 2, "optimizer__lr": 0.1}, model=Tied)
    x = CHAIN["data"][0]["x"]
    np.testing.assert_allclose(jaxhp.load(tmp_path, model=Tied)(x), result.model(x), atol=1e-5)
    assert np.abs(result.model(x) - Tied(nnx.Rngs(0))(x)).max() > 0.05


def test_an_average_may_begin_at_a_resume_and_a_hook_that_raises_stops_the_run_saved(tmp_path):
    def fail(step, model):
        raise ZeroDivisionError(step)

    with pytest.raises(ZeroDivisionError, match="3"):
        own.train(tmp_path, "fsdp=2", callbacks=[jaxhp.Hook(fail, every=3)])
    with pytest.raises(jaxhp.InputError, match="no average"):
        jaxhp.load(tmp_path, model=own.linear, averaged=True)
    third = jaxhp.load(tmp_path, model=own.linear).kernel[...]
    fourth = own.train(tmp_path, "fsdp=2", {"eval__average": 0.5}).model.kernel[...]
    expected = np.average(jax.device_get([third, fourth]), 0, [1 + 2 + 4, 8])
    np.testing.assert_allclose(jaxhp.load(tmp_path, model=own.linear, averaged=True).kernel[...], expected, atol=1e-7)


def researchers_loss(model, example, step):
    y = example["y"]
    metrics = {"at": step, "highest": jaxhp.Max(y - 10), "positive": (jnp.maximum(y, 0), y > 0), "none": (y, 0)}
    return own.squared_error(model, example), metrics


def test_the_step_metrics_hooks_the_average_and_the_result_across_a_stop_and_a_fork(tmp_path):
    data, held_out, seen = own.regression(8), own.regression(11, seed=1), {}
    hook = jaxhp.Hook(seen.__setitem__, every=1)
    parts = {"loss": researchers_loss, "data": data, "validation": held_out, "callbacks": [hook]}
    settings = {"eval__average": 0.5, "optimizer__lr": 0.1, "batch__micro": 2}
    stopped = own.train(tmp_path / "run", "2x1x1", settings | {"stop_after": 2}, **parts)
    result = own.train(tmp_path / "run", "2x1x1", settings, **parts)
    assert (stopped.finished, result.finished) == (False, True)

    last = lines(result)[-1]
    assert last["none"] is last["val_none"] is None
    assert [line["at"] for line in lines(result)] == list(seen) == [1, 2, 3, 4] and last["val_at"] == 4
    for prefix, examples in {"": data, "val_": held_out}.items():
        y = np.array([example["y"] for example in examples])
        assert last[f"{prefix}highest"] == pytest.approx(y.max() - 10)
        assert last[f"{prefix}positive"] == pytest.approx(y[y > 0].mean())

    np.testing.assert_equal(own.weights_of(seen[4]), own.weights_of(result.model))
    averaged = jaxhp.load(result.out, model=own.linear, averaged=True)
    kernels = [model.kernel[...] for model in seen.values()]
    np.testing.assert_allclose(averaged.kernel[...], np.average(kernels, 0, [1, 2, 4, 8]), atol=1e-6)
    loss = np.mean([own.squared_error(averaged, example) for example in held_out])
    assert last["val_averaged_loss"] == pytest.approx(loss, rel=1e-5) and last["val_loss"] != pytest.approx(loss)

    fork = own.train(tmp_path / "fork", "2x1x1", settings | {"fork": result.out, "steps": 2}, **parts)
    assert [line["at"] for line in lines(fork)] == [1, 2]


def test_a_schedule_free_optimizers_own_average_is_validated(tmp_path):
    held_out = own.regression(8, seed=1)
    result = own.train(tmp_path, optimizer=optax.contrib.schedule_free_sgd(0.1), validation=held_out)
    params = optax.contrib.schedule_free_eval_params(result.optimizer_state, own.weights_of(result.model))
    errors = [((example["x"] @ params["kernel"] + params["bias"]).mean() - example["y"]) ** 2 for example in held_out]
    assert lines(result)[-1]["val_averaged_loss"] == pytest.approx(np.mean(errors), rel=1e-5)


def test_the_data_settings_give_a_loss_its_windows_of_tokens(tmp_path, text):
    def bigrams(vocab, rngs):
        return nnx.Embed(vocab, vocab, rngs=rngs)

    def loss(model, window):
        losses = optax.softmax_cross_entropy_with_integer_labels(model(window.ids[:-1]), window.ids[1:])
        return (losses * window.loss_weights).sum(), window.loss_weights.sum()

    config = own.config(tmp_path, data__train=text, model__context=16, steps=5, optimizer__lr=0.3)
    found = lines(jaxhp.train(config, model=bigrams, loss=loss))
    assert found[0]["loss"] == pytest.approx(np.log(257), abs=0.05) and found[-1]["val_loss"] < 5
    assert found[-1]["tokens"] == 5 * 8 * 16
    with pytest.raises(jaxhp.InputError, match=r"model\.layers is 2, but can have no effect"):
        jaxhp.train(own.config(tmp_path / "other", model__layers=2), model=bigrams, loss=loss)
