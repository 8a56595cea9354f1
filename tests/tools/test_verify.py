import json
from pathlib import Path

import jax.numpy as jnp
import pytest

import jaxhp
from jaxhp.base.config.flat import build
from jaxhp.base.config.layout import parse_mesh, resolve_layout
from jaxhp.base.config.yaml_file import read_settings
from jaxhp.cli import main
from jaxhp.core.spmd import collectives as c
from jaxhp.engine.step.accumulate import Accumulator
from jaxhp.engine.step.sharded import Sharded
from jaxhp.run.settings.recipe import resolve
from jaxhp.tools.verify.compare import in_float32, narrowed
from tests import own, spiking

SMALL = "--model.width 16 --model.heads 2 --model.context 16 --batch.size 8"


def verify(capsys, settings):
    status = main(["verify", *f"{SMALL} {settings} --json".split()])
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_2x2x2_passes(capsys):
    status, found = verify(capsys, "--mesh 2x2x2 --model.layers 2")
    assert (status, found["ok"], found["narrowed"]) == (0, True, {})
    assert 0 < found["worst"]["error"] < found["worst"]["allowed"]


@pytest.mark.parametrize("fault", ["dropped", pytest.param("doubled", marks=pytest.mark.slow)])
def test_a_wrong_reduction_fails_and_its_leaf_is_named(capsys, monkeypatch, fault):
    reduce = Accumulator._reduce

    def faulty(self, gradient, *specs):
        if gradient.shape != (1, 16, 64):
            return reduce(self, gradient, *specs)
        if fault == "dropped":  # as if each replica kept its own, and the first one's were read
            return reduce(self, jnp.where(c.index("data") == 0, gradient, 0), *specs)
        return c.psum(reduce(self, gradient, *specs), "data")

    monkeypatch.setattr(Accumulator, "_reduce", faulty)
    status, found = verify(capsys, "--mesh 2x1x1 --model.layers 1")
    assert (status, found["ok"]) == (1, False)
    assert (found["worst"]["kind"], found["worst"]["name"]) == ("gradient", "blocks.0.mlp.up.kernel")


@pytest.mark.parametrize("name", ["gpt3-175b", "gpt3-6.7b", "llama-7b-v5e-256"])
def test_a_big_model_is_narrowed_and_still_fits_its_layout(name):
    config = build(read_settings(Path(__file__).parents[2] / f"configs/{name}.yaml"))
    recipe = resolve(config, parse_mesh(config.mesh), "cpu", None)
    small = in_float32(narrowed(recipe))
    assert small.model.arch.width <= 64 and small.model.arch.dropout > 0 and small.compute == "float32"
    small.model.require_fit(recipe.layout.mesh, config.parallel)
    assert resolve_layout(recipe.layout.mesh, config.batch, config.parallel, small.context, "cpu") == recipe.layout


@pytest.mark.parametrize("exact_sums", [True, False])
def test_exact_compares_bits_and_fails_if_the_sums_are_plain(monkeypatch, exact_sums):
    if not exact_sums:
        monkeypatch.setattr("jaxhp.engine.step.engine.ExactSharded", Sharded)
    with own.default_promotion():
        found = jaxhp.verify(build(spiking.SETTINGS | {"mesh": "3x1x1", "exact": True}), **spiking.parts())
    assert (found.ok, found.worst.kind == "bits") == (exact_sums, not exact_sums)
