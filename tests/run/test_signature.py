"""An exact run checks its own bits before it goes on with other replicas."""

import shutil

import jax
import pytest

import jaxhp
from jaxhp.run.store.run_directory import RunDirectory
from tests import runs, spiking
from tests.own import as_users_have_it  # noqa: F401

EXACT = {"exact": True, "steps": 6, "batch__micro": 2}


def planted(model, example):
    """Off in its last bits on three replicas, as if the compiler had fused it otherwise there."""
    return spiking.loss(model, example) * (1 + 2**-22 * (jax.sharding.get_abstract_mesh().shape.get("data") == 3))


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    out = tmp_path_factory.mktemp("signature")
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        spiking.train(out, **EXACT, mesh="2x1x1", stop_after=3)
    return out


@pytest.fixture
def run(begun, tmp_path):
    return shutil.copytree(begun, tmp_path / "run")


def go_on(run, loss=spiking.loss, **settings):
    return jaxhp.train(jaxhp.Config(out=run, **settings), **spiking.parts() | {"loss": loss})


@pytest.mark.every_jax
def test_other_replicas_pass_and_the_test_steps_leave_no_trace(run, tmp_path, capsys):
    go_on(run, mesh="fsdp=3")
    assert "2 test steps have the same bits as they had on 2x1x1" in capsys.readouterr().out
    assert runs.timeless(runs.metrics(run)) == spiking.train(tmp_path / "unbroken", **EXACT)


def test_a_planted_difference_stops_the_run_untouched_and_both_ways_on_work(run, tmp_path):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with pytest.raises(jaxhp.RunError, match=r"mesh 2x1x1 -> 3x1x1 .* other bits.*--mesh 2x1x1 .* --no-exact"):
        go_on(run, planted, mesh="3x1x1")
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before
    assert go_on(shutil.copytree(run, tmp_path / "copy"), planted, mesh="2x1x1").step == 6
    assert go_on(run, planted, mesh="3x1x1", exact=False).step == 6


def test_other_code_on_the_same_replicas_is_said_and_recorded(run, capsys):
    go_on(run, lambda model, example: 2 * spiking.loss(model, example))
    assert "other bits than it recorded: your code" in capsys.readouterr().err
    assert RunDirectory(run).newest_manifest().changed_after == 3


def test_a_new_rate_on_other_replicas_cannot_be_checked_and_says_so(run, capsys):
    assert go_on(run, mesh="3x1x1", optimizer={"lr": 0.2}).step == 6
    assert "cannot be checked" in capsys.readouterr().err


def test_replay_does_not_blame_a_chip_for_a_layout(run, capsys):
    assert not jaxhp.replay(run, config=jaxhp.Config(mesh="3x1x1"), **spiking.parts() | {"loss": planted})
    assert "no sign of a faulty chip. Look to the mesh (the run had 2x1x1)" in capsys.readouterr().out


def test_a_finished_run_whose_last_checkpoint_is_damaged_is_checked_too(run):
    go_on(run)
    shutil.rmtree(run / "checkpoints/6/params")
    with pytest.raises(jaxhp.RunError, match="other bits than it recorded"):
        go_on(run, planted, mesh="3x1x1")
