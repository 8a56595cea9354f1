"""A JAX without `_check_vma` costs the fused attention kernels, and nothing else."""

import importlib.util
import re

import jax
import pytest

from jaxhp.base.runtime.devices import make_mesh
from jaxhp.core.spmd import opaque
from jaxhp.layers.attention.kernels import expected_kernel
from jaxhp.run.setup.program import gpt_program
from jaxhp.tools.plan.plan import abstract_program
from tests import tiny


@pytest.fixture
def lose_the_name(monkeypatch):
    """Imports `opaque` anew with the name deleted, and keeps what it found. JAX itself still needs the name."""

    def lose():
        fresh = importlib.util.module_from_spec(opaque.__spec__)
        with monkeypatch.context() as patch:
            patch.delattr("jax._src.config._check_vma")
            opaque.__spec__.loader.exec_module(fresh)
        monkeypatch.setattr(opaque, "_check_vma", fresh._check_vma)

    return lose


def test_the_step_is_the_same_program_with_its_barriers_and_ordering(lose_the_name):
    def lowered():
        program = abstract_program(tiny.recipe("data=2,fsdp=2,pipe=2", model__layers=2, model__dropout=0.0))
        traced = program.gradients.trace(program.abstract_state(), program.abstract_batch())
        assert "opaque_kernel" in str(traced.jaxpr)
        text = traced.lower(lowering_platforms=("cpu",)).as_text()
        return sorted(re.findall(r"= \"?(stablehlo\.\w+).*?(\S+)$", text, re.M))  # each operation, with its type

    expected = lowered()
    lose_the_name()
    assert lowered() == expected and any(name == "stablehlo.optimization_barrier" for name, _ in expected)


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_fused_kernels_give_way_to_blockwise_and_say_why(lose_the_name, platform):
    recipe = tiny.recipe(model__dropout=0.0, model__context=128)
    assert expected_kernel(recipe.architecture, recipe.layout, "bfloat16", platform).name != "blockwise"
    lose_the_name()
    kernel = expected_kernel(recipe.architecture, recipe.layout, "bfloat16", platform)
    assert kernel.name == "blockwise" and f"JAX {jax.__version__} lacks" in kernel.why


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["1x1x1", "4x1x1"])
def test_the_gradients_are_the_same(lose_the_name, mesh):
    expected = tiny.loss_and_gradients(tiny.program(model__layers=2))[1]
    lose_the_name()
    recipe = tiny.recipe(mesh, model__layers=2)
    program = gpt_program(recipe, make_mesh(recipe.layout.mesh, jax.devices()))  # `tiny.program` may be traced already
    tiny.assert_same_gradients(tiny.loss_and_gradients(program)[1], expected)
