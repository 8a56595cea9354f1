"""Dealing blocks that differ to the stages."""

import numpy as np
import pytest

from jaxhp.base.config.layout import Layout, MeshShape
from jaxhp.engine.layout.slots import MOST_PADDING, numbered, place_blocks


def placed(shapes, kinds=None, pipe=1, interleave=1, unroll=12, lone_branches=False):
    layout = Layout(MeshShape(pipe=pipe), 1, 1, interleave=interleave, unroll=unroll)
    return place_blocks(numbered(shapes), numbered(kinds or shapes), layout, lone_branches)


def test_drawn_models_run_each_block_once_in_order_and_in_a_slot_of_its_shape():
    rng = np.random.default_rng(0)
    for _ in range(300):
        pipe, chunks, unroll = rng.integers(1, 5), rng.integers(1, 3), rng.choice([1, 3, 12])
        pattern = "".join(rng.choice(list("AAB" if rng.random() < 0.7 else "ABC"), rng.integers(1, 9)))
        shapes = (pattern * 40)[: rng.integers(pipe * chunks, 41)]
        kinds = [shape + str(rng.integers(2) if rng.random() < 0.1 else 0) for shape in shapes]
        lone = rng.random() < 0.5
        table = placed(shapes, kinds, pipe, chunks, unroll, lone)
        in_turn = table.swapaxes(0, 1).ravel()  # a microbatch passes all the stages, a chunk at a time
        assert in_turn[in_turn >= 0].tolist() == list(range(len(shapes)))
        for slot in np.moveaxis(table, -1, 0):
            assert len({shapes[layer] for layer in slot[slot >= 0]}) == 1
            branches = len({kinds[layer] for layer in slot[slot >= 0]}) > 1
            assert not (lone and branches and table.shape[-1] > 1)
        assert table.size <= MOST_PADDING * placed(shapes, kinds, pipe, chunks, 64, lone).size or lone


@pytest.mark.parametrize(
    ("shapes", "options", "repeats_and_slots", "padding"),
    [
        ("A" * 24, {}, (24, 1), 0),
        ("AAAB" * 8, {}, (8, 4), 0),
        ("AAAB" * 8, {"pipe": 4}, (1, 8), 0),
        ("AAB" + "B" * 20, {}, (1, 23), 0),  # a scan over AB would compute nearly twice the blocks
        ("AABAB", {"pipe": 2}, (1, 3), 1),
        ("A" * 24, {"kinds": "SSSSSF" * 4}, (4, 6), 0),  # no slot branches
        ("A" * 4, {"kinds": "WHHH", "pipe": 2}, (1, 2), 0),  # one does, as keeping the kinds apart would take padding
    ],
    ids=str,
)
def test_a_repeating_pattern_is_scanned_and_padding_stays_small(shapes, options, repeats_and_slots, padding):
    table = placed(shapes, **options)
    assert (table.shape[2:], (table < 0).sum()) == (repeats_and_slots, padding)
