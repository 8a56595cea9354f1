"""Recognising, from its environment, what launched this process."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Kind = Literal["slurm", "mpi", "tpu", "other"]

# The variables for the number of tasks and for this task's rank. MPI comes first, because under Slurm it starts its
# daemons with srun, and its ranks inherit their variables.
_VARIABLES: list[tuple[Kind, str | None, str | None]] = [
    ("mpi", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),  # Open MPI
    ("mpi", "PMI_SIZE", "PMI_RANK"),  # MPICH and Intel MPI
    ("mpi", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"),  # MVAPICH
    ("slurm", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
    ("slurm", "SLURM_NTASKS", "SLURM_PROCID"),
    ("tpu", "MEGASCALE_NUM_SLICES", None),
    ("tpu", "TPU_PROCESS_ADDRESSES", None),
    ("tpu", "TPU_WORKER_HOSTNAMES", None),
    ("other", "WORLD_SIZE", "RANK"),  # torchrun, Kubeflow and their like
    ("other", None, "JOB_COMPLETION_INDEX"),  # an indexed Kubernetes job
    ("mpi", None, "PALS_RANKID"),  # Cray
    ("mpi", None, "PMIX_RANK"),
]
_HOST_LISTS = ("TPU_PROCESS_ADDRESSES", "TPU_WORKER_HOSTNAMES")


@dataclass(frozen=True)
class Launcher:
    kind: Kind
    variable: str  # the one that gave it away
    tasks: int | None  # None where the environment does not say
    rank: int | None

    @property
    def several(self) -> bool:
        """Whether it is sure to have launched other tasks than this one."""
        return self.tasks > 1 if self.tasks else bool(self.rank)


def find_launcher(environ: Mapping[str, str]) -> Launcher | None:
    """The launcher that started several tasks, or else any launcher, or else None."""
    found = []
    for kind, tasks_variable, rank_variable in _VARIABLES:
        variable = tasks_variable or rank_variable
        if variable is None or _number(environ, variable) is None or _misleads(environ, variable):
            continue
        found.append(Launcher(kind, variable, _number(environ, tasks_variable), _number(environ, rank_variable)))
    return max(found, key=lambda launcher: launcher.several, default=None)


def in_batch_script(environ: Mapping[str, str]) -> bool:
    """Whether this process was started by a Slurm job's own shell, and not by srun."""
    return "SLURM_JOB_ID" in environ and "SLURM_STEP_NUM_TASKS" not in environ


def _misleads(environ: Mapping[str, str], variable: str) -> bool:
    if variable == "SLURM_NTASKS":  # outside a step it counts the tasks that srun could start
        return "SLURM_JOB_ID" in environ
    if variable == "PMI_SIZE":  # `srun --mpi=pmi2` sets it too
        return environ[variable] == environ.get("SLURM_STEP_NUM_TASKS")
    return False


def _number(environ: Mapping[str, str], variable: str | None) -> int | None:
    text = environ.get(variable, "") if variable else ""
    if text and variable in _HOST_LISTS:
        return len(text.split(","))
    return int(text) if text.isdecimal() else None
