import numpy as np
import pytest

from jaxhp.base.config.schedule import Schedule
from jaxhp.engine.optimizers.schedule import learning_rate


@pytest.mark.parametrize(
    ("kind", "after_warmup"),
    [
        ("cosine", [1, 0.1 + 0.9 * 0.853553, 0.1 + 0.9 * 0.024472, 0.1, 0.1]),
        ("linear", [1, 0.775, 0.19, 0.1, 0.1]),
        ("wsd", [1, 1, 0.55, 0.1, 0.1]),
        ("constant", [1, 1, 1, 1, 1]),
    ],
)
def test_the_rate_warms_up_decays_and_stays_flat(kind, after_warmup):
    rates = learning_rate(Schedule(kind, 1.0, 0.1, warmup=10, decay=110), np.int32([0, 4, 9, 10, 35, 100, 110, 999]))
    np.testing.assert_allclose(rates, [0.1, 0.5, 1, *after_warmup], rtol=1e-5)


def test_wsd_falls_over_its_decay_fraction():
    rates = learning_rate(
        Schedule("wsd", 1.0, 0, warmup=10, decay=110, decay_fraction=0.8), np.int32([29, 30, 70, 110])
    )
    np.testing.assert_allclose(rates, [1, 1, 0.5, 0], atol=1e-6)
