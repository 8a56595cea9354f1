import numpy as np
import pytest

from jaxhp.base.errors import InputError
from tests.data.files import bare, corpus


@pytest.fixture
def mix(tmp_path):
    """Three data sets of 10 windows and a tail, whose ids are in the 0s, 100s and 200s."""
    paths = [bare(tmp_path / f"set{n}", np.arange(100 * n, 100 * n + 46, dtype=np.uint16))[0] for n in range(3)]
    return lambda *weights: corpus(*paths, weights=list(weights), tokenizer="bytes", validation_fraction=0.1)


@pytest.mark.parametrize("first", [0, 10**15])
def test_a_mix_keeps_its_proportions_and_each_data_set_its_epochs(mix, first):
    starts = mix(0.5, 0.3, 0.2).batch(0, first + np.arange(500))[0][:, 0]
    for number, share in enumerate([0.5, 0.3, 0.2]):
        chosen = starts // 100 == number
        assert np.abs(chosen.cumsum() - share * np.arange(1, 501)).max() <= 1
        assert (np.sort(starts[chosen].reshape(-1, 10)) == 100 * number + np.arange(0, 40, 4)).all()


def test_a_sample_does_not_depend_on_what_is_asked_with_it(mix):
    chosen = np.random.default_rng(0).permutation(200)[:30]
    np.testing.assert_equal(mix(1, 2, 4).batch(3, chosen)[0], mix(1, 2, 4).batch(3, np.arange(200))[0][chosen])


def test_validation_covers_every_tail(mix):
    held = mix(1, 2, 4).validation
    assert held.batch(np.arange(len(held)))[0][:, 0].tolist() == [41, 141, 241]


def test_the_fingerprint_follows_the_proportions(mix):
    assert mix(0.7, 0.2, 0.1).fingerprint == mix(7, 2, 1).fingerprint
    assert len({mix(*weights).fingerprint for weights in [(), (1, 1, 1), (7, 2, 1), (7, 1, 2)]}) == 4


def test_the_target_after_end_of_text_can_be_masked(tmp_path):
    [path] = bare(tmp_path / "x", np.array([1, 256, 2, 3, 256], np.uint16))
    plain, masked = (corpus(path, validation=path, tokenizer="bytes", mask_after_eot=on) for on in (False, True))
    assert masked.batch(0, np.arange(1))[1].tolist() == [[1, 0, 1, 1]]
    assert masked.validation.batch(np.array([0, -1]))[1].tolist() == [[1, 0, 1, 1], [0, 0, 0, 0]]
    assert plain.batch(0, np.arange(1))[1].all() and plain.fingerprint != masked.fingerprint


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": [1, 2]}, "data.weights has 2 entries and data.train has 1"),
        ({"dtype": "uint32"}, "no input is a bare token file"),
        ({"field": "body"}, "no input is JSON Lines"),
        ({"mask_after_eot": True, "tokenizer": "none"}, "has no end-of-text token"),
        ({"tokenizer": "none"}, "is text, so data.tokenizer cannot be none"),
    ],
)
def test_settings_that_do_not_fit_the_data_are_refused(text, settings, message):
    with pytest.raises(InputError, match=message):
        corpus(text, vocab=257, **settings)
