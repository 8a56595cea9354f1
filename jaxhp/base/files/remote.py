"""Files in a bucket or on the Hugging Face Hub, through fsspec.

`RemotePath` has those of `pathlib.Path`'s methods that jaxhp uses. Unlike fsspec's own `exists` and `isdir`, none of
them takes a server's failure for a missing file: a run that cannot see its checkpoints must not start afresh.
"""

import errno
import io
import itertools
import os
import posixpath
import re
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from jaxhp.base.errors import InputError, first_line, require_extra
from jaxhp.base.terminal import warn
from jaxhp.base.urls import split_login

PATIENCE_SECONDS = 300.0  # with a server that has answered before
BLOCK = 2**23  # bytes that one request reads
WILDCARD = re.compile(r"[*?[]")
_PACKAGES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "hf": ("huggingface_hub", "")}  # and jaxhp's extra for each

Result = TypeVar("Result")
_answered: set[str] = set()  # the schemes whose servers have
_logins: dict[str, str] = {}  # those that URLs held, by `_store`


def is_url(name: object) -> bool:
    return str(name).partition("://")[0] in _PACKAGES and "://" in str(name)


class Status(NamedTuple):
    """What a server has said of a path. The first two are as in `os.stat_result`."""

    st_mode: int = 0  # for one that is not there
    st_size: int = 0
    version: str = ""  # of a file, which changes with it
    children: "dict[str, Status] | None" = None  # of a folder that has been listed, by name

    @classmethod
    def of(cls, info: dict[str, Any]) -> "Status":
        if info["type"] != "file":
            return cls(stat.S_IFDIR)
        version = next((info[name] for name in ("ETag", "etag", "generation", "blob_id") if info.get(name)), "")
        return cls(stat.S_IFREG, info["size"], f"{info['size']} {version}")


@dataclass(frozen=True)
class RemotePath:
    """A URL. Its methods raise OSError, whatever the client library raises.

    One that is `listed`, and any below it, answers from that listing whether it exists and what it holds.
    A login in the URL is taken out, and used for every path in that bucket.
    """

    url: str
    _status: Status | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        url, login = split_login(self.url)
        object.__setattr__(self, "url", url)
        if login:
            _logins[self._store] = login

    def __reduce__(self) -> tuple[type["RemotePath"], tuple[str, Status | None]]:
        """A worker process needs the login too."""
        login = _logins.get(self._store)
        return RemotePath, (f"{self.scheme}://{login}@{self.key}" if login else self.url, self._status)

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "RemotePath":
        children = self._status.children if self._status and "/" not in name else None
        return RemotePath(f"{self.url}/{name}", None if children is None else children.get(name, Status()))

    @property
    def name(self) -> str:
        return posixpath.basename(self.url)

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(posixpath.dirname(self.url)) if "/" in self.key else self

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self.key.split("/"))

    @property
    def scheme(self) -> str:
        return self.url.partition("://")[0]

    @property
    def key(self) -> str:
        """The URL without its scheme."""
        return self.url.partition("://")[2]

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def relative_to(self, folder: "RemotePath") -> Path:
        return Path(self.key).relative_to(folder.key)

    def resolve(self) -> "RemotePath":
        return self

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> Status:
        status = self._known()
        if not status.st_mode:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.url)
        return status

    def exists(self) -> bool:
        return bool(self._known().st_mode)

    def is_dir(self) -> bool:
        return stat.S_ISDIR(self._known().st_mode)

    def is_file(self) -> bool:
        return stat.S_ISREG(self._known().st_mode)

    def iterdir(self) -> Iterator["RemotePath"]:
        if self._status and self._status.children is not None:
            return (self / name for name in self._status.children)
        keys = {key.rstrip("/") for key in self._call(lambda store: store.ls(self.key, detail=False))}
        return (self / posixpath.basename(key) for key in sorted(keys - {self.key}))

    def files(self) -> list["RemotePath"]:
        """All those below this folder."""
        found = self._call(lambda store: store.find(self.key, detail=True))
        return [self._found(key, info) for key, info in found.items() if not key.endswith("/")]

    def listed(self, is_glob: bool = False) -> "RemotePath":
        """This path as it is now. For a glob, the folder in which it starts, as if that held only what it matches."""
        fixed = list(itertools.takewhile(lambda part: not (is_glob and WILDCARD.search(part)), self.parts))
        if is_glob:
            found = self._call(lambda store: store.glob(self.key, detail=True))
            matches = [self._found(key, info) for key, info in found.items()]
        else:
            matches = [RemotePath(self.url, self._known())]
            if not matches[0].is_dir():
                return matches[0]
        top: dict[str, Status] = {}
        for file in (file for match in matches for file in (match.files() if match.is_dir() else [match])):
            children = top
            for name in file.parts[len(fixed) : -1]:
                if children.get(name, Status()).children is None:  # a bucket may also have a file of that name
                    children[name] = Status(stat.S_IFDIR, children={})
                children = children[name].children  # type: ignore[assignment]
            children.setdefault(file.name, file.stat())
        return RemotePath(f"{self.scheme}://{'/'.join(fixed)}", Status(stat.S_IFDIR, children=top))

    def read_bytes(self) -> bytes:
        return self._call(lambda store: store.cat_file(self.key))

    def read_range(self, start: int, stop: int) -> bytes:
        return self._call(lambda store: store.cat_file(self.key, start=start, end=stop))

    def open(self, mode: str = "rb", buffering: int = -1) -> io.BufferedReader:
        """With no `buffering`, a read asks for no more than it needs."""
        assert mode == "rb"
        size = self.stat().st_size
        return io.BufferedReader(_Ranges(self, size), min(BLOCK, size + 1) if buffering else 1)

    def write_bytes(self, data: bytes, *, only_new: bool = False) -> None:
        """All of it or nothing. With `only_new`, raises FileExistsError if the file is there."""
        try:
            self._call(lambda store: store.pipe_file(self.key, data, mode="create" if only_new else "overwrite"))
        except OSError:
            if only_new and self.exists():  # the clients report it in several ways
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), self.url) from None
            raise

    def touch(self) -> None:
        self.write_bytes(b"")

    def unlink(self) -> None:
        with suppress(FileNotFoundError):
            self._call(lambda store: store.rm_file(self.key))

    def remove_files(self, but: "RemotePath") -> None:
        """Removes those below this folder, many to a request. S3 reports success even for those that it refuses."""
        if keys := [file.key for file in self.files() if file != but]:
            self._call(lambda store: store.rm(keys))
        for file in self.files():
            if file != but:
                file.unlink()

    def remove_if_empty(self) -> None:
        """In a bucket with a hierarchical namespace, a folder outlives its files."""
        if self.exists() and not self.files():
            with suppress(FileNotFoundError):
                self._call(lambda store: store.rm(self.key, recursive=True))

    def copy_to(self, other: "RemotePath") -> None:
        self._call(lambda store: store.cp_file(self.key, other.key))

    @property
    def _store(self) -> str:
        return f"{self.scheme}://{self.parts[0]}"

    @property
    def _credentials(self) -> dict[str, str]:
        """As the client takes them. With none it looks in the environment."""
        if not (login := _logins.get(self._store)):
            return {}
        user, _, secret = map(unquote, login.rpartition(":"))
        return {"key": user, "secret": secret} if self.scheme == "s3" else {"token": secret}

    def _found(self, key: str, info: dict[str, Any]) -> "RemotePath":
        return RemotePath(f"{self.scheme}://{key}", Status.of(info))

    def _known(self) -> Status:
        try:
            return self._status or Status.of(self._call(lambda store: store.info(self.key)))
        except FileNotFoundError:
            return Status()

    def _call(self, request: Callable[[Any], Result]) -> Result:
        """Makes a request of the URL's filesystem, and makes it again for as long as an outage may pass."""
        store, began, warned = _filesystem(self.scheme, **self._credentials), time.monotonic(), False
        while True:
            try:
                result = request(store)
                _answered.add(self.scheme)
                return result
            except Exception as error:  # each client has kinds of its own
                waited, cause = time.monotonic() - began, first_line(error, 160)
                if code := _refusal(error):
                    raise OSError(code, cause if code == errno.EACCES else os.strerror(code), self.url) from None
                is_bad_request = getattr(error, "errno", None) == errno.EINVAL
                if is_bad_request or self.scheme not in _answered or waited > PATIENCE_SECONDS:
                    raise OSError(errno.EIO, cause, self.url) from None
                if not warned:
                    warn(f"{self.url} does not answer ({cause}). Trying again for up to {PATIENCE_SECONDS:g} s.")
                warned = True
                time.sleep(min(1 + waited / 4, 10))


AnyPath = Path | RemotePath
SomePath = TypeVar("SomePath", Path, RemotePath, AnyPath)


def _refusal(error: Exception) -> int | None:
    """The error's number, if the server has answered and would answer so again."""
    if isinstance(error, FileNotFoundError | FileExistsError):
        return errno.ENOENT if isinstance(error, FileNotFoundError) else errno.EEXIST
    # Where the Hub's client has the status, and where gcsfs has it. For 403, gcsfs has only a word.
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)
    if isinstance(error, PermissionError) or status in (401, 403) or str(error).startswith("Forbidden"):
        return errno.EACCES
    return None


def _filesystem(scheme: str, **credentials: str) -> Any:
    require_extra(*_PACKAGES[scheme])
    import fsspec

    # Other processes write there too, so no listing stays true.
    return fsspec.filesystem(scheme, **credentials, **({} if scheme == "hf" else {"use_listings_cache": False}))


class _Ranges(io.RawIOBase):
    """A file that is read with one request for each range."""

    def __init__(self, file: RemotePath, size: int) -> None:
        self._file, self._size, self._position = file, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = min(len(buffer), self._size - self._position)
        if wanted <= 0:
            return 0
        data = self._file.read_range(self._position, self._position + wanted)
        if len(data) != wanted:
            raise InputError(f"{self._file} changed while it was read. Try again once it is written.")
        buffer[:wanted] = data
        self._position += wanted
        return wanted
