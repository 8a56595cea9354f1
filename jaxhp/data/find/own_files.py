"""Tells jaxhp's own run directories and caches from the data among which they lie."""

import re

from jaxhp.base.files.caches import cache_root
from jaxhp.base.files.remote import AnyPath
from jaxhp.base.files.runs import is_run

_CACHE_LOCK = re.compile(r"[0-9a-f]{32}\.lock")


def is_own(path: AnyPath) -> bool:
    """Whether `path` is a run directory, the folder of jaxhp's caches, or part of a data cache in any folder."""
    if _CACHE_LOCK.fullmatch(path.name):
        return True
    if not path.is_dir():
        return False
    if _CACHE_LOCK.fullmatch(f"{path.name}.lock") and path.with_name(f"{path.name}.lock").exists():
        return True
    return is_run(path) or path.resolve() == cache_root().resolve()
