"""Inputs that are too many or too large."""

import gzip
import os
import shutil
import sys

import numpy as np
import pytest

from jaxhp.base.errors import InputError
from jaxhp.data.formats import expansion
from jaxhp.data.prepare import preparing
from jaxhp.data.sampling.order import Mix
from jaxhp.data.tokenizers.tokenizer import ByteTokenizer
from tests.data import files
from tests.data.files import corpus, ids

RANDOM = np.random.default_rng(0).integers(97, 123, 2**18).astype(np.uint8)


@pytest.fixture
def small_allowance(monkeypatch):
    monkeypatch.setattr(expansion, "_ALLOWANCE", 2**16)


def test_a_gzip_bomb_is_refused_before_any_of_it_is_tokenized(tmp_path, refusal, monkeypatch):
    (bomb := tmp_path / "bomb.txt.gz").write_bytes(gzip.compress(b"a" * 10**7) * 12)
    monkeypatch.setattr(ByteTokenizer, "encode_batch", lambda *_: pytest.fail("tokenized"))
    assert "bomb.txt.gz unpacks to over 100 times its size" in refusal(["prepare", bomb, "--out", tmp_path / "out"])
    assert os.listdir(tmp_path) == [bomb.name]


@pytest.mark.parametrize("array", ["ids", "lens"])
def test_an_npz_bomb_is_refused(tmp_path, small_allowance, array):
    arrays = {"ids": np.arange(9), "lens": [9]} | {array: np.zeros(10**6, np.int64)}
    np.savez_compressed(tmp_path / "bomb_ids.npz", **arrays)
    with pytest.raises(InputError, match=r"bomb_ids\.npz unpacks to over 100 times its size"):
        ids(tmp_path, tokenizer="bytes")


def test_ordinary_compressed_data_and_a_little_repetition_are_read(tmp_path, small_allowance):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(RANDOM.tobytes()))
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(b"a" * 2**16))
    [npz] = files.packed_paddle(tmp_path / "c", RANDOM.astype(np.int64))
    assert ids(tmp_path / "a.txt.gz") == ids(npz, tokenizer="bytes") == RANDOM.tolist()
    assert ids(tmp_path / "b.txt.gz") == [97] * 2**16


def test_compressed_token_files_must_fit_in_memory_together(tmp_path, monkeypatch):
    monkeypatch.setattr(expansion, "_memory", lambda: 3 * RANDOM.nbytes)
    for name in "ab":
        files.packed_paddle(tmp_path / name, RANDOM)
        files.old_paddle(tmp_path / f"stored-{name}", RANDOM)
    assert len(corpus(tmp_path / "a", tmp_path / "stored*", tokenizer="bytes").train)
    with pytest.raises(InputError, match=r"a_ids\.npz and 1 more .* half of this machine's memory"):
        corpus(tmp_path, tokenizer="bytes")


def test_tokens_that_the_disk_cannot_hold_are_refused_early(tmp_path, refusal, monkeypatch):
    (tmp_path / "a.txt").write_bytes(RANDOM.tobytes())
    inputs, usage = [tmp_path / "a.txt"] * 100, shutil.disk_usage(tmp_path)
    monkeypatch.setattr(preparing, "_CHECK_ROOM_EVERY", 2**16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)  # for batches of one size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**6))
    assert "MB more, and 1 MB is free" in refusal(["prepare", *inputs, "--out", tmp_path / "out"])
    with pytest.raises(InputError, match=r"1 MB is free.*--data\.cache"):
        corpus(*inputs, cache=tmp_path / "cache")
    assert len(corpus(inputs[0], cache=tmp_path / "cache").train)


def calls(work):
    """Counts function calls: unlike a timing, it is the same on a busy machine."""
    count = 0

    def tally(*_):
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def test_a_mix_takes_linear_work():
    assert calls(lambda: Mix(range(1, 401))) < 5 * calls(lambda: Mix(range(1, 101)))


def test_many_sources_take_linear_work(tmp_path):
    paths = [files.bare(tmp_path / f"{n}", np.array([n, 1, 2, 3, 4], np.uint16))[0] for n in range(200)]

    def start_and_fork(count):
        data = corpus(*paths[:count], weights=list(range(1, count + 1)), tokenizer="none", vocab=999)
        cursors = data.released_cursors(data.fingerprint, count, list(range(1, count + 1)), 99)
        assert not data.continued(cursors[::-1], 0).unseen(cursors)

    start_and_fork(2)
    assert calls(lambda: start_and_fork(200)) < 4.2 * calls(lambda: start_and_fork(50))
