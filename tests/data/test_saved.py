"""Folders that the `datasets` library's `save_to_disk` wrote."""

import json
import shutil

import pyarrow as pa
import pytest

from jaxhp.base.errors import InputError
from jaxhp.data.find.inputs import find_inputs
from tests.data.files import corpus, ids

datasets = pytest.importorskip("datasets")

TEXTS = [f"text {n}" for n in range(3600)]  # a shard has several batches
FIRST = "data-00000-of-00003.arrow"


def joined(texts):
    return [token for text in texts for token in (256, *text.encode())][1:]


def save_splits(folder, names):
    splits = {name: datasets.Dataset.from_dict({"text": [f"of {name}"]}) for name in names.split()}
    datasets.DatasetDict(splits).save_to_disk(folder)
    return folder


@pytest.fixture
def folder(tmp_path):
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path / "saved", num_shards=3)
    return tmp_path / "saved"


@pytest.mark.parametrize("name", [".", "..", "*", "*.arrow"])
def test_the_rows_are_those_that_load_from_disk_gives_in_its_order(folder, capsys, name):
    datasets.Dataset.from_dict({"text": ["an earlier save"]}).save_to_disk(folder.parent / ".earlier")
    shutil.copy(folder.parent / ".earlier/data-00000-of-00001.arrow", folder)
    datasets.load_from_disk(folder).map(lambda _: {"text": "mapped"})
    state = json.loads((folder / "state.json").read_text())
    (folder / "state.json").write_text(json.dumps(state | {"_data_files": state["_data_files"][::-1]}))
    expected = list(datasets.load_from_disk(folder)["text"])
    assert expected[0] == TEXTS[2400] and ids(folder / name) == joined(expected)
    assert "does not list, so " in (said := capsys.readouterr().err) and "/cache-" in said


def test_a_whole_folder_is_read_with_no_warning_and_a_shard_by_its_name(folder, capsys):
    capsys.readouterr()
    assert ids(folder) == joined(TEXTS) and ids(folder / FIRST) == joined(TEXTS[:1200])
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("url", ["s3://bucket/saved", "s3://bucket/saved/*/*.arrow"])
def test_a_folder_in_a_bucket_is_read_as_on_a_disk(bucket, url):
    save_splits(bucket / "saved", "test train")
    assert ids(url, cache=bucket.parent / "cache") == joined(["of train"])


@pytest.mark.parametrize(
    ("splits", "trained", "validated"),
    [
        ("train test unsupervised", "train", "test"),
        ("train_sft test_sft", "train_sft", "test_sft"),
        ("de en dev", "de en", "dev"),
    ],
)
def test_a_dataset_dict_keeps_its_held_out_splits_out_of_training(tmp_path, capsys, splits, trained, validated):
    folder = save_splits(tmp_path / "saved", splits)
    assert ids(folder) == joined(f"of {name}" for name in trained.split())
    assert f"{folder / validated}/data-" in capsys.readouterr().err
    held = corpus(folder, validation=folder).validation
    assert held.fingerprint() == corpus(folder / validated).train.fingerprint()
    assert len(find_inputs([str(folder)], print)) == len(splits.split())


def test_a_test_split_is_trained_on_only_by_its_name(tmp_path):
    save_splits(tmp_path, "train test")
    save_splits(tmp_path, "test")  # which leaves the folder of the other
    with pytest.raises(InputError, match=f"only held-out splits .test.*name it: {tmp_path}/test"):
        ids(tmp_path)
    assert [source.path.parent.name for source in find_inputs([str(tmp_path)], print)] == ["test"]
    assert ids(tmp_path / "test") == joined(["of test"])


def test_a_missing_or_empty_training_split_does_not_leave_the_test_split_in_its_place(tmp_path):
    shutil.rmtree(save_splits(tmp_path, "train test") / "train")
    with pytest.raises(InputError, match="lacks its split train"):
        ids(tmp_path)
    datasets.Dataset.from_dict({"text": ["a"]}).select([]).save_to_disk(tmp_path / "train")
    with pytest.raises(InputError, match="train has no rows"):
        ids(tmp_path)
    with pytest.raises(InputError, match="train has no data"):
        ids(tmp_path / "train")


def cut_between_batches(path):
    with path.open("rb") as file:
        pa.ipc.open_stream(file).read_next_batch()
        end = file.tell()
    path.write_bytes(path.read_bytes()[:end])


def damage_an_offset(path):
    offsets = b"".join(offset.to_bytes(4, "little") for offset in (6, 12, 18))
    path.write_bytes(path.read_bytes().replace(offsets, b"\xff\xff\xff\x7f" + offsets[4:]))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.unlink(), f"lacks {FIRST}, which state.json lists"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), f"{FIRST} .* truncated"),
        (cut_between_batches, "lacks the end of the stream"),
        (damage_an_offset, "damaged after row 0"),
        (lambda path: path.with_name("state.json").write_text("{"), "state.json is damaged"),
    ],
    ids=["no shard", "cut", "cut between batches", "offset", "state"],
)
def test_a_folder_that_was_copied_badly_is_refused(folder, harm, message):
    harm(folder / FIRST)
    with pytest.raises(InputError, match=message):
        ids(folder)
