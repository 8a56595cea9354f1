"""A network namespace that has only loopback, and a one-node Slurm inside it."""

import contextlib
import os
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
# With 127.0.0.1 alone, getaddrinfo finds no IPv4.
LOOPBACK = "hostname localhost && ip link set lo up && ip address add 127.0.0.2/8 dev lo"
GPUS = 8
SLURM_CONF = """ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
GresTypes=gpu
NodeName=localhost CPUs=8 Gres=gpu:{gpus}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@dataclass
class Namespace:
    pid: int
    environ: dict[str, str]

    def run(self, *words, check=True, **environ):
        done = subprocess.run(
            self._inside(words), env=self.environ | environ, capture_output=True, text=True, timeout=300
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def start(self, *words, **options):
        return subprocess.Popen(self._inside(words), env=self.environ, **options)

    def _inside(self, words):
        return ["nsenter", "--target", str(self.pid), "--net", "--uts", *map(str, words)]


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")


def wait_until(condition, explain=lambda: ""):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)


@contextlib.contextmanager
def loopback_only(daemons="", **environ):
    """`daemons` is shell code that starts them. They, and all that they start, end with the namespace."""
    require("unshare", "nsenter", "ip")
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces, as root has")
    environ = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()} | environ
    script = f"{LOOPBACK} || exit\n{daemons}\necho ready; read -r _"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*UNSHARE, "bash", "-c", script], env=environ, **pipes) as holder:
        assert holder.stdout.readline() == "ready\n"
        yield Namespace(holder.pid, environ)


@contextlib.contextmanager
def one_node_slurm(folder: Path):
    """Its GPUs are links to /dev/null, which Slurm allocates and binds as it would real ones."""
    require("slurmctld", "slurmd", "sbatch", "srun")
    for index in range(GPUS):
        (folder / f"gpu{index}").symlink_to(os.devnull)
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder, gpus=GPUS))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
    daemons = f"slurmctld -D >> {folder}/log 2>&1 &\nslurmd -D >> {folder}/log 2>&1 &"
    with loopback_only(daemons, SLURM_CONF=str(folder / "slurm.conf")) as slurm:
        state = ["sinfo", "--noheader", "--format=%t"]
        wait_until(lambda: slurm.run(*state, check=False).stdout == "idle\n", (folder / "log").read_text)
        yield slurm
