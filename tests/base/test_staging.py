"""Filling a folder and the cache, with locks that reach every host, one host, or nobody."""

import errno
import fcntl
import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Barrier

import pytest

from jaxhp.base.errors import InputError
from jaxhp.base.files.staging import staged
from jaxhp.data.prepare import cache
from jaxhp.data.tokenizers.tokenizer import ByteTokenizer
from tests.data.files import ids


def without_locks(monkeypatch, code=errno.ENOLCK):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)


def on_another_host(monkeypatch, name="other"):
    """With node-local locks, which are granted whoever holds them elsewhere."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(socket, "gethostname", lambda: name)


def fill(out, content="new"):
    with staged(out, "last") as draft:
        for name in "first", "last":
            (draft / name).write_text(content)


def content(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_a_filesystem_with_no_locks_works(tmp_path, text, monkeypatch, code):
    without_locks(monkeypatch, code)
    assert ids(text, cache=tmp_path) == list(text.read_bytes())


def test_a_second_writer_is_turned_away(tmp_path):
    with staged(tmp_path / "out", "last") as draft:
        (draft / "last").write_text("mine")
        with pytest.raises(InputError, match="another process is writing"):
            fill(tmp_path / "out")
    assert content(tmp_path) == {"out": False, "out/last": "mine"}


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("unseen", [without_locks, on_another_host])
def test_writers_that_no_lock_keeps_apart_never_mix_their_files(tmp_path, monkeypatch, unseen, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    with pytest.raises(InputError, match="not an empty folder"), staged(out, "last") as draft:
        (draft / "slow").write_text("slow")
        unseen(monkeypatch)
        fill(out, "quick")
        assert (draft / "slow").exists()
    assert content(tmp_path) == {"out": False, "out/first": "quick", "out/last": "quick"}


def test_hosts_that_fill_one_cache_entry_at_once_all_get_it(tmp_path, text, monkeypatch):
    without_locks(monkeypatch)
    together, save = Barrier(3, timeout=30), ByteTokenizer.save
    monkeypatch.setattr(ByteTokenizer, "save", lambda *arguments: (together.wait(), save(*arguments)))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: ids(text, cache=tmp_path), range(3))) == [list(text.read_bytes())] * 3


def test_a_draft_that_was_removed_and_made_again_is_not_published(tmp_path):
    with pytest.raises(OSError), staged(tmp_path / "out", "last") as draft:
        shutil.rmtree(draft)
        draft.mkdir()
        (draft / "last").write_text("only the end")
    assert not content(tmp_path)


def test_another_hosts_draft_is_removed_only_after_a_day(tmp_path, monkeypatch):
    out = tmp_path / "out"
    with ExitStack() as stack:
        stack.enter_context(pytest.raises(OSError))
        (left := stack.enter_context(staged(out, "last")) / "tokens").write_text("")
        on_another_host(monkeypatch)
        for aged, stays in ([left.parent], True), ([left.parent, *left.parent.iterdir()], False):
            for path in aged:
                os.utime(path, (0, 0))
            with staged(out, "last"):
                assert left.exists() == stays
            out.rmdir()


def test_a_users_folder_with_the_drafts_name_is_neither_published_nor_removed(tmp_path):
    (notes := tmp_path / ".out.partial/notes").mkdir(parents=True)
    (notes / "a.txt").write_text("mine")
    os.utime(notes / "a.txt", (0, 0))
    os.utime(notes, (0, 0))
    before = content(tmp_path)
    fill(tmp_path / "out")
    assert content(tmp_path) == before | {"out": False, "out/first": "new", "out/last": "new"}


def test_a_file_put_in_the_folder_meanwhile_is_not_overwritten(tmp_path):
    with pytest.raises(InputError, match="not an empty folder"), staged(tmp_path, "last") as draft:
        (draft / "last").write_text("new")
        (tmp_path / "last").write_text("mine")
    assert content(tmp_path) == {"last": "mine"}


def test_a_damaged_cache_entry_that_holds_a_users_file_is_left(tmp_path, text):
    ids(text, cache=tmp_path)
    [tokens] = tmp_path.glob("*/tokens.bin")
    os.truncate(tokens, 1)
    tokens.with_name("notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"is damaged, and .* holds files that jaxhp did not write"):
        ids(text, cache=tmp_path)
    assert tokens.with_name("notes.txt").exists()


def test_text_that_changes_while_it_is_tokenized_never_enters_the_cache(tmp_path, monkeypatch):
    (path := tmp_path / "a.txt").write_text("before")
    monkeypatch.setattr(ByteTokenizer, "save", lambda *_: path.write_text("after"))
    entries, key = [], cache.identity
    monkeypatch.setattr(cache, "identity", lambda *a: entries.extend(tmp_path.glob("cache/[!.]*/*.bin")) or key(*a))
    with pytest.raises(InputError, match="changed while it was tokenized"):
        ids(path, cache=tmp_path / "cache")
    assert not entries and not list(tmp_path.glob("cache/*/*.bin"))
