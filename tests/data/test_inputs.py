"""Which files of a folder are data."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxhp.base.config.settings import DataSettings
from jaxhp.base.errors import InputError
from jaxhp.cli import main
from jaxhp.data.find.inputs import find_inputs
from jaxhp.data.find.sources import open_corpus
from jaxhp.data.tokenizers.tokenizer import load_tokenizer
from tests.data.files import corpus, ids, megatron

RELEASED_RUN = Path(__file__).parents[1] / "released/format-1/run"


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "train.txt").write_text("x" * 41)
    (folder / "val.txt").write_text("y" * 41)
    return folder


@pytest.mark.parametrize("train", ["data", "data/*.txt"])
@pytest.mark.parametrize("validation", ["data/val.txt", "data/v*", "soft.txt", "hard.txt", "linked/val.txt"])
def test_a_validation_file_among_the_training_files_is_left_out(tmp_path, folder, capsys, train, validation):
    (tmp_path / "soft.txt").symlink_to(folder / "val.txt")
    (tmp_path / "hard.txt").hardlink_to(folder / "val.txt")
    (tmp_path / "linked").symlink_to(folder)
    assert ids(tmp_path / train, validation=tmp_path / validation) == list(b"x" * 41)
    [said] = capsys.readouterr().err.splitlines()
    assert "val.txt" in said and "left out of training" in said


def test_validation_tokens_are_left_out_by_their_prefix(folder):
    megatron(folder / "held", np.arange(9, dtype=np.uint16))
    megatron(folder / "rest", np.arange(10, 19, dtype=np.uint16))
    assert ids(folder, validation=folder / "held", tokenizer="bytes") == list(range(10, 19))


def test_data_named_in_both_lists_is_kept_with_a_warning(folder, capsys):
    assert len(ids(folder / "train.txt", folder / "val.txt", validation=folder / "val.txt")) == 83
    assert "is both trained on and validated on" in capsys.readouterr().err


def test_a_run_that_trained_on_its_validation_file_resumes_on_the_same_tokens(folder, capsys):
    settings = DataSettings(train=folder, validation=folder / "val.txt")
    both, apart = corpus(*sorted(folder.iterdir())).fingerprint, corpus(folder / "train.txt").fingerprint
    for trained_on, expected in (both, both), (apart, apart), ("other", apart):
        capsys.readouterr()
        assert open_corpus(settings, load_tokenizer("bytes"), 4, 257, trained_on).fingerprint == expected
        said = capsys.readouterr().err
        assert ("both trained on" in said, "left out of training" in said) == (expected == both, expected == apart)


@pytest.mark.parametrize(
    ("trained", "left_out"),
    [
        ("train/0.txt train/test-of-time.txt", "test/0.txt README.md LICENSE SHA256SUMS cover.png"),
        ("data/train_sft-0.jsonl", "data/test_sft-0.jsonl data/README.md load.py dataset_info.json"),
        ("de/wiki.train.raw en/wiki.train.raw", "de/wiki.valid.raw en/wiki.test.raw en/dev.raw"),
        ("all.jsonl notes.md", "validation-00000-of-00001.jsonl.gz"),
        ("contest.txt src/README.md src/test/a.txt the-test.txt", "README.txt"),
        ("train-val.txt", "heldout.txt"),
        ("test-1.txt test-2.txt", ""),
        ("README.md", ""),
    ],
)
@pytest.mark.parametrize("name", [".", "**/*"])
def test_a_data_sets_held_out_parts_and_side_files_are_left_out_and_named(tmp_path, name, trained, left_out):
    for file in f"{trained} {left_out}".split():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    notes = []
    found = find_inputs([str(tmp_path / name)], notes.append, use="training")
    assert [source.path for source in found] == [tmp_path / file for file in trained.split()]
    assert all(str(tmp_path / file) in " ".join(notes) for file in left_out.split())


def test_one_folder_gives_its_training_part_to_training_and_the_other_to_validation(folder, tmp_path):
    found = corpus(folder, validation=folder)
    assert found.fingerprint == corpus(folder / "train.txt").fingerprint
    assert found.validation.fingerprint() == corpus(folder / "val.txt").train.fingerprint()
    assert main(["prepare", str(folder), "--out", str(tmp_path / "out")]) == 0
    assert ids(tmp_path / "out") == list(b"x" * 41)


def test_validation_sets_compare_equal_only_if_their_losses_do(folder, text):
    def held(train=text, **settings):
        return corpus(train, **settings).validation.fingerprint()

    val, other = folder / "val.txt", folder / "train.txt"
    assert held(validation=val) == held(other, validation=val)
    changes = [{}, {"validation": other}, {"context": 5}, {"mask_after_eot": True}]
    prints = [held(**{"validation": val} | change) for change in changes]
    assert len({*prints, held(validation_fraction=0.1), held(validation_fraction=0.2)}) == 6


def add_run(path, without=()):
    shutil.copytree(RELEASED_RUN, path, ignore=lambda *_: without, dirs_exist_ok=True)


@pytest.mark.parametrize("name", [".", "*", "**/*"])
def test_run_directories_are_not_data(folder, name):
    expected = ids(folder)
    add_run(folder / "runs/whole")
    add_run(folder / "runs/unsaved", ["metrics.jsonl", *(path.name for path in RELEASED_RUN.glob("checkpoints/*"))])
    add_run(folder / "runs/archived", ["checkpoints"])
    for part in "checkpoints", "tokenizer":
        (folder / "starting" / part).mkdir(parents=True)
    for part in ".lock", "tokenizer/tokenizer.json":
        (folder / "starting" / part).write_text("{}")
    assert ids(folder / name) == expected


@pytest.mark.parametrize("name", [".", "*", "**/*"])
def test_data_in_the_run_directory_itself_stays_data(folder, name):
    expected = ids(folder)
    add_run(folder)
    assert ids(folder / name) == expected


def test_a_run_directory_given_as_data_is_refused_as_one():
    for name in RELEASED_RUN, RELEASED_RUN.parent / "r?n":
        with pytest.raises(InputError, match="has only what jaxhp wrote"):
            ids(name)


def test_a_users_folder_with_a_config_is_data(tmp_path):
    (tmp_path / "project/checkpoints").mkdir(parents=True)
    (tmp_path / "project/config.yaml").write_text("a: 1")
    (tmp_path / "settings").mkdir()
    shutil.copy(RELEASED_RUN / "config.yaml", tmp_path / "settings")
    assert ids(tmp_path) == [*b"a: 1", 256, *(RELEASED_RUN / "config.yaml").read_bytes()]


@pytest.mark.parametrize("name", [".", "**/*"])
@pytest.mark.parametrize("cache", [".", "cache", None])
def test_the_caches_are_not_data(folder, monkeypatch, cache, name):
    expected = ids(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "caches"))
    (compiled := folder / "caches/jaxhp/compiled").mkdir(parents=True)
    (compiled / "jit_step-cache").write_bytes(b"\0")
    for _ in range(2):
        assert ids(folder / name, cache=cache and folder / cache) == expected
