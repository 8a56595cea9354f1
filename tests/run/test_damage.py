"""Checkpoints that can be trusted."""

import errno
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxhp.cli import main
from jaxhp.run.setup.job import set_up
from jaxhp.run.setup.program import Program
from jaxhp.run.setup.start import find_start
from jaxhp.run.store import bucket_io, orbax_io
from jaxhp.run.store.checkpoints import Checkpointer
from jaxhp.run.store.manifest import FORMAT_VERSION, DamagedError, read_manifest
from jaxhp.run.store.run_directory import RunDirectory
from tests import runs, stand_in


@pytest.fixture(scope="module")
def intact(tmp_path_factory, text):
    out = tmp_path_factory.mktemp("intact")
    runs.train(out, text, "--checkpoint.every 6")
    return out


@pytest.fixture
def run(intact, tmp_path):
    return shutil.copytree(intact, tmp_path / "run")


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)


def flip(path, place, bit=0):
    content = bytearray(path.read_bytes())
    content[place] ^= 1 << bit
    path.write_bytes(content)


def test_a_damaged_checkpoint_is_moved_aside_and_the_one_before_is_used(run, intact, capsys):
    """The bit is flipped in a weight, not in a file: the files also hold bytes that are never read. Orbax writes it."""
    params = {name: array.copy() for name, array in runs.saved_arrays(run / "checkpoints/12").items()}
    params["tokens.embedding"].view(np.uint32)[5, 3] ^= 1
    with ocp.StandardCheckpointer() as writer:
        writer.save(run / "checkpoints/12/params", params, force=True)
    (run / "checkpoints/13").mkdir()
    assert main(["train", "--out", str(run)]) == 0
    assert "12 is damaged: params/tokens.embedding does not match its checksum" in capsys.readouterr().err
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["12", "12.damaged", "13.damaged", "6"]
    assert runs.timeless(runs.metrics(run)) == runs.timeless(runs.metrics(intact))


def test_with_none_readable_the_run_fails_every_time_and_never_starts_afresh(run, refusal):
    for step in (6, 12):
        shutil.rmtree(run / f"checkpoints/{step}/nu")
    for _ in range(2):
        assert "no checkpoint" in refusal(["train", "--out", run], status=1)
    assert len(runs.metrics(run)) == 12


@pytest.mark.slow
def test_50_flips_truncations_and_deletions_are_caught_or_change_nothing(run, intact):
    job = set_up({"out": str(run)})
    checkpointer = Checkpointer(program := Program(job.recipe, job.mesh))

    def restored():
        start = find_start(job, program, checkpointer)
        return start.step, start.samples, [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(start.state)]

    newest, rng, caught = restored(), random.Random(0), 0
    targets = files(run / "checkpoints/12")
    for trial in range(50):
        path = targets[trial % len(targets)]
        content, harm = path.read_bytes(), rng.choice(["flip", "flip", "truncate", "delete"])
        place = rng.randrange(len(content))
        if harm == "flip":
            flip(path, place, rng.randrange(8))
        elif harm == "truncate":
            path.write_bytes(content[:place])
        else:
            path.unlink()
        found = restored()
        assert found[0] == 6 or found == newest, (harm, path, place)
        caught += found[0] == 6
        path.write_bytes(content)
    print(f"{caught} of 50 caught, over {len(targets)} files")
    assert caught > 10


def test_a_newer_format_is_refused_by_name_and_left_alone(run, refusal):
    path = run / "checkpoints/12/manifest/metadata"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": FORMAT_VERSION + 1, "new": 1}))
    assert f"format version {FORMAT_VERSION + 1}" in refusal(["train", "--out", run])
    assert RunDirectory(run).steps() == [6, 12]


def test_a_flipped_version_is_damage(run):
    path = run / "checkpoints/12/manifest/metadata"
    flip(path, path.read_text().index('"format_version": ') + 18, bit=1)
    with pytest.raises(DamagedError):
        read_manifest(run / "checkpoints/12")


def test_a_checkpoint_that_is_out_of_reach_is_not_taken_for_damaged(run, refusal, monkeypatch):
    for error in [
        ValueError("PERMISSION_DENIED: x"),
        ValueError("UNKNOWN: Error reading local file [OS error 5: EIO Input/output error] [os_error_code='5']"),
        ValueError("FAILED_PRECONDITION: Error reading local file [OS error 107: ENOTCONN] [os_error_code='107']"),
        *(OSError(code, os.strerror(code)) for code in (errno.EIO, errno.ENOTCONN, errno.ETIMEDOUT, errno.ESHUTDOWN)),
    ]:
        monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "restore", Mock(side_effect=error))
        assert "may well be intact" in refusal(["train", "--out", run], status=1)
        assert RunDirectory(run).steps() == [6, 12]


@pytest.mark.parametrize("io", [orbax_io, bucket_io], ids=["disk", "bucket"])
def test_no_flip_in_the_records_of_a_tree_is_taken_for_a_fault_of_the_storage(run, io):
    """That would keep the run from going back to the checkpoint before."""
    tree, rng, caught = run / "checkpoints/12/params", random.Random(0), 0
    name, array = next(iter(runs.saved_arrays(tree.parent).items()))
    like = {name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=jax.device_put(0).sharding)}
    for path in 50 * [tree / "manifest.ocdbt", *files(tree / "d")]:
        content = path.read_bytes()
        flip(path, rng.randrange(len(content)), rng.randrange(8))
        try:
            io.read(tree, like, partly=True)
        except Exception as error:
            assert not io.storage_failed(error, tree), error
            caught += 1
        path.write_bytes(content)
    assert caught >= 100


def test_a_file_that_seems_missing_for_a_moment_is_no_damage(run, monkeypatch):
    read = orbax_io.read

    def fail_once(*arguments, **options):
        monkeypatch.setattr(orbax_io, "read", read)
        raise ValueError("NOT_FOUND: Error opening the zarr driver")

    monkeypatch.setattr(orbax_io, "read", fail_once)
    assert main(["train", "--out", str(run), "--steps", "13"]) == 0
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["12", "13", "6"]


def test_a_second_trainer_is_refused(run, refusal):
    with RunDirectory(run).claimed():
        assert "another trainer" in refusal(["train", "--out", run, "--steps", "13"])


@pytest.mark.parametrize("steps", [pytest.param(100, marks=pytest.mark.slow), 14], ids=["middle", "last"])
def test_a_save_that_cannot_be_written_fails_the_run_and_spares_the_older_ones(tmp_path, text, steps):
    """One kernel of 64 KiB passes the file-size limit, however the arrays are grouped into files."""
    runs.train(run := tmp_path, text, "--checkpoint.every 6 --model.layers 1 --model.mlp-width 1024")
    words = ["train", "--out", str(run), "--steps", str(steps), "--checkpoint.every", "14", "--checkpoint.keep", "1"]
    limit = "import resource, sys, jaxhp.cli; resource.setrlimit(resource.RLIMIT_FSIZE, (25_000, 25_000))"
    limit += "; sys.dont_write_bytecode = True"  # Python would keep a module's bytecode cut short
    done = subprocess.run(
        [sys.executable, "-c", f"{limit}; sys.exit(jaxhp.cli.main({words}))"], capture_output=True, text=True
    )
    assert done.returncode == 1 and f"error: cannot save {run}/checkpoints/14" in done.stderr, done.stderr
    assert "Traceback" not in done.stderr and "/proc/" not in done.stderr, done.stderr
    assert RunDirectory(run).steps() == [6, 12]
    assert main(["train", "--out", str(run), "--steps", "14"]) == 0
    assert runs.column(runs.metrics(run), "step") == list(range(1, 15))


def test_saves_follow_the_clock(tmp_path, text, monkeypatch):
    stand_in.install(monkeypatch)
    stand_in.train(tmp_path, text, "--checkpoint.every-minutes 1e-9 --checkpoint.keep 0")
    assert len(RunDirectory(tmp_path).steps()) >= 4


@pytest.mark.slow
def test_a_short_kill_drill():
    script = Path(__file__).parents[2] / "scripts/kill_drill.py"
    done = subprocess.run([sys.executable, script, "--kills", "3"], capture_output=True, text=True)
    assert done.returncode == 0 and json.loads(done.stdout)["identical"], done.stdout + done.stderr
