"""Orbax checkpoints that hold one array for each parameter, with no trace of the mesh."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxhp.errors import RunError, first_line
from jaxhp.model import noise
from jaxhp.parallel import cluster
from jaxhp.parallel.reshard import Resharder
from jaxhp.training.manifest import DamagedError, Manifest
from jaxhp.training.orbax_noise import silence_abandoned_work
from jaxhp.training.program import Program
from jaxhp.training.shards import Arrays
from jaxhp.training.step import State

_SCALE_FIELDS: dict[str, Any] = {"scale": np.float32, "clean": np.int32, "overflows": np.int32}
_NOT_DAMAGE = (
    "PERMISSION_DENIED|Permission denied|UNAVAILABLE|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED|Stale file|open files"
)
_ORBAX_SECONDS = 24 * 3600  # a slow disk is no failure; `distributed.timeout` bounds the wait for a peer


class Checkpointer:
    def __init__(self, program: Program) -> None:
        silence_abandoned_work()
        self._program, self._resharder = program, Resharder(program.partition, program.mesh)
        self._inspect = jax.jit(
            partial(program.partition.reduce_rows, _checksum), out_shardings=program.shardings(jax.P())
        )
        host = {name: a.sharding.with_memory_kind("pinned_host") for name, a in self._resharder.logical.items()}
        self._offload = partial(jax.device_put, device=host)
        self._background = ThreadPoolExecutor(1)
        self._saving: Future | None = None

    def save(self, path: Path, state: State, then: Callable[[], None], **facts: Any) -> None:
        """Starts a save and returns. `then` runs in the background, once the checkpoint is whole.

        `facts` are the manifest's fields that `state` does not hold.
        """
        import orbax.checkpoint as ocp  # it takes a second, which step 1 need not wait for

        self.wait()
        trees = {"params": state.params, "mu": state.moments.mu, "nu": state.moments.nu}
        checksums = {}
        for name, tree in trees.items():
            checksums[name], finite = self._verdict(tree)
            if not finite:
                raise RunError(f"{path} is not saved: its {name} are not finite. Lower --optimizer.lr.")
        scale = {name: getattr(state.scale, name).item() for name in _SCALE_FIELDS}
        facts |= {"batches": int(state.step), "updates": int(state.moments.count)}
        manifest = Manifest(
            inherited_updates=int(state.inherited_updates), loss_scale=scale, checksums=checksums, **facts
        )
        items = {name: ocp.args.StandardSave(self._on_host(tree)) for name, tree in trees.items()}
        options = ocp.options.AsyncOptions(timeout_secs=_ORBAX_SECONDS)
        writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(), async_options=options)
        with _failing_the_run(path):
            writer.save(path, args=ocp.args.Composite(manifest=ocp.args.JsonSave(manifest.to_json()), **items))

        def finish() -> None:
            # Orbax's own callback runs before the checkpoint gets its name, and a failed write raises only here.
            with _failing_the_run(path):
                writer.close()
                then()

        self._saving = self._background.submit(finish)

    def check(self) -> None:
        """Raises if the save in the background has failed."""
        if self._saving and self._saving.done():
            self._saving.result()

    def wait(self) -> None:
        if self._saving:
            self._saving.result()
            cluster.exchange()

    def restore(self, path: Path, manifest: Manifest, same_scale: bool) -> State:
        """On this program's mesh. Unless `same_scale`, the loss scale starts anew."""
        params, mu, nu = (self.restore_tree(path, manifest, name) for name in ("params", "mu", "nu"))
        scale = self._program.first_scale
        if same_scale:
            saved: Any = {name: dtype(manifest.loss_scale[name]) for name, dtype in _SCALE_FIELDS.items()}
            if scale.mode == "dynamic":
                saved["scale"] = saved["scale"].clip(scale.minimum, scale.maximum)
            scale = replace(scale, **saved)
        updates, batches, inherited = np.array(
            [manifest.updates, manifest.batches, manifest.inherited_updates], np.int32
        )
        seed: Any = np.uint32(self._program.recipe.config.seed)
        moments = optax.ScaleByAdamState(updates, mu, nu)
        return self._program.place(State(params, moments, scale, batches, seed, inherited))

    def restore_tree(self, path: Path, manifest: Manifest, name: str) -> Arrays:
        import orbax.checkpoint as ocp
        from etils import epath

        logical, problem = None, None
        try:
            # The handler alone waits for no peer, which may have met damage that this process has not.
            with closing(ocp.StandardCheckpointHandler()) as reader:
                logical = reader.restore(
                    epath.Path(path / name), args=ocp.args.StandardRestore(self._resharder.logical)
                )
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise  # not the checkpoint's fault
        except Exception as error:  # Orbax raises bare Exceptions
            problem = _root_cause(error)
        for found in filter(None, cluster.exchange(problem)):
            if re.search(_NOT_DAMAGE, found):
                raise RunError(f"cannot read {path} ({found}). It may well be intact: mend that, and try again.")
            raise DamagedError(f"its {name} cannot be read ({found})")
        stored = cluster.call(self._resharder.stack, logical)
        # Orbax does not notice a flipped bit.
        for parameter, checksum in self._verdict(stored)[0].items():
            if checksum != manifest.checksums[name][parameter]:
                raise DamagedError(f"{name}/{parameter} does not match its checksum")
        return stored

    def _on_host(self, stored: Arrays) -> Arrays:
        """One tree at a time leaves the devices, so a save needs no more of their memory than the gradients did."""
        logical = cluster.call(self._resharder.unstack, stored)
        return jax.block_until_ready(self._offload(logical))

    def _verdict(self, stored: Arrays) -> tuple[dict[str, int], bool]:
        rows = self._program.partition.by_parameter(jax.device_get(cluster.call(self._inspect, stored)))
        return {name: int(total) for name, (total, _) in rows.items()}, all(finite for _, finite in rows.values())


def _checksum(dims: tuple[int, ...], stack: Array) -> tuple[Array, Array]:
    """The sum modulo 2^32 of the values' hashes, each times an odd hash of its index; and whether all are finite.

    A sum comes out the same on every mesh, padding's zeros add nothing, and any one changed value changes it.
    """
    index = noise.fold(0, *(lax.broadcasted_iota(jnp.uint32, stack.shape, dim) for dim in dims))
    hashes = noise.mix(lax.bitcast_convert_type(stack, jnp.uint32)) * (index | 1)
    return hashes.sum(dims), jnp.isfinite(stack).all(dims)


@contextmanager
def _failing_the_run(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RunError(f"cannot save {path} ({_root_cause(error)}). Older checkpoints are intact.") from None


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return first_line(error).split(" [")[0]
