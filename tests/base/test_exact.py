"""What an exact run is bound to, and the mesh that a run takes on the devices that are left."""

import pytest

from jaxhp.cli import main
from tests import runs, stand_in, tiny


def test_the_default_microbatch_does_not_depend_on_the_replicas():
    meshes = ["1x1x1", "2x1x1", "fsdp=3", "data=2,fsdp=4"]
    assert {tiny.recipe(mesh, exact=True, batch__size=48, model__width=48).layout.micro for mesh in meshes} == {2}


@pytest.fixture
def stopped(tmp_path, text, monkeypatch):
    stand_in.install(monkeypatch)
    stand_in.train(tmp_path, text, "--exact --batch.micro 2 --stop-after 2")
    return tmp_path


def test_a_resume_keeps_the_microbatch_and_refuses_other_bits_until_exact_is_given_up(stopped, refusal):
    for words, message in {
        "--batch.micro 1": "a change of batch.micro (2 -> 1)",
        "--mesh 1x1x2": "the mesh's tensor axis (1 -> 2)",
        "--parallel.recompute full": "parallel.recompute",
        "--mesh 8x1x1": "data x fsdp (8) must divide 4",
    }.items():
        assert message in refusal(["train", "--out", stopped, *words.split()])
    assert stand_in.resume(stopped, "--mesh fsdp=2 --parallel.zero 1 --stop-after 4") == 0
    assert "micro: 2" in (stopped / "config.yaml").read_text()
    assert stand_in.resume(stopped, "--no-exact --batch.micro 1") == 0 and len(runs.metrics(stopped)) == 12


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        ("--devices 7 --batch.size 24", "6x1x1 6"),
        ("--devices 20 --batch.size 24 --mesh 8x2x2 --per-process 8", "4x2x2 2"),
        ("--devices 7 --batch.size 24 --batch.micro 6 --exact", "4x1x1 4"),
        ("--devices 7 --batch.size 24 --mesh fsdp=-1", "fsdp=4 4"),
    ],
)
def test_fit_takes_the_most_replicas_that_suit_the_batch(capsys, words, answer):
    assert main(["fit", *words.split()]) == 0
    assert capsys.readouterr().out == f"{answer}\n"


def test_fit_follows_a_stored_run_and_says_when_nothing_fits(stopped, capsys, refusal):
    capsys.readouterr()
    assert main(["fit", "--out", str(stopped), "--devices", "8"]) == 0
    assert capsys.readouterr().out == "4x1x1 4\n"
    assert "other axes take 4 devices" in refusal(["fit", "--mesh", "1x2x2", "--devices", "3"])
    assert "Give batch.size instead" in refusal(["fit", "--batch.local", "4", "--devices", "3"])
