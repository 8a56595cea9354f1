"""Writing a checkpoint wholly or not at all, and reading it, telling damage from a fault of the storage."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax

from jaxhp.base.errors import RunError
from jaxhp.base.files.remote import AnyPath
from jaxhp.base.runtime import cluster
from jaxhp.core.weights import Arrays
from jaxhp.run.store import arrays
from jaxhp.run.store.checkpoint_folder import Guard
from jaxhp.run.store.forms import Form
from jaxhp.run.store.manifest import MANIFEST, DamagedError
from jaxhp.run.store.run_directory import backend_of


def start_writing(
    path: AnyPath, manifest: dict[str, Any], trees: Mapping[str, Arrays], forms: Mapping[str, Form], guard: Guard
) -> Callable[[], None]:
    """Copies the trees to the host. Returns a function that writes and commits the checkpoint, from any thread.

    Shards that are written to a finished checkpoint do not change it, so only the joining waits for the `guard`.
    """
    backend = backend_of(path)
    draft, savers = backend.draft(path), {name: forms[name].saver(tree) for name, tree in trees.items()}
    with _failing_the_run(path):
        if cluster.leads():
            backend.begin(path)
        all_written = cluster.later_barrier()  # it also keeps the others from writing before the draft is there
        # One tree at a time is unstacked, so that a save needs no more of the devices' memory than the gradients did.
        shards = {name: arrays.on_host(savers[name](tree)) for name, tree in trees.items()}
    names = {name: list(tree) for name, tree in shards.items()}

    @_failing_the_run(path)
    def write() -> None:
        for name in names:
            arrays.write_shards(draft / name, shards.pop(name))
        all_written()
        if cluster.leads():
            for name in names:
                guard()
                arrays.join_shards(draft / name)
            guard()
            arrays.write_files(draft, arrays.for_orbax(names))
            arrays.write_files(draft, {MANIFEST: json.dumps(manifest)})
            backend.commit(path)

    return write


@contextmanager
def _failing_the_run(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # of the storage, of the devices or of a peer
        raise RunError(f"cannot save {path} ({arrays.cause(error)}). Older checkpoints are intact.") from None


def read_tree(path: AnyPath, name: str, form: Form, checksums: Mapping[str, int]) -> Arrays:
    """Reads those arrays of the tree `name` that `form` has, which may be fewer than it has `checksums` for.

    Raises DamagedError only if a second reading fails too: a fault of the storage may pass, and damage stays.
    """
    try:
        return _read_once(path, name, form, checksums)
    except DamagedError:
        return _read_once(path, name, form, checksums)


def _read_once(path: AnyPath, name: str, form: Form, checksums: Mapping[str, int]) -> Arrays:
    saved, problem = {}, None
    try:
        saved = arrays.read(path / name, form.saved)
    except (MemoryError, jax.errors.JaxRuntimeError):
        raise  # not the checkpoint's fault
    except Exception as error:  # TensorStore's kinds say little
        problem = arrays.storage_failed(error, path / name), arrays.cause(error)
    if problems := [found for found in cluster.exchange(problem) if found]:
        storage_failed, cause = max(problems)
        if "\\" in str(path):
            raise RunError(f"cannot read {path}: a checkpoint's path cannot hold a backslash. Rename the folder.")
        if storage_failed:
            raise RunError(f"cannot read {path} ({cause}). It may well be intact: mend that, and try again.")
        raise DamagedError(f"its {name} cannot be read ({cause})")
    tree = form.restored(saved)
    # TensorStore does not notice a flipped bit in a value.
    for array, checksum in form.inspect(tree).checksums.items():
        if checksum != checksums[array]:
            raise DamagedError(f"{name}/{array} does not match its checksum")
    return tree
