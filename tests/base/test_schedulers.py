"""Real Slurm and Open MPI, on one host, in a network namespace that has only loopback."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests import runs
from tests.base.namespace import Namespace, loopback_only, one_node_slurm, require, wait_until

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "launch/slurm.sbatch"
SETTINGS = "--mesh 2x1x1 --model.layers 1 --model.dropout 0.1 --precision.compute float32 --steps 16"

# The real command. Steps here take milliseconds, so in the job's first life each process holds step 6 back until the
# signal that the test sends has come through Slurm.
SIGNALLED_IN_STEP = 6
HELD_BACK = f"""#!{sys.executable}
import os, pathlib, signal, sys
import jaxhp.cli
from jaxhp.base.runtime import cluster
from jaxhp.run.setup import signature

compiled, steps = cluster.compiled, -signature.STEPS  # an exact run's test steps come first

def holding(step):
    def run(*args):
        global steps
        steps += 1
        if steps == {SIGNALLED_IN_STEP}:
            reader, writer = os.pipe()
            os.set_blocking(writer, False)
            signal.set_wakeup_fd(writer)
            pathlib.Path("ready" + os.environ["SLURM_PROCID"]).touch()
            os.read(reader, 1)
        return step(*args)
    return run

def compiled_and_held(jitted, *args):
    is_step = args and type(args[0]).__name__ == "State"
    return holding(compiled(jitted, *args)) if is_step else compiled(jitted, *args)

if "SLURM_RESTART_COUNT" not in os.environ:
    cluster.compiled = compiled_and_held
sys.exit(jaxhp.cli.main())
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with one_node_slurm(tmp_path_factory.mktemp("slurm")) as namespace:
        yield namespace


@dataclass
class Job:
    slurm: Namespace
    folder: Path
    number: str

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", self.slurm.run("scontrol", "show", "job", self.number).stdout)[1]

    def log(self):
        return "".join(path.read_text() for path in self.folder.glob("slurm-*.out"))

    def wait_for_tasks(self):
        wait_until(lambda: len(list(self.folder.glob("ready*"))) == 2 or self.field("JobState") == "FAILED", self.log)

    def warn(self):
        """As `--signal=B:USR1` does near the time limit."""
        self.slurm.run("scancel", "--batch", "--signal=USR1", self.number)

    def shrink_when_requeued(self):
        """This Slurm has one node, so the job loses a task and a GPU where a real one would lose a node."""
        wait_until(lambda: self.field("JobState") in ("PENDING", "FAILED"), self.log)
        fewer = ["NumTasks=1", "TasksPerNode=1", "NumCPUs=1", "MinCPUsNode=1", "Gres=gpu:1"]
        self.slurm.run("scontrol", "update", f"JobId={self.number}", *fewer)

    def outcome(self):
        """The final state, the exit status and the number of requeues."""
        wait_until(lambda: self.field("JobState") in ("COMPLETED", "FAILED", "CANCELLED"), self.log)
        return self.field("JobState"), int(self.field("ExitCode").partition(":")[0]), int(self.field("Restarts"))


@pytest.fixture
def submit(slurm, tmp_path):
    """Submits the shipped script as two tasks, with `jaxhp` as the text of the command that it runs."""

    def run(jaxhp, arguments=("--out", "run"), **environ):
        (tmp_path / "jaxhp").write_text(jaxhp)
        (tmp_path / "jaxhp").chmod(0o755)
        tasks = ["--ntasks-per-node=2", "--gpus-per-node=2", "--oversubscribe"]  # not the whole node
        sbatch = ["sbatch", "--parsable", *tasks, f"--chdir={tmp_path}", SCRIPT, *arguments]
        return Job(
            slurm, tmp_path, slurm.run(*sbatch, PATH=f"{tmp_path}:{os.environ['PATH']}", **environ).stdout.strip()
        )

    yield run
    slurm.run("scancel", "--partition=all")


def stand_in(first_life):
    """A `jaxhp` that runs this shell code, and finishes at once if it is requeued."""
    return f"""#!/bin/bash
[[ $1 == fit ]] && echo 2x1x1 2 && exit
[[ $SLURM_RESTART_COUNT ]] && exit 0
train() {{ touch ready$SLURM_PROCID; while true; do sleep 0.1; done; }}
{first_life}
"""


def test_a_warned_job_saves_is_requeued_with_fewer_tasks_and_ends_like_an_undisturbed_one(
    slurm, submit, tmp_path, text
):
    job = submit(HELD_BACK, runs.arguments(tmp_path / "run", text, f"{SETTINGS} --exact")[1:])
    job.wait_for_tasks()
    job.warn()
    job.shrink_when_requeued()
    assert job.outcome() == ("COMPLETED", 0, 1), job.log()
    saved = int(re.search(r"Stopped and saved at step (\d+)", job.log())[1])
    print(f"signalled in step {SIGNALLED_IN_STEP}, saved at step {saved}")
    assert f"resumed after step {saved}" in job.log() and job.log().count("in 2 processes") == 1
    assert re.findall(r"The mesh (\S+) takes", job.log()) == ["2x1x1", "1x1x1"]

    runs.train(tmp_path / "calm", text, f"{SETTINGS} --exact")
    assert runs.timeless(runs.metrics(tmp_path / "run")) == runs.timeless(runs.metrics(tmp_path / "calm"))
    runs.assert_same_checkpoint(tmp_path / "run/checkpoints/16", tmp_path / "calm/checkpoints/16")
    assert SIGNALLED_IN_STEP <= saved <= SIGNALLED_IN_STEP + 2


@pytest.mark.parametrize(
    ("first_life", "outcome"),
    [
        pytest.param("train", ("COMPLETED", 0, 1), id="in start-up, with no handler"),
        pytest.param("trap '' USR1; train", ("COMPLETED", 0, 1), id="too slow to save"),
        pytest.param("trap 'exit 1' USR1; train", ("FAILED", 1, 0), id="the save fails"),
        pytest.param("trap 'exit 0' USR1; train", ("COMPLETED", 0, 0), id="the run finishes"),
    ],
)
def test_a_warned_job_is_requeued_unless_it_fails_or_finishes(submit, first_life, outcome):
    job = submit(stand_in(first_life), JAXHP_SAVE_SECONDS="1")
    job.wait_for_tasks()
    job.warn()
    assert job.outcome() == outcome, job.log()


@pytest.mark.parametrize(("code", "status"), [("exit 1", 1), ("kill -KILL $$", 137)])
def test_a_job_that_fails_is_not_requeued(submit, code, status):
    assert submit(stand_in(code)).outcome() == ("FAILED", status, 0)


def test_a_job_without_out_is_refused(submit):
    job = submit(stand_in("exit 0"), ["config.yaml"])
    assert job.outcome() == ("FAILED", 2, 0) and "give --out" in job.log()


def test_a_cancelled_job_gets_time_to_save_and_is_not_requeued_even_after_a_warning(slurm, submit, tmp_path):
    job = submit(stand_in("trap 'touch warned' USR1; trap 'sleep 2; touch saved; exit 143' TERM; train"))
    job.wait_for_tasks()
    job.warn()
    wait_until((tmp_path / "warned").exists, job.log)
    slurm.run("scancel", job.number)
    state, _, requeues = job.outcome()
    assert (state, requeues) == ("CANCELLED", 0) and (tmp_path / "saved").exists(), job.log()


TAKEN = """import os, jax
from jaxhp.base.config.settings import DistributedSettings
from jaxhp.base.runtime.launch import start_runtime
start_runtime(DistributedSettings(auto=True))
visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
print("".join(visible[int(index)] for index in jax.config.values["jax_cuda_visible_devices"].split(",")))"""


@pytest.mark.parametrize(
    ("flags", "taken", "warning"),
    [
        ("--ntasks=1 --gpus-per-node=8", ["01234567"], ""),
        ("--ntasks=2 --gpus-per-node=2", ["0", "1"], ""),
        ("--ntasks=2 --gpus-per-task=1", ["0", "1"], ""),
        ("--ntasks=2 --gpus-per-node=8 --gpu-bind=single:1", ["0", "1"], "leaves 6 GPU(s) idle"),
    ],
)
def test_tasks_take_the_gpus_that_slurm_gave_them(slurm, tmp_path, flags, taken, warning):
    require("cc")
    driver = Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", driver], check=True)
    done = slurm.run("srun", *flags.split(), sys.executable, "-c", TAKEN, LD_LIBRARY_PATH=tmp_path, JAX_PLATFORMS="")
    assert sorted(done.stdout.split()) == taken
    assert warning in done.stderr and ("idle" in done.stderr) == bool(warning)


def test_a_lone_process_in_a_batch_script_trains(slurm, tmp_path, text):
    command = " ".join(runs.command(runs.arguments(tmp_path / "run", text, "--distributed.auto")))
    number = slurm.run("sbatch", "--parsable", "--ntasks=8", f"--chdir={tmp_path}", f"--wrap={command}").stdout
    job = Job(slurm, tmp_path, number.strip())
    assert job.outcome() == ("COMPLETED", 0, 0) and "Finished and saved at step 12" in job.log(), job.log()


def test_two_ranks_under_open_mpi_train(tmp_path, text):
    require("mpirun")
    # Open MPI passes over loopback unless told to use it.
    mpirun = "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo -n 2"
    with loopback_only() as namespace:
        command = runs.command(runs.arguments(tmp_path, text, SETTINGS))
        assert "each would train alone" in namespace.run(*mpirun.split(), *command, check=False).stderr
        assert "in 2 processes" in namespace.run(*mpirun.split(), *command, "--distributed.auto").stdout
    assert runs.column(runs.metrics(tmp_path), "step") == list(range(1, 17))


def test_a_job_with_gpus_insists_on_them_and_takes_the_nodes_memory(submit, tmp_path):
    job = submit(stand_in('echo "$@" > arguments$SLURM_PROCID'), JAX_PLATFORMS="")
    assert job.outcome() == ("COMPLETED", 0, 0), job.log()
    assert "--platform gpu" in (tmp_path / "arguments0").read_text() and "#SBATCH --mem=0" in SCRIPT.read_text()
