from pathlib import Path

import numpy as np
import pytest

from jaxhp.base.errors import InputError
from jaxhp.data.formats.stream import TokenFile, TokenStream
from jaxhp.data.sampling.corpus import split_corpus


def stream(*pieces):
    return TokenStream([TokenFile(Path(f"part{n}.bin"), np.asarray(piece)) for n, piece in enumerate(pieces)])


def test_windows_cross_files_and_keep_the_tail_for_validation():
    corpus = split_corpus([stream(range(7), [], range(7, 100))], None, 0.1, context=4, vocab=100)
    tokens, loss_weights, _ = corpus.batch(0, np.arange(22))
    assert sorted(tokens.tolist()) == [list(range(first, first + 5)) for first in range(0, 88, 4)]
    assert loss_weights.all()
    tokens, loss_weights, _ = corpus.validation.batch(np.array([0, 1, -1]))
    assert tokens[:2].tolist() == [[90, 91, 92, 93, 94], [94, 95, 96, 97, 98]]
    assert loss_weights.sum(1).tolist() == [4, 4, 0]


@pytest.mark.parametrize("bad", [100, -1])
def test_an_id_out_of_range_is_an_error_with_file_offset_and_id(bad):
    with pytest.raises(InputError, match=f"part1.bin: the token at offset 2 has id {bad},"):
        split_corpus([stream(range(50), [1, 2, bad, 3])], None, 0, context=4, vocab=100)


def test_the_fingerprint_follows_the_tokens_and_not_their_files():
    whole = stream(np.arange(100, dtype=np.uint16)).fingerprint(200)
    assert stream(range(30), range(30, 100)).fingerprint(200) == whole
    assert stream(range(30), [0], range(31, 100)).fingerprint(200) != whole
