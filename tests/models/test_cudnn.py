"""Choosing, trying and calling cuDNN's attention. JAX's portable form stands in for the kernel, which needs a GPU."""

import itertools
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxhp
from jaxhp.base.config.chips import CHIPS, parse_target
from jaxhp.base.config.flat import given
from jaxhp.base.config.layout import MeshShape
from jaxhp.base.config.yaml_file import as_config
from jaxhp.layers.attention import fused, kernels, trial, workspace
from jaxhp.layers.attention.attend import attend
from jaxhp.layers.attention.mask import Mask
from jaxhp.run.settings import merge
from jaxhp.run.settings.exact import refuse_other_bits
from jaxhp.run.settings.resume import inherit
from jaxhp.run.setup import hardware
from jaxhp.run.setup.own import BUILT_IN
from jaxhp.tools.plan.plan import recipe_on
from tests import tiny
from tests.own import as_users_have_it  # noqa: F401

pytestmark = pytest.mark.every_jax
GIB = 2**30
CHAT = Path(__file__).parents[2] / "configs/llama-3.1-8b-chat.yaml"
TRIAL = trial.Trial("float16", 8, 2, 8, (8,), separate_documents=False, deterministic=True)
portable = partial(jax.nn.dot_product_attention, is_causal=True)


def recipe(**settings):
    return tiny.recipe(**{"model__dropout": 0.0, "model__context": 128} | settings)


def chosen(platform, compute, **settings):
    made = recipe(**settings)
    return kernels.choose_kernel(tiny.attention_shape(made), made.layout, compute, platform, jax.devices()[0])


@pytest.mark.parametrize(
    ("platform", "compute", "settings", "name", "why"),
    [
        ("cpu", "float16", {}, "blockwise", None),
        ("tpu", "bfloat16", {}, "splash", None),
        ("tpu", "bfloat16", {"model__dropout": 0.1}, "blockwise", "dropout"),
        ("tpu", "bfloat16", {"model__dropout": 0.1, "model__attention_dropout": 0.0}, "splash", None),
        ("gpu", "bfloat16", {"model__attention_dropout": 0.1}, "blockwise", "attention-dropout 0"),
        ("gpu", "bfloat16", {"model__heads": 8}, "blockwise", "multiple of 8"),
        ("tpu", "bfloat16", {"model__context": 100}, "blockwise", "128"),
        ("gpu", "float32", {}, "blockwise", "float32"),
        ("gpu", "float16", {"parallel__attention": "blockwise"}, "blockwise", "parallel.attention"),
        ("gpu", "float16", {"exact": True, "model__context": 65536}, "blockwise", "8 GiB of workspace"),
        ("gpu", "float16", {}, "blockwise", "cuDNN's kernel is unavailable"),  # tried on a CPU
    ],
)
def test_the_kernel_follows_the_platform_and_says_why_it_is_not_fused(platform, compute, settings, name, why):
    kernel = chosen(platform, compute, **settings)
    assert kernel.name == name
    assert why in kernel.why if why else kernel.why == ""


@pytest.mark.parametrize(("chip", "name"), [("a100", "blockwise"), ("h100", "cudnn"), ("b200", "blockwise")])
def test_only_hopper_is_planned_to_train_heads_of_256(chip, name):
    made = recipe(model__head_width=256)
    assert kernels.kernel_on(CHIPS[chip], tiny.attention_shape(made), made.layout, "bfloat16").name == name


def right(window, q, k, v):
    return portable(*(x.astype(jnp.float32) for x in (q, k, v))).astype(q.dtype)


def unsteady(window, q, k, v, calls=itertools.count()):  # noqa: B008
    """Right to within rounding, but now and then one step of float16 off."""
    off = jax.pure_callback(lambda _: np.float16(next(calls) % 3 == 0), jax.ShapeDtypeStruct((), jnp.float16), 0)
    return right(window, q, k, v) * (1 + off / 1024)


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        (right, None),
        (lambda window, q, k, v: right(window, 2 * q, k, v), "its results are wrong"),
        (lambda window, q, k, v: jnp.nan * right(window, q, k, v), "its results are wrong"),
        (unsteady, "its bits differ from one call to the next"),
    ],
    ids=["right", "another scale", "not finite", "unsteady"],
)
def test_the_trial_compares_with_the_blockwise_form_and_its_own_repeats(monkeypatch, kernel, problem):
    monkeypatch.setattr(fused, "_causal", kernel)
    assert trial._problem(TRIAL, jax.devices()[0]) == problem


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("print('a log line'); print('verdict: null')", None),
        ("import os; print('verdict: null', flush=True); os.kill(os.getpid(), 9)", "crashed with status -9"),
        ("raise IndexError('raw_hash_map::at')", "IndexError: raw_hash_map::at"),
        ("import time; time.sleep(60)", "did not end within 3 s"),
    ],
    ids=["passes", "is killed", "raises", "hangs"],
)
def test_a_deterministic_trial_cannot_take_the_run_down(monkeypatch, code, problem):
    monkeypatch.setattr(trial, "SECONDS", 3)
    monkeypatch.setattr(trial, "_command", lambda _: [sys.executable, "-c", code])
    found = trial.problem_with.__wrapped__(TRIAL, jax.devices()[0])
    assert problem in found if problem else found is None


def test_the_trials_own_process_gives_its_verdict(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", " ")
    assert "cuDNN" in trial.problem_with(TRIAL, jax.devices()[0])  # JAX's words for a machine without it


class StandInGPU:
    platform = "gpu"


@pytest.mark.parametrize(("first", "kept"), [(None, "cudnn"), ("it crashed", "blockwise")])
def test_an_exact_run_keeps_the_kernel_of_its_first_trial(monkeypatch, first, kept):
    monkeypatch.setattr(hardware, "device_memory", lambda device: 70 * GIB)

    def start(given, problem):
        monkeypatch.setattr(trial, "problem_with", lambda *_: problem)
        return hardware.recipe_for(merge.merge_settings(given), BUILT_IN, MeshShape(), StandInGPU(), 257).in_force()

    stored = start({"exact": True}, first)
    assert stored["parallel.attention"] == kept
    assert start(inherit(stored, {"mesh": "2x1x1"}), None)["parallel.attention"] == kept
    from_a_cpu = {key: value for key, value in stored.items() if key != "parallel.attention"}
    refuse_other_bits(from_a_cpu, stored, "gpu")
    other = stored | {"parallel.attention": "blockwise" if kept == "cudnn" else "cudnn"}
    for had, platform in [(stored, "gpu"), (from_a_cpu, "tpu")]:
        with pytest.raises(jaxhp.InputError, match=r"parallel\.attention"):
            refuse_other_bits(had, other, platform)
    if kept == "cudnn":
        with pytest.raises(jaxhp.RunError, match=r"unavailable here: it crashed.*--no-exact"):
            start(inherit(stored, {}), "it crashed")
    assert "parallel.attention" not in start(inherit(stored, {"exact": False}), "it crashed")


def packed(window, q, k, v, lengths, offsets):
    """Reads each sequence's documents from their offsets, as cuDNN does."""
    places = jnp.arange(q.shape[1])
    documents = ((offsets[:, None] >= 0) & (offsets[:, None] <= places[:, None])).sum(-1)
    return portable(q, k, v, mask=(documents[:, :, None] == documents[:, None])[:, None])


@pytest.mark.parametrize("packs_groups", [False, True])
@pytest.mark.parametrize("part", [(4, 4), (2, 4), (1, 2)], ids=["whole", "two sequences", "two heads"])
def test_attention_in_several_calls_has_the_gradients_of_one(monkeypatch, packs_groups, part):
    rng, shapes = np.random.default_rng(0), []
    inputs = [rng.standard_normal((4, 12, heads, 8), np.float32) for heads in (4, 2, 2, 4)]
    mask = Mask(np.arange(12, dtype=np.int32) % np.int32([[12], [5], [3], [7]]))
    head_bytes = 64 * 12 * 8 * (8 if packs_groups else 4)
    monkeypatch.setattr(workspace, "PACKS_GROUPED_KEYS", packs_groups)
    monkeypatch.setattr(workspace, "MOST_BYTES", part[0] * part[1] * head_bytes)
    monkeypatch.setattr(fused, "_packed", lambda window, q, *more: shapes.append(q.shape) or packed(window, q, *more))

    def both_ways(function):
        y, pullback = jax.vjp(function, *inputs[:3])
        return jnp.concatenate([y, *pullback(inputs[3])], 2)

    found = both_ways(partial(fused.cudnn, mask=mask, deterministic=False))
    assert set(shapes) == {(part[0], 12, part[1], 8)}
    np.testing.assert_allclose(found, both_ways(partial(attend, "blockwise", mask=mask, seeds=None, rate=0)), atol=1e-5)


def test_the_chat_recipes_workspace_is_small_and_counted():
    made = recipe_on(parse_target("H100"), given(as_config(CHAT)))
    kinds = made.costs.memory(tiny.placed(made, "cudnn"))
    assert kinds["workspace"] == 2 * GIB and kinds.pop("total") == sum(kinds.values())
    assert workspace.Call(8, 4096, 32, 1, 128, packed=True, deterministic=False).workspace == 32 * GIB  # in one call


@pytest.mark.parametrize("packs_groups", [False, True])
def test_the_chat_recipe_keeps_cudnn_under_exact(monkeypatch, packs_groups):
    monkeypatch.setattr(workspace, "PACKS_GROUPED_KEYS", packs_groups)
    made = recipe_on(parse_target("H100"), given(as_config(CHAT)) | {"exact": True})
    assert kernels.kernel_on(CHIPS["h100"], tiny.attention_shape(made), made.layout, "bfloat16").name == "cudnn"
