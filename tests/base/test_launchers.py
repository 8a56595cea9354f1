"""What the settings and each launcher's environment lead to. Nothing here joins or detects anything."""

import pytest

from jaxhp.base.config.settings import DistributedSettings
from jaxhp.base.errors import InputError
from jaxhp.base.runtime import launch
from jaxhp.base.runtime.launch import Peers

BATCH = "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0"
SRUN = "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=3"
OPEN_MPI_5 = "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=1"
LEFT_TO_JAX = Peers(None, None, None)


def find_peers(environment, **settings):
    return launch.find_peers(DistributedSettings(**settings), dict(word.split("=") for word in environment.split()))


@pytest.mark.parametrize(
    "environment",
    [
        SRUN,
        OPEN_MPI_5,
        "PMI_SIZE=2 PMI_RANK=0",
        "MV2_COMM_WORLD_SIZE=2",
        "PALS_RANKID=1",
        "PMIX_RANK=1",
        "WORLD_SIZE=2 RANK=0",
        "WORLD_SIZE=2 SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=1",
        "JOB_COMPLETION_INDEX=1",
        "TPU_WORKER_HOSTNAMES=a,b",
        "TPU_PROCESS_ADDRESSES=a:1,b:1",
        "TPU_WORKER_HOSTNAMES=a MEGASCALE_NUM_SLICES=2",
    ],
)
def test_tasks_that_would_each_train_alone_are_refused_unless_that_is_meant(environment):
    with pytest.raises(InputError, match="each would train alone"):
        find_peers(environment)
    assert find_peers(environment, processes=1) is None


@pytest.mark.parametrize(
    "environment",
    ["", "WORLD_SIZE=1", "WORLD_SIZE=many", "JOB_COMPLETION_INDEX=0", "TPU_WORKER_HOSTNAMES=a", "PMI_SIZE=0"],
)
def test_a_single_task_trains_alone(environment, capsys):
    assert find_peers(environment) is None and not capsys.readouterr().err


@pytest.mark.parametrize("auto", [False, True])
def test_a_batch_script_without_srun_trains_alone_and_says_so(auto, capsys):
    assert find_peers(BATCH, auto=auto) is None
    assert "8 tasks, but this process trains alone" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("environment", "settings", "expected"),
    [
        ("", {}, LEFT_TO_JAX),
        (SRUN, {}, LEFT_TO_JAX),
        (f"{SRUN} PMI_SIZE=8 PMI_RANK=3", {}, LEFT_TO_JAX),
        (f"{SRUN} WORLD_SIZE=64", {}, LEFT_TO_JAX),
        (f"{OPEN_MPI_5} OMPI_MCA_orte_hnp_uri=x", {}, LEFT_TO_JAX),
        ("TPU_WORKER_HOSTNAMES=a,b JOB_COMPLETION_INDEX=1", {}, LEFT_TO_JAX),
        (OPEN_MPI_5, {}, Peers(None, 4, 1, ask_mpi=True)),
        (f"{BATCH} {OPEN_MPI_5}", {}, Peers(None, 4, 1, ask_mpi=True)),
        (f"{SRUN} PMI_SIZE=64 PMI_RANK=9", {}, Peers(None, 64, 9, ask_mpi=True)),
        (OPEN_MPI_5, {"coordinator": "a:1"}, Peers("a:1", 4, 1)),
        ("WORLD_SIZE=2 RANK=0 JAX_COORDINATOR_ADDRESS=a:1", {}, Peers("a:1", 2, 0)),
        ("JOB_COMPLETION_INDEX=0", {"coordinator": "a:1", "processes": 2}, Peers("a:1", 2, 0)),
        ("OMPI_COMM_WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=0", {}, None),
    ],
)
def test_auto_fills_in_what_jax_cannot_detect(monkeypatch, environment, settings, expected):
    monkeypatch.setattr(launch, "find_spec", lambda name: name == "mpi4py")
    assert find_peers(environment, auto=True, **settings) == expected


def test_an_mpi_that_jax_cannot_read_is_refused_with_both_fixes(monkeypatch):
    monkeypatch.setattr(launch, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install mpi4py`, or give --distributed\.coordinator\.$"):
        find_peers(OPEN_MPI_5, auto=True)
