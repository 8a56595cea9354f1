"""The tokens that a model has yet to learn: those that are added to it, and those that it reserved and never saw."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxhp.core import batches
from jaxhp.data.sampling.source import Source
from jaxhp.data.tokenizers.tokenizer import Tokenizer
from jaxhp.run.load.adapter import Rows

BLANK = 0.01  # of the median row's length: a shorter row has been decayed and never trained
ALIKE = 0.1  # of the median distance from the mean row. In SmolLM2 an unseen token is within 0.03 of another
SEARCHED = 2**24  # tokens of the training data
_TYPICAL = 4096  # rows, or up to twice as many, that stand for a table


class NewTokens(NamedTuple):
    tokens: list[int]  # whose rows must train
    added: list[int]  # those of them that its tokenizer lacks
    starts: dict[str, Rows]  # by table, for those of them whose rows hold nothing


def find_new_tokens(
    tables: Mapping[str, np.ndarray], known: Tokenizer, tokenizer: Tokenizer, data: Source
) -> NewTokens:
    """Of a model with these `tables` and the tokenizer `known`, which is to be trained on `data` from `tokenizer`.

    A row that holds nothing starts as the mean of the others (Hewitt, 2021), also where the table had it to spare.
    """
    rows = min(known.vocab, *map(len, tables.values()))
    added = {token for token in tokenizer.added if token >= rows}
    reserved = np.array([token for token in known.added if token < rows], int)
    blank = {name: set(reserved[_are_blank(table[:rows], reserved)].tolist()) for name, table in tables.items()}
    unseen = {token for table in tables.values() for token in reserved[_have_twins(table, rows, reserved)].tolist()}
    used = _used(unseen.union(*blank.values()), data)
    starts = {}
    for name, table in tables.items():
        if tokens := sorted(added | (blank[name] & used)):
            mean = table[:rows].mean(0, np.float64, where=~np.isin(np.arange(rows), [*blank[name]])[:, None])
            starts[name] = Rows(tokens, np.broadcast_to(mean.astype(np.float32), (len(tokens), len(mean))))
    return NewTokens(sorted(added | used), sorted(added), starts)


def _typical(table: np.ndarray) -> np.ndarray:
    return table[:: max(len(table) // _TYPICAL, 1)].astype(np.float64)


def _are_blank(table: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    usual = np.median(np.linalg.norm(_typical(table), axis=1))
    return np.linalg.norm(table[tokens].astype(np.float64), axis=1) <= BLANK * usual


def _have_twins(table: np.ndarray, rows: int, tokens: np.ndarray) -> np.ndarray:
    """Training moves the output rows of all the tokens that it never sees in the same way, so they end up alike."""
    typical = _typical(table[:rows])
    spread = np.median(np.linalg.norm(typical - typical.mean(0), axis=1))
    others = np.concatenate([table[tokens], table[rows:][:_TYPICAL]]).astype(np.float64)  # with the spare rows
    squares = np.square(others).sum(1)
    distances = squares[: len(tokens), None] - 2 * others[: len(tokens)] @ others.T + squares[None]
    np.fill_diagonal(distances, np.inf)
    return distances.min(1, initial=np.inf) < (ALIKE * spread) ** 2


def _used(tokens: set[int], data: Source) -> set[int]:
    """Those that `data` holds, in as many windows as are searched."""
    if not tokens:
        return set()
    length, found = len(_ids_in(data, np.array([0]), padded=True)), set()
    numbers = np.linspace(0, len(data) - 1, min(len(data), max(SEARCHED // length, 1))).astype(int)
    for part in np.array_split(numbers, -(-len(numbers) // 64)):
        found.update(np.unique(_ids_in(data, part)).tolist())
    return tokens & found


def _ids_in(data: Source, numbers: np.ndarray, padded: bool = False) -> np.ndarray:
    if isinstance(batch := data.batch(numbers), list):
        return np.concatenate([prompt.ids for prompt in batch])
    fields = batch.examples if isinstance(batch, batches.Rows) else batch._asdict()
    ids, loss_weights = (fields[name].reshape(-1, fields[name].shape[-1]) for name in ("ids", "loss_weights"))
    return ids.ravel() if padded else ids[batches.real_tokens(loss_weights, np)]
