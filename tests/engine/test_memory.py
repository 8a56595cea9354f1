"""What ZeRO, sequence parallelism and recompute save and cost, read from the compiled step."""

from functools import cache

import jax
import numpy as np
import pytest

from jaxhp.core.weights import dense
from tests import compiled, tiny

# In float32: the CPU compiler keeps widened copies of half-precision weights, which no accelerator does.
HEAVY = {"model__width": 512, "model__layers": 12, "model__context": 8}
LONG = {"model__layers": 4, "model__width": 64, "model__context": 256, "batch__size": 4, "batch__micro": 2}


@cache
def heavy(zero):
    stage = {"parallel__zero": zero} if zero else {}
    program = tiny.program("fsdp=8" if zero else "8x1x1", **HEAVY, batch__accumulation=2, **stage)
    return program, compiled.compile_step(program)


def total_bytes(step):
    memory = step.memory_analysis()
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.parametrize(("zero", "formula"), [(1, 12 / 8 + 4 + 4), (2, 16 / 8 + 4), (3, 20 / 8)])
def test_each_zero_stage_holds_its_formulas_bytes_for_each_parameter(zero, formula):
    """The state is the step's arguments, and what its loop over microbatches carries: sums and the weights' copy."""
    program, step = heavy(zero)
    parameters = program.partition.parameters
    held = step.memory_analysis().argument_size_in_bytes + compiled.carried_bytes(step)
    print(f"ZeRO {zero}: {held / parameters:.3f} held, {total_bytes(step) / parameters:.3f} in all")
    assert held / parameters == pytest.approx(formula, rel=0.1)


@pytest.mark.slow
def test_zero_3_needs_under_a_quarter_of_plain_data_parallelisms_memory():
    print(total_bytes(heavy(3)[1]), total_bytes(heavy(0)[1]))
    assert total_bytes(heavy(3)[1]) < total_bytes(heavy(0)[1]) / 4


@pytest.mark.slow
def test_sequence_parallelism_and_each_recompute_level_lower_memory():
    def temporaries(**settings):
        return compiled.temporary_bytes(tiny.program("1x2x2", **LONG, **settings))

    none, selective, full = (temporaries(parallel__recompute=level) for level in ("none", "selective", "full"))
    print(none, selective, full, split := temporaries(parallel__sequence=True))
    assert full < selective < none and split < none


@pytest.mark.every_jax
@pytest.mark.parametrize("zero", [1, pytest.param(2, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.slow)])
def test_data_is_crossed_once_and_only_zero_2_and_3_reduce_inside_the_loop(zero):
    settings = {"parallel__zero": zero, "parallel__sequence": True, "model__layers": 1, "batch__accumulation": 4}
    program = tiny.program("data=2,fsdp=2,tensor=2", model__width=24, **settings)
    found = compiled.collectives(compiled.compile_step(program), program.partition.sizes)
    looped = [collective for collective in found if collective.in_loop]
    assert not any("data" in collective.axes for collective in looped)
    expected = {1: set(), 2: {"reduce-scatter"}, 3: {"reduce-scatter", "all-gather"}}[zero]
    assert {collective.kind for collective in looped if "fsdp" in collective.axes} >= expected
    assert zero > 1 or not any("fsdp" in collective.axes for collective in looped)
    # A norm's gradient is summed over tensor with the rest, not on each microbatch.
    assert not any(collective.kind == "all-reduce" and collective.bytes == 4 * 24 for collective in looped)


@pytest.mark.every_jax
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_small_bfloat16_gradients_add_up_at_every_zero_stage(zero):
    program = tiny.program("fsdp=2", parallel__zero=zero, precision__compute="bfloat16", model__layers=1)
    sharded, key, specs = program.sharded, "tokens.embedding", program.partition.specs

    def total(masters, sizes):
        weights = sharded.cast(masters, {})

        def add(sums, size):
            def loss(weights):
                return dense("td,vd->tv", jax.numpy.full((1, 32), size), weights[key], "float32").sum()

            found = {name: weight.master for name, weight in jax.grad(loss)(weights).items()}
            return sharded.accumulator.add(sums, found, 0), None

        empty = sharded.accumulator.init({name: weight.master for name, weight in weights.items()})
        return sharded.accumulator.finish(jax.lax.scan(add, empty, sizes)[0])[key]

    mapped = jax.shard_map(total, mesh=program.mesh, in_specs=(specs, jax.P("fsdp")), out_specs=specs[key])
    found = jax.jit(mapped)(tiny.state_with(program).params, np.float32([1] + 255 * [2.0**-10]))
    np.testing.assert_array_equal(found, 1 + 255 / 1024)
