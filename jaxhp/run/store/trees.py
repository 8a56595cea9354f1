"""Writing a checkpoint wholly or not at all, and reading it, telling damage from a fault of the storage."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax

from jaxhp.base.errors import RunError
from jaxhp.base.files.remote import AnyPath
from jaxhp.base.runtime import cluster
from jaxhp.core.weights import Arrays
from jaxhp.run.store.checkpoint_folder import Guard
from jaxhp.run.store.forms import Form
from jaxhp.run.store.manifest import DamagedError
from jaxhp.run.store.run_directory import backend_of


def start_writing(
    path: AnyPath, manifest: dict[str, Any], trees: Mapping[str, Arrays], forms: Mapping[str, Form], guard: Guard
) -> Callable[[], None]:
    """Copies the trees to the host. Returns a function that waits, in any thread, until the checkpoint is whole."""
    io, savers = backend_of(path).arrays(), {name: forms[name].saver(tree) for name, tree in trees.items()}

    @contextmanager
    def failing_the_run() -> Iterator[None]:
        try:
            yield
        except Exception as error:  # of the storage, of the devices or of a peer
            raise RunError(f"cannot save {path} ({io.cause(error)}). Older checkpoints are intact.") from None

    with failing_the_run():
        return failing_the_run()(io.start_writing(path, manifest, trees, savers, guard))


def read_tree(path: AnyPath, name: str, form: Form, checksums: Mapping[str, int]) -> Arrays:
    """Reads those arrays of the tree `name` that `form` has, which may be fewer than it has `checksums` for.

    Raises DamagedError only if a second reading fails too: a fault of the storage may pass, and damage stays.
    """
    try:
        return _read_once(path, name, form, checksums)
    except DamagedError:
        return _read_once(path, name, form, checksums)


def _read_once(path: AnyPath, name: str, form: Form, checksums: Mapping[str, int]) -> Arrays:
    io, saved, problem = backend_of(path).arrays(), {}, None
    try:
        saved = io.read(path / name, form.saved, partly=len(form.saved) < len(checksums))
    except (MemoryError, jax.errors.JaxRuntimeError):
        raise  # not the checkpoint's fault
    except Exception as error:  # Orbax raises bare Exceptions
        problem = io.storage_failed(error, path / name), io.cause(error)
    if problems := [found for found in cluster.exchange(problem) if found]:
        storage_failed, cause = max(problems)
        if "\\" in str(path):
            raise RunError(f"cannot read {path}: a checkpoint's path cannot hold a backslash. Rename the folder.")
        if storage_failed:
            raise RunError(f"cannot read {path} ({cause}). It may well be intact: mend that, and try again.")
        raise DamagedError(f"its {name} cannot be read ({cause})")
    tree = form.restored(saved)
    # Neither reader notices a flipped bit in a value.
    for array, checksum in form.inspect(tree).checksums.items():
        if checksum != checksums[array]:
            raise DamagedError(f"{name}/{array} does not match its checksum")
    return tree
