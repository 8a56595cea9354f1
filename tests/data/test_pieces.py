"""Preparing many files: side by side, on several hosts and after a kill. And the cache's limit."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from jaxhp.base.errors import InputError
from jaxhp.cli import main
from jaxhp.data.prepare import cache, preparing
from jaxhp.data.tokenizers.tokenizer import load_tokenizer
from tests import chats
from tests.data.files import corpus, ids


def prepare(*words):
    return main(["prepare", *map(str, words)])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".npz"}


@pytest.fixture
def shards(tmp_path):
    """Five files, of which the first and the third are empty."""
    (folder := tmp_path / "shards").mkdir()
    for n in range(5):
        chats.write_lines(
            folder / f"{n}.jsonl", [{"text": f"file {n}, line {k}"} for k in range(9 * (n not in (0, 2)))]
        )
    return folder


@pytest.mark.parametrize("flags", [["--processes", "1", "--start-token"], ["--processes", "2"]], ids=str)
def test_pieces_give_the_files_of_one_pass(tmp_path, shards, monkeypatch, flags):
    words = [shards, "--tokenizer", chats.write_tokenizer(tmp_path / "tokenizer"), *flags, "--out"]
    assert prepare(*words, tmp_path / "whole") == 0
    monkeypatch.setattr(preparing, "PIECE_BYTES", 0)
    assert prepare(*words, tmp_path / "pieces") == 0
    assert contents(tmp_path / "pieces") == contents(tmp_path / "whole")
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("way", ["one pass", "pieces", "prepared apart"])
def test_rendered_text_gets_no_second_start_or_end(tmp_path, monkeypatch, way):
    tokenizer, end = chats.write_tokenizer(tmp_path / "tokenizer"), "<|endoftext|>"
    texts = [f"<s>a{end}", f"b{end}\n", "<s>c", "d"]
    paths = [chats.write_lines(tmp_path / f"{n}.jsonl", [{"text": text}]) for n, text in enumerate(texts)]
    monkeypatch.setattr(preparing, "PIECE_BYTES", 0 if way == "pieces" else 2**20)
    groups = [[path] for path in paths] if way == "prepared apart" else [paths]
    flags = ["--tokenizer", tokenizer, "--start-token", "--processes", 1]
    assert not any(prepare(*group, *flags, "--out", tmp_path / f"out{n}") for n, group in enumerate(groups))
    found = load_tokenizer(str(tokenizer)).decode(ids(tmp_path / "out*"))
    assert found == f"<s>a{end}<s>b{end}\n<s>c{end}<s>d"


def test_pieces_of_conversations_give_the_windows_of_one_pass(tmp_path, monkeypatch):
    tokenizer = chats.write_tokenizer(tmp_path / "tokenizer", chats.REWRITING)
    rows = [
        [{"messages": chats.turns("a" * n, "x|b", "c", "y|d")}, {"messages": chats.turns("alone")}] for n in (1, 2, 3)
    ]
    words = [chats.write_lines(tmp_path / f"{n}.jsonl", lines) for n, lines in enumerate(rows)]
    words += ["--tokenizer", tokenizer, "--processes", 1, "--out"]
    assert prepare(*words, tmp_path / "whole") == 0
    monkeypatch.setattr(preparing, "PIECE_BYTES", 0)
    assert prepare(*words, tmp_path / "pieces") == 0
    found, expected = (corpus(tmp_path / name, context=128) for name in ("pieces", "whole"))
    assert (found.fingerprint, found.conversations) == (expected.fingerprint, 3)


def test_a_killed_prepare_goes_on_from_the_pieces_that_were_done(tmp_path, shards, monkeypatch, capsys):
    code = f"""import os, jaxhp.cli
from jaxhp.data.prepare import preparing
preparing.PIECE_BYTES, write, calls = 0, preparing._write, []
preparing._write = lambda *args: os.kill(os.getpid(), 9) if len(calls) == 3 else calls.append(0) or write(*args)
jaxhp.cli.main(["prepare", "{shards}", "--processes", "1", "--out", "{tmp_path}/out"])"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    monkeypatch.setattr(preparing, "PIECE_BYTES", 0)
    assert prepare(shards, "--processes", 1, "--out", tmp_path / "out") == 0
    assert "3 of 5 pieces are tokenized already" in capsys.readouterr().out
    assert ids(tmp_path / "out") == ids(shards) and not list(tmp_path.glob(".*"))


def test_pieces_of_inputs_that_have_changed_since_are_not_used(tmp_path, shards, monkeypatch, refusal):
    monkeypatch.setattr(preparing, "PIECE_BYTES", 0)
    (shards / "4.jsonl").write_text("{broken")
    assert "4.jsonl, line 1: broken JSON" in refusal(["prepare", shards, "--processes", 2, "--out", tmp_path / "out"])
    for name in "1.jsonl", "4.jsonl":
        chats.write_lines(shards / name, [{"text": "mended"}])
    assert prepare(shards, "--processes", 1, "--out", tmp_path / "out") == 0
    assert ids(tmp_path / "out") == ids(shards)


def test_the_parts_of_several_hosts_are_one_data_set_once_all_are_there(tmp_path, shards, refusal, capsys):
    assert prepare(shards, "--part", "1/2", "--out", tmp_path / "out") == 0
    with pytest.raises(InputError, match=r"lacks 1 of its 2 parts.*--part 0/2"):
        ids(tmp_path / "out")
    assert ids(tmp_path / "out/*") and "lacks 1 of its 2 parts" in capsys.readouterr().err
    assert prepare(shards, "--part", "0/2", "--out", tmp_path / "out") == 0
    assert prepare(shards, "--part", "0/2", "--out", tmp_path / "out") == 0  # it is done already
    assert ids(tmp_path / "out") == ids(shards)
    assert prepare(shards, "--part", "1/3", "--out", tmp_path / "out") == 0
    with pytest.raises(InputError, match="parts of two splits"):
        ids(tmp_path / "out/*")
    for part, message in {"2/2": "I from 0 to N - 1", "0/6": "a part is whole files, and there are 5"}.items():
        assert message in refusal(["prepare", shards, "--part", part, "--out", tmp_path / "other"])


def test_parts_of_different_lists_of_files_are_refused(tmp_path, shards):
    assert prepare(shards, "--part", "0/2", "--out", tmp_path / "out") == 0
    (shards / "4.jsonl").unlink()
    assert prepare(shards, "--part", "1/2", "--out", tmp_path / "out") == 0
    with pytest.raises(InputError, match="part-00001-of-00002 was prepared from other files"):
        ids(tmp_path / "out")


def test_past_its_size_the_cache_drops_the_oldest_entry_that_no_run_is_reading(tmp_path, monkeypatch):
    def use(name, gigabytes=1):
        """As a process of its own would."""
        monkeypatch.setattr(cache, "_in_use", set())
        (tmp_path / name).write_text(name * 50_000)
        time.sleep(0.02)
        return corpus(tmp_path / name, cache=tmp_path / "cache", cache_size=gigabytes)

    def kept():
        return sorted(chr(path.read_bytes()[0]) for path in tmp_path.glob("cache/*/tokens.bin"))

    running = use("a")
    for name in "bcdb":
        use(name)
    os.mkdir(mine := tmp_path / "cache" / ("0" * 32))
    (mine / "notes.txt").write_text("x" * 10**6)
    use("e", gigabytes=450e-6)  # room for four
    assert kept() == ["a", "b", "d", "e"]
    use("f", gigabytes=1e-9)
    assert kept() == ["a", "f"] and (mine / "notes.txt").exists()
    assert running.batch(0, np.arange(1)).ids.max() == ord("a")
