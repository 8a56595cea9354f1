"""What the processes of a run must agree on, before step 1 and after each step."""

import time
import uuid
import zlib
from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxhp.base.config.flat import RULES
from jaxhp.base.errors import InputError
from jaxhp.base.runtime import cluster
from jaxhp.base.terminal import warn
from jaxhp.data.sampling.corpus import Corpus
from jaxhp.data.sampling.source import Source
from jaxhp.data.tokenizers.tokenizer import Tokenizer
from jaxhp.run.settings.merge import MergedSettings
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.store.run_directory import RunDirectory

# Each host may reach these by a path of its own; what they hold is compared instead.
_PATHS = {key for key, rules in RULES.items() if "names" in rules}
_FILESYSTEM_LAG_SECONDS = 90  # by default NFS remembers for up to 60 s that a folder was missing


def require_same_job(recipe: Recipe, corpus: Corpus, tokenizer: Tokenizer | None) -> None:
    if cluster.size() == 1:
        return
    facts = {key: value for key, value in recipe.in_force().items() if key not in _PATHS} | {
        "the parts given in code": sorted(recipe.own),
        "stop_after": recipe.config.stop_after,
        "profile": recipe.config.profile,
        "the content of data.train": corpus.fingerprint[:16],
        "the content of data.validation": _sampled(corpus.validation),
        "the number of validation sets": len(corpus.validation_parts),
        "data.tokenizer": tokenizer.identity[:16] if tokenizer else None,
    }
    _require_same(facts)


def require_same_start(merged: MergedSettings) -> None:
    """Before the processes read a model together."""
    if cluster.size() > 1:
        directory, source = merged.directory, merged.source
        facts = {
            "whether out is given": directory is not None,
            "the checkpoints in out": directory.steps() if directory else [],
            "the model to start from": source and [bool(merged.config.fork), source.fingerprint()],
            "the teacher": merged.teacher and merged.teacher.fingerprint(),
        }
        _require_same(facts)


def _require_same(facts: Mapping[str, object]) -> None:
    first, *others = cluster.exchange(facts)
    for peer, theirs in enumerate(others, 1):
        if key := next((key for key in first | theirs if first.get(key) != theirs.get(key)), None):
            raise InputError(
                f"the processes disagree on {key}: process 0 has {first.get(key)!r:.60}, and process {peer} has "
                f"{theirs.get(key)!r:.60}. Give all the same settings, data and --out."
            )


def _sampled(source: Source | None) -> list[int] | None:
    if not source:
        return None
    batch = source.batch(np.linspace(0, len(source) - 1, 256).astype(int))
    arrays = [np.concatenate([one.ids for one in batch])] if isinstance(batch, list) else jax.tree.leaves(batch)
    return [len(source), *(zlib.crc32(array.tobytes()) for array in arrays)]


def shared_directory(directory: RunDirectory | None) -> RunDirectory:
    """`directory`, or a new one that the leading process names."""
    return directory or RunDirectory(cluster.exchange(str(RunDirectory.new().path) if cluster.leads() else None)[0])


def require_same_directory(directory: RunDirectory) -> None:
    """The leading process leaves a mark that the others must see. Equal paths may be on different disks."""
    if cluster.size() == 1:
        return
    mark = uuid.uuid4().hex
    if cluster.leads():
        directory.mark(mark).touch()
    path, deadline = directory.mark(cluster.exchange(mark)[0]), time.monotonic() + _FILESYSTEM_LAG_SECONDS
    if not all(seen := cluster.exchange(path.exists())):
        warn(f"waiting up to {_FILESYSTEM_LAG_SECONDS} s for --out to appear to process {seen.index(False)}.")
    with cluster.no_timeout():
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
    seen = cluster.exchange(path.exists())
    if cluster.leads():
        path.unlink()
    if not all(seen):
        raise InputError(
            f"process {seen.index(False)} does not see process 0's --out. Use a shared filesystem or a bucket."
        )


class StopVote:
    """Tells all processes if any wants to stop, or to save. It queues behind the step, so nobody waits for it."""

    def __init__(self, mesh: Mesh) -> None:
        self._voters, self._sharding = mesh.size, NamedSharding(mesh, jax.P(mesh.axis_names))
        self._count = jax.jit(partial(jnp.any, axis=0), out_shardings=NamedSharding(mesh, jax.P()))

    def cast(self, *wishes: bool) -> np.ndarray | jax.Array:
        if cluster.size() == 1:
            return np.array(wishes)
        votes = jax.make_array_from_callback((self._voters, len(wishes)), self._sharding, lambda _: np.array([wishes]))
        return cluster.call(self._count, votes)
