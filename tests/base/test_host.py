"""What a run asks of its process, with stand-ins for GPUs and for a second process."""

import os
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxhp.base.config.layout import parse_mesh
from jaxhp.base.errors import InputError
from jaxhp.base.runtime import cluster, host
from jaxhp.base.runtime.devices import find_devices
from jaxhp.cli.process import owned_by

pytestmark = pytest.mark.every_jax


@pytest.fixture
def environment(monkeypatch):
    """A copy of the environment without XLA's variables, for the test to change."""
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "XLA_" not in name})
    return os.environ


@pytest.fixture
def start(monkeypatch):
    """Finds a stand-in device in each of `processes`."""

    def find(platform, processes=1):
        with monkeypatch.context() as patch:
            patch.setattr(cluster, "size", lambda: processes)
            patch.setattr(jax, "process_count", lambda: processes)
            patch.setattr(jax, "devices", lambda _: [SimpleNamespace(platform=platform)] * processes)
            find_devices(platform, parse_mesh(f"{processes}x1x1"))

    return find


def compiling_asks_the_cache():
    events = []

    def note(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(note)
    try:
        jax.jit(lambda x: x + 1).lower(np.float32(0)).compile()
    finally:
        jax.monitoring.unregister_event_listener(note)
    return "/jax/compilation_cache/compile_requests_use_cache" in events


def test_several_gpu_processes_do_without_even_the_users_cache_until_the_run_ends(start, capsys):
    assert compiling_asks_the_cache()
    with host.settings_restored():
        start("gpu", processes=2)
        assert not compiling_asks_the_cache()
    assert "the compilation cache in" in capsys.readouterr().err
    assert compiling_asks_the_cache()


@pytest.mark.parametrize(
    ("platform", "processes", "flags"), [("gpu", 1, ""), ("tpu", 2, ""), ("gpu", 2, "--xla_gpu_shard_autotuning=false")]
)
def test_the_cache_stays_where_no_process_waits_for_anothers_autotuning(start, environment, platform, processes, flags):
    environment["XLA_FLAGS"] = flags
    with host.settings_restored():
        start(platform, processes)
        assert compiling_asks_the_cache()


def test_several_cpu_processes_drop_source_locations_until_the_run_ends(start):
    before = dict(jax.config.values)
    with host.settings_restored():
        start("cpu", processes=2)
        assert jax.config.values["jax_traceback_in_locations_limit"] == 0
    assert jax.config.values == before


@pytest.mark.parametrize(
    ("command", "given", "added"),
    [
        ("train", {}, {"XLA_CLIENT_MEM_FRACTION": "0.9"}),
        ("train", {"XLA_CLIENT_MEM_FRACTION": "0.8"}, {}),
        ("train", {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.8"}, {}),
        ("sample", {}, {"XLA_CLIENT_MEM_FRACTION": "0.9", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}),
    ],
    ids=str,
)
def test_a_commands_share_of_a_gpu(start, environment, command, given, added):
    environment |= given
    with owned_by(command):
        start("gpu")
    assert {name: value for name, value in environment.items() if "XLA_" in name} == given | added


def test_xla_starts_with_long_cpu_timeouts_unless_the_user_gave_some(monkeypatch, environment):
    mine = environment["XLA_FLAGS"] = "--xla_cpu_collective_call_warn_stuck_timeout_seconds=5"
    seen, devices = [], jax.devices()
    monkeypatch.setattr(jax, "devices", lambda _: seen.append(environment["XLA_FLAGS"]) or devices)
    find_devices("cpu", parse_mesh("2x1x1"))
    assert seen == [f"--xla_cpu_collective_call_terminate_timeout_seconds=7200 {mine}"]
    assert environment["XLA_FLAGS"] == mine


def test_a_mesh_larger_than_the_processs_devices_gets_its_own():
    theirs = jax.devices()
    ours = find_devices("cpu", parse_mesh(f"{len(theirs) + 1}x1x1"))
    assert len(ours) == len(theirs) + 1 and not set(ours) & set(theirs) and jax.devices() == theirs
    assert find_devices("cpu", parse_mesh("2x1x1")) == theirs


def test_a_gpu_that_does_not_start_gets_advice_for_old_gpus_too():
    with pytest.raises(InputError, match=r"jax\[cuda13\].*jax\[cuda12\].*V100"):
        find_devices("gpu", parse_mesh("1x1x1"))
