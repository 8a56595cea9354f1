"""Which GPUs each process takes. A GPU is named by its host's letter and a digit."""

import jax
import pytest

from jaxhp.base.config.settings import DistributedSettings
from jaxhp.base.errors import InputError
from jaxhp.base.runtime import gpus, launch

pytestmark = pytest.mark.every_jax


def views(seen, **fields):
    """`seen` has a word for each process: its host, then the GPUs that it sees."""
    return [gpus.View(word[0], [word[0] + digit for digit in word[1:]], **fields) for word in seen.split()]


@pytest.mark.parametrize(
    ("seen", "fields", "taken", "idle"),
    [
        pytest.param("a0123 b0123", {}, "a0123 b0123", {}, id="one a node"),
        pytest.param("a01 a01 b01 b01", {}, "a0 a1 b0 b1", {}, id="one a GPU"),
        pytest.param("a0 a1 b0 b1", {"allocated": 2}, "a0 a1 b0 b1", {}, id="one a GPU, bound"),
        pytest.param("a01 b01 a01 b01", {}, "a0 b0 a1 b1", {}, id="ranks dealt round the nodes"),
        pytest.param("a0123 a0123", {}, "a01 a23", {}, id="two a node"),
        pytest.param("a01 a23", {}, "a01 a23", {}, id="two a node, bound"),
        pytest.param("a01 a01 a23 a23", {}, "a0 a1 a2 a3", {}, id="bound to the closest"),
        pytest.param("a01 a10", {}, "a0 a1", {}, id="seen in another order"),
        pytest.param("a0123 a0123", {"wanted": 2}, "a01 a23", {}, id="local-devices, two a node"),
        pytest.param("a0123 b0123", {"wanted": 4}, "a0123 b0123", {}, id="local-devices, one a node"),
        pytest.param("a0 a1", {"wanted": 1}, "a0 a1", {}, id="local-devices, bound"),
        pytest.param("a0123 b0123", {"wanted": 1}, "a0 b0", {"a": 3, "b": 3}, id="fewer wanted"),
        pytest.param("a0123 a0123 a0123", {}, "a0 a1 a2", {"a": 1}, id="a remainder"),
        pytest.param("a0 a1", {"allocated": 8}, "a0 a1", {"a": 6}, id="allocated, but shown to no task"),
        pytest.param("a a", {"wanted": 4, "allocated": 8}, "a a", {}, id="on CPU"),
    ],
)
def test_each_gpu_is_taken_once_or_counted_as_idle(seen, fields, taken, idle):
    shares = gpus.divide(views(seen, **fields))
    assert shares == [view.gpus for view in views(taken)]
    assert gpus.idle(views(seen, **fields), shares) == idle


@pytest.mark.parametrize(
    ("seen", "wanted", "cause"),
    [
        ("a0 a0", None, "2 processes on a see the same 1 GPU"),
        ("a0123 a0123", 4, "local_devices is 4, but 2 process.* have 4 GPU"),
        ("a0 a1", 2, "local_devices is 2, but 1 process.* have 1 GPU"),
        ("a01 a12", None, "process 1 on a sees some of another process's GPUs"),
        ("a01 b", None, "process 1 on b sees no GPU"),
    ],
)
def test_a_launch_with_no_fair_division_is_refused(seen, wanted, cause):
    with pytest.raises(InputError, match=cause):
        gpus.divide(views(seen, wanted=wanted))


@pytest.mark.parametrize(
    ("platform", "narrowed", "indices"),
    [("auto", "", "0,1,2,3"), ("gpu", "2,3", "2,3"), ("cpu", "", "all")],
)
def test_jax_is_given_the_share_and_no_other_change_outlasts_the_call(monkeypatch, platform, narrowed, indices):
    config = {"jax_platforms": None, "jax_cuda_visible_devices": "all", "jax_enable_preemption_service": True}
    expected, while_joining = config | {"jax_cuda_visible_devices": indices}, {}
    monkeypatch.setattr(type(jax.config), "values", config)
    monkeypatch.setattr(jax.config, "update", config.__setitem__)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *args, **options: while_joining.update(config))
    monkeypatch.setattr(gpus, "visible_gpus", lambda: list("wxyz"))
    monkeypatch.setenv("JAX_LOCAL_DEVICE_IDS", narrowed)
    assert launch.start_runtime(DistributedSettings(auto=True), platform)
    assert config == expected and not while_joining["jax_enable_preemption_service"]
