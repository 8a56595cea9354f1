import itertools

import numpy as np
import pytest

from jaxhp.base.errors import InputError
from jaxhp.engine.pipeline.schedule import PipelineSchedule
from tests import tiny

SHAPES = [(1, 3, 1), (2, 4, 1), (4, 2, 1), (4, 7, 1), (2, 2, 2), (4, 8, 2), (3, 6, 3), (8, 16, 4)]


@pytest.mark.parametrize(("stages", "microbatches", "chunks"), SHAPES)
def test_the_idle_share_is_the_formula(stages, microbatches, chunks):
    expected = (stages - 1) / (chunks * microbatches + stages - 1)
    assert PipelineSchedule(stages, microbatches, chunks).idle_share() == pytest.approx(expected)


@pytest.mark.parametrize(("stages", "microbatches", "chunks"), SHAPES)
def test_each_pass_runs_once_a_tick_after_its_input_and_finds_its_ring_slot_intact(stages, microbatches, chunks):
    ticks = PipelineSchedule(stages, microbatches, chunks).ticks()
    forward, backward = (
        {(w.microbatch[t, s], w.chunk[t, s] * stages + s): t for t, s in np.argwhere(w.busy)} for w in ticks[:2]
    )
    assert ticks.forward.busy.sum() == ticks.backward.busy.sum() == stages * microbatches * chunks
    last = stages * chunks - 1
    for m, depth in itertools.product(range(microbatches), range(last + 1)):
        there, back = forward[m, depth], backward[m, depth]
        assert there == forward[m, 0] + depth and back == forward[m, last] + last - depth
        assert ticks.read[back, depth % stages] == ticks.write[there] not in ticks.write[there + 1 : back + 1]


def test_interleaving_refuses_microbatches_that_the_stages_do_not_divide():
    with pytest.raises(InputError, match=r"microbatches in a step \(1\) must be a multiple of .* stages \(2\)"):
        tiny.recipe("1x2x1", parallel__interleave=2, batch__accumulation=1)
