"""A run of a user's own model has the whole trainer around it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxhp
from jaxhp.run.store.manifest import read_manifest
from tests import own, runs
from tests.own import as_users_have_it  # noqa: F401


def with_metric(model, example):
    return own.squared_error(model, example), {"positive": example["y"] > 0}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out, seen = tmp_path_factory.mktemp("own") / "run", []
    with own.default_promotion():
        result = own.train(out, "2x1x1", loss=with_metric, validation=own.regression(11, 1), callbacks=[seen.append])
    return result, seen


def test_callbacks_get_each_line_and_validation_counts_each_example_once(finished):
    result, seen = finished
    assert seen == runs.metrics(result.out) and runs.column(seen, "examples") == [8, 16, 24, 32]
    held_out = own.regression(11, 1)
    assert seen[-1]["val_positive"] == pytest.approx(np.mean([example["y"] > 0 for example in held_out]))
    assert type(result.model) is nnx.Linear
    assert result.val_loss == pytest.approx(np.mean([own.squared_error(result.model, e) for e in held_out]), rel=1e-5)


def test_the_same_call_returns_the_finished_model_and_a_fork_or_init_starts_from_it(finished, tmp_path):
    result, _ = finished
    again = own.train(result.out, "fsdp=2", loss=with_metric)
    jax.tree.map(np.testing.assert_array_equal, own.weights_of(again.model), own.weights_of(result.model))
    for start in ("fork", "init"):
        data = own.regression(8, 2)
        child = own.train(tmp_path / start, settings={start: str(result.out), "steps": 1}, data=data)
        assert child.loss == pytest.approx(np.mean([own.squared_error(result.model, e) for e in data]), rel=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": lambda rngs: nnx.Linear(6, 5, rngs=rngs)}, r"for bias it has float32\[5\], where .* float32\[4\]"),
        ({"model": lambda rngs: nnx.Linear(6, 4, use_bias=False, rngs=rngs)}, "for bias it has nothing"),
        ({"data": own.regression(20, seed=3)}, "data is not what the run in --out was trained on"),
        ({"optimizer": optax.sgd(0.1)}, "your own optimizer is given, but the run in --out has none"),
        ({"settings": {"model__layers": 2}}, "model.layers"),
    ],
    ids=["shape", "name", "data", "optimizer", "setting"],
)
def test_another_model_data_or_optimizer_is_refused_and_changes_nothing(finished, change, message):
    out = finished[0].out
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*") if path.is_file() and path.name != ".lock"}
    with pytest.raises(jaxhp.InputError, match=message):
        own.train(out, **change)
    assert {path: path.stat().st_mtime_ns for path in before} == before


class RandomFeatures(nnx.Module):
    def __init__(self, rngs, stretch=1.0):
        self.features = nnx.Variable(stretch * rngs.normal((6, 8)))
        self.dropout, self.out = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(jnp.sin(x @ self.features[...])))


@pytest.fixture(scope="module")
def with_features(tmp_path_factory):
    with own.default_promotion():
        return own.train(tmp_path_factory.mktemp("features"), model=RandomFeatures)


def test_other_constants_are_refused_but_another_platforms_rounding_is_not(with_features, tmp_path):
    out = with_features.out
    for start in ("fork", "init"):
        with pytest.raises(jaxhp.InputError, match=r"constant features is not the one .*seed 0"):
            own.train(tmp_path / start, settings={start: str(out), "seed": 1}, model=RandomFeatures)
    with pytest.raises(jaxhp.InputError, match="constant features is not the one"):
        own.train(out, model=lambda rngs: RandomFeatures(rngs, 1.1))
    assert own.train(out, model=lambda rngs: RandomFeatures(rngs, 1.0001)).step == 4


def test_the_trained_model_drops_nothing_and_training_on_from_it_says_so(with_features, capsys):
    model, x = with_features.model, np.ones((3, 6))
    np.testing.assert_array_equal(model(x), model.out(jnp.sin(x @ model.features[...])))
    for build, warns in [(RandomFeatures, False), (lambda rngs: model, True)]:
        own.program({"model": build, "loss": own.squared_error, "data": own.regression()})
        assert ("eval mode" in capsys.readouterr().err) == warns


def test_commands_say_that_the_run_needs_its_code(finished, refusal):
    out = finished[0].out
    assert "In Python, call jaxhp.train as it was started" in refusal(["train", "--out", out])
    assert "whose code jaxhp does not store" in refusal(["sample", out])
    assert "whose code jaxhp does not store" in refusal(["train", "--fork", out])


def test_another_optimizers_state_is_refused_and_one_with_none_resumes(tmp_path):
    own.train(tmp_path, settings={"stop_after": 2}, optimizer=optax.sgd(0.1))
    with pytest.raises(jaxhp.InputError, match="optimizer's state is not the one that was saved"):
        own.train(tmp_path, optimizer=optax.sgd(0.1, momentum=0.9))
    assert own.train(tmp_path, optimizer=optax.sgd(0.1)).step == 4
    assert runs.column(runs.metrics(tmp_path), "lr") == [None] * 4


def test_a_failing_callback_saves_the_run_and_loses_no_line(tmp_path):
    def callback(line):
        line.clear()
        raise ConnectionError("the tracker is down")

    seen = []
    with pytest.raises(ConnectionError):
        own.train(tmp_path, settings={"steps": 50}, callbacks=[callback, seen.append])
    [saved] = (int(path.name) for path in (tmp_path / "checkpoints").iterdir())
    assert runs.column(runs.metrics(tmp_path), "step") == runs.column(seen, "step") == list(range(1, saved + 1))


@pytest.mark.every_jax
def test_an_overflow_in_one_example_skips_that_step_and_halves_the_loss_scale(tmp_path):
    data = own.regression(16)
    data[5]["y"] = 1e6
    settings = {"precision__compute": "float16", "steps": 2}
    result = own.train(tmp_path / "run", "data=2,fsdp=2", settings, data=data, optimizer=optax.adam(0.1))
    [skipped] = [line for line in runs.metrics(result.out) if line["skipped"]]
    assert skipped["overflow"] == ["bias", "kernel"]
    assert runs.saved_arrays(result.out / "checkpoints/2", "optimizer")["0.count"] == 1
    assert read_manifest(result.out / "checkpoints/2").loss_scale["scale"] == 2**14


def test_verify_catches_a_model_that_looks_at_the_mesh():
    def cheating(model, example):
        return own.squared_error(model, example) * jax.sharding.get_abstract_mesh().size

    config, data = own.config(None, "2x1x1"), own.regression()
    assert jaxhp.verify(config, model=own.linear, loss=own.squared_error, data=data)
    assert not jaxhp.verify(config, model=own.linear, loss=cheating, data=data)


def test_weights_that_the_user_holds_are_a_start_and_stay_as_they_were(tmp_path):
    module = own.linear(nnx.Rngs(5))
    module.kernel[...] = jnp.ones((6, 4))
    data = own.regression()
    result = own.train(
        tmp_path, settings={"steps": 1, "precision__compute": "bfloat16"}, model=lambda _: module, data=data
    )
    assert result.loss == pytest.approx(np.mean([own.squared_error(module, example) for example in data]), rel=2e-2)
    assert type(module) is nnx.Linear and module.kernel.dtype == jnp.float32 and (module.kernel[...] == 1).all()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"model": nnx.Dropout(0.1)}, "must be a function that builds one"),
        ({"loss": None}, "loss must be too"),
        ({"loss": None, "data": None}, "Only a jaxhp.Model needs none"),
        ({"data": (np.ones((8, 6)), np.ones((8, 6)))}, "may hold columns"),
        ({"model": None}, "CustomGPT"),
        ({"callbacks": print}, "list of functions"),
        ({"validation": own.regression(width=5)}, r"validation\[0\] is"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_arguments_are_refused_before_anything_is_written(parts, message, tmp_path):
    with pytest.raises(jaxhp.InputError, match=message):
        own.train(tmp_path / "run", **parts)
    assert not (tmp_path / "run").exists()
