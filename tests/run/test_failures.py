"""A run that failed says so, a healthy one never does, and what is asked of a finished one is done or refused."""

import re
import shlex
import shutil
import signal

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxhp
from jaxhp.base.config.flat import build
from jaxhp.cli import main
from jaxhp.core.spmd.fingerprint import fingerprint
from jaxhp.run.loop.rise import Rise
from jaxhp.run.loop.saver import Saver
from jaxhp.run.store.checkpoints import Checkpointer
from jaxhp.run.store.run_directory import RunDirectory
from tests import own, runs, spiking, stand_in, tiny
from tests.own import as_users_have_it  # noqa: F401


def regress(out, optimizer, parts=None, callbacks=(), **settings):
    flat = {key: value for key, value in spiking.SETTINGS.items() if not key.startswith("optimizer.")}
    flat |= {"optimizer.clip_norm": 0, "steps": 4, "out": out} | tiny.dotted(settings)
    return jaxhp.train(build(flat), optimizer=optimizer, callbacks=callbacks, **spiking.parts() | (parts or {}))


def sgd(*rates):
    """Each rate lasts for six steps, and the last for ever."""
    return optax.sgd(optax.join_schedules([*map(optax.constant_schedule, rates)], range(6, 6 * len(rates), 6)))


@pytest.fixture
def no_compiling(monkeypatch):
    stand_in.install(monkeypatch)


@pytest.mark.parametrize(
    ("rates", "cause"), [((0.1, 1e6), "the loss is not finite"), ((0.1, 100, 0), "far above where it began")]
)
def test_a_run_that_blows_up_fails_at_every_start_and_keeps_its_good_checkpoint(tmp_path, capsys, rates, cause):
    settings = {"checkpoint__every": 5, "checkpoint__keep": 1}
    for steps in 30, 30, 32:
        with pytest.raises(jaxhp.RunError, match=f"{cause}.*last good checkpoint is {tmp_path}/checkpoints/5$"):
            regress(tmp_path, sgd(*rates), steps=steps, **settings)
        assert "5" in spiking.checkpoints(tmp_path)
    assert capsys.readouterr().err.count("since step 8 the loss has been far above the first") == 1
    for start in "init", "fork":
        with pytest.raises(jaxhp.RunError, match=r"has failed.*checkpoints/5$"):
            regress(tmp_path / start, sgd(0.1), **{start: str(tmp_path)})
    assert regress(tmp_path / "again", sgd(0.1), fork=str(tmp_path / "checkpoints/5")).loss < 3


def test_no_command_takes_a_failed_runs_weights_unasked(tmp_path, text, refusal, monkeypatch, capsys):
    out, facts = tmp_path / "run", Saver._facts
    runs.train(out, text, "--stop-after 4")
    older = shutil.copytree(out, tmp_path / "older")
    assert "checkpoints/4" in refusal(["train", "--out", out, "--optimizer.lr", 1000], status=1)
    with monkeypatch.context() as patch:  # as format 2 saved it
        patch.setattr(Saver, "_facts", lambda *args: facts(*args) | {"failure": None})
        refusal(["train", "--out", older, "--optimizer.lr", 1000], status=1)
    for run in out, older:
        for words in ["train", "--out", run], ["sample", run], ["export", run, "--out", tmp_path / "model"]:
            assert re.search(f"has failed.* {run}/checkpoints/4$", refusal(words, status=1))
    jaxhp.load(out / "checkpoints/12")
    assert "after its run had failed" in capsys.readouterr().err


def test_retries_do_not_skip_their_way_to_a_success(tmp_path):
    parts = {"loss": lambda model, example: jnp.sqrt(0 * model(example["x"]).sum())}  # finite, unlike its gradient
    for _ in range(3):
        with pytest.raises(jaxhp.RunError, match="skipped"):
            regress(tmp_path, sgd(0.1), parts, steps=7, precision__loss_scale__max_skips=5)


def test_a_run_that_failed_on_bad_batches_is_sound_again_once_its_steps_work(tmp_path):
    settings = {"spikes__action": "skip", "spikes__max_skips": 3}
    with pytest.raises(jaxhp.RunError, match="3 steps in a row"):
        spiking.train(tmp_path, range(50, 53), **settings)
    spiking.train(tmp_path, range(50, 53), **settings)
    assert RunDirectory(tmp_path).newest_manifest().failure is None


def test_a_last_update_that_ruins_the_weights_shows_in_validation(tmp_path):
    with pytest.raises(jaxhp.RunError, match="far above"):
        regress(tmp_path, sgd(0.1, 1e4), {"validation": spiking.examples()[:12]}, steps=7)


def test_hard_batches_at_the_end_do_not_fail_sound_weights(tmp_path):
    result = regress(tmp_path, sgd(0.1, 0), spiking.parts(range(8, 21)), steps=20)
    assert result.loss > 1000 and RunDirectory(tmp_path).newest_manifest().failure is None


def is_far(losses):
    rise = Rise(None)
    for step, loss in enumerate(losses, 1):
        rise.observe(step, 0, loss)
    return rise.is_far(len(losses))


def test_drawn_healthy_losses_raise_no_doubt_and_a_blow_up_of_them_does():
    rng = np.random.default_rng(0)
    for _ in range(500):
        steps, size = rng.choice([1, 2, 3, 8, 40, 300]), 10 ** rng.uniform(-3, 3)
        level, fall = rng.choice([-1, 1]), rng.choice([0, 0.9]) * np.linspace(0, 1, steps)
        level, noise = (0, 1) if steps > 8 and rng.random() < 0.3 else (level, 0.2)
        losses = size * (level - fall + noise * rng.standard_normal(steps))
        assert not is_far(losses), losses
        assert is_far([*losses, 1000 * max(size, 1)]) and is_far([*losses, np.nan])


def test_a_dip_of_a_ruined_loss_neither_ends_its_rise_nor_counts_as_noise():
    rise = Rise(None)
    for step, loss in enumerate([6.7, 6.5, 36, 91, 128, 52, 167, 12, 56, 15, 25, 13, 11, 14, 9, 8, 17, 25, 36, 18], 1):
        rise.observe(step, 0, loss)
    assert rise.keep_before == 2 and rise.is_far(20)


@pytest.mark.parametrize("fails", [False, True])
def test_a_signal_in_the_last_steps_reaches_the_program(tmp_path, fails):
    def send(line):
        if line["step"] == 4:
            signal.raise_signal(signal.SIGTERM)
            assert not fails

    seen = []
    before = signal.signal(signal.SIGTERM, lambda number, _: seen.append(number))
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            regress(tmp_path, sgd(0.1), callbacks=[send])
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [signal.SIGTERM] and isinstance(caught.value.__cause__, AssertionError) == fails
    assert spiking.checkpoints(tmp_path) == {"4"}


def test_a_finished_run_refuses_what_would_have_changed_it(tmp_path, text, refusal, no_compiling):
    stand_in.train(tmp_path, text)
    asks = ["optimizer.lr 0.1", "optimizer.no-decay *", "precision.compute bfloat16", "spikes.action skip", "steps 5"]
    for ask in [*asks, "init elsewhere", "optimizer.clip-norm 0"]:
        assert ask.split()[0].replace("-", "_") in refusal(["train", "--out", tmp_path, *f"--{ask}".split()])
    assert stand_in.resume(tmp_path, "--mesh 2x1x1 --checkpoint.every 3 --spikes.window 64") == 0


def test_a_finished_second_stage_is_refused_once_its_first_has_gone_on(tmp_path, text, refusal, no_compiling, capsys):
    stand_in.train(tmp_path / "first", text, "--stop-after 5")
    second = stand_in.arguments(tmp_path / "second", text, f"--init {tmp_path / 'first'}")
    assert main(second) == main(second) == 0 and "only at step 5 of 12" in capsys.readouterr().err
    assert stand_in.resume(tmp_path / "first") == 0
    assert "began from its step 5" in refusal(second)


@pytest.mark.every_jax
def test_a_finished_run_refuses_other_code_and_takes_the_same_written_otherwise(tmp_path):
    def scaled(factor):
        return lambda model, example: factor * spiking.loss(model, example)

    parts = {"loss": scaled(2), "validation": spiking.examples()[:12]}
    first = regress(tmp_path, optax.adam(0.1), parts)
    ones = nnx.initializers.ones
    for optimizer, other, named in [
        (optax.adam(0.2), {}, "another optimizer"),
        (optax.adam(optax.linear_schedule(0.1, 0, 4)), {}, "another optimizer"),
        (optax.adam(0.1), {"loss": scaled(3)}, "another model or loss"),
        (optax.adam(0.1), {"model": lambda rngs: nnx.Linear(4, 16, bias_init=ones, rngs=rngs)}, "another model"),
        (optax.adam(0.1), {"validation": spiking.examples()[12:24]}, "other validation data"),
    ]:
        with pytest.raises(jaxhp.InputError, match=named):
            regress(tmp_path, optimizer, parts | other)
    with_metric = {"loss": lambda net, one: (scaled(2)(net, one), {"size": one["x"].sum()})}
    assert regress(tmp_path, optax.adam(0.1), with_metric, mesh="2x1x1") == first


@pytest.mark.every_jax
def test_a_fingerprint_tells_operands_and_the_order_of_weights_apart():
    losses = [
        lambda one: (one["a"] * np.float32([1, 5]) - one["b"]).sum(),
        lambda one: (one["b"] * np.float32([1, 5]) - one["a"]).sum(),
        lambda one: (one["a"] * np.float32([5, 1]) - one["b"]).sum(),
        lambda one: (one["a"] * np.float32([1, -5]) - one["b"]).sum(),
        lambda one: jnp.sum(jnp.asarray(one["a"])[:1]),
        lambda one: jnp.sum(jnp.asarray(one["a"])[1:]),
    ]
    assert len({fingerprint(loss, dict.fromkeys("ab", np.ones(2, "f4"))) for loss in losses}) == len(losses)


FALLING = optax.linear_schedule(0.02, 0, 4)
HOLDERS = {  # each has the rate 0.02 at its first step
    "constant": optax.adam(0.02),
    "schedule": optax.adam(FALLING),
    "injected": optax.inject_hyperparams(optax.adam)(0.02),
    "injected schedule": optax.inject_hyperparams(optax.adam)(FALLING),
    "chained": optax.chain(optax.adam(1.0), optax.scale_by_schedule(FALLING)),
}


def test_a_fork_takes_the_new_rate_however_it_is_held_and_keeps_the_moments(tmp_path):
    parents = [
        optax.adam(0.1),
        optax.inject_hyperparams(optax.adam)(0.1),
        optax.adam(optax.linear_schedule(0.1, 0.1, 2)),
    ]
    folders = [str(regress(tmp_path / f"parent{n}", parent).out) for n, parent in enumerate(parents)]
    unbroken = regress(tmp_path / "unbroken", optax.adam(optax.piecewise_constant_schedule(0.1, {4: 0.2})), steps=5)
    for n, name in [(0, "schedule"), (0, "injected schedule"), (1, "injected"), (1, "chained"), (2, "constant")]:
        fork = regress(tmp_path / name, HOLDERS[name], fork=folders[n], steps=1)
        np.testing.assert_allclose(fork.model.kernel[...], unbroken.model.kernel[...], atol=1e-5, err_msg=name)
    resumed = regress(folders[1], HOLDERS["injected"], steps=5)
    np.testing.assert_allclose(resumed.model.kernel[...], unbroken.model.kernel[...], atol=1e-5)
    resumed = regress(folders[0], optax.adam(optax.linear_schedule(0.04, 0, 8)), steps=5)
    np.testing.assert_allclose(resumed.model.kernel[...], unbroken.model.kernel[...], atol=1e-5)


@pytest.mark.parametrize("settings", ["", "--optimizer.decay-steps 8"])
def test_the_advice_to_go_on_stretches_the_schedule(tmp_path, text, capsys, no_compiling, settings):
    stand_in.train(tmp_path, text, settings)
    assert main(shlex.split(capsys.readouterr().out.partition("To go on: jaxhp ")[2])) == 0
    stored = RunDirectory(tmp_path).stored_settings()
    assert stored["steps"] == stored["optimizer.decay_steps"] == 24 and "flat" not in capsys.readouterr().err


def test_the_advice_on_a_flat_rate_stretches_the_schedule(tmp_path, text, capsys, no_compiling):
    stand_in.train(tmp_path, text, "--optimizer.decay-steps 8 --stop-after 2")
    assert stand_in.resume(tmp_path, capsys.readouterr().err.partition("resume it with ")[2]) == 0
    assert RunDirectory(tmp_path).stored_settings()["optimizer.decay_steps"] == 12


def test_a_kill_before_the_first_checkpoint_leaves_no_second_copy_of_the_frozen_weights(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Checkpointer, "start_saving", lambda *args, **facts: 1 / 0)
        own.train(tmp_path, settings={"freeze": ["bias"]})
    assert (tmp_path / "frozen").is_dir()
    own.train(tmp_path, settings={"freeze": ["bias"]})
    assert [path.name for path in tmp_path.glob("frozen*")] == ["frozen"]
    assert own.train(tmp_path, settings={"freeze": ["bias"], "steps": 5}).step == 5


def test_the_pooled_validation_loss_weighs_its_parts_by_their_sizes(tmp_path, text, no_compiling):
    (tmp_path / "a.txt").write_text("a" * 16 * 100)
    (tmp_path / "z.txt").write_text("z" * 16 * 300)
    more = f"--data.validation {tmp_path / 'a.txt'} {tmp_path / 'z.txt'} --eval.batches 1"
    last = stand_in.train(tmp_path / "run", text, more)[-1]
    assert last["val_loss"] == pytest.approx(0.25 * last["val_loss/a.txt"] + 0.75 * last["val_loss/z.txt"], rel=1e-3)
