"""Reading one tree of saved arrays, and telling damage from a fault of the storage."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxhp.base.errors import RunError
from jaxhp.base.files.remote import AnyPath, RemotePath
from jaxhp.base.runtime import cluster
from jaxhp.core.weights import Arrays
from jaxhp.run.store.forms import Form
from jaxhp.run.store.manifest import DamagedError


def read_tree(path: AnyPath, name: str, form: Form, checksums: Mapping[str, int]) -> Arrays:
    """Reads those arrays of the tree `name` that `form` has, which may be fewer than it has `checksums` for.

    Raises DamagedError only if a second reading fails too: a fault of the storage may pass, and damage stays.
    """
    try:
        return _read_once(path, name, form, checksums)
    except DamagedError:
        return _read_once(path, name, form, checksums)


def _read_once(path: AnyPath, name: str, form: Form, checksums: Mapping[str, int]) -> Arrays:
    from jaxhp.run.store import bucket_io, orbax_io

    saved, problem = {}, None
    try:
        if isinstance(path, RemotePath):
            saved = bucket_io.read(path / name, form.saved)
        else:
            saved = orbax_io.read(path / name, form.saved, partly=len(form.saved) < len(checksums))
    except (MemoryError, jax.errors.JaxRuntimeError):
        raise  # not the checkpoint's fault
    except Exception as error:  # Orbax raises bare Exceptions
        io: Any = bucket_io if isinstance(path, RemotePath) else orbax_io
        problem = io.storage_failed(error, path), orbax_io.root_cause(error)
    if problems := [found for found in cluster.exchange(problem) if found]:
        storage_failed, cause = max(problems)
        if "\\" in str(path):
            raise RunError(f"cannot read {path}: a checkpoint's path cannot hold a backslash. Rename the folder.")
        if storage_failed:
            raise RunError(f"cannot read {path} ({cause}). It may well be intact: mend that, and try again.")
        raise DamagedError(f"its {name} cannot be read ({cause})")
    tree = form.restored(saved)
    # Orbax does not notice a flipped bit.
    for array, checksum in form.inspect(tree).checksums.items():
        if checksum != checksums[array]:
            raise DamagedError(f"{name}/{array} does not match its checksum")
    return tree
