"""What the processes ask of the coordinator. Threads stand in for them, and a dictionary for its store."""

import importlib.util
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from jaxhp.base.errors import InputError
from jaxhp.base.runtime import cluster
from jaxhp.run.setup import agreement
from jaxhp.run.store.run_directory import RunDirectory

pytestmark = pytest.mark.every_jax


class Store:
    def __init__(self):
        self.values, self.requests, self.changed = {}, 0, threading.Condition()

    def key_value_set(self, key, value):
        with self.changed:
            self.requests += 1
            if key in self.values:
                raise jax.errors.JaxRuntimeError("ALREADY_EXISTS")
            self.values[key] = value
            self.changed.notify_all()

    def blocking_key_value_get(self, key, _):
        with self.changed:
            self.requests += 1
            assert self.changed.wait_for(lambda: key in self.values, 60), key
            return self.values[key]

    def key_value_delete(self, folder):
        with self.changed:
            self.requests += 1
            self.values = {key: value for key, value in self.values.items() if not key.startswith(f"{folder}/")}


def fresh_cluster():
    """The module as another process would import it."""
    module = importlib.util.module_from_spec(cluster.__spec__)
    cluster.__spec__.loader.exec_module(module)
    return module


@pytest.fixture
def in_processes(monkeypatch):
    """Runs `work(cluster)` in each of `count` processes. Returns their results and the store."""
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)

    def run(count, work):
        store = Store()

        def process(rank):
            own = fresh_cluster()
            own.distributed_state = lambda: types.SimpleNamespace(client=store, num_processes=count, process_id=rank)
            return work(own)

        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(process, range(count))), store

    return run


def test_exchanges_cost_three_requests_a_process_and_do_not_pile_up(in_processes):
    found, store = in_processes(16, lambda own: [own.exchange({"from": own.rank() + turn}) for turn in range(12)])
    assert found == [[[{"from": rank + turn} for rank in range(16)] for turn in range(12)]] * 16
    assert store.requests <= 12 * 3 * 16 and len(store.values) == 16


def test_a_watched_run_asks_no_more_for_lasting_longer(in_processes):
    def requests(seconds):
        def work(own):
            with own.watched(600):
                time.sleep(seconds)

        return in_processes(2, work)[1].requests

    assert requests(0.7) == requests(0.1)


def test_a_pod_whose_hosts_did_not_join_is_refused(monkeypatch):
    cluster.require_all_joined()
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(InputError, match=r"belong to 4 processes, but the run has 1\. Add --distributed\.auto"):
        cluster.require_all_joined()


def test_a_folder_that_nfs_hides_for_a_minute_is_waited_for(monkeypatch, tmp_path, capsys):
    """This is process 1, on a clock that only its own sleep moves."""
    directory, now = RunDirectory(tmp_path), 0.0

    def sleep(seconds):
        nonlocal now
        now += seconds
        if now > 60:
            directory.mark("leader's").touch()

    follower = fresh_cluster()
    follower.size, follower.rank = lambda: 2, lambda: 1
    follower.exchange = lambda value=None: ["leader's", value]
    monkeypatch.setattr(agreement, "cluster", follower)
    monkeypatch.setattr(agreement, "time", types.SimpleNamespace(monotonic=lambda: now, sleep=sleep))
    agreement.require_same_directory(directory)
    assert now < 61 and "for --out to appear to process 1" in capsys.readouterr().err
