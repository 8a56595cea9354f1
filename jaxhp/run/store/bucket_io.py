"""A checkpoint's arrays, in Orbax's format, in a bucket.

Orbax cannot reach S3, so this uses TensorStore, as Orbax does. Each process writes its shards into a database of its
own, and the leading one joins them without copying. Each reads only the chunks that its devices need.
"""

import errno
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
import tensorstore as ts

from jaxhp.base.errors import first_line
from jaxhp.base.files import remote
from jaxhp.base.files.remote import AnyPath, RemotePath
from jaxhp.base.runtime import cluster
from jaxhp.core.weights import Arrays
from jaxhp.run.store.checkpoint_folder import COMMITTED, METADATA, UNFINISHED, Guard
from jaxhp.run.store.forms import Saver
from jaxhp.run.store.manifest import MANIFEST

_HANDLERS = "orbax.checkpoint._src.handlers"
_CHUNK_BYTES = 2**26  # at most, since a reader of any part of a chunk fetches all of it
_LONGEST_DELAY = 10  # seconds between two tries of a request
_DATABASE = {"manifest_kind": "single", "max_inline_value_bytes": 1024, "max_decoded_node_bytes": 10**8}  # Orbax's
# TensorStore has only words for what went wrong: a status, and perhaps the system's error.
_INVALID = r"INVALID_ARGUMENT|(?![A-Z_]+:)"  # that status may go unsaid
_DAMAGE = re.compile(rf"NOT_FOUND|DATA_LOSS|FAILED_PRECONDITION|OUT_OF_RANGE|{_INVALID}")
_SYSTEM_FAILED = re.compile(r"(OS error |os_error_code=')(?!(2|20|21)\b)\d")  # all but ENOENT, ENOTDIR and EISDIR


def start_writing(
    path: RemotePath, manifest: dict[str, Any], trees: Mapping[str, Arrays], savers: Mapping[str, Saver], guard: Guard
) -> Callable[[], None]:
    """Copies what its saver makes of each tree to the host. Returns a function that writes and commits the checkpoint.

    Shards that are written to a finished checkpoint do not change it, so only the joining waits for the `guard`.
    """
    if cluster.leads():
        (path / UNFINISHED).touch()
    all_written = cluster.later_barrier()  # it also keeps the others from writing before the mark is there
    # One tree at a time is unstacked, so that a save needs no more of the devices' memory than the gradients did.
    shards = {name: on_host(savers[name](tree)) for name, tree in trees.items()}
    names = {name: list(tree) for name, tree in shards.items()}

    def write() -> None:
        for name in names:
            write_shards(path / name, shards.pop(name))
        all_written()
        if cluster.leads():
            for name in names:
                guard()
                join_shards(path / name)
            guard()
            write_files(path, for_orbax(names))
            write_files(path, {MANIFEST: json.dumps(manifest)})
            (path / UNFINISHED).unlink()

    return write


class Shards(NamedTuple):
    """Those of an array that this process writes."""

    metadata: dict[str, Any]  # Zarr's, of the whole array
    parts: list[tuple[tuple[slice, ...], np.ndarray]]


def on_host(tree: Arrays) -> dict[str, Shards]:
    """Of several copies of a shard it takes one. The replicas take turns by array, so that all hosts write as much."""
    ours = {}
    for turn, (name, array) in enumerate(tree.items()):
        replica = turn % (1 + max(one.replica_id for one in array.global_shards))
        ours[name] = [one for one in array.addressable_shards if one.replica_id == replica]
        jax.copy_to_host_async([one.data for one in ours[name]])
    return {name: Shards(_zarr(tree[name]), [(one.index, np.array(one.data)) for one in ours[name]]) for name in tree}


def _zarr(array: jax.Array) -> dict[str, Any]:
    chunks = list(array.sharding.shard_shape(array.shape))  # so that no two processes write to one
    for dim in range(array.ndim):
        while chunks[dim] % 2 == 0 and math.prod(chunks) * array.dtype.itemsize > _CHUNK_BYTES:
            chunks[dim] //= 2
    dtype = array.dtype.str if array.dtype.kind != "V" and array.dtype.isbuiltin == 1 else array.dtype.name
    return {"shape": array.shape, "chunks": chunks, "dtype": dtype, "compressor": {"id": "zstd"}}


def write_shards(tree: AnyPath, arrays: Mapping[str, Shards]) -> None:
    """Every process records every array's shape, alike, so that it does not matter whose record the joining keeps.

    Nothing is written on condition that it is new: a commit whose answer was lost is made again, and finds itself.
    """
    context, transaction = _context(), ts.Transaction(atomic=True)
    for name, shards in arrays.items():
        spec = _array_spec(tree / f"ocdbt.process_{cluster.rank()}", name, config=_DATABASE)
        spec |= {"metadata": shards.metadata, "store_data_equal_to_fill_value": True}
        stored = _await(ts.open(spec, open=True, assume_metadata=True, context=context, transaction=transaction), tree)
        _await(stored.kvstore.write(".zarray", json.dumps(stored.spec().to_json()["metadata"])), tree)
        for index, values in shards.parts:
            _await(stored[index].write(values, can_reference_source_data_indefinitely=True).copy, tree)
    _await(transaction.commit_async(), tree)


def join_shards(tree: AnyPath) -> None:
    context, transaction = _context(), ts.Transaction(atomic=True)
    joined = _await(ts.KvStore.open(_database(tree, config=_DATABASE), context=context), tree)
    for rank in range(cluster.size()):
        own = _await(ts.KvStore.open(_database(tree / f"ocdbt.process_{rank}"), context=context), tree)
        _await(own.experimental_copy_range_to(joined.with_transaction(transaction)), tree)
    _await(transaction.commit_async(), tree)


def for_orbax(trees: Mapping[str, list[str]]) -> dict[str, str]:
    """The files by which Orbax reads a checkpoint whose trees have arrays of these names. jaxhp reads none of them."""
    handlers = dict.fromkeys(trees, f"{_HANDLERS}.standard_checkpoint_handler.StandardCheckpointHandler")
    handlers["manifest"] = f"{_HANDLERS}.json_checkpoint_handler.JsonCheckpointHandler"
    value = {"value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False}}  # which needs no mesh
    options = {"use_ocdbt": True, "use_zarr3": False, "store_array_data_equal_to_fill_value": True}
    files = {METADATA: json.dumps({"item_handlers": handlers}), COMMITTED: "whole"}
    for tree, names in trees.items():
        leaves = {str((name,)): {"key_metadata": [{"key": name, "key_type": 2}], **value} for name in names}
        files |= {f"{tree}/_METADATA": json.dumps({"tree_metadata": leaves, **options}), f"{tree}/{COMMITTED}": "whole"}
    return files


def write_files(folder: AnyPath, texts: Mapping[str, str]) -> None:
    """Returns once they are stored for good."""
    store = _opened(folder)
    for writing in [store.write(name, text) for name, text in texts.items()]:
        _await(writing, folder)


def read(tree: AnyPath, like: Mapping[str, jax.ShapeDtypeStruct], partly: bool = True) -> Arrays:
    """It reads array by array, so the tree may always have more of them."""
    context = _context()

    def read_array(name: str) -> jax.Array:
        stored = _await(ts.open(_array_spec(tree, name), read=True, context=context), tree)
        shape, sharding = like[name].shape, like[name].sharding
        if stored.shape != shape:
            raise ValueError(f"{name} has the shape {stored.shape}")
        indices = {str(index): index for index in sharding.addressable_devices_indices_map(shape).values()}
        parts = {key: stored[index].read() for key, index in indices.items()}
        return jax.make_array_from_callback(
            shape, sharding, lambda index: _await(parts[str(index)], tree).astype(like[name].dtype, copy=False)
        )

    with ThreadPoolExecutor(8, "jaxhp-read") as pool:
        return dict(zip(like, pool.map(read_array, like), strict=True))


def storage_failed(error: Exception, tree: AnyPath) -> bool:
    """Whether reading `tree` raised `error` because of the storage or of pruning, and not for what the files hold."""
    if not isinstance(error, ValueError) or not _DAMAGE.match(str(error)) or _SYSTEM_FAILED.search(str(error)):
        return True
    try:
        # A mount that has dropped, or a token that has expired, gives one of the words for damage.
        return _await(_opened(tree.parent).read(MANIFEST), tree).state != "value"
    except (OSError, ValueError):
        return True


def cause(error: Exception) -> str:
    """Without the specs and source lines that TensorStore adds."""
    return re.split(r" \[(?!OS error)", first_line(error))[0]


def probe(file: RemotePath) -> None:
    """Writes, reads and deletes it. Raises OSError, as `remote` does."""
    try:
        store = _opened(file.parent, patience=3 * _LONGEST_DELAY)
        _await(store.write(file.name, file.name), file)
        _await(store.read(file.name), file)
        _await(store.write(file.name, None), file)
    except ValueError as error:
        is_refused = re.match(f"PERMISSION_DENIED|UNAUTHENTICATED|NOT_FOUND|{_INVALID}", str(error))
        raise OSError(errno.EACCES if is_refused else errno.EIO, cause(error)) from None


def _opened(folder: AnyPath, patience: float | None = None) -> ts.KvStore:
    return _await(ts.KvStore.open(_driver(folder), context=_context(patience)), folder)


def _await(future: ts.Future, folder: AnyPath) -> Any:
    """Waits for as long as the server answers. TensorStore begins some operations anew for ever when it does not."""
    while True:
        try:
            return future.result(timeout=_LONGEST_DELAY)
        except TimeoutError:
            folder.exists()  # raises OSError once an outage has lasted too long


def _array_spec(folder: AnyPath, name: str, **options: object) -> dict[str, Any]:
    kvstore = _database(folder, **options) | {"path": f"{name}/"}
    return {"driver": "zarr", "kvstore": kvstore, "recheck_cached_data": False, "recheck_cached_metadata": False}


def _database(folder: AnyPath, **options: object) -> dict[str, Any]:
    return {"driver": "ocdbt", "base": _driver(folder), "cache_pool": "cache_pool#nodes", **options}


def _driver(folder: AnyPath) -> dict[str, Any]:
    if not isinstance(folder, RemotePath):
        return {"driver": "file", "path": f"{folder}/"}
    bucket, _, key = folder.key.partition("/")
    base = {"driver": "gcs" if folder.scheme == "gs" else "s3", "bucket": bucket, "path": f"{key}/"}
    # TensorStore does not read the variables that send the other clients to a server of the user's own.
    if folder.scheme == "s3" and (endpoint := os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL")):
        region = os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION") or "us-east-1"
        base |= {"endpoint": endpoint.rstrip("/"), "aws_region": region}
    if folder.scheme == "gs" and (endpoint := os.getenv("STORAGE_EMULATOR_HOST")):
        os.environ.setdefault("TENSORSTORE_GCS_HTTP_URL", endpoint if "://" in endpoint else f"http://{endpoint}")
    return base


def _context(patience: float | None = None) -> ts.Context:
    """As patient with an outage as `remote` is, unless that is given in seconds."""
    tries = math.ceil((patience or remote.PATIENCE_SECONDS) / _LONGEST_DELAY)
    retries = {"max_retries": tries, "initial_delay": "1s", "max_delay": f"{_LONGEST_DELAY}s"}
    resources = {"s3_request_retries": retries, "gcs_request_retries": retries}
    resources |= {"cache_pool#nodes": {"total_bytes_limit": 10**8}, "file_io_concurrency": {"limit": 128}}  # Orbax's
    return ts.Context(resources, _login())


@cache
def _login() -> ts.Context:
    """Shared, so that credentials are looked for once. That search logs an error for each place that has none."""
    return ts.Context({"aws_credentials": {"type": "environment" if os.getenv("AWS_ACCESS_KEY_ID") else "default"}})
