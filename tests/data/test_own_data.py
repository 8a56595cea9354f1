"""A user's data set, as users really hold one."""

from collections import UserDict

import numpy as np
import pytest

from jaxhp.base.errors import InputError
from jaxhp.data.sampling.corpus import Corpus
from jaxhp.data.sampling.examples import Examples
from jaxhp.data.sampling.token_examples import TokenExamples

ROWS = np.arange(12).reshape(4, 3)


class OneBuffer:
    buffer = np.zeros(3, np.int64)

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, number):
        assert type(number) is int
        self.buffer[:] = ROWS[number]
        return {"ids": self.buffer}


@pytest.mark.parametrize(
    "data",
    [[{"ids": row.tolist()} for row in ROWS], [UserDict(ids=row) for row in ROWS], OneBuffer()],
    ids=["lists", "mappings", "one buffer"],
)
def test_every_form_gives_the_same_batch_and_fingerprint(data):
    source = Examples(data, "data")
    examples, present = source.batch(np.array([2, 1, -1]))
    assert examples["ids"].dtype == np.int32 and examples["ids"][:2].tolist() == [[6, 7, 8], [3, 4, 5]]
    assert present.tolist() == [True, True, False]
    assert source.fingerprint() == Examples([{"ids": row} for row in ROWS], "data").fingerprint()
    assert source.fingerprint() != Examples([{"ids": row} for row in ROWS[::-1]], "data").fingerprint()


def test_a_pytorch_data_set():
    torch = pytest.importorskip("torch")
    data = torch.utils.data.TensorDataset(torch.tensor(ROWS, dtype=torch.float64), torch.arange(4))
    (x, y), _ = Examples(data, "data").batch(np.array([3]))
    assert (x.dtype, x.tolist(), y.tolist()) == (np.float32, [[9, 10, 11]], [3])


def test_each_epoch_visits_every_example_once_in_its_own_order():
    corpus = Corpus.of(Examples(list(range(50)), "data"), None)
    first, second = corpus.batch(0, np.arange(100)).examples.reshape(2, 50).tolist()
    assert sorted(first) == sorted(second) == list(range(50)) and first != second


class Augmented(list):
    def __getitem__(self, number):
        return np.random.default_rng().random(3)


class Broken(list):
    def __getitem__(self, number):
        return 1 / (2 - number)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter(ROWS), "must have a length"),
        ({"x": ROWS}, "is a dict"),
        ("corpus.txt", "is a str"),
        ([], "no examples"),
        ([{"ids": [1], "text": "one"}], r"data\[0\]\['text'\] is 'one', but must be numbers"),
        ([{"ids": [1, 2]}, {"ids": [1]}], r"data\[1\] is \{ids: int32\[1\]\}, but data\[0\] is \{ids: int32\[2\]\}"),
        ([1, 1.5], "float32"),
        ([2**40], "too large for int32"),
        (Augmented(range(3)), "same index is read again"),
        (Broken(range(3)), r"data\[2\] cannot be read \(ZeroDivisionError"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_bad_data_is_refused_with_its_place(data, message):
    with pytest.raises(InputError, match=message):
        Examples(data, "data").fingerprint()


def test_the_gpt_takes_token_ids_with_or_without_loss_weights():
    ids, loss_weights, _ = TokenExamples([ROWS[0], (ROWS[1], [0, 1])], "data", 2, 12).batch(np.array([0, 1, -1]))
    assert ids[:2].tolist() == ROWS[:2].tolist() and loss_weights.tolist() == [[1, 1], [0, 1], [0, 0]]
    for data, message in [
        (ROWS, "takes 4 integer"),
        ([{"ids": ROWS[0]}], "takes 4 integer"),
        ([[0, 1, 2, 12]], "has 12"),
    ]:
        with pytest.raises(InputError, match=message):
            TokenExamples(data, "data", 3, 12)
