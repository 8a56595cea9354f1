"""Paths as users give them."""

import os
import re
from pathlib import Path

from jaxhp.base.errors import InputError
from jaxhp.base.files.remote import AnyPath, RemotePath, is_url
from jaxhp.base.urls import has_query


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
