"""What kind of data a file holds, by its name and its first bytes."""

import functools
import os
import re
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from jaxhp.base.errors import InputError
from jaxhp.base.files.paths import listed, version
from jaxhp.base.files.remote import AnyPath, is_url
from jaxhp.data.formats import token_files
from jaxhp.data.formats.token_files import INDEXES, beside, ending_of, index_of

RECORD = "jaxhp-data.json"  # marks a prepared folder
TOKENS = "tokens.bin"

Kind = Literal[
    "text", "jsonl", "table", "parquet", "arrow", "prepared", "bare", "llm.c", "megatron", "numpy", "datatrove"
]

_COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz")
JSON_LINES = (".jsonl", ".jsonlines", ".jl", ".ndjson", ".json")
PARQUET = (".parquet", ".parq", ".pq", ".pqt")
TABLES = (".csv", ".tsv")
ARROW = ".arrow"
WITH_FIELDS = "JSON Lines, CSV, TSV, Parquet or Arrow"  # for messages
_PICKLES = (".pkl", ".pickle", ".pt", ".pth")
_PACKED = (".zip", ".tar", ".tgz", ".7z", ".pdf", ".docx")
_WORKBOOKS = (".xlsx", ".xls", ".ods")
_PART = re.compile(r"part-(\d+)-of-(\d+)")  # as `jaxhp prepare --part` names a folder
# By the ending of a file that only describes the tokens beside it.
_DATA_ENDINGS = {index: data for data, index in INDEXES.items()} | {".ds.metadata": ".ds", ".ds.loss": ".ds"}
_PREFIXED = (".bin", "_ids.npy", "_ids.npz", ".ds")


@dataclass(frozen=True)
class Input:
    path: AnyPath
    kind: Kind
    size: int  # bytes on disk

    @property
    def raw(self) -> bool:
        return self.kind == "text" or self.has_fields

    @property
    def has_fields(self) -> bool:
        return self.kind in ("jsonl", "table", "parquet", "arrow")


def part_name(number: int, count: int) -> str:
    return f"part-{number:05}-of-{count:05}"


def parts_beside(folder: AnyPath) -> int:
    """The number of parts in the set that `folder` is one of, or 0 if it is no part."""
    found = _PART.fullmatch(folder.name)
    return int(found[2]) if found else 0


def refuse_pointers(inputs: Iterable[Input]) -> None:
    if pointer := next((one for one in inputs if token_files.is_lfs_pointer(one.path, one.size)), None):
        raise InputError(f"{pointer.path} is a Git LFS pointer, and not the file itself. Fetch that with git lfs pull.")


def is_index(path: AnyPath) -> bool:
    return bool(ending_of(path, _DATA_ENDINGS))


def data_beside(path: AnyPath) -> AnyPath | None:
    """The token file meant by its index, or by the prefix that Megatron and PaddleNLP take."""
    if ending := ending_of(path, _DATA_ENDINGS):
        return beside(path, ending, [_DATA_ENDINGS[ending]])
    return None if path.exists() else beside(path, "", _PREFIXED)


def suffix_of(path: AnyPath) -> str:
    """The last one but for that of a compression."""
    name, compression = path.name.lower(), ending_of(path, _COMPRESSED)
    return os.path.splitext(name.removesuffix(compression))[1]


def is_tokens(path: AnyPath) -> bool:
    return suffix_of(path) in (".bin", ".npy", ".npz", ".ds", ".idx") or is_index(path)


def identify(path: AnyPath) -> Input:
    status = (path := listed(path)).stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is a pipe or a device. Save the data to a file.")
    kind = _remote_kind(path, version(path)) if is_url(path) else _kind(path, status.st_size)
    return Input(path, kind, status.st_size)


@functools.cache
def _remote_kind(path: AnyPath, version: object) -> Kind:
    """A start lists its inputs several times, and telling a token file's kind takes requests."""
    return _kind(path, path.stat().st_size)


def _kind(path: AnyPath, size: int) -> Kind:
    suffix = suffix_of(path)
    if suffix in _PICKLES:
        raise InputError(f"{path} is a pickle, which could run code and is never loaded. Name the token files only.")
    if suffix in _PACKED:
        raise InputError(f"{path}: {suffix} files are not read. Convert it to text, JSON Lines or Parquet.")
    if suffix in _WORKBOOKS:
        raise InputError(f"{path}: {suffix} files are not read. Save the sheet as CSV, in UTF-8.")
    is_plainly_named = is_url(path) and suffix in (*JSON_LINES, *TABLES, ARROW, ".txt", *PARQUET)  # saves a request
    if not is_tokens(path) and not is_plainly_named and token_files.is_parquet(path, size):
        return "parquet"
    if not is_tokens(path) and suffix not in (*PARQUET, ARROW):
        return "jsonl" if suffix in JSON_LINES else "table" if suffix in TABLES else "text"
    if compression := ending_of(path, _COMPRESSED):
        what = "Parquet" if suffix in PARQUET else "Arrow" if suffix == ARROW else "token"
        tool = " with gunzip" if compression == ".gz" else ""
        raise InputError(f"{path} is a compressed {what} file, which cannot be read at random. Unpack it{tool}.")
    if is_index(path):
        raise InputError(f"{path} is an index, but its token file is not beside it. Copy both.")
    return "parquet" if suffix in PARQUET else "arrow" if suffix == ARROW else _token_kind(path, suffix)


def _token_kind(path: AnyPath, suffix: str) -> Kind:
    if suffix == ".ds":
        return "datatrove" if index_of(path) else "bare"
    if suffix == ".npy" and not index_of(path) and not token_files.has_numpy_header(path):  # as Dolma writes them
        return "bare"
    if suffix != ".bin":
        return "numpy"
    if path.name == TOKENS and path.with_name(RECORD).exists():
        return "prepared"
    if index_of(path):
        return "megatron"
    if path.name == TOKENS and parts_beside(path.parent):
        raise InputError(f"{path.parent} lacks its {RECORD}. Copy all of the part.")
    return "llm.c" if token_files.has_llmc_header(path) else "bare"
