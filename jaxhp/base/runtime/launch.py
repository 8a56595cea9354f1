"""Starting JAX's distributed runtime from the `distributed.` settings."""

import ipaddress
import math
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec

import jax

from jaxhp.base.config.flat import given
from jaxhp.base.config.settings import DistributedSettings
from jaxhp.base.errors import InputError, first_line
from jaxhp.base.runtime import cluster, gpus
from jaxhp.base.runtime.launchers import Launcher, find_launcher, in_batch_script
from jaxhp.base.terminal import warn

_BY_HAND = ["coordinator", "processes", "process_id"]


@dataclass(frozen=True)
class Peers:
    """How to find the run's other processes. JAX detects what is None."""

    coordinator: str | None
    processes: int | None
    process_id: int | None
    ask_mpi: bool = False  # JAX uses mpi4py only when told to

    @property
    def missing(self) -> list[str]:
        return [name for name in _BY_HAND if getattr(self, name) is None]


def start_runtime(settings: DistributedSettings, platform: str = "auto") -> bool:
    """Joins the run's other processes, and takes this one's share of the GPUs. Returns whether this call did so.

    A plain run starts nothing and opens no socket.
    """
    if jax.distributed.is_initialized():
        return False
    peers = find_peers(settings, os.environ)
    if peers is None:
        return False
    usable = _usable_gpus(platform)  # before joining, which has a timeout: a sick driver can hang
    _join(peers, settings)
    _take_gpus(usable, settings.local_devices)
    return True


def find_peers(settings: DistributedSettings, environ: Mapping[str, str]) -> Peers | None:
    """What the settings and the launcher say about the other processes, or None if this one trains alone."""
    peers, launcher = Peers(settings.coordinator, settings.processes, settings.process_id), find_launcher(environ)
    unaddressed = peers.missing == _BY_HAND
    without_srun = unaddressed and not launcher and in_batch_script(environ)
    if without_srun and (tasks := environ.get("SLURM_NTASKS", "1")) != "1":
        warn(f"Slurm gave this job {tasks} tasks, but this process trains alone. To use them, start it with srun.")
    if settings.auto:
        return None if without_srun else _completed(peers, launcher, environ)
    if peers.processes == 1 and not peers.process_id:
        return None
    if not unaddressed:
        if missing := peers.missing:
            raise InputError(f"distributed.{missing[0]} is missing: coordinator, processes and process_id go together.")
        return peers
    if launcher and launcher.several:
        raise InputError(
            f"{launcher.variable} says that several tasks were launched, and each would train alone. "
            "Add --distributed.auto to join them, or --distributed.processes 1 if that is meant."
        )
    if idle := given(settings, "distributed.").keys() - {"distributed.auto"}:
        raise InputError(f"{min(idle)} can have no effect in a single process. Leave it out.")
    return None


def _completed(peers: Peers, launcher: Launcher | None, environ: Mapping[str, str]) -> Peers | None:
    """Fills in what the launcher says, unless it is one that JAX reads by itself: Slurm, a TPU pod or Open MPI 4."""
    if not launcher or launcher.kind in ("slurm", "tpu") or "OMPI_MCA_orte_hnp_uri" in environ:
        return peers
    peers = Peers(
        peers.coordinator or environ.get("JAX_COORDINATOR_ADDRESS"),
        peers.processes or launcher.tasks,
        launcher.rank if peers.process_id is None else peers.process_id,
    )
    if peers.processes == 1:
        return None
    if launcher.kind != "mpi" or not peers.missing:
        return peers
    if not find_spec("mpi4py"):
        raise InputError(
            f"the MPI launcher that set {launcher.variable} does not say where process 0 is. "
            f"Run `pip install mpi4py`, or give {_flags(peers.missing)}."
        )
    return replace(peers, ask_mpi=True)


def _flags(names: list[str]) -> str:
    return ", ".join(f"--distributed.{name.replace('_', '-')}" for name in names)


def _join(peers: Peers, settings: DistributedSettings) -> None:
    seconds, devices = math.ceil(settings.timeout), settings.local_devices
    options: dict = {
        "local_device_ids": list(range(devices)) if devices else None,  # on NVIDIA GPUs `_take_gpus` has the last word
        "initialization_timeout": seconds,
        "heartbeat_timeout_seconds": max(seconds * 3 // 4, 2),
        "shutdown_timeout_seconds": seconds,
    }
    if peers.processes and (peers.process_id or 0) >= peers.processes:
        raise InputError(f"distributed.process_id is {peers.process_id}, but must be below {peers.processes}.")
    if peers.ask_mpi:
        options["cluster_detection_method"] = "mpi4py"
    elif not peers.missing:
        # JAX's defaults would probe for clusters, and listen on every interface.
        options |= {"cluster_detection_method": "deactivate", "coordinator_bind_address": _bind(peers.coordinator)}
    preemption_service = jax.config.values["jax_enable_preemption_service"]
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    try:
        jax.distributed.initialize(peers.coordinator, peers.processes, peers.process_id, **options)
    except (ValueError, RuntimeError, OSError, ImportError) as error:
        fix = f"Give {_flags(peers.missing)}." if peers.missing else "Check the addresses."
        raise InputError(f"the processes cannot join ({first_line(error)}). {fix}") from None
    finally:
        jax.config.update("jax_enable_preemption_service", preemption_service)


def _bind(coordinator: str | None) -> str:
    """The coordinator's own address. A host's name may resolve to loopback there, so a name means every interface."""
    match = re.fullmatch(r"(.+):(\d{1,5})", coordinator or "")
    if not match or not 0 < int(match[2]) < 2**16:
        raise InputError(f"distributed.coordinator is {coordinator!r}, but must be HOST:PORT, such as 10.0.0.1:7000.")
    try:
        ipaddress.ip_address("127.0.0.1" if match[1] == "localhost" else match[1].strip("[]"))
    except ValueError:
        return f"[::]:{match[2]}"
    return match[0]


def _usable_gpus(platform: str) -> dict[str, int]:
    """The index of each GPU that this process may take, by UUID. JAX's own ways to narrow them hold."""
    platforms = jax.config.values["jax_platforms"] or "cuda"
    if platform not in ("auto", "gpu") or not {"cuda", "gpu"} & set(platforms.split(",")):
        return {}
    allowed = os.environ.get("JAX_LOCAL_DEVICE_IDS") or jax.config.values["jax_cuda_visible_devices"]
    indices = allowed.replace(" ", "").split(",")
    return {gpu: index for index, gpu in enumerate(gpus.visible_gpus()) if allowed == "all" or str(index) in indices}


def _take_gpus(usable: dict[str, int], wanted: int | None) -> None:
    """Replaces JAX's guess, the GPU whose index is the local rank. That fails under binding, and wastes a node."""
    allocated = os.environ.get("SLURM_GPUS_ON_NODE", "")
    own = gpus.View(socket.gethostname(), list(usable), wanted, int(allocated) if allocated.isdecimal() else 0)
    views = [gpus.View(**fields) for fields in cluster.exchange(asdict(own))]
    shares = gpus.divide(views)
    if share := shares[cluster.rank()]:
        jax.config.update("jax_cuda_visible_devices", ",".join(str(usable[gpu]) for gpu in share))
    if cluster.leads() and (idle := gpus.idle(views, shares)):
        host, count = next(iter(idle.items()))
        warn(
            f"the run leaves {sum(idle.values())} GPU(s) idle, {count} of them on {host}. To use all, start one "
            "process a GPU, or one a node that sees them all, without --distributed.local-devices."
        )
