"""The real clients, offline and in a network namespace that has only loopback."""

import json
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from tests import runs
from tests.base import namespace
from tests.run.buckets import ended, serving
from tests.run.tracked import Tracked

ALL = ["tensorboard", "wandb", "trackio", "mlflow"]
APPENDING = ALL[1:]
SECRET = "only-in-the-command-line"
NO_SERVER = "http://127.0.0.1:9100"
ENVIRON = {
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "WANDB_MODE": "offline",
    "WANDB_PROJECT": "ours",
    "WANDB_BASE_URL": NO_SERVER,
    "WANDB_ERROR_REPORTING": "false",
    "TRACKIO_DIR": "trackio-data",
    "TRACKIO_PROJECT": "ours",
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db",
    "MLFLOW_EXPERIMENT_NAME": "ours",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}
PRELUDE = """import json, os, signal, socket, time, jaxhp
from pathlib import Path
from jaxhp.run.trackers import tracking
from tests import spiking, tiny
from tests.base.namespace import wait_until

def train(out="run", at={}, corrupt=(), **settings):
    '''`at` has functions to call at some steps.'''
    config = spiking.build(spiking.SETTINGS | tiny.dotted(settings) | {"out": out})
    parts = spiking.parts(corrupt) | {"loss": lambda *given: (loss := spiking.loss(*given), 1, {"odd (name)": loss})}
    jaxhp.train(config, **parts, callbacks=[lambda line: at.get(line["step"], int)()])

def wait_for(tracker, step):
    receipt = Path(f"run/trackers/{tracker}.json")
    wait_until(lambda: receipt.exists() and json.loads(receipt.read_text())["step"] >= step)

def workers(tracker=""):
    children = Path("/proc/thread-self/children").read_text().split()
    mark = f'"tracker": "{tracker}'
    return [int(child) for child in children if mark in Path(f"/proc/{child}/cmdline").read_text()]

def signal_workers(number):
    assert workers()
    for worker in workers():
        os.kill(worker, number)
"""

pytestmark = pytest.mark.slow


@dataclass
class Host:
    network: namespace.Namespace
    folder: Path

    def python(self, *words, status=0):
        done = self.network.run("env", "--chdir", self.folder, sys.executable, *words, check=False)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def run(self, code, *words, status=0):
        """Returns what it says on standard error."""
        return self.python("-c", PRELUDE + code, *words, status=status).stderr

    def read(self, *trackers):
        """Each one's tracked runs, in the order of their names."""
        found = json.loads(self.python("-P", Path(__file__).with_name("tracked.py"), *trackers).stdout.splitlines()[-1])
        return {name: sorted((Tracked(**one) for one in found[name]), key=lambda one: one.name) for name in trackers}


@pytest.fixture
def host(tmp_path):
    with namespace.loopback_only(**ENVIRON) as network:
        yield Host(network, tmp_path)


def assert_holds(tracked, lines):
    """Each step once, in order. TensorBoard keeps float32."""
    for name in "loss", "grad_norm", "lr", "epoch", "skipped":
        assert np.array_equal(np.float32(tracked.series[name]), np.float32([[one["step"], one[name]] for one in lines]))


def warnings_in(said):
    return [line for line in said.splitlines() if line.startswith("warning: ")]


def test_every_tracker_follows_a_run_through_a_stop_a_kill_and_a_rollback_and_a_fork_is_another(host):
    """It is tracked from its resume at step 10. A scheduler stops it after step 20, and it is killed at step 35."""
    run, settings = host.folder / "run", "corrupt=[60], spikes__action='rollback', checkpoint__every=10"
    first = f"""train(stop_after=10, {settings})
def preempt():
    for tracker in {ALL}: wait_for(tracker, 20)
    signal_workers(signal.SIGTERM), os.kill(os.getpid(), signal.SIGTERM)
try: train(trackers={ALL}, at={{20: preempt}}, {settings})
except KeyboardInterrupt: pass
train(at={{35: lambda: os.kill(os.getpid(), signal.SIGKILL)}}, optimizer__lr=0.09, {settings})"""
    said = host.run(first, f"s3://key:{SECRET}@bucket/data", status=-signal.SIGKILL)
    assert not warnings_in(said)
    receipts = [run / f"trackers/{name}.json" for name in ALL]
    namespace.wait_until(lambda: all(json.loads(receipt.read_text())["closed"] for receipt in receipts))

    second = f"""train(optimizer__lr=0.09, {settings})
os.environ.update(WANDB_RUN_ID="chosen", WANDB_NAME="tuned")
train("the-fork", fork="run", steps=3, at={{1: lambda: os.rename("the-fork", "tuned")}})"""
    said = host.run(second)
    assert "wandb: it has steps up to 35" in said and "tracker failed" not in said
    lines, found = runs.metrics(run), host.read(*ALL)
    unsaved = [json.loads(line) for line in (run / "metrics.unsaved.jsonl").read_text().splitlines()]
    left_behind = lines[:50] + [line for line in unsaved if line["step"] > 50]
    assert left_behind[59]["spike"] and lines[58]["rolled_back_from"] == [60]

    for name in ALL:
        *_, newest, fork = found[name]
        assert_holds(newest, lines)
        assert_holds(fork, runs.metrics(host.folder / "tuned"))
        assert newest.series["rolled_back_from"] == [[59, 60]] and newest.series.get("spike", []) == []
        assert float(newest.settings["optimizer.lr"]) == 0.09 and fork.settings["fork"] == f"{run}/checkpoints/100"
    for name in APPENDING:
        before, after, fork = found[name]
        assert_holds(before, left_behind)
        assert before.series["spike"][0] == [60, 1]
        assert after.name == f"{before.name}-2" and after.group == before.group == before.name != fork.group
    assert [one.status for one in found["mlflow"]] == ["KILLED", "FINISHED", "FINISHED"]
    assert [found["mlflow"][0].settings[key] for key in ("optimizer.lr", "now.optimizer.lr")] == ["0.1", "0.09"]
    assert len(found["mlflow"][1].series["odd _28name_29"]) == 100
    assert (found["wandb"][2].name, found["wandb"][2].settings["project"]) == ("tuned", "ours")
    assert list(host.folder.glob("wandb/*/run-chosen.wandb"))
    assert not [file for file in host.folder.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


def test_trackers_that_fail_or_hang_stop_nothing_and_are_sent_the_finished_run_later(host):
    """W&B has no key, Trackio's database is damaged, and MLflow's server never answers."""
    (host.folder / "trackio-data").mkdir()
    (host.folder / "trackio-data/ours.db").write_text("no database" * 100)
    said = host.run(f"""server, unanswered, mended = socket.create_server(("127.0.0.1", 9101)), [], dict(os.environ)
os.environ.update(WANDB_MODE="online", MLFLOW_TRACKING_URI="http://127.0.0.1:9101", NETRC="none", WANDB_API_KEY="")
tracking.PATIENCE_SECONDS = 5
def let_them_start():
    unanswered.append(server.accept()), wait_for("trackio", 1), wait_until(lambda: not workers("wandb"))
train(steps=20, trackers={APPENDING}, at={{19: let_them_start}})

os.environ.update(mended), os.remove("trackio-data/ours.db")
tracking.PATIENCE_SECONDS = 60
train(steps=20, trackers={ALL})
tracking.WorkerProcess = None  # now that all have it, none is started
train(steps=20, trackers={ALL})""")
    mlflow, trackio, wandb = sorted(warnings_in(said))
    assert "the mlflow tracker failed: it did not finish within 5 s. The run is not affected." in mlflow
    assert "the trackio tracker failed" in trackio and "not a database" in trackio
    assert "the wandb tracker failed" in wandb and "API key" in wandb
    lines = runs.metrics(host.folder / "run")
    assert len(lines) == 20
    for (tracked,) in host.read(*ALL).values():
        assert_holds(tracked, lines)


def test_a_client_that_is_killed_is_started_again_and_a_run_that_fails_says_so(host):
    said = host.run("""tracking.RETRY_SECONDS = 0
def kill():
    wait_for("mlflow", 10), wait_for("tensorboard", 10), signal_workers(signal.SIGKILL), time.sleep(1)
try: train(trackers=["mlflow"], tensorboard=True, at={10: kill, 20: lambda: 1 / 0})
except ZeroDivisionError: pass""")
    assert ["its process ended with signal 9" in warning for warning in warnings_in(said)] == [True, True]
    found = host.read("tensorboard", "mlflow")
    for (tracked,) in found.values():
        assert_holds(tracked, runs.metrics(host.folder / "run"))
    assert found["mlflow"][0].status == "FAILED"


def test_a_run_in_a_bucket_keeps_its_tracked_run_and_the_bucket_knows_while_that_is_open(text, tmp_path):
    watching = """import fsspec; from jaxhp.run.loop.loop import Loop; run, fs = Loop.run, fsspec.filesystem("s3")
Loop.run = lambda loop: (loop.step and print(fs.cat("bucket/run/trackers/tensorboard.json").decode()), run(loop))
"""
    with serving("s3", tmp_path / "minio") as server:
        words = runs.arguments(server.url("run"), text, "--tensorboard")
        said = ended(server.jaxhp(*words, "--stop-after", 7, "&&", *words, prelude=watching))
        server.files(f"fs.get('bucket/run', '{tmp_path / 'run'}', recursive=True)")
        (tracked,) = Host(server.network, tmp_path).read("tensorboard")["tensorboard"]
    during = json.loads(said[said.index("{") : said.index("}") + 1])
    after = json.loads((tmp_path / "run/trackers/tensorboard.json").read_text())
    assert (during["step"], during["closed"]) == (7, False)
    assert (after["step"], after["closed"], after["id"]) == (12, True, during["id"])
    assert_holds(tracked, runs.metrics(tmp_path / "run"))
