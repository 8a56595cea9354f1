"""Two real processes of 4 host devices each, on loopback."""

import contextlib
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from jaxhp.cli import main
from jaxhp.run.store.run_directory import RunDirectory
from tests import chats, own, runs

EXACT = "--model.heads 4 --model.dropout 0.1 --precision.compute float32"
ENDLESS = f"{EXACT} --model.layers 1 --mesh 8x1x1 --steps 1000000 --optimizer.warmup-steps 0 --checkpoint.every 5"
TIMEOUT = 20  # a healthy run must get by on it, on a busy machine


@contextlib.contextmanager
def running(code_for):
    """`code_for(coordinator, number)` is the program of process 0 or 1."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = []
    try:
        for number in (0, 1):
            processes.append(subprocess.Popen([sys.executable, "-c", code_for(coordinator, number)], **pipes))
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def pair(out, text, settings, second="", prelude=""):
    """`second` holds further flags for process 1, and `prelude` is code that it runs first."""

    def code_for(coordinator, number):
        joining = f"--distributed.coordinator {coordinator} --distributed.processes 2 --distributed.process-id {number}"
        words = runs.arguments(out, text, f"{settings} {joining} {second * number}")
        return f"import sys, time, jaxhp.cli\n{prelude * number}\nsys.exit(jaxhp.cli.main({words}))"

    return running(code_for)


def ends(processes, status):
    said = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [status] * 2, said
    return said


def wait_for_a_checkpoint(out, processes):
    while not RunDirectory(out).steps():
        assert all(process.poll() is None for process in processes), [p.communicate(timeout=60) for p in processes]
        time.sleep(0.05)


def wait_for_now(process):
    assert any("now" in line for line in process.stdout)  # Gloo may write into the same line


def before_step_4(trouble):
    """A prelude that says "now", then evaluates `trouble`."""
    return f"""from jaxhp.engine.step.engine import Engine; place, placed = Engine.place_batch, []
def troubled(program, batch):
    placed.append(batch)
    return print("now", flush=True) or {trouble} if len(placed) == 4 else place(program, batch)
Engine.place_batch = troubled"""


def assert_same_run(found, expected):
    assert runs.column(found, "step") == runs.column(expected, "step")
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(runs.column(found, key), runs.column(expected, key), rtol=1e-5)


@pytest.mark.slow
def test_two_processes_give_the_run_of_one_and_hand_checkpoints_both_ways(tmp_path, text):
    settings = f"{EXACT} --eval.every 3"
    expected = runs.train(tmp_path / "one", text, settings)
    runs.train(tmp_path / "mixed", text, f"{settings} --stop-after 3")
    for mesh, stop in ("2x2x2", 6), ("1x2x4", 9):  # the data axis crosses the processes, and then the pipeline
        with pair(tmp_path / "mixed", text, f"{settings} --mesh {mesh} --stop-after {stop}") as processes:
            (first, _), (second, _) = ends(processes, 0)
        assert "in 2 processes" in first and "loss" not in second
    found = runs.train(tmp_path / "mixed", text, settings)
    assert_same_run(found, expected)
    np.testing.assert_allclose(*(runs.column(lines[2::3], "val_loss") for lines in (found, expected)), rtol=1e-5)


OWN_MODEL = """import optax, jaxhp
from examples.own_blocks import Reverser, loss, reversals
config = jaxhp.Config(steps=4, batch={"size": 8}, precision={"compute": "float32"}, **SETTINGS)
data = {"data": reversals(20, seed=0), "validation": reversals(11, seed=1)}
report = [lambda line: print("reported", line["step"])]
result = jaxhp.train(config, model=Reverser, loss=loss, **data, optimizer=optax.lamb(1e-2), callbacks=report)"""


@pytest.mark.slow
def test_two_processes_give_the_run_of_one_with_a_users_own_model_data_and_optimizer(tmp_path, monkeypatch):
    def train_here(name, **settings):
        with own.default_promotion():
            exec(OWN_MODEL, {"SETTINGS": {"out": tmp_path / name, "mesh": "1x1x1", **settings}})
        return runs.metrics(tmp_path / name)

    def code_for(coordinator, number):
        joining = {"coordinator": coordinator, "processes": 2, "process_id": number}
        settings = {"out": str(tmp_path / "two"), "mesh": "fsdp=2,tensor=2", "distributed": joining}
        return f"SETTINGS = {settings}\n{OWN_MODEL}"

    monkeypatch.chdir(Path(__file__).parents[2])
    expected = train_here("one")
    train_here("two", stop_after=1)
    with running(code_for) as processes:
        (first, _), (second, _) = ends(processes, 0)
    assert re.findall(r"reported (\d)", first) == ["2", "3", "4"] and "reported" not in second
    found = runs.metrics(tmp_path / "two")
    assert_same_run(found, expected)
    assert found[-1]["val_loss"] == pytest.approx(expected[-1]["val_loss"], rel=1e-5)


@pytest.mark.slow
def test_a_crash_then_sigterm_to_one_process_leave_one_true_line_a_step(tmp_path, text):
    out, settings = tmp_path / "two", f"{ENDLESS} --distributed.timeout {TIMEOUT}"
    with pair(out, text, settings) as processes:
        wait_for_a_checkpoint(out, processes)
        processes[0].kill()  # the coordinator
        assert processes[1].wait(TIMEOUT + 3) != 0
    crashed = RunDirectory(out).steps()[-1]
    # A compile that takes longer than the timeout ends nobody.
    slow = f"""import jax; compile = jax.stages.Lowered.compile; naps = [{TIMEOUT + 2}]
jax.stages.Lowered.compile = lambda self: time.sleep(naps.pop() if naps else 0) or compile(self)"""
    with pair(out, text, settings, prelude=slow) as processes:
        while RunDirectory(out).steps()[-1] == crashed and processes[0].poll() is None:
            time.sleep(0.05)
        processes[1].send_signal(signal.SIGTERM)
        ends(processes, 143)
    found = runs.metrics(out)
    assert RunDirectory(out).steps()[-1] == len(found)
    assert_same_run(found[:20], runs.train(tmp_path / "one", text, f"{ENDLESS} --stop-after {min(len(found), 20)}"))
    assert runs.column(found, "step") == list(range(1, len(found) + 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "message"), [("time.sleep(999)", "has stalled"), ("1 / 0", "process 1 failed: ZeroDivisionError")]
)
def test_a_peer_that_stalls_or_raises_ends_the_other_in_time(tmp_path, text, trouble, message):
    prelude = before_step_4(trouble)
    with pair(tmp_path, text, f"{ENDLESS} --distributed.timeout {TIMEOUT}", prelude=prelude) as processes:
        wait_for_now(processes[1])
        _, errors = processes[0].communicate(timeout=TIMEOUT + 3)
    assert processes[0].returncode == 1 and message in errors, errors


@pytest.mark.slow
def test_a_read_that_raises_in_one_process_makes_both_save_and_stop(tmp_path, text):
    prelude = """from jaxhp.run.setup.job import Job; read = Job.read_samples
def troubled(job, samples):
    assert (samples % 8 >= 4).all(), "it reads its own samples only"
    return 1 / 0 if 28 in samples else read(job, samples)
Job.read_samples = troubled"""
    with pair(tmp_path, text, ENDLESS, prelude=prelude) as processes:
        (_, errors), _ = ends(processes, 1)
    assert "process 1 failed: ZeroDivisionError" in errors
    assert RunDirectory(tmp_path).steps() == [3] and runs.column(runs.metrics(tmp_path), "step") == [1, 2, 3]


@pytest.mark.slow
def test_validation_data_that_one_process_cannot_read_makes_both_save_and_stop(tmp_path, text):
    prelude = """from jaxhp.data.sampling.corpus import Windows; read = Windows.batch
def troubled(windows, chosen):
    if len(windows) < 40 and 4 in chosen and len(chosen) == 4:
        raise jaxhp.InputError("it has changed")
    return read(windows, chosen)
Windows.batch = troubled"""
    with pair(tmp_path, text, f"{ENDLESS} --eval.every 2 --data.validation-fraction 0.1", prelude=prelude) as processes:
        assert all("it has changed" in process.communicate(timeout=300)[1] for process in processes)
    assert RunDirectory(tmp_path).steps() == [len(runs.metrics(tmp_path))] == [3]


@pytest.mark.slow
def test_ctrl_c_in_one_process_during_start_up_ends_both_without_a_traceback(tmp_path, text):
    prelude = """import signal, jaxhp.run.train as run
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits SIG_IGN
run.require_same_job = lambda *job: signal.raise_signal(signal.SIGINT)"""
    with pair(tmp_path, text, ENDLESS, prelude=prelude) as processes:
        assert not any("Traceback" in errors for _, errors in ends(processes, 130))


@pytest.mark.slow
def test_the_first_process_to_notice_a_stall_tells_the_other(tmp_path, text):
    prelude = before_step_4("time.sleep(999)")
    settings = f"{ENDLESS} --distributed.timeout {10 * TIMEOUT}"
    with pair(tmp_path, text, settings, f"--distributed.timeout {TIMEOUT}", prelude) as processes:
        wait_for_now(processes[1])
        _, errors = processes[0].communicate(timeout=TIMEOUT + 3)
    assert processes[0].returncode == 1 and "process 1 failed: no progress" in errors, errors


@pytest.mark.slow
def test_a_peer_that_stalls_in_a_save_ends_the_other_in_time(tmp_path, text):
    prelude = """import orbax.checkpoint as ocp
ocp.AsyncCheckpointer.save = lambda *args, **options: print("now", flush=True) or time.sleep(999)"""
    with pair(tmp_path, text, f"{ENDLESS} --distributed.timeout {TIMEOUT}", prelude=prelude) as processes:
        wait_for_now(processes[1])
        assert processes[0].wait(TIMEOUT + 3) == 1


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("--seed 1", "disagree on seed"),
        pytest.param("--data.train TMP/other.txt", "disagree on the content of data.train", marks=pytest.mark.slow),
        pytest.param("--out TMP/elsewhere", "does not see process 0's --out", marks=pytest.mark.slow),
    ],
)
def test_processes_that_disagree_say_so_before_step_1(tmp_path, text, second, message):
    (tmp_path / "other.txt").write_text(runs.TEXT.upper())
    impatient = "from jaxhp.run.setup import agreement; agreement._FILESYSTEM_LAG_SECONDS = 1"
    with pair(tmp_path / "run", text, "--mesh 8x1x1", second.replace("TMP", str(tmp_path)), impatient) as processes:
        assert all(message in errors for _, errors in ends(processes, 2))
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--distributed.processes 2", "distributed.coordinator is missing"),
        ("--distributed.processes 2 --distributed.process-id 2 --distributed.coordinator 127.0.0.1:1", "below 2"),
        ("--distributed.processes 2 --distributed.process-id 0 --distributed.coordinator 127.0.0.1", "HOST:PORT"),
        ("--distributed.timeout 5", "no effect in a single process"),
    ],
)
def test_an_incomplete_launch_is_refused(refusal, flags, message):
    assert message in refusal(["train", *flags.split()])


def test_many_tasks_that_would_each_train_alone_are_refused(refusal, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert "--distributed.auto" in refusal(["train"])


def test_auto_leaves_the_detection_to_jax_and_a_plain_run_starts_nothing(refusal, monkeypatch):
    calls = []
    monkeypatch.setattr("jax.distributed.initialize", lambda *args, **options: calls.append((args, options)))
    refusal(["train", "--mesh", "0"])
    assert not calls
    refusal(["train", "--mesh", "0", "--distributed.auto"])
    assert calls[0][0] == (None, None, None) and "cluster_detection_method" not in calls[0][1]


@pytest.mark.slow
def test_two_processes_save_frozen_weights_that_one_resumes_from(tmp_path):
    base, data = chats.write_model(tmp_path / "base"), chats.sums(tmp_path / "sums.jsonl")
    words = f"train --init {base} --data.train {data} --lora.rank 2 --model.context 64 --batch.size 4 --steps 3".split()
    words += ["--precision.compute", "float32", "--optimizer.lr", "0.01", "--out"]

    def code_for(coordinator, number):
        joining = f"--distributed.coordinator {coordinator} --distributed.processes 2 --distributed.process-id {number}"
        whole = [*words, str(tmp_path / "two"), "--mesh", "fsdp=2", "--stop-after", "2", *joining.split()]
        return f"import sys, jaxhp.cli\nsys.exit(jaxhp.cli.main({whole}))"

    with running(code_for) as processes:
        ends(processes, 0)
    for name in "two", "one":
        assert main([*words, str(tmp_path / name), "--mesh", "1x1x1"]) == 0
    found, expected = (runs.column(runs.metrics(tmp_path / name), "loss") for name in ("two", "one"))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
