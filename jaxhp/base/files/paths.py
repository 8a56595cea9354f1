"""Paths as users give them, and the few questions that `Path` and `RemotePath` answer in different ways."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxhp.base.errors import InputError, file_error
from jaxhp.base.files.remote import AnyPath, RemotePath, is_url
from jaxhp.base.urls import has_query

FileId = tuple[int, int] | str  # device and inode, which all links to a file share; or a URL


def absolute(path: str | os.PathLike[str]) -> str:
    """Makes `path` absolute, and expands `~`. Links are not followed, so messages keep the user's own names.

    A URL loses its login, which this process remembers, so that the result may be stored.
    """
    if re.search(r"://|^(s3|gs|hf):/", str(path)) and not os.path.exists(path):  # `Path` makes one slash of two
        if not is_url(path):
            raise InputError(f"{path} is a URL that jaxhp cannot open. It takes s3://, gs:// and, for data, hf://.")
        if has_query(str(path)):
            raise InputError(f"{path} has a query, which jaxhp cannot use. Give credentials in the environment.")
        return RemotePath(str(path).rstrip("/")).url
    return os.path.abspath(os.path.expanduser(path))


def as_path(name: str) -> AnyPath:
    return RemotePath(absolute(name)) if is_url(name) else Path(os.path.expanduser(name))


def local_folder(name: str | os.PathLike[str], setting: str) -> Path:
    if "://" in str(name):
        raise InputError(f"{setting} is the URL {name}, but must be a folder. Write to a disk, and copy that there.")
    return Path(absolute(name))


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turns a failure to read the file `name` into a message with its cause."""
    try:
        yield
    except OSError as error:
        check = "the URL, the credentials and the endpoint" if is_url(name) else "the path"
        message = f"cannot read {error.filename or name} ({error.strerror or error}). Check {check}."
        raise file_error(error, message) from None


def listed(path: AnyPath, is_glob: bool = False) -> AnyPath:
    """One that can be walked with no request for each file: see `RemotePath.listed`. One on a disk stays as it is."""
    return path.listed(is_glob) if isinstance(path, RemotePath) else path


def lexists(path: AnyPath) -> bool:
    return path.exists() if isinstance(path, RemotePath) else os.path.lexists(path)


def refuse_broken_link(path: AnyPath) -> None:
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} links to {os.readlink(str(path))}, which is not there. Mend it.") from None


def file_id(path: AnyPath) -> FileId:
    if isinstance(path, RemotePath):
        return path.url
    with reading(path):
        status = path.stat()
    return status.st_dev, status.st_ino


def version(path: AnyPath) -> tuple[object, ...]:
    """Says which file this is, and changes whenever the file does."""
    if isinstance(path, RemotePath):
        return path.url, path.stat().version
    status = path.stat()
    # The change time moves with every write, even one that puts the modification time back.
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
