import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxhp.base.config.settings import DataSettings
from jaxhp.base.errors import InputError
from jaxhp.cli import main
from jaxhp.data.find.sources import open_windows
from tests.data import files
from tests.data.files import DTYPES, corpus, ids

NO_TOKENIZER = {"tokenizer": "none", "vocab": 2**31 - 1}
each_format = pytest.mark.parametrize("write", DTYPES, ids=lambda write: write.__name__)
seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)


@each_format
def test_the_same_tokens_give_the_same_batches_and_fingerprint_in_every_format(tmp_path, text, write):
    assert main(["prepare", str(text), "--out", str(tmp_path / "prepared")]) == 0
    tokens = np.frombuffer(text.read_bytes(), np.uint8).astype(np.uint16)
    whole = write(tmp_path / "whole", tokens)
    (shards := tmp_path / "shards [1] 数据").mkdir()
    for number, shard in enumerate(np.array_split(tokens, 12)):
        write(shards / f"part{number}", shard)
    expected = corpus(text, validation_fraction=0.1)
    for names in [tmp_path / "prepared"], whole, whole[-1:], [tmp_path / "whole"], [shards], [shards / "part*"]:
        found = corpus(*names, tokenizer="bytes", validation_fraction=0.1)
        assert found.fingerprint == expected.fingerprint
        np.testing.assert_equal(found.batch(1, np.arange(400)), expected.batch(1, np.arange(400)))
        np.testing.assert_equal(found.validation.batch(np.arange(9)), expected.validation.batch(np.arange(9)))


@pytest.mark.parametrize(("write", "dtype"), [(write, dtype) for write in DTYPES for dtype in DTYPES[write]])
@settings(seeded, max_examples=10)
@given(data=st.data())
def test_any_ids_come_back(tmp_path_factory, write, dtype, data):
    tokens = data.draw(st.lists(st.integers(0, min(np.iinfo(dtype).max, 2**31 - 2)), min_size=2, max_size=40))
    paths = write(tmp_path_factory.mktemp("ids") / "x", np.array(tokens, dtype))
    assert ids(paths[0], dtype=dtype if write is files.bare else "uint16", **NO_TOKENIZER) == tokens


@pytest.mark.parametrize("write", list(DTYPES)[1:], ids=lambda write: write.__name__)
@seeded
@given(data=st.data())
def test_a_cut_file_is_refused_by_name_and_a_damaged_one_never_crashes(tmp_path_factory, write, data):
    paths = write(tmp_path_factory.mktemp("cut") / "x", np.arange(50, dtype=np.uint16))
    victim = data.draw(st.sampled_from(paths))
    whole = victim.read_bytes()
    place = data.draw(st.integers(4, len(whole) - 1))
    victim.write_bytes(whole[:place])
    with pytest.raises(InputError, match=f"{victim.name}.*offset.*"):
        ids(paths[0], **NO_TOKENIZER)
    victim.write_bytes(whole[:place] + bytes([data.draw(st.integers(0, 255))]) + whole[place + 1 :])
    try:
        assert len(ids(paths[0], **NO_TOKENIZER)) == 50
    except InputError as error:
        assert "\n" not in str(error)


def test_upper_case_extensions(tmp_path):
    for path in files.megatron(tmp_path / "x", np.arange(9, dtype=np.int32)):
        path.rename(path.with_suffix(path.suffix.upper()))
    assert ids(tmp_path, **NO_TOKENIZER) == list(range(9))


def test_a_pickle_is_never_loaded(tmp_path):
    np.save(tmp_path / "x.npy", np.array([1, None]))
    np.savez(tmp_path / "x_ids.npz", ids=np.array([1, None]), lens=[2])
    (tmp_path / "meta.pkl").write_bytes(b"")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="a pickle"):
            ids(path, **NO_TOKENIZER)


def test_a_nanogpt_folder_gives_its_tokens_and_says_what_looks_wrong(tmp_path, capsys):
    files.bare(tmp_path / "train", np.arange(100, 200, dtype=np.uint32))
    files.bare(tmp_path / "val", np.arange(4, dtype=np.uint16))
    (tmp_path / "meta.pkl").write_bytes(b"")
    with pytest.raises(InputError, match=r"train\.bin does not record its tokenizer"):
        ids(tmp_path)
    assert len(ids(tmp_path, **NO_TOKENIZER)) == 200
    notes = capsys.readouterr().err
    assert (
        "meta.pkl will be left out" in notes
        and "val.bin will be left out of training" in notes
        and "data.dtype" in notes
    )


def test_an_id_that_would_wrap_into_range_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxhp.data.formats.stream.TokenStream.sampled", lambda self: [])
    [path] = files.bare(tmp_path / "x", np.array([1, 2, 2**32 + 3, 4, 5]))
    with pytest.raises(InputError, match="offset 2 has id 4294967299"):
        corpus(path, tokenizer="bytes", dtype="int64").batch(0, np.arange(1))


def test_ten_billion_tokens_open_at_once(tmp_path, monkeypatch):
    with (tmp_path / "huge.bin").open("wb") as file:
        file.truncate(2 * 10**10)
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, offset: sizes.append(size) or pread(file, size, offset))
    windows = open_windows(DataSettings(train=tmp_path / "huge.bin"), None, 1000, 257)
    assert windows.batch(np.array([len(windows) - 1]))[1].all() and len(windows) == 10**7 - 1
    assert 0 < sum(sizes) < 10**7
