"""Starting JAX's distributed runtime from the `distributed.` settings."""

import ipaddress
import math
import os
import re

import jax

from jaxhp.config.flat import given
from jaxhp.config.settings import DistributedSettings
from jaxhp.errors import InputError, first_line

_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def start_runtime(settings: DistributedSettings) -> bool:
    """Returns whether this call started it. A plain run starts nothing and opens no socket."""
    if jax.distributed.is_initialized() or not _wanted(settings):
        return False
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    seconds, devices = math.ceil(settings.timeout), settings.local_devices
    options: dict = {
        "local_device_ids": list(range(devices)) if devices else None,
        "initialization_timeout": seconds,
        "heartbeat_timeout_seconds": max(seconds * 3 // 4, 2),
        "shutdown_timeout_seconds": seconds,
    }
    if not settings.auto:
        # JAX's defaults would probe for clusters, and listen on every interface.
        options |= {"cluster_detection_method": "deactivate", "coordinator_bind_address": _bind(settings.coordinator)}
    try:
        jax.distributed.initialize(settings.coordinator, settings.processes, settings.process_id, **options)
    except (ValueError, RuntimeError) as error:
        fix = "Give --distributed.coordinator, processes and process-id." if settings.auto else "Check the addresses."
        raise InputError(f"the processes cannot join ({first_line(error)}). {fix}") from None
    return True


def _wanted(settings: DistributedSettings) -> bool:
    by_hand = {"coordinator": settings.coordinator, "processes": settings.processes, "process_id": settings.process_id}
    missing = [name for name, value in by_hand.items() if value is None]
    if settings.auto:
        return True
    if len(missing) == 3 or (settings.processes == 1 and not settings.process_id):
        counts = {name: os.environ.get(name, "1") for name in _TASK_COUNTS}
        counts["TPU_WORKER_HOSTNAMES"] = str(os.environ.get("TPU_WORKER_HOSTNAMES", "").count(",") + 1)
        for name in (name for name, count in counts.items() if count.isdecimal() and int(count) > 1):
            if settings.processes is None:
                raise InputError(
                    f"{name} says that {counts[name]} tasks were launched, and each would train alone. "
                    "Add --distributed.auto to join them, or --distributed.processes 1 if that is meant."
                )
        if settings.processes is None and (idle := given(settings, "distributed.").keys() - {"distributed.auto"}):
            raise InputError(f"{min(idle)} can have no effect in a single process. Leave it out.")
        return False
    if missing:
        raise InputError(f"distributed.{missing[0]} is missing: coordinator, processes and process_id go together.")
    if (settings.process_id or 0) >= (settings.processes or 1):
        raise InputError(f"distributed.process_id is {settings.process_id}, but must be below {settings.processes}.")
    return True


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
