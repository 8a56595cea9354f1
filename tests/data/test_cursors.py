import json

import numpy as np
import pytest

from jaxhp.data.sampling.order import Mix
from tests.data.files import bare, corpus


@pytest.fixture
def mix(tmp_path):
    """`mix("ab", 2, 1)`. The sources a, b and c have 20 windows each, whose ids are in the 0s, 100s and 200s."""
    for number, name in enumerate("abc"):
        bare(tmp_path / name, np.arange(100 * number, 100 * number + 41, dtype=np.uint16))

    def opened(names, *weights, **settings):
        paths = [tmp_path / f"{name}.bin" for name in names]
        return corpus(*paths, weights=list(weights), **{"context": 2, "tokenizer": "bytes"} | settings)

    return opened


def starts(data, first, count):
    """The first id of each sample, which names its source and its window."""
    return data.batch(7, first + np.arange(count))[0][:, 0].tolist()


def of_source(ids, number):
    return [start for start in ids if start // 100 == number]


def test_the_released_order_of_a_mix_does_not_change(mix):
    assert starts(mix("abc", 3, 2, 1), 1000, 8) == [36, 116, 16, 102, 2, 228, 18, 106]


@pytest.mark.parametrize("weights", [[1], [0.7, 0.3], [5, 1, 1, 9, 2], [0.001, 3, 1]])
def test_the_counts_are_those_of_dealing_one_by_one(weights):
    mix, counts = Mix(weights), [0] * len(weights)
    for sample in range(100):
        assert mix.dealt(sample) == counts
        counts[mix.deal(sample)[0]] += 1


@pytest.mark.parametrize("names", ["abc", "aba"])
def test_a_resumed_run_gives_its_very_samples(mix, names):
    fresh = mix(names, 3, 2, 1)
    for run in fresh, fresh.continued(mix("ba", 1, 4).cursors(13), 0):
        resumed = mix(names, 3, 2, 1).continued(json.loads(json.dumps(run.cursors(17))), 17)
        assert starts(resumed, 17, 99) == starts(run, 17, 99)
        assert resumed.cursors(50) == run.cursors(50)


@pytest.mark.parametrize("first", [0, 11])
def test_each_source_goes_on_through_forks_that_reorder_drop_and_add(mix, first):
    parent = mix("ab", 1, 1)
    child = mix("cb", 1, 3).continued(parent.cursors(11), first)
    grandchild = mix("bca", 1, 2, 2).continued(child.cursors(first + 30), 0)
    seen = starts(parent, 0, 11) + starts(child, first, 30) + starts(grandchild, 0, 60)
    for number, undisturbed in enumerate([parent, parent, mix("c")]):
        given = of_source(seen, number)
        assert given == of_source(starts(undisturbed, 0, 200), number)[: len(given)]
    assert [name[-5:] for name in child.unseen(parent.cursors(11))] == ["c.bin"]
    assert not grandchild.unseen(child.cursors(first))


def test_a_second_copy_of_a_source_gets_an_order_of_its_own(mix):
    cursors = mix("ba", 1, 1).cursors(0)
    twice = mix("aa", 1, 1).continued(cursors, 0)
    assert starts(twice, 0, 40)[::2] != starts(twice, 0, 40)[1::2]
    assert len(twice.unseen(cursors)) == 1


def test_a_source_cut_into_other_windows_is_unseen(mix):
    assert len(mix("ab", 1, 1, context=4).unseen(mix("ab", 1, 1).cursors(9))) == 2


@pytest.mark.parametrize(("names", "weights"), [("b", []), ("b", [3]), ("ab", [0.7, 0.3]), ("cab", [1, 2, 3])])
@pytest.mark.parametrize("masked", [False, True])
def test_the_cursors_of_a_released_run_are_found_from_its_fingerprint(mix, names, weights, masked):
    parent = mix(names, *weights, mask_after_eot=masked)
    manifest = (parent.fingerprint, len(parent.train), weights, 23)
    assert mix("abc", 1, 1, 1, mask_after_eot=True).released_cursors(*manifest) == parent.cursors(23)
    assert mix("ac", 1, 1).released_cursors(*manifest) == []
    assert mix(names, *weights, mask_after_eot=masked, context=4).released_cursors(*manifest) == []
