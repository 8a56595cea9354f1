"""Token files that change while a run reads them."""

import os
import resource
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxhp.base.errors import InputError
from jaxhp.data.formats import disk, stream
from tests.data import files
from tests.data.files import corpus, ids

TOKENS = np.arange(201, dtype=np.uint16)
EPOCH = np.arange(50)


@pytest.fixture(params=["short", "long"])
def length(request, monkeypatch):
    """Long data is not read whole before step 1, so its content cannot be compared later."""
    if request.param == "long":
        monkeypatch.setattr(stream, "_WHOLE", 100)
        monkeypatch.setattr(stream, "_PIECE", 4)
    return request.param


@pytest.fixture(params=["kept open", "reopened"])
def descriptors(request, monkeypatch):
    if request.param == "reopened":
        monkeypatch.setattr(disk, "_OPEN_SHARE", 0)


def opened(path, **settings):
    data = corpus(path, tokenizer="bytes", **settings)
    time.sleep(0.02)  # a tick of the file system's clock
    return data


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\7\0")


def overwrite_and_hide_it(path):
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut(path):
    os.truncate(path, 0)


@pytest.mark.parametrize("change", [overwrite, overwrite_and_hide_it, cut])
@pytest.mark.parametrize("write", [files.bare, files.paddle])
def test_a_changed_file_is_never_read(tmp_path, length, descriptors, write, change):
    path = write(tmp_path / "x", TOKENS)[0]
    data = opened(path, validation_fraction=0.1)
    change(path)
    for read in (lambda: data.batch(0, EPOCH[:1]), lambda: data.validation.batch(EPOCH[:1])) * 2:
        with pytest.raises(InputError, match=f"{path.name} has changed"):
            read()


def test_a_file_that_changes_during_the_read_is_caught(tmp_path, monkeypatch):
    [path] = files.bare(tmp_path / "x", TOKENS)
    data, pread = opened(path), os.pread
    monkeypatch.setattr(os, "pread", lambda *arguments: overwrite(path) or pread(*arguments))
    with pytest.raises(InputError, match=r"x\.bin has changed"):
        data.batch(0, EPOCH)


def test_a_new_mode_or_link_is_no_change(tmp_path, length, descriptors):
    [path] = files.bare(tmp_path / "x", TOKENS)
    data = opened(path)
    expected = data.batch(0, EPOCH)
    for harmless in lambda: path.chmod(0o400), lambda: os.link(path, tmp_path / "y"), (tmp_path / "y").unlink:
        harmless()
        np.testing.assert_equal(data.batch(0, EPOCH), expected)


def test_short_data_may_be_touched_or_written_again_as_it_was(tmp_path, descriptors):
    [path] = files.bare(tmp_path / "x", TOKENS)
    data = opened(path)
    expected = data.batch(0, EPOCH)
    for harmless in path.touch, lambda: files.bare(tmp_path / "x", TOKENS):
        harmless()
        np.testing.assert_equal(data.batch(0, EPOCH), expected)


def test_a_run_outlives_its_cache_entry(tmp_path, text, length):
    data = opened(text, cache=tmp_path / "cache")
    expected = data.batch(0, EPOCH)
    shutil.rmtree(tmp_path / "cache")
    np.testing.assert_equal(data.batch(0, EPOCH), expected)


def test_a_file_that_is_not_kept_open_is_missed_by_name(tmp_path, length, monkeypatch):
    monkeypatch.setattr(disk, "_OPEN_SHARE", 0)
    [path], [other] = files.bare(tmp_path / "x", TOKENS), files.bare(tmp_path / "y", TOKENS[::-1])
    data = opened(path)
    shutil.copystat(path, other)
    other.chmod(0o400)
    other.replace(path)
    with pytest.raises(InputError, match=r"x\.bin has changed"):
        data.batch(0, EPOCH)
    path.unlink()
    with pytest.raises(InputError, match=r"cannot read .*x\.bin"):
        data.batch(0, EPOCH)


def test_an_unwritable_cache_serves_with_no_descriptor_to_spare(text, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(text))
    monkeypatch.setattr(disk, "_OPEN_SHARE", 0)
    assert ids(text) == list(text.read_bytes())


def test_sixteen_threads_wait_for_their_reads_at_once(tmp_path, descriptors, monkeypatch):
    data = opened(files.bare(tmp_path / "x", TOKENS)[0])
    expected, pread, together = data.batch(0, EPOCH[:16])[0], os.pread, threading.Barrier(16, timeout=30)
    waited = []
    monkeypatch.setattr(os, "pread", lambda *arguments: waited.append(together.wait()) or pread(*arguments))
    with ThreadPoolExecutor(16) as pool:
        rows = list(pool.map(lambda sample: data.batch(0, np.array([sample]))[0][0], range(16)))
    np.testing.assert_equal(rows, expected)
    assert len(waited) == 16


def test_more_shards_than_the_limit_on_open_files(tmp_path):
    used = len(os.listdir("/dev/fd"))
    limit = 256 + 2 * used
    for number in range(limit + 50):
        files.bare(tmp_path / f"part{number}", np.array([number], np.uint16))
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        assert ids(tmp_path, tokenizer="none", vocab=2**16) == list(range(limit + 50))
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == limit
        assert len(os.listdir("/dev/fd")) <= used
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
