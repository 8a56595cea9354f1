"""Data as it is published: Parquet, compressed, in JSON arrays, and behind URLs."""

import bz2
import datetime
import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.dirfs import DirFileSystem

from jaxhp.base.errors import InputError, RunError
from jaxhp.base.files import remote
from jaxhp.cli import main
from jaxhp.data.find.inputs import find_inputs
from jaxhp.data.formats import expansion, records
from tests import chats
from tests.data import files
from tests.data.files import corpus, ids

RELEASED_RUN = Path(__file__).parents[1] / "released/format-1/run"
TEXTS = [f"{n}: naïve\r\n\u2028𝄞" * (n % 7) for n in range(700)]  # several of Parquet's batches, with empty ones
ROWS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
EXPECTED = [token for text in filter(None, TEXTS) for token in (256, *text.encode())][1:]


def parquet(path, rows=ROWS, **options):
    pq.write_table(pa.Table.from_pylist(rows), path, **options)
    return path


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


WRITERS = {
    "a.jsonl": lambda path: path.write_bytes(LINES),
    "a.parquet": parquet,
    "B.PARQUET": lambda path: parquet(path, row_group_size=100, compression="zstd", write_page_checksum=True),
    "a.jsonl.zst": lambda path: path.write_bytes(zstd(LINES[:1000]) + zstd(LINES[1000:])),  # two frames
    "a.json.zstd": lambda path: path.write_bytes(zstd(LINES)),
    "a.jsonl.bz2": lambda path: path.write_bytes(bz2.compress(LINES)),
    "a.jsonl.xz": lambda path: path.write_bytes(lzma.compress(LINES)),
    "array.json": lambda path: path.write_text("\n" + json.dumps(ROWS, indent=2), "utf-16"),
    "array.json.zst": lambda path: path.write_bytes(zstd(json.dumps(ROWS).encode())),
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_same_documents_give_the_same_tokens(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert ids(tmp_path / name) == EXPECTED


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "a.jsonl"])
def test_a_file_that_is_cut_short_is_refused_by_name(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InputError, match=f"{name}.*(truncated|broken JSON)"):
        ids(path)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"content": "a", "url": "b"}], r"row 1: there is no field 'text' \(it has 'content', 'url'\)"),
        ([{"text": "a"}] * 300 + [{"text": None}], "row 301: the field 'text' is null"),
        ([{"text": datetime.date(2020, 1, 1)}], "row 1: the field 'text' is .datetime"),
        ([{"text": "a" * 2**14}] * 300, "unpacks to over 100 times its size"),
    ],
    ids=["no column", "null", "date", "bomb"],
)
def test_bad_parquet_is_refused_with_its_row(tmp_path, monkeypatch, rows, message):
    monkeypatch.setattr(expansion, "_ALLOWANCE", 2**16)
    with pytest.raises(InputError, match=message):
        ids(parquet(tmp_path / "a.parquet", rows, dictionary_pagesize_limit=2**22))


def test_a_json_array_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "LONGEST_ARRAY", 1000)
    WRITERS["array.json"](tmp_path / "a.json")
    with pytest.raises(InputError, match="over 1,000 characters"):
        ids(tmp_path / "a.json", cache=tmp_path / "cache")


def test_a_downloaded_data_set_is_read_without_its_card(tmp_path, capsys):
    parquet(tmp_path / "part-1.parquet", ROWS[:300])
    parquet(tmp_path / "part-2.parquet", ROWS[300:])
    (tmp_path / "README.md").write_text("# A card")
    (tmp_path / "_SUCCESS").touch()
    assert ids(tmp_path) == EXPECTED
    assert f"README.md, {tmp_path}/_SUCCESS will be left out" in capsys.readouterr().err


def test_conversations_in_parquet_are_those_in_json_lines(tmp_path):
    rows = [{"messages": chats.turns(f"{n}+{n}", str(2 * n)), "when": datetime.date(2020, 1, 1)} for n in range(9)]
    paths = parquet(tmp_path / "a.parquet", rows), chats.sums(tmp_path / "a.jsonl", 9)
    tokenizer = str(chats.write_tokenizer(tmp_path / "tokenizer"))
    found, expected = (corpus(path, tokenizer=tokenizer, context=64) for path in paths)
    assert found.fingerprint == expected.fingerprint and found.conversations == 9


def test_parquet_adds_no_null_fields_to_a_tools_arguments(tmp_path):
    rows = [{"messages": [{"tool_calls": [{"arguments": arguments}]}]} for arguments in ({"x": 1}, {"y": "z"})]
    [source] = find_inputs([str(parquet(tmp_path / "a.parquet", rows))], print)
    assert [record for _, record in records.records(source, ["messages"], int)] == rows


@pytest.mark.parametrize("name", ["a.pq", "a.parquet.gzip", "a.parquet.zst", "000000_0", "a.jsonl"])
def test_parquet_is_read_under_any_name(tmp_path, name):
    assert ids(parquet(tmp_path / name)) == EXPECTED


def test_a_dictionary_counts_once_towards_the_limit_on_unpacking(tmp_path, monkeypatch):
    monkeypatch.setattr(expansion, "_ALLOWANCE", 0)
    monkeypatch.setattr(records, "_ROWS", 2)
    texts = [np.random.default_rng(n).bytes(50).hex() for n in range(900)]
    pq.write_table(pa.table({"text": pa.array(texts).dictionary_encode()}), tmp_path / "a.parquet")
    assert ids(tmp_path / "a.parquet") == [token for text in texts for token in (256, *text.encode())][1:]


@pytest.mark.parametrize("column", ["crawled", "text"])
def test_a_column_of_nanoseconds_gives_a_message(tmp_path, column):
    times = pa.array([1_700_000_000_123_456_789], pa.timestamp("ns"))
    pq.write_table(pa.table({"content": ["a"], column: times}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"row 1: .*(field|column)"):
        ids(tmp_path / "a.parquet")


def test_parquets_json_type_and_maps_give_objects(tmp_path):
    stored = pa.array([['{"default": null}', '"text"']]).cast(pa.list_(pa.json_()))
    options = pa.array([[("enable_thinking", False)]], pa.map_(pa.string(), pa.bool_()))
    pq.write_table(pa.table({"tools": stored, "options": options}), tmp_path / "a.parquet")
    [source] = find_inputs([str(tmp_path / "a.parquet")], print)
    [(_, record)] = records.records(source, ["tools", "options"], int)
    assert record == {"tools": [{"default": None}, "text"], "options": {"enable_thinking": False}}


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz", "a.parquet", "a.bin"])
def test_a_git_lfs_pointer_is_refused(tmp_path, name):
    (tmp_path / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n")
    with pytest.raises(InputError, match="Git LFS pointer"):
        ids(tmp_path / name, tokenizer="bytes")


def test_json_lines_under_another_name_are_not_learned_as_text(tmp_path):
    with pytest.raises(InputError, match="holds JSON Lines"):
        ids(chats.sums(tmp_path / "a.txt"))


def test_dolmas_headerless_npy_takes_the_given_dtype(tmp_path):
    tokens = np.arange(70_000, 70_100, dtype="<u4")
    assert ids(*files.dolma(tmp_path / "x", tokens), tokenizer="none", vocab=2**17, dtype="uint32") == tokens.tolist()


@pytest.mark.parametrize("url", ["s3://bucket/web", "s3://bucket/web/", "s3://bucket/web/*", "s3://bucket/**/part*"])
def test_a_remote_folder_or_glob_gives_the_tokens_of_its_files(bucket, url, monkeypatch):
    monkeypatch.setattr(remote, "BLOCK", 500)
    (bucket / "web").mkdir()
    parquet(bucket / "web/part-2.parquet", ROWS[:300])
    (bucket / "web/part-10.jsonl.zst").write_bytes(zstd(b"".join(LINES.splitlines(True)[300:])))
    (bucket / "web/.hidden").mkdir()
    (bucket / "web/.hidden/part-3.txt").write_text("hidden")
    assert ids(url, cache=bucket.parent / "cache") == EXPECTED


@pytest.mark.parametrize("write", files.DTYPES)
def test_remote_token_files_are_fetched_with_their_index(bucket, write):
    tokens = np.arange(3, 53, dtype="<u2")
    write(bucket / "x", tokens)
    assert ids("s3://bucket", tokenizer="none", vocab=60, cache=bucket.parent / "cache") == tokens.tolist()


def test_a_remote_prepared_folder_brings_its_tokenizer_and_is_fetched_once(bucket, text, tmp_path, capsys):
    name = files.small_bpe(tmp_path)
    assert main(["prepare", str(text), "--tokenizer", name, "--out", str(bucket / "prepared")]) == 0
    WRITERS["a.jsonl"](tmp_path / "a.jsonl")
    assert main(["prepare", str(tmp_path / "a.jsonl"), "--out", str(bucket / "prepared/val")]) == 0
    for _ in range(2):
        assert ids("s3://bucket/prepared", cache=tmp_path / "cache") == ids(text, tokenizer=name)
    assert capsys.readouterr().err.count("fetching") == 1


@pytest.mark.parametrize("name", ["", "/*"])
def test_a_bucket_gives_the_files_of_a_disk_with_no_request_for_each(bucket, monkeypatch, name):
    shutil.copytree(RELEASED_RUN, bucket / "web/runs/first")
    for file in "a[1].txt", ".git/b.txt", "texts/__pycache__/c.txt", *(f"texts/{n}/d.txt" for n in range(30)):
        (bucket / "web" / file).parent.mkdir(parents=True, exist_ok=True)
        (bucket / "web" / file).write_text("text")
    expected = [one.path.relative_to(bucket) for one in find_inputs([f"{bucket}/web{name}"], print)]
    call, requests = remote.RemotePath._call, []
    monkeypatch.setattr(remote.RemotePath, "_call", lambda *given: requests.append(given) or call(*given))
    assert [Path(*one.path.parts[1:]) for one in find_inputs([f"s3://bucket/web{name}"], print)] == expected
    assert len(expected) == 31 and len(requests) <= 4


def test_a_remote_file_that_shrinks_while_it_is_read_is_refused(bucket):
    (bucket / "a.txt").write_text("long enough")
    with remote.RemotePath("s3://bucket/a.txt").open() as file, pytest.raises(InputError, match="changed while"):
        (bucket / "a.txt").write_text("short")
        file.read()


def test_a_server_that_fails_is_not_taken_for_a_missing_file(bucket, text, monkeypatch):
    shutil.copy(text, bucket / "a.txt")
    with pytest.raises(InputError, match=r"cannot read s3://bucket/b\.txt \(No such file"):
        ids("s3://bucket/b.txt")

    def fail(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(DirFileSystem, "info", fail)
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0)
    with pytest.raises(RunError, match=r"cannot read s3://bucket/a.txt \(no route\)"):
        ids("s3://bucket/a.txt")
