import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxhp.data.sampling.order import window_of


def shuffled(samples, windows, key):
    return np.array([window_of(sample, windows, key) for sample in samples.tolist()])


@settings(derandomize=True, deadline=None)
@given(windows=st.integers(1, 3000), seed=st.integers(0, 2**32 - 1), epoch=st.integers(0, 10**6))
def test_each_epoch_visits_every_window_once(windows, seed, epoch):
    assert sorted(shuffled(epoch * windows + np.arange(windows), windows, seed)) == list(range(windows))


def test_the_order_is_unrelated_to_the_file_the_last_epoch_and_other_seeds():
    samples = np.arange(10_000)
    orders = [
        samples,
        shuffled(samples, 10_000, 0),
        shuffled(samples + 10_000, 10_000, 0),
        shuffled(samples, 10_000, 1),
    ]
    orders.append(np.roll(orders[1], 1))
    assert np.abs(np.corrcoef(orders) - np.eye(5)).max() < 0.04


def test_the_order_that_saved_runs_rely_on_does_not_change():
    assert shuffled(np.array([0, 1, 999, 10**9]), 1000, 3).tolist() == [884, 930, 720, 514]
    assert window_of(90, 10**10, 3) == 6908120494
