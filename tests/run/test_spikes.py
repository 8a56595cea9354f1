"""What counts as a spike, and what a run does about one."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxhp
from jaxhp.base.config.settings import SpikeSettings
from jaxhp.run.loop.saver import Saver
from jaxhp.run.loop.spikes import SpikeWatch
from tests import runs, spiking
from tests.base.test_processes import ends, running
from tests.own import as_users_have_it  # noqa: F401

CORRUPT = range(50, 54)
ROLLBACK = {"spikes__action": "rollback", "spikes__pass_over": 2, "checkpoint__every": 20}


def healthy(steps=600):
    rng = np.random.default_rng(0)
    return 2 + 3 * np.exp(-np.arange(steps) / 40) + 0.1 * rng.standard_normal(steps), rng.lognormal(0, 0.3, steps)


def leaps(losses, norms, watch=None):
    watch = watch or SpikeWatch(SpikeSettings(), None, 0)
    found = [watch.observe({"loss": loss, "grad_norm": norm}) for loss, norm in zip(losses, norms, strict=True)]
    return {step: leap.signal for step, leap in enumerate(found, 1) if leap}


def steps_with(lines, key):
    return [line["step"] for line in lines if line.get(key)]


def final_loss(lines):
    return np.mean(runs.column(lines[-20:], "loss"))


def test_only_the_steps_that_leap_are_spikes():
    losses, norms = healthy()
    assert leaps(losses, norms) == {}
    losses[299], norms[399], losses[499] = 3.5, 9, np.nan
    assert leaps(losses, norms) == {300: "loss", 400: "grad_norm", 500: "loss"}


def test_a_slow_rise_is_found_and_dated_to_before_it_reached_the_margin():
    losses, norms = healthy(2000)
    losses[500:] += np.linspace(0, 2, 1500)
    watch = SpikeWatch(SpikeSettings(), None, 0)
    assert min(leaps(losses, norms, watch)) > 500 and watch.record["began"]
    assert 500 < watch.keep_before < 950  # where it has risen by six deviations


def test_a_spike_ends_only_once_the_loss_is_back_down():
    losses, norms = healthy()
    losses[299:305] += 5
    losses[305:400] += 0.3  # too little to leap
    watch = SpikeWatch(SpikeSettings(), None, 0)
    leaps(losses[:400], norms[:400], watch)
    assert (watch.record["began"], watch.keep_before) == (300, 299)
    leaps(losses[400:], norms[400:], watch)
    assert (watch.record["began"], watch.keep_before) == (None, 601)


def test_a_watch_goes_on_from_its_saved_record():
    losses, norms = healthy(100)
    whole, before = SpikeWatch(SpikeSettings(), None, 0), SpikeWatch(SpikeSettings(), None, 0)
    leaps(losses, norms, whole), leaps(losses[:60], norms[:60], before)
    after = SpikeWatch(SpikeSettings(), json.loads(json.dumps(before.record)), 60)
    leaps(losses[60:], norms[60:], after)
    assert after.record == whole.record and after.ceilings(101) == whole.ceilings(101)


def test_a_divergence_is_warned_of_and_the_checkpoint_before_it_outlasts_a_resume(tmp_path, capsys):
    settings = {"checkpoint__every": 20, "checkpoint__keep": 1}
    spiking.train(tmp_path, range(50, 101), stop_after=70, **settings)
    assert "at step 50 the loss leaps" in capsys.readouterr().err
    lines = spiking.train(tmp_path, range(50, 101), **settings)
    assert "has yet to recover from the spike at step 50" in capsys.readouterr().err
    assert spiking.checkpoints(tmp_path) == {"40", "100"}
    assert steps_with(lines, "spike")[0] == 50 and not steps_with(lines, "skipped")


def test_a_checkpoint_with_no_record_is_watched_from_its_next_step_and_kept(tmp_path, monkeypatch):
    settings, facts = {"checkpoint__every": 20, "checkpoint__keep": 1}, Saver._facts
    with monkeypatch.context() as patch:  # as format 1 saved it
        patch.setattr(Saver, "_facts", lambda *args: facts(*args) | {"spikes": None})
        spiking.train(tmp_path, range(41, 101), stop_after=40, **settings)
    assert steps_with(spiking.train(tmp_path, range(41, 101), **settings), "spike")[0] == 41
    assert spiking.checkpoints(tmp_path) == {"40", "100"}


def test_skipped_steps_change_no_weight_and_a_resume_decides_alike(tmp_path):
    settings = {"spikes__action": "skip", "checkpoint__keep": 0}
    lines = spiking.train(tmp_path / "whole", CORRUPT, checkpoint__every=49, **settings)
    assert steps_with(lines, "skipped") == steps_with(lines, "spike") == list(CORRUPT)
    assert final_loss(lines) < 0.55  # the noise alone gives 0.5

    spiking.train(tmp_path / "broken", CORRUPT, stop_after=52, **settings)
    runs.assert_same_checkpoint(tmp_path / "broken/checkpoints/52", tmp_path / "whole/checkpoints/49")
    assert spiking.train(tmp_path / "broken", CORRUPT, **settings) == lines


def test_a_rollback_passes_over_the_batches_and_a_resume_decides_alike(tmp_path):
    lines = spiking.train(tmp_path / "whole", CORRUPT, **ROLLBACK)
    assert runs.column(lines, "step") == list(range(1, 101)) and not steps_with(lines, "spike")
    assert steps_with(lines, "first_sample") == [49] and final_loss(lines) < 0.55
    # Step 49 made the weights that leapt. So the first rollback leaves out batches 49 to 52, and meets batch 53.
    assert (lines[48]["rolled_back_from"], lines[48]["first_sample"]) == ([50, 49], 55 * spiking.BATCH)

    spiking.train(tmp_path / "broken", CORRUPT, stop_after=51, **ROLLBACK)
    assert spiking.train(tmp_path / "broken", CORRUPT, **ROLLBACK) == lines
    assert jaxhp.replay(tmp_path / "whole", 41, tolerance=1e-6, **spiking.parts(CORRUPT))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"spikes__action": "skip", "spikes__max_skips": 3}, "at step 52 the loss leaps.* 3 steps in a row"),
        (ROLLBACK | {"spikes__max_rollbacks": 1}, "at step 49 the loss leaps.* gone back 1 time"),
    ],
    ids=["skip", "rollback"],
)
def test_a_run_fails_at_its_limit_and_names_the_way_back(tmp_path, settings, message):
    with pytest.raises(jaxhp.RunError, match=f"{message}.*checkpoints/40"):
        spiking.train(tmp_path, range(50, 100), **settings | {"checkpoint__every": 20, "checkpoint__keep": 1})
    assert "40" in spiking.checkpoints(tmp_path)


@pytest.mark.slow
def test_two_processes_decide_as_one_does(tmp_path, monkeypatch):
    exact = {"exact": True, "batch__micro": 2}
    actions = {"skip": exact | {"spikes__action": "skip"}, "rollback": exact | ROLLBACK}

    def code_for(coordinator, number):
        joining = {"coordinator": coordinator, "processes": 2, "process_id": number}
        flags = {"mesh": "fsdp=2"} | {f"distributed.{key}": value for key, value in joining.items()}
        calls = [f"train({tmp_path / name!r}, {CORRUPT}, **{settings | flags})" for name, settings in actions.items()]
        return "\n".join(["from tests.spiking import *; from pathlib import *", *calls])

    monkeypatch.chdir(Path(__file__).parents[2])
    with running(code_for) as processes:
        ends(processes, 0)
    for name, settings in actions.items():
        alone = spiking.train(tmp_path / f"{name} alone", CORRUPT, **settings)
        assert runs.timeless(runs.metrics(tmp_path / name)) == alone, name
