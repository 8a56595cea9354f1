import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from jaxhp.base.errors import InputError
from jaxhp.cli import main
from jaxhp.data.prepare import cache, preparing
from tests.data.files import corpus, ids, small_bpe, tokenizer_file


def prepare(*words):
    assert main(["prepare", *map(str, words)]) == 0


@pytest.mark.parametrize(("vocab", "dtype"), [(65_536, "uint16"), (65_537, "uint32")])
def test_large_ids_survive(tmp_path, vocab, dtype):
    model = {"type": "WordLevel", "vocab": {f"w{n}": n for n in range(vocab)}, "unk_token": "w0"}
    name = tokenizer_file(tmp_path, model=model, pre_tokenizer={"type": "Whitespace"}, added_tokens=[])
    wanted = [n for n in (1, 65_535, 65_536) if n < vocab]
    (tmp_path / "a.txt").write_text(" ".join(f"w{n}" for n in wanted))
    prepare(tmp_path / "a.txt", "--tokenizer", name, "--out", tmp_path / "out")
    assert np.fromfile(tmp_path / "out/tokens.bin", dtype).tolist() == wanted
    assert ids(tmp_path / "out", tokenizer="none", vocab=vocab) == wanted


def test_prepared_folders_carry_their_tokenizer_and_join_as_their_texts_do(tmp_path, text):
    name, out = small_bpe(tmp_path), tmp_path / "out"
    out.mkdir()
    prepare(text, "--tokenizer", name, "--out", out)
    assert ids(out, text, out) == ids(text, text, text, tokenizer=name)
    with pytest.raises(InputError, match=r"out was prepared with the tokenizer .* not the same as bytes"):
        ids(out, tokenizer="bytes")
    os.truncate(out / "tokens.bin", 100)
    with pytest.raises(InputError, match=r"tokens\.bin ends at offset 100, .* truncated"):
        ids(out)
    (out / "jaxhp-data.json").write_text(json.dumps({"format": 4}))
    with pytest.raises(InputError, match="has format 4"):
        ids(out)


def test_refusals_leave_nothing_and_overwrite_nothing(tmp_path, text, refusal):
    (bad := tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{')
    out = ["--out", tmp_path / "out"]
    assert "line 2" in refusal(["prepare", text, bad, *out])
    assert "not an empty folder" in refusal(["prepare", text, "--out", tmp_path])
    assert "cannot be written" in refusal(["prepare", text, "--out", bad / "out"])
    assert "no input is JSON Lines" in refusal(["prepare", text, "--field", "body", *out])
    assert "has no files" in refusal(["prepare", tmp_path / "*.txt", *out])
    assert "not a tokenizer" in refusal(
        ["prepare", text, "--tokenizer", tokenizer_file(text.parent / "t", model=1), *out]
    )
    assert list(tmp_path.iterdir()) == [bad]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_kill_leaves_nothing_that_passes_for_whole(tmp_path, text, number):
    words = ["prepare", str(text), "--out", str(tmp_path / "out")]
    stop = f"tokenizer.Tokenizer.save = lambda *_: os.kill(os.getpid(), {number:d})"
    imports = "import os; from jaxhp import cli; from jaxhp.data.tokenizers import tokenizer"
    code = f"{imports}; {stop}; exit(cli.main({words}))"
    assert subprocess.run([sys.executable, "-c", code]).returncode in (143, -9)
    assert os.listdir(tmp_path) == [".out.partial"] * (number == signal.SIGKILL)
    assert main(words) == 0
    assert os.listdir(tmp_path) == ["out"]


def test_of_several_readers_one_fills_the_cache(tmp_path, text, monkeypatch):
    calls, real = [], cache.prepare
    monkeypatch.setattr(cache, "prepare", lambda *args, **more: calls.append(time.sleep(0.2)) or real(*args, **more))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: ids(text, cache=tmp_path), range(3))) == [list(text.read_bytes())] * 3
    assert len(calls) == 1


@pytest.mark.parametrize("hashed", [0, 2**26])
def test_the_cache_is_never_stale(tmp_path, monkeypatch, hashed):
    monkeypatch.setattr(preparing, "_HASHED", hashed)
    path, where = tmp_path / "a.jsonl", {"cache": tmp_path / "cache"}
    for word in "the is", "is the":
        path.write_text(json.dumps({"text": word, "other": "no"}))
        os.utime(path, (0, 0))
        assert ids(path, **where) == list(word.encode())
        time.sleep(0.02)  # a tick of the file system's clock
    assert ids(path, field="other", **where) == list(b"no")
    assert len(ids(path, tokenizer=small_bpe(tmp_path), **where)) == 2
    for tokens in tmp_path.glob("cache/*/tokens.bin"):
        os.truncate(tokens, 1)
    assert ids(path, **where) == list(b"is the")


def test_an_unwritable_cache(tmp_path, text, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(text))
    assert len(corpus().train) > 10**5 and not capsys.readouterr().err
    assert ids(text) == list(text.read_bytes()) and "cannot be written" in capsys.readouterr().err
    with pytest.raises(InputError, match="cannot be written"):
        ids(text, cache=text)


def test_progress_stays_off_standard_output(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("word " * 500_000)
    corpus(tmp_path / "a.txt", cache=tmp_path / "cache")
    printed = capsys.readouterr()
    assert not printed.out and "tokenizing MB 2/2" in printed.err


def test_a_short_file_is_refused_before_a_long_one_is_tokenized(tmp_path, text):
    (tmp_path / "short.txt").write_text("ab")
    with pytest.raises(InputError, match=r"short\.txt has 2 tokens, too few"):
        corpus(text, validation=tmp_path / "short.txt", cache=tmp_path / "cache")
    assert len(list(tmp_path.glob("cache/*/tokens.bin"))) == 1


@pytest.mark.slow
def test_memory_does_not_grow_with_the_input(tmp_path, text):
    code = "import sys; from jaxhp.cli import main; main(sys.argv[1:]); print(open('/proc/self/status').read())"
    if not Path("/proc/self/status").exists():
        pytest.skip("needs Linux")
    peaks = []
    for copies in 3_000, 30_000:
        (tmp_path / "a.txt").write_text(text.read_text() * copies)
        words = ["prepare", tmp_path / "a.txt", "--tokenizer", small_bpe(tmp_path), "--out", tmp_path / str(copies)]
        status = subprocess.check_output([sys.executable, "-c", code, *words], text=True)
        peaks.append(int(status.split("VmHWM:")[1].split()[0]))
    assert peaks[1] < 1.2 * peaks[0]
