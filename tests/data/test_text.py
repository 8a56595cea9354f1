import gzip
import json
import random

import numpy as np
import pytest

from jaxhp.base.errors import InputError
from jaxhp.data.formats import records, text_files
from jaxhp.data.tokenizers import pieces
from jaxhp.data.tokenizers.tokenizer import load_tokenizer
from tests.data.files import ids, small_bpe

TEXTS = ["naïve\u2028 数据 🙂", "two\nlines"]
EXPECTED = [*TEXTS[0].encode(), 256, *TEXTS[1].encode()]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


@pytest.fixture(autouse=True, params=[5, 2**16])
def block(request, monkeypatch):
    """Small blocks end inside characters, line ends and lines."""
    monkeypatch.setattr(text_files, "_BLOCK", request.param)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.jsonl", LINES.encode()),
        ("mark.jsonl", LINES.encode("utf-8-sig")),
        ("joined.jsonl", b"".join(line.encode("utf-8-sig") + b"\n" for line in LINES.split("\n"))),
        ("windows.jsonl", LINES.replace("\n", "\r\n").encode("utf-16")),
        ("big-endian.ndjson", ("\ufeff" + LINES).encode("utf-16-be")),
        ("blank.json", ("\n" + LINES.replace("\n", '\n \n{"text": ""}\n')).encode()),
        ("old-mac.jsonl", LINES.replace("\n", "\r").encode()),
        ("no last 换行.JSONL", LINES.strip().encode()),
        ("packed.JSONL.GZ", gzip.compress(LINES.encode(), mtime=0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_lines_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert ids(tmp_path / name, cache=tmp_path / "cache") == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_each_text_file_is_a_document(tmp_path, encoding):
    (folder := tmp_path / "texts").mkdir()
    (folder / "2.TXT").write_text(TEXTS[0], encoding)
    (folder / "3.txt").write_text("", encoding)
    (folder / "10.txt.gz").write_bytes(gzip.compress(TEXTS[1].encode(encoding)))
    (folder / ".DS_Store").write_bytes(b"\0")
    (folder / "loop").symlink_to(folder)
    for names in [folder], [folder / "[0-9]*"], [folder / "2.TXT", folder / "10.txt.gz"]:
        assert ids(*names, cache=tmp_path / "cache") == EXPECTED


def test_a_text_keeps_its_own_line_ends(tmp_path):
    (tmp_path / "a.txt").write_bytes(content := b"four\r\ntwo\rthree\n\r")
    assert ids(tmp_path / "a.txt", cache=tmp_path / "cache") == list(content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\r\n\r\n{"text": "b', r"a.jsonl, line 3: broken JSON \(Unterminated.*column 10"),
        ("a.jsonl", b'{"body": "a"}', r"line 1: there is no field 'text' \(it has 'body'\)"),
        ("a.jsonl", b'{"text": null}', "line 1: the field 'text' is null"),
        ("a.jsonl", rb'{"text": "\ud83d"}', "line 1: .ud83d is half of a surrogate pair"),
        ("a.jsonl", b"[" * 50_000, "line 1: the JSON is nested too deeply"),
        ("a.jsonl", b"\n" + b"x" * 70_000, "line 2: it is longer than the limit"),
        ("a.jsonl", b'[{"text": "a"}]', "line 1: this is not a JSON object"),
        ("a.json", b'[{"text": "a"}, "b"]', "item 2: this is not a JSON object"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: broken JSON"),
        ("a.parquet", b"PAR1 text", "is not Parquet, or is truncated"),
        ("a.txt.bz2", b"text", "the bzip2 data is truncated or damaged"),
        ("a.txt.xz", b"text of some length", "the xz data is truncated or damaged"),
        ("a.tar.zst", b"", ".tar files are not read"),
        ("a.txt", b"\xef\xbb\xbfone\ntw\xe9 three", "a.txt, line 2: the byte at offset 9 is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\r\n' * 999 + b"\xe9 ", "a.jsonl, line 1,000: the byte at offset 14,985 is not"),
        ("a.txt", b"one\n" * 9999 + b"\0", "a.txt, line 10,000: it has a NUL byte"),
        ("a.txt", b"one two \xe6\x95", "the byte at offset 8 is not UTF-8"),
        ("a.txt", "one".encode("utf-16")[:-1], "the byte at offset 6 is not UTF-16"),
        ("a.tokens", b"\x05\x00\xe9\x01", "NUL byte, so it is probably a token file"),
        ("a.txt.gz", gzip.compress(b"some text", mtime=0)[:-6], "gzip data is truncated or damaged by offset 23"),
        ("a.txt", b"", "a.txt has no text"),
        ("a.YML", b"steps: 5", "goes before the flags"),
        ("a.jsonl.zst", b"", "the zstd data is truncated"),
        ("a.bin", b"123", "no whole number of uint16"),
        ("a.idx", b"", "its token file is not beside it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_place_and_the_cause(tmp_path, monkeypatch, name, content, message):
    for module in records, text_files:
        monkeypatch.setattr(module, "LONGEST_LINE", 60_000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        ids(tmp_path / name, tokenizer="bytes")


@pytest.mark.parametrize("family", ["gpt2", "prefixed", "llama"])
def test_a_long_text_in_pieces_gives_the_ids_of_the_whole(tmp_path, monkeypatch, family):
    monkeypatch.setattr(pieces, "PIECE", 200)
    words = ["the", "is", "a", " ", " ", "  ", "\n", "'s", ".", "<|endoftext|>"]
    text = "".join(random.Random(0).choices(words, k=4000)) + "the" * 400 + "the,is" * 200
    (tmp_path / "long.txt").write_text(text)
    tokenizer = load_tokenizer(small_bpe(tmp_path, family))
    assert len(list(pieces.pieces([text], tokenizer))) > 40
    np.testing.assert_equal(ids(tmp_path / "long.txt", tokenizer=tokenizer.name), tokenizer.encode(text))


def test_a_text_with_no_safe_cut_is_still_cut(tmp_path):
    text = "t" * (2 * pieces.LONGEST_PIECE)
    found = list(pieces.pieces([text], load_tokenizer(small_bpe(tmp_path))))
    assert found == [(text[: pieces.LONGEST_PIECE], 0)] * 2
