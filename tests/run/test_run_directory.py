"""The user's files and the work done so far survive, however people treat the run's folder."""

import errno
import fcntl
import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import jaxhp
from jaxhp.cli import main
from jaxhp.run.store import checkpoints, saved_weights
from jaxhp.run.store.run_directory import RunDirectory
from tests import runs, stand_in

CHECKPOINT_BYTES = 12 * 7680  # the stand-in's parameters, with both moments


@pytest.fixture(autouse=True)
def no_compiling(monkeypatch):
    stand_in.install(monkeypatch)


@pytest.fixture
def run(tmp_path, text):
    stand_in.train(tmp_path / "run", text, "--stop-after 2 --checkpoint.keep 1")
    return tmp_path / "run"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("config", ["the user's own", "copied from a run"])
def test_a_project_folder_that_looks_like_a_run_is_left_alone(run, tmp_path, text, refusal, config):
    own = {
        "config.yaml": "steps: 2  # keep short\n",
        "checkpoints/1000/old.pt": "weights",
        "tokenizer/spm.model": "mine",
    }
    if config == "copied from a run":
        own["config.yaml"] = (run / "config.yaml").read_text()
    for name, content in own.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(content)
    before = contents(tmp_path / "project")
    assert "config.yaml that jaxhp did not write" in refusal(stand_in.arguments(tmp_path / "project", text))
    assert contents(tmp_path / "project") == before


@pytest.mark.parametrize("name", ["metrics.jsonl", "config.yaml"])
def test_files_that_are_not_a_runs_are_never_overwritten(tmp_path, text, name):
    (tmp_path / name).write_text("steps: 5\n")
    assert main(stand_in.arguments(tmp_path, text)) == 2
    assert (tmp_path / name).read_text() == "steps: 5\n"


def test_a_backslash_in_a_runs_path_is_refused(run, tmp_path, text, refusal):
    assert "hold a backslash" in refusal(stand_in.arguments(tmp_path / "runs\\first", text))
    assert "hold a backslash" in refusal(["train", "--out", run.rename(tmp_path / "runs\\moved")], status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["runs\\moved"]


def test_a_run_with_no_checkpoint_starts_again_and_keeps_its_metrics_and_the_users_files(run, capsys):
    shutil.rmtree(run / "checkpoints/2")
    (run / "tokenizer/notes.txt").write_text("mine")
    before = (run / "metrics.jsonl").read_text()
    assert stand_in.resume(run, "--stop-after 1") == 0
    assert "starts again" in capsys.readouterr().err
    assert (run / "metrics.unsaved.jsonl").read_text() == before and len(runs.metrics(run)) == 1
    assert (run / "tokenizer/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["notes.txt", "params/notes.txt"])
def test_a_checkpoint_with_a_users_file_is_not_pruned(run, capsys, name):
    (run / "checkpoints/2" / name).write_text("mine")
    assert stand_in.resume(run, "--stop-after 3") == 0
    assert f"did not write the {name}" in capsys.readouterr().err
    assert RunDirectory(run).steps() == [2, 3]


def test_a_checkpoint_that_the_user_links_to_is_not_pruned(run):
    (run / "checkpoints/best").symlink_to("2")
    assert stand_in.resume(run, "--stop-after 4 --checkpoint.every 1") == 0
    assert RunDirectory(run).steps() == [2, 4]


def test_a_checkpoint_under_another_number_is_neither_resumed_from_nor_pruned(run, refusal):
    shutil.copytree(run / "checkpoints/2", run / "checkpoints/9")
    assert "holds step 2" in refusal(["train", "--out", run])
    (run / "checkpoints/9").rename(run / "checkpoints/1")
    assert stand_in.resume(run, "--stop-after 3") == 0
    assert RunDirectory(run).steps() == [1, 3]


@pytest.mark.parametrize("part", ["checkpoints", "checkpoints/2"])
def test_a_link_to_a_disk_that_is_not_there_is_named(run, tmp_path, refusal, part):
    shutil.rmtree(run / part)
    (run / part).symlink_to(tmp_path / "unmounted")
    assert f"links to {tmp_path / 'unmounted'}" in refusal(["train", "--out", run])


def test_a_run_that_is_renamed_in_the_middle_of_a_save_goes_on(run, tmp_path, monkeypatch, capsys):
    start_saving, moved = checkpoints.Checkpointer.__wrapped__.start_saving, tmp_path / "moved"

    def start_and_move(*arguments, **facts):
        finish = start_saving(*arguments, **facts)
        if run.exists():
            run.rename(moved)
        return finish

    monkeypatch.setattr(checkpoints.Checkpointer.__wrapped__, "start_saving", start_and_move)
    assert stand_in.resume(run, "--checkpoint.every 5 --checkpoint.keep 0") == 0
    assert f"jaxhp train --out {moved}" in capsys.readouterr().out
    assert not run.exists() and RunDirectory(moved).steps() == [2, 5, 10, 12]
    assert stand_in.tally(jaxhp.load(moved / "checkpoints/5")) == runs.metrics(moved)[4]["loss"]


def test_a_run_that_is_removed_says_so(run, monkeypatch, refusal):
    stand_in.after_step(monkeypatch, 4, lambda: shutil.rmtree(run))
    assert f"{run} was removed" in refusal(["train", "--out", run], status=1)


def test_a_volume_that_is_too_small_is_named_before_step_1(tmp_path, text, monkeypatch, refusal, capsys):
    volume = SimpleNamespace(total=10**6, free=CHECKPOINT_BYTES - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: volume)
    assert "but a checkpoint takes 90 KiB" in refusal(stand_in.arguments(tmp_path, text))
    assert not (tmp_path / "metrics.jsonl").exists()
    volume.free = 3 * CHECKPOINT_BYTES
    stand_in.train(tmp_path, text, "--checkpoint.keep 3 --stop-after 1")
    assert "may add 4 checkpoints" in capsys.readouterr().err
    stand_in.train(tmp_path, text, "--stop-after 2")  # one of the four is there
    assert "may add" not in capsys.readouterr().err


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS], ids=errno.errorcode.get)
def test_a_filesystem_without_locks_serves(run, monkeypatch, capsys, code):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(code, os.strerror(code))))
    assert stand_in.resume(run, "--stop-after 3") == 0
    assert "has no locks" in capsys.readouterr().err
    assert RunDirectory(run).steps() == [3]


def test_a_checkpoint_is_not_pruned_while_it_is_being_read(run, monkeypatch):
    read_tree = saved_weights.read_tree

    def train_on_then_read(*arguments):
        monkeypatch.setattr(saved_weights, "read_tree", read_tree)
        assert stand_in.resume(run, "--stop-after 3") == 0
        return read_tree(*arguments)

    monkeypatch.setattr(saved_weights, "read_tree", train_on_then_read)
    assert stand_in.tally(jaxhp.load(run)) == runs.metrics(run)[1]["loss"]
    assert stand_in.resume(run, "--stop-after 4") == 0
    assert RunDirectory(run).steps() == [4]


def test_a_reader_whose_checkpoint_was_pruned_takes_the_newest_unless_it_named_one(run):
    of_the_run, of_step_2 = jaxhp.load(run), jaxhp.load(run / "checkpoints/2")
    assert stand_in.resume(run, "--stop-after 3") == 0
    assert stand_in.tally(of_the_run) == runs.metrics(run)[2]["loss"]
    with pytest.raises(jaxhp.RunError, match="has been pruned"):
        stand_in.tally(of_step_2)


def test_keep_best_compares_no_losses_on_other_data(tmp_path, text):
    """The stand-in's loss is the mean byte, so that of digits is lower than that of letters."""
    run, digits, letters = tmp_path / "run", tmp_path / "digits.txt", tmp_path / "letters.txt"
    digits.write_text("1" * 100)
    letters.write_text("z" * 100)
    saves = "--eval.every 2 --checkpoint.keep 1 --checkpoint.keep-best"
    stand_in.train(run, text, f"{saves} --data.validation {digits} --stop-after 3")
    assert stand_in.resume(run, f"--data.validation {digits.rename(tmp_path / 'moved.txt')} --stop-after 5") == 0
    assert RunDirectory(run).steps() == [2, 5]
    assert stand_in.resume(run, f"--data.validation {letters} --stop-after 9") == 0
    assert RunDirectory(run).steps() == [6, 9]


@pytest.fixture
def best_at_2(tmp_path, text):
    """All its validation losses are equal, so the first is the best."""
    stand_in.train(tmp_path, text, "--eval.every 2 --checkpoint.keep 1 --checkpoint.keep-best --stop-after 5")
    return tmp_path


def test_the_best_checkpoint_outlives_the_metrics(best_at_2):
    (best_at_2 / "metrics.jsonl").unlink()
    assert stand_in.resume(best_at_2, "--stop-after 7") == 0
    assert RunDirectory(best_at_2).steps() == [2, 7]


@pytest.mark.parametrize("step", [2, 5], ids=["the best", "the newest"])
def test_a_storage_fault_on_a_manifest_exits_1_and_costs_no_checkpoint(best_at_2, monkeypatch, refusal, step):
    read_bytes = Path.read_bytes

    def failing(path):
        if path.match(f"{step}/manifest/metadata"):
            raise OSError(errno.EIO, "Input/output error")
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", failing)
    assert "Input/output error" in refusal(["train", "--out", best_at_2], status=1)
    assert RunDirectory(best_at_2).steps() == [2, 5]
