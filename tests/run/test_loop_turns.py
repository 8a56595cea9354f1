"""What the loop does around the step: reading ahead, timing, stopping, and saving when something goes wrong."""

import errno
import signal
import threading
import time
import weakref
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from orbax.checkpoint._src.serialization import replica_slices

import jaxhp
from jaxhp.base.runtime import cluster
from jaxhp.cli import main
from jaxhp.data.sampling.read_ahead import THREADS, read_ahead
from jaxhp.run.loop import loop
from jaxhp.run.store import metrics_file, orbax_io
from jaxhp.run.store.run_directory import RunDirectory
from tests import runs, stand_in


@pytest.fixture(autouse=True)
def no_compiling(monkeypatch):
    stand_in.install(monkeypatch)


def around_the_step(monkeypatch, wrapper):
    """The loop calls `wrapper(step, state, batch)` in place of the step."""
    compiled = cluster.compiled

    def wrapped(jitted, *arguments):
        function = compiled(jitted, *arguments)
        return (lambda *inputs: wrapper(function, *inputs)) if jitted.__wrapped__ is stand_in.step else function

    monkeypatch.setattr(cluster, "compiled", wrapped)


@pytest.fixture
def samples_read(monkeypatch):
    """The first tokens of each window that the step gets."""
    seen = []
    around_the_step(monkeypatch, lambda step, state, batch: seen.extend(map(bytes, batch.ids)) or step(state, batch))
    return seen


def test_the_next_step_is_queued_before_a_report_is_read(tmp_path, text, monkeypatch, samples_read):
    queued = []
    stand_in.after_step(monkeypatch, 3, lambda: queued.append(len(samples_read) // 8))
    stand_in.train(tmp_path, text)
    assert queued[0] > 3


def test_batches_are_read_ahead_by_many_threads_at_once_and_keep_their_order():
    together, asked = threading.Barrier(THREADS, timeout=60), threading.Semaphore(0)

    def read(samples):
        together.wait()
        asked.release()
        return samples[:, None], -samples[:, None]

    batches = np.arange(2 * 256).reshape(2, 256)
    with read_ahead(read, batches) as upcoming:
        assert all(asked.acquire(timeout=60) for _ in range(2 * THREADS)), "both are read before either is wanted"
        assert [tokens[:, 0].tolist() for tokens, _ in upcoming] == batches.tolist()


def test_seconds_are_each_steps_own(tmp_path, text, monkeypatch):
    """On a clock that only the steps move: step N takes N seconds, and its call blocks, as it may on CPU."""
    now, stamped = [0.0], threading.Semaphore(1)

    def slow(step, state, batch):
        stamped.acquire(timeout=1)
        now[0] += int(state.step) + 1
        return step(state, batch)

    def clock():
        read = now[0]
        if threading.current_thread() is not threading.main_thread():
            stamped.release()
        return read

    around_the_step(monkeypatch, slow)
    monkeypatch.setattr(loop, "time", Mock(time, perf_counter=clock))
    lines = stand_in.train(tmp_path, text, "--eval.every 4 --checkpoint.every 7")
    assert runs.column(lines, "seconds") == list(range(1, 13))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2], ids=lambda number: number.name)
def test_a_signal_saves_after_one_more_step(tmp_path, text, monkeypatch, number):
    def send():
        assert callable(signal.getsignal(number)), "it would end the process"
        signal.raise_signal(number)

    stand_in.after_step(monkeypatch, 3, send)
    assert main(stand_in.arguments(tmp_path, text)) == 128 + number
    assert RunDirectory(tmp_path).steps() == [4]


def test_an_unexpected_exception_saves_first(tmp_path, text, monkeypatch):
    around_the_step(monkeypatch, lambda step, state, batch: step(state, batch) if state.step < 5 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(stand_in.arguments(tmp_path, text))
    assert RunDirectory(tmp_path).steps() == [len(runs.metrics(tmp_path))] == [5]


def test_metrics_that_cannot_be_written_stop_the_run_with_its_work_saved(tmp_path, text, monkeypatch, refusal):
    append = metrics_file.append

    def tear_once(path, line):
        monkeypatch.setattr(metrics_file, "append", append)
        path.write_text(path.read_text() + '{"step": 3, "lo')
        raise OSError(errno.EIO, "Input/output error")

    stand_in.after_step(monkeypatch, 3, lambda: monkeypatch.setattr(metrics_file, "append", tear_once))
    message = refusal(stand_in.arguments(tmp_path, text), status=1)
    assert f"cannot write {tmp_path}/metrics.jsonl (Input/output error)" in message and "room" not in message
    assert RunDirectory(tmp_path).steps() == [4]
    assert stand_in.resume(tmp_path) == 0


def test_a_save_that_fails_late_does_not_cost_the_last_one(tmp_path, text, monkeypatch, refusal):
    start_writing, last_step_done = orbax_io.start_writing, threading.Event()

    def fail():
        assert last_step_done.wait(60), "the loop waited for this save"
        raise OSError("the disk went away")

    def start(path, *rest):
        return fail if path.name == "8" else start_writing(path, *rest)

    def with_a_steady_loss(step, state, batch):
        """A warning of a rising loss would wait for the save."""
        state, report = step(state, batch)
        return state, report._replace(measured=report.measured._replace(loss=np.float32(1)))

    around_the_step(monkeypatch, with_a_steady_loss)
    monkeypatch.setattr(orbax_io, "start_writing", start)
    stand_in.after_step(monkeypatch, 12, last_step_done.set)
    assert "the disk went away" in refusal(stand_in.arguments(tmp_path, text, "--checkpoint.every 8"), status=1)
    assert RunDirectory(tmp_path).steps() == [12]


def test_a_run_that_finishes_is_not_requeued_for_a_late_signal(tmp_path, text, monkeypatch):
    stand_in.after_step(monkeypatch, 11, lambda: signal.raise_signal(signal.SIGTERM))
    assert main(stand_in.arguments(tmp_path, text)) == 0


@pytest.mark.parametrize("harm", ["rewritten", "cut"])
def test_a_token_file_that_changes_is_not_trained_on(tmp_path, monkeypatch, refusal, samples_read, harm):
    np.ones(5000, np.uint16).tofile(path := tmp_path / "tokens.bin")
    stand_in.after_step(monkeypatch, 3, lambda: np.full(5000 if harm == "rewritten" else 9, 7, np.uint16).tofile(path))
    assert f"{path}" in refusal(stand_in.arguments(tmp_path / "run", path, "--data.tokenizer bytes"))
    assert len(set(samples_read)) == 1
    assert RunDirectory(tmp_path / "run").steps() == [len(samples_read) // 8]


def test_a_fork_with_another_mix_sees_no_sample_again_even_after_a_resume(tmp_path, samples_read):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("".join(f"{name}{n:07}" for n in range(400)))
    first, second = tmp_path / "a.txt", tmp_path / "b.txt"
    stand_in.train(tmp_path / "parent", first, f"--data.train {second} --data.weights 1 1")
    fork = f"--fork {tmp_path / 'parent'} --data.train {second} {first} --data.weights 2 1"
    assert stand_in.resume(tmp_path / "fork", f"{fork} --stop-after 5") == stand_in.resume(tmp_path / "fork") == 0
    assert len(set(samples_read)) == len(samples_read) == 2 * 12 * 8


def test_a_fork_with_new_data_keeps_its_parents_validation_file_out_of_training(tmp_path, text, samples_read):
    (texts := tmp_path / "texts").mkdir()
    (texts / "part.txt").write_text("x" * 400)
    (texts / "dev.txt").write_text("@" * 400)
    stand_in.train(tmp_path / "parent", texts, f"--data.validation {texts / 'dev.txt'} --steps 1")
    fork = f"--fork {tmp_path / 'parent'} --data.train {texts} {text} --data.weights 3 1 --steps 4"
    assert stand_in.resume(tmp_path / "fork", fork) == 0
    assert not any(b"@" in sample for sample in samples_read)


def test_with_no_target_that_counts_there_is_no_loss(tmp_path, text):
    np.full(100, 256, np.uint16).tofile(ends := tmp_path / "ends.bin")
    more = f"--data.validation {ends} --data.tokenizer bytes --data.mask-after-eot"
    assert stand_in.train(tmp_path / "run", text, more)[-1]["val_loss"] is None
    with pytest.raises(jaxhp.InputError, match="no target"):
        jaxhp.load(tmp_path / "run").evaluate(ends, mesh="1x1x1", mask_after_eot=True)


def test_train_takes_the_path_of_a_settings_file(tmp_path, text):
    stand_in.train(tmp_path / "first", text, "--steps 2")
    (path := tmp_path / "x.yaml").write_text((tmp_path / "first/config.yaml").read_text() + f"out: {tmp_path}/again\n")
    assert jaxhp.train(str(path)).step == 2
    with pytest.raises(jaxhp.InputError, match="config is a dict"):
        jaxhp.train({"steps": 2})


@pytest.mark.every_jax
def test_a_save_of_8_replicas_copies_one_to_the_host_and_one_tree_at_a_time(tmp_path, text, monkeypatch):
    transfer, copied, earlier, sliced = replica_slices.transfer_arrays_to_host, [], [], Mock()

    def counted(arrays, *arguments, **options):
        assert not any(array() is not None for array in earlier), "the tree before is still on the devices"
        assert all(array.sharding.memory_kind == jax.devices()[0].default_memory().kind for array in arrays)
        earlier.extend(map(weakref.ref, arrays))
        on_host = transfer(arrays, *arguments, **options)
        copied.extend(part.unsliced_data.nbytes for array in on_host for part in array.replica_slices)
        return on_host

    monkeypatch.setattr(replica_slices, "transfer_arrays_to_host", counted)
    monkeypatch.setattr(replica_slices, "SliceArgs", sliced)
    stand_in.train(tmp_path, text, "--mesh 8x1x1 --steps 1")
    assert sum(copied) == 3 * sum(array.nbytes for array in runs.saved_arrays(tmp_path / "checkpoints/1").values())
    assert not sliced.called
