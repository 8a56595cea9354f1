import math

import jax
import pytest

from jaxhp.engine.pipeline.pullbacks import SavedPasses
from tests import compiled, tiny

pytestmark = pytest.mark.every_jax


def test_one_copy_of_the_gradients_crosses_data_outside_every_loop():
    def bytes_besides_gradients(accumulation, width):
        program = tiny.program("2x2x2", batch__accumulation=accumulation, model__layers=2, model__width=width)
        found = compiled.collectives(compiled.compile_step(program), program.partition.sizes)
        gradients = sum(
            4 * math.prod(sharding.shard_shape(program.partition.stored[key].shape))
            for key, sharding in program.state_shardings.params.items()
        )
        over_data = [collective for collective in found if "data" in collective.axes]
        assert not any(collective.in_loop for collective in over_data)
        if accumulation > 1:
            assert any(collective.in_loop for collective in found), "the reader does see into loops"
        return sum(collective.bytes for collective in over_data) - gradients

    # The rest is metrics, which do not grow with the width as a second copy of any gradient would.
    assert bytes_besides_gradients(accumulation=1, width=32) == bytes_besides_gradients(accumulation=8, width=64) > 0


def test_memory_does_not_grow_with_microbatches():
    few, many = (
        compiled.temporary_bytes(tiny.program("1x4x1", batch__size=2 * count, batch__micro=2)) for count in (8, 64)
    )
    assert many < 1.05 * few


@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("1x2x2", {}),
        ("1x2x1", {"parallel__recompute": "full"}),
        ("1x2x1", {"model__layers": 26}),
        ("fsdp=2,pipe=2", {"parallel__interleave": 2, "parallel__recompute": "selective"}),
        ("fsdp=2,pipe=2", {"model__layers": 5, "model__experts": 2, "model__family": "llama"}),
        ("1x2x1", {"precision__keep_fp32": "blocks.0", "precision__level": "O1"}),
    ],
    ids=str,
)
def test_the_ring_holds_no_weights(monkeypatch, mesh, settings):
    rings, empty_ring = [], SavedPasses.empty_ring
    monkeypatch.setattr(SavedPasses, "empty_ring", lambda self: rings.append(empty_ring(self)) or rings[-1])
    wide = {"model__width": 256, "model__context": 4, "batch__micro": 1, "precision__compute": "float16"}
    program = tiny.program(mesh, **wide, **settings)
    jax.eval_shape(program.gradients, program.abstract_state(), program.abstract_batch())
    smallest_kernel = 256 * 256 // program.partition.sizes["tensor"] // program.partition.sizes["fsdp"]
    assert 0 < max(math.prod(leaf.shape[1:]) for leaf in rings[0]) < smallest_kernel * program.partition.repeats
