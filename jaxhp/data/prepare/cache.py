"""Raw inputs that are tokenized once, and remote token files that are fetched once."""

import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from jaxhp.base.config.settings import DataSettings
from jaxhp.base.errors import InputError
from jaxhp.base.files.caches import cache_root
from jaxhp.base.files.locks import lock
from jaxhp.base.files.paths import listed, local_folder, reading, version
from jaxhp.base.files.remote import BLOCK, AnyPath
from jaxhp.base.files.staging import OccupiedError, staged
from jaxhp.base.terminal import byte_size, say, warn
from jaxhp.data.find.kinds import Input
from jaxhp.data.formats.disk import DiskArray, blocks
from jaxhp.data.formats.reading import Reading
from jaxhp.data.formats.token_files import INDEXES, ending_of, index_of
from jaxhp.data.prepare.prepared import FILES, Prepared, read_prepared
from jaxhp.data.prepare.preparing import identity, prepare
from jaxhp.data.tokenizers.tokenizer import Tokenizer

_ENTRY = re.compile(r"[0-9a-f]{32}")
_FETCHED = re.compile(r"fetched.*")  # the name of a fetched token file, and of its index

Content = TypeVar("Content")
_in_use: set[Path] = set()  # the entries that this process has opened


@dataclass(frozen=True)
class Cache:
    """A folder of entries. Past its `limit` in bytes, `trim` removes those that were used longest ago."""

    root: Path
    limit: float
    is_default: bool = False

    @classmethod
    def of(cls, settings: DataSettings) -> "Cache":
        root = local_folder(settings.cache, "data.cache") if settings.cache else cache_root() / "data"
        return cls(root, settings.cache_size * 1e9, not settings.cache)

    def tokens(self, inputs: Sequence[Input], tokenizer: Tokenizer, options: Reading) -> Prepared:
        with redirect_stdout(sys.stderr):  # standard output may be JSON
            try:
                return self._tokenized(inputs, tokenizer, options)
            except OSError as error:
                problem = self._unwritable(error)
            if self.is_default and not os.access(self.root, os.W_OK):
                warn(f"{problem}, so the text is tokenized at every start. Choose another --data.cache")
                with suppress(OSError), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                    tokens, index = replace(self, root=Path(scratch))._tokenized(inputs, tokenizer, options)
                    assert isinstance(tokens, DiskArray)
                    return Prepared(tokens if tokens.kept_open else np.concatenate(list(blocks(tokens))), index)
        raise InputError(f"{problem}. Choose another --data.cache.")

    def on_disk(self, source: Input) -> Path:
        """A token file's path or, if it is remote, that of a copy with its index or prepared folder around it."""
        if isinstance(source.path, Path):
            return source.path
        with reading(source.path):
            files = _with_companions(source.path, source.kind == "prepared")
        key = hashlib.sha256(repr(list(map(version, files.values()))).encode()).hexdigest()[:32]

        def checked(entry: Path) -> Path:
            if any((entry / name).stat().st_size != file.stat().st_size for name, file in files.items()):
                raise InputError(f"{entry} is damaged. Remove it.")
            return entry / next(iter(files))

        try:
            with redirect_stdout(sys.stderr):
                return self._entry(key, f"fetch {source.path}", checked, partial(_fetch, files))
        except OSError as error:
            raise InputError(f"{self._unwritable(error)}. Choose another --data.cache.") from None

    def _tokenized(self, inputs: Sequence[Input], tokenizer: Tokenizer, options: Reading) -> Prepared:
        key = identity(inputs, tokenizer, options)

        def require_unchanged() -> None:
            if identity(inputs, tokenizer, options) != key:
                more = " or a file after it" if inputs[1:] else ""
                raise InputError(
                    f"{inputs[0].path}{more} changed while it was tokenized. Try again once it is written."
                )

        fill = partial(prepare, inputs, tokenizer, options, check=require_unchanged)
        return self._entry(key, f"tokenize {inputs[0].path}", read_prepared, fill)

    def _entry(self, key: str, job: str, read: Callable[[Path], Content], fill: Callable[[Path], object]) -> Content:
        entry = self.root / key
        _in_use.add(entry)
        with suppress(OSError):
            os.utime(entry)
        with suppress(InputError, OSError):
            return read(entry)  # needs no lock, so a read-only cache serves

        self.root.mkdir(parents=True, exist_ok=True)
        with entry.with_suffix(".lock").open("ab") as file:
            # The lock only saves work. Processes that it does not reach each do it, and all take the first result.
            try:
                lock(file)
            except BlockingIOError:
                say(f"waiting for another process to {job}")
                lock(file, wait=True)
            if os.path.lexists(entry):
                with suppress(InputError, OSError):
                    return read(entry)
                _remove_damaged(entry)
            with suppress(OccupiedError):
                fill(entry)
            return read(entry)

    def trim(self) -> None:
        """Call it once all of a run's data is open, so that it removes nothing that the run is about to need."""
        entries: dict[Path, tuple[float, int]] = {}  # when each was used, and its bytes
        for entry in self.root.glob("*"):
            with suppress(OSError):
                if _ENTRY.fullmatch(entry.name) and entry.with_suffix(".lock").exists() and _is_ours(entry):
                    entries[entry] = entry.stat().st_mtime, sum(path.stat().st_size for path in entry.iterdir())
        total = sum(size for _, size in entries.values())
        for entry in sorted(entries.keys() - _in_use, key=entries.__getitem__):
            if total <= self.limit:
                break
            with suppress(OSError), ExitStack() as files:
                for path in entry.iterdir():
                    lock(files.enter_context(path.open("r+b")))  # fails if a run is reading it
                _remove(entry)
                total -= entries[entry][1]
                warn(f"removed {byte_size(entries[entry][1])} from {self.root}, to keep within data.cache_size")
        if total > self.limit:
            warn(f"{self.root} holds {byte_size(total)}, past data.cache_size, as all that is left is in use.")

    def _unwritable(self, error: OSError) -> str:
        return f"the cache {self.root} cannot be written ({error.strerror or error})"


def _with_companions(path: AnyPath, is_prepared: bool) -> dict[str, AnyPath]:
    """A token file first, and then those that it is read with, each by the name of its copy."""
    if is_prepared:
        return {path.name: path} | {file.name: file for file in listed(path.parent).iterdir() if file.name in FILES}
    ending = ending_of(path, INDEXES) or os.path.splitext(path.name)[1]
    files = {f"fetched{ending}": path}
    if index := index_of(path):
        files[f"fetched{INDEXES[ending]}"] = listed(index)
    return files


def _fetch(files: dict[str, AnyPath], entry: Path) -> None:
    first = next(iter(files))
    say(f"fetching {files[first]} ({byte_size(files[first].stat().st_size)})")
    with staged(entry, first) as draft:
        for name, file in files.items():
            with (draft / name).open("wb") as copy:
                copy.writelines(_download(file))


def _download(file: AnyPath) -> Iterator[bytes]:
    with reading(file), file.open("rb", buffering=0) as content:
        while block := content.read(4 * BLOCK):
            yield block


def _is_ours(entry: Path) -> bool:
    return not entry.is_symlink() and all(name in FILES or _FETCHED.fullmatch(name) for name in os.listdir(entry))


def _remove(entry: Path) -> None:
    for name in os.listdir(entry):
        (entry / name).unlink(missing_ok=True)
    entry.rmdir()


def _remove_damaged(entry: Path) -> None:
    with suppress(FileNotFoundError):  # another host was quicker
        if not _is_ours(entry):
            raise InputError(
                f"the cache entry {entry} is damaged, and is a link or holds files that jaxhp did not write. "
                "Move it away."
            )
        _remove(entry)
