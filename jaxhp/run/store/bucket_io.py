"""Writing and reading a checkpoint's arrays in a bucket, in Orbax's format.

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
from typing import Any

import jax
import numpy as np
import tensorstore as ts

from jaxhp.base.files import remote
from jaxhp.base.files.remote import RemotePath
from jaxhp.base.runtime import cluster
from jaxhp.core.weights import Arrays
from jaxhp.run.store.checkpoint_folder import METADATA, UNFINISHED, Guard
from jaxhp.run.store.manifest import MANIFEST
from jaxhp.run.store.orbax_io import Saver, root_cause

_HANDLERS = "orbax.checkpoint._src.handlers"
_CHUNK_BYTES = 2**26  # at most, since a reader of any part of a chunk fetches all of it
_LONGEST_DELAY = 10  # seconds between two tries of a request
_DAMAGE = re.compile(r"NOT_FOUND|DATA_LOSS|FAILED_PRECONDITION|OUT_OF_RANGE|INVALID_ARGUMENT|.* has the shape")
_DATABASE = {"manifest_kind": "single", "max_inline_value_bytes": 1024, "max_decoded_node_bytes": 10**8}  # Orbax's


class _Shards:
    """Those of an array that this process writes, copied to the host. Of several copies, the first is written."""

    def __init__(self, array: jax.Array) -> None:
        self.parts = [(one.index, np.array(one.data)) for one in array.addressable_shards if one.replica_id == 0]
        chunks = list(array.sharding.shard_shape(array.shape))  # so that no two processes write to one
        for dim in range(array.ndim):
            while chunks[dim] % 2 == 0 and math.prod(chunks) * array.dtype.itemsize > _CHUNK_BYTES:
                chunks[dim] //= 2
        dtype = array.dtype.str if array.dtype.kind != "V" and array.dtype.isbuiltin == 1 else array.dtype.name
        self.metadata = {"shape": array.shape, "chunks": chunks, "dtype": dtype, "compressor": {"id": "zstd"}}


def start_writing(
    path: RemotePath, manifest: dict[str, Any], trees: Mapping[str, Arrays], savers: Mapping[str, Saver], guard: Guard
) -> Callable[[], None]:
    """Copies what its saver makes of each tree to the host. Returns a function that writes it all, from any thread.

    Shards that are written to a finished checkpoint do not change it, so only the joining waits for the `guard`.
    """
    if cluster.leads():
        (path / UNFINISHED).touch()
    all_written = cluster.later_barrier()  # it also keeps the others from writing before that mark is there
    shards = {name: {key: _Shards(array) for key, array in savers[name](tree).items()} for name, tree in trees.items()}
    names = {name: list(tree) for name, tree in shards.items()}

    def write() -> None:
        context = _context()
        for name in list(shards):
            _write_shards(path / name / f"ocdbt.process_{cluster.rank()}", shards.pop(name), context)
        all_written()
        if cluster.leads():
            for name in trees:
                guard()
                _join_databases(path / name, context)
                (path / name / "_METADATA").write_bytes(_tree_metadata(names[name]))
            guard()
            (path / METADATA).write_bytes(_checkpoint_metadata(list(trees)))
            (path / MANIFEST).write_bytes(json.dumps(manifest).encode())
            (path / UNFINISHED).unlink()

    return write


def read(path: RemotePath, like: Mapping[str, jax.ShapeDtypeStruct]) -> Arrays:
    context = _context()

    def read_array(name: str) -> jax.Array:
        stored = _await(ts.open(_array_spec(path, name), read=True, context=context), path)
        shape, sharding = like[name].shape, like[name].sharding
        if stored.shape != shape:
            raise ValueError(f"{name} has the shape {stored.shape}")
        indices = {str(index): index for index in sharding.addressable_devices_indices_map(shape).values()}
        parts = {key: stored[index].read() for key, index in indices.items()}
        return jax.make_array_from_callback(
            shape, sharding, lambda index: _await(parts[str(index)], path).astype(like[name].dtype, copy=False)
        )

    with ThreadPoolExecutor(8, "jaxhp-read") as pool:
        return dict(zip(like, pool.map(read_array, like), strict=True))


def storage_failed(error: BaseException, path: RemotePath) -> bool:
    """Whether reading `path` raised `error` because of the server or of pruning, and not for what the files hold."""
    if not _DAMAGE.match(str(error)):
        return True
    try:
        # TensorStore has credentials of its own, and its word for a token that has expired is one of those for damage.
        return _await(_opened(path).read(MANIFEST), path).state != "value"
    except (OSError, ValueError):
        return True


def probe(file: RemotePath) -> None:
    """Writes, reads and deletes it. Raises OSError, as `remote` does."""
    try:
        store = _opened(file.parent, patience=3 * _LONGEST_DELAY)
        _await(store.write(file.name, file.name), file)
        _await(store.read(file.name), file)
        _await(store.write(file.name, None), file)
    except ValueError as error:
        is_refused = re.match("PERMISSION_DENIED|UNAUTHENTICATED|INVALID_ARGUMENT|NOT_FOUND", str(error))
        raise OSError(errno.EACCES if is_refused else errno.EIO, root_cause(error)) from None


def _opened(folder: RemotePath, patience: float | None = None) -> ts.KvStore:
    return _await(ts.KvStore.open(_database(folder)["base"], context=_context(patience)), folder)


def _write_shards(folder: RemotePath, arrays: Mapping[str, _Shards], context: ts.Context) -> None:
    """Every process records every array's shape, alike, so that it does not matter whose record the joining keeps."""
    transaction = ts.Transaction(atomic=True)
    for name, shards in arrays.items():
        spec = _array_spec(folder, name, config=_DATABASE)
        spec |= {"metadata": shards.metadata, "store_data_equal_to_fill_value": True}
        stored = _await(ts.open(spec, create=True, open=True, context=context, transaction=transaction), folder)
        for index, values in shards.parts:
            _await(stored[index].write(values, can_reference_source_data_indefinitely=True).copy, folder)
    _await(transaction.commit_async(), folder)


def _join_databases(folder: RemotePath, context: ts.Context) -> None:
    joined = _await(ts.KvStore.open(_database(folder, config=_DATABASE), context=context), folder)
    transaction = ts.Transaction(atomic=True)
    for rank in range(cluster.size()):
        own = _await(ts.KvStore.open(_database(folder / f"ocdbt.process_{rank}"), context=context), folder)
        _await(own.experimental_copy_range_to(joined.with_transaction(transaction)), folder)
    _await(transaction.commit_async(), folder)


def _await(future: ts.Future, folder: RemotePath) -> Any:
    """Waits for as long as the server answers. TensorStore begins some operations anew for ever when it does not."""
    while True:
        try:
            return future.result(timeout=_LONGEST_DELAY)
        except TimeoutError:
            folder.exists()  # raises OSError once an outage has lasted too long


def _array_spec(folder: RemotePath, name: str, **options: object) -> dict[str, Any]:
    kvstore = _database(folder, **options) | {"path": f"{name}/"}
    return {"driver": "zarr", "kvstore": kvstore, "recheck_cached_data": False, "recheck_cached_metadata": False}


def _database(folder: RemotePath, **options: object) -> dict[str, Any]:
    bucket, _, key = folder.key.partition("/")
    base = {"driver": "gcs" if folder.scheme == "gs" else "s3", "bucket": bucket, "path": f"{key}/"}
    # TensorStore does not read the variables that send the other clients to a server of the user's own.
    if folder.scheme == "s3" and (endpoint := os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL")):
        region = os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION") or "us-east-1"
        base |= {"endpoint": endpoint.rstrip("/"), "aws_region": region}
    if folder.scheme == "gs" and (endpoint := os.getenv("STORAGE_EMULATOR_HOST")):
        os.environ.setdefault("TENSORSTORE_GCS_HTTP_URL", endpoint if "://" in endpoint else f"http://{endpoint}")
    return {"driver": "ocdbt", "base": base, "cache_pool": "cache_pool#nodes", **options}


def _context(patience: float | None = None) -> ts.Context:
    """As patient with an outage as `remote` is, unless that is given in seconds."""
    tries = math.ceil((patience or remote.PATIENCE_SECONDS) / _LONGEST_DELAY)
    retries = {"max_retries": tries, "initial_delay": "1s", "max_delay": f"{_LONGEST_DELAY}s"}
    nodes = {"total_bytes_limit": 10**8}
    return ts.Context(
        {"s3_request_retries": retries, "gcs_request_retries": retries, "cache_pool#nodes": nodes}, _login()
    )


@cache
def _login() -> ts.Context:
    """Shared, so that credentials are looked for once. That search logs an error for each place that has none."""
    return ts.Context({"aws_credentials": {"type": "environment" if os.getenv("AWS_ACCESS_KEY_ID") else "default"}})


def _tree_metadata(names: list[str]) -> bytes:
    """What Orbax needs to read a flat dict of these arrays."""
    value = {"value_type": "jax.Array", "skip_deserialize": False}
    leaves = {str((name,)): {"key_metadata": [{"key": name, "key_type": 2}], "value_metadata": value} for name in names}
    options = {"use_ocdbt": True, "use_zarr3": False, "store_array_data_equal_to_fill_value": True}
    return json.dumps({"tree_metadata": leaves, **options}).encode()


def _checkpoint_metadata(trees: list[str]) -> bytes:
    handlers = dict.fromkeys(trees, f"{_HANDLERS}.standard_checkpoint_handler.StandardCheckpointHandler")
    handlers["manifest"] = f"{_HANDLERS}.json_checkpoint_handler.JsonCheckpointHandler"
    return json.dumps({"item_handlers": handlers}).encode()
