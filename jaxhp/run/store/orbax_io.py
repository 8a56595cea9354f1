"""Writing and reading a checkpoint's arrays on a disk, with Orbax, which takes a second to import."""

import asyncio
import errno
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from jaxhp.base.errors import first_line
from jaxhp.core.weights import Arrays
from jaxhp.run.store.checkpoint_folder import Guard
from jaxhp.run.store.forms import Saver

_SECONDS = 24 * 3600  # a slow disk is no failure; `distributed.timeout` bounds the wait for a peer
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)
# TensorStore has only words for these: the status, or the system's error unless it is one of `_ABSENT`.
_STORAGE_FAILED = re.compile(
    r"PERMISSION_DENIED|UNAVAILABLE|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED|ABORTED"
    r"|(OS error |os_error_code=')(?!(2|20|21)\b)\d"
)


def start_writing(
    path: Path, manifest: dict[str, Any], trees: Mapping[str, Arrays], savers: Mapping[str, Saver], guard: Guard
) -> Callable[[], None]:
    """Copies what its saver makes of each tree to the host, and starts to write. A lock needs no `guard`."""
    handlers, turn = ocp.handlers.DefaultCheckpointHandlerRegistry(), asyncio.Lock()
    for name in trees:
        handlers.add(name, ocp.args.PyTreeSave, _TreeWriter(savers[name], turn))
    writer = ocp.AsyncCheckpointer(
        ocp.CompositeCheckpointHandler(handler_registry=handlers),
        async_options=ocp.options.AsyncOptions(timeout_secs=_SECONDS),
    )
    items = {name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()}
    writer.save(path, args=ocp.args.Composite(manifest=ocp.args.JsonSave(manifest), **items))
    return writer.close


class _TreeWriter(ocp.PyTreeCheckpointHandler):
    """Unstacks a tree only in its turn, so that a save needs no more of the devices' memory than the gradients did."""

    def __init__(self, saver: Saver, turn: asyncio.Lock) -> None:
        # One replica of each shard goes to the host, whole: Orbax's default compiles a program for every slice of it.
        # Pinned memory is left alone, since XLA limits it to 64 GB.
        arrays = ocp.type_handlers.ArrayHandler(use_replica_parallel=False, balance_arrays_across_replicas=True)
        types = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
        super().__init__(type_handler_registry=types, enable_pinned_host_transfer=False)
        self._saver, self._turn = saver, turn

    @classmethod
    def typestr(cls) -> str:
        """The handler that the checkpoint names for its readers."""
        return ocp.StandardCheckpointHandler.typestr()

    async def async_save(self, directory: epath.Path, args: Any) -> Any:  # type: ignore[override]
        async with self._turn:
            return await super().async_save(directory, args=ocp.args.PyTreeSave(self._saver(args.item)))


def read(path: Path, like: Mapping[str, jax.ShapeDtypeStruct], partly: bool) -> Arrays:
    """`partly` allows the tree to have more arrays than `like`."""
    arrays = ocp.checkpoint_utils.construct_restore_args(like)
    # The handler alone waits for no peer, which may have met damage that this process has not.
    with closing(ocp.PyTreeCheckpointHandler()) as reader:
        return reader.restore(epath.Path(path), args=ocp.args.PyTreeRestore(like, arrays, partial_restore=partly))


def storage_failed(error: BaseException, path: Path) -> bool:
    """Whether reading `path` raised `error` because the storage failed, and not for what the files hold or lack."""
    for cause in _causes(error):
        if isinstance(cause, OSError) and cause.errno and cause.errno not in _ABSENT:
            return True
        if _STORAGE_FAILED.search(str(cause)):
            return True
    # Orbax takes a file that it cannot reach for one that is missing.
    unreachable: list[OSError] = []
    listed = [Path(folder, name) for folder, _, names in os.walk(path, onerror=unreachable.append) for name in names]
    return any(error.errno not in _ABSENT for error in unreachable) or not all(map(os.path.exists, listed))


def cause(error: BaseException) -> str:
    *_, root = _causes(error)
    return re.split(r" \[(?!OS error)", first_line(root))[0]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
