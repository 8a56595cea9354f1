"""On an accelerator the memory estimate chooses the microbatch."""

from types import SimpleNamespace

import numpy as np
import pytest
from flax import nnx

import jaxhp
from jaxhp.base.config.chips import GIB
from jaxhp.base.runtime.devices import device_memory
from jaxhp.layers.attention.kernels import Kernel
from jaxhp.run.setup import fitting, hardware
from jaxhp.run.setup.model import BuiltModel
from jaxhp.run.setup.own import BUILT_IN
from tests import own, runs, tiny
from tests.own import as_users_have_it  # noqa: F401

GPT2 = {"layers": 12, "width": 768, "heads": 12, "context": 1024, "vocab": 50257, "dropout": 0.0}


def fit_microbatch(recipe, capacity, kernel, inherited=()):
    model = BuiltModel(recipe, BUILT_IN)
    kernels = dict.fromkeys(model.attention().values(), Kernel(kernel))
    return fitting.fit_microbatch(recipe, BUILT_IN, model, kernels, capacity, inherited)


def gpt2(mesh="1x1x1", **settings):
    model = {f"model__{name}": value for name, value in GPT2.items()}
    return tiny.recipe(mesh, "gpu", **model, precision__compute="bfloat16", batch__size=512, **settings)


@pytest.mark.parametrize(
    ("gib", "settings", "micro"),
    [
        (1000, {}, 64),
        (72, {}, 64),
        (20, {}, 32),
        (10, {}, 8),
        (1, {}, 1),
        (20, {"parallel__recompute": "full"}, 64),
        (20, {"precision__keep_fp32": "MLP"}, 8),
        (20, {"precision__keep_fp32": "Logits"}, 32),
        (20, {"batch__micro": 128}, 128),
        (72, {"batch__accumulation": 256}, 2),
    ],
    ids=str,
)
def test_the_largest_that_fits_is_chosen_unless_one_is_given(gib, settings, micro):
    layout = fit_microbatch(gpt2(**settings), gib * GIB, "cudnn").layout
    assert (layout.micro, layout.batch) == (micro, 512)


def test_a_pipeline_stays_busy_however_much_memory_there_is():
    assert fit_microbatch(gpt2("8x4x1", parallel__interleave=3), 1000 * GIB, "cudnn").layout.accumulation == 16


@pytest.mark.parametrize(("stored", "gib", "micro"), [(8, 72, 8), (64, 24, 64), (64, 22, 32)])
def test_a_resumed_run_keeps_its_microbatch_unless_it_no_longer_fits(stored, gib, micro):
    recipe = gpt2(batch__micro=stored, batch__accumulation=512 // stored)
    assert fit_microbatch(recipe, gib * GIB, "cudnn", {"batch.micro", "batch.accumulation"}).layout.micro == micro


def test_a_float32_rule_that_is_added_on_resume_shrinks_the_microbatch():
    recipe = gpt2(batch__micro=32, precision__keep_fp32="Block")
    assert fit_microbatch(recipe, 20 * GIB, "cudnn", {"batch.micro"}).layout.micro == 8


def test_blockwise_attention_gets_more_room():
    assert [fit_microbatch(gpt2(), 18 * GIB, kernel).layout.micro for kernel in ("cudnn", "blockwise")] == [32, 16]


@pytest.mark.parametrize(
    ("kind", "limit", "expected"),
    [("NVIDIA H100 80GB HBM3", 73, 72), ("NVIDIA A100-SXM4-40GB", 36, 36), ("NVIDIA GeForce RTX 4090", 22, 22)],
)
def test_a_device_offers_its_own_limit_and_no_more_than_plan_expects(kind, limit, expected):
    device = SimpleNamespace(platform="gpu", device_kind=kind, memory_stats=lambda: {"bytes_limit": limit * GIB})
    assert device_memory(device) == expected * GIB


def test_a_run_uses_and_stores_the_chosen_microbatch(tmp_path, text, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "device_memory", lambda device: 1)
    runs.train(tmp_path, text, "--steps 1 --model.layers 1")
    assert "8 microbatches x 1" in capsys.readouterr().out and "micro: 1" in (tmp_path / "config.yaml").read_text()


def test_a_model_of_ones_own_gets_the_largest_microbatch_that_its_traced_step_fits_in(capsys):
    def wide(rngs):
        return nnx.Sequential(nnx.Linear(6, 2**12, rngs=rngs), nnx.gelu, nnx.Linear(2**12, 1, rngs=rngs))

    parts = {"model": wide, "loss": own.squared_error, "data": [{"x": np.zeros((2**14, 6)), "y": 0.0}]}

    def planned(**batch):
        return jaxhp.plan(jaxhp.Config(batch={"size": 1024, **batch}), **parts, target="A100-40GB")

    chosen = planned()
    doubled = planned(micro=2 * chosen["batch"]["micro"])
    assert chosen["fits"] and 1 < chosen["batch"]["micro"] < 512
    assert doubled["memory_bytes"]["total"] > fitting.ALLOWED * 0.9 * doubled["capacity_bytes"]
