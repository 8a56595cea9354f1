"""A run's data sets, and the batches that it draws from them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from jaxhp.core.batches import Batch, Tokens
from jaxhp.data.formats.stream import TokenStream
from jaxhp.data.sampling.cursors import Cursor, inherit, match
from jaxhp.data.sampling.order import Mix, window_of
from jaxhp.data.sampling.packing import Conversations, Packed
from jaxhp.data.sampling.source import Source
from jaxhp.data.sampling.unpacked import Items, Unpacked
from jaxhp.data.sampling.windows import Windows, digest

DataSet = TokenStream | Conversations | Items

_SEARCHED = 100_000  # sources, summed over the arrangements that `released_cursors` tries


@dataclass(frozen=True)
class Boundaries:
    """What happens where a document ends."""

    eot: int | None = None  # the token that ends one in text
    mask_after_eot: bool = False
    separate: bool = False


IGNORED = Boundaries()


class Joined:
    """A `Source` of the windows of several, one after another."""

    def __init__(self, parts: Sequence[Windows | Packed]) -> None:
        self._parts, self._firsts = parts, np.cumsum([0, *map(len, parts)])
        self.counts = [count for part in parts for count in part.counts]  # of each data set

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def batch(self, numbers: np.ndarray) -> Tokens:
        owners = np.searchsorted(self._firsts, numbers.clip(0), side="right") - 1  # the first part makes the padding
        batches = [self._parts[n].batch(numbers[owners == n] - self._firsts[n]) for n in np.unique(owners)]
        rows = np.argsort(np.argsort(owners, kind="stable"))
        ids, loss_weights, positions = zip(*batches, strict=True)
        joined_positions = None if positions[0] is None else np.concatenate(positions)[rows]
        return Tokens(np.concatenate(ids)[rows], np.concatenate(loss_weights)[rows], joined_positions)

    def fingerprint(self) -> str:
        return digest(*(part.fingerprint() for part in self._parts))


@dataclass(frozen=True)
class Corpus:
    """The training samples of a run, in their order, and its validation data."""

    train: Source  # the data sets of `mix`, one after another
    validation: Source | None
    fingerprint: str
    mix: Mix
    origins: Sequence[Cursor]  # at sample 0: of each source of `mix`, then of those that only earlier runs had
    names: Sequence[str]  # of the data sets of `mix`
    mask_after: int | None = None  # as in `Windows`
    conversations: int = 0  # in `train`
    validation_parts: Mapping[str, Source] = field(default_factory=dict)  # by name, if there are several
    longest: int = 0  # the tokens of its longest conversation, side of a pair or prompt
    repeats: int = 1  # consecutive samples that are the same example

    @classmethod
    def of(cls, train: Source, validation: Source | None) -> "Corpus":
        """A corpus of one data set."""
        fingerprint = train.fingerprint()
        return cls(train, validation, fingerprint, Mix([1]), _first_cursors([fingerprint], [len(train)]), ["data"])

    @property
    def epoch(self) -> int:
        """The samples of one pass over `train`."""
        return len(self.train) * self.repeats

    def batch(self, seed: int, samples: np.ndarray) -> Batch:
        """The samples with these numbers, counted from the start of the run."""
        firsts = [0, *itertools.accumulate(origin["windows"] for origin in self._sources)]
        windows = []
        for source, earlier in map(self.mix.deal, (samples // self.repeats).tolist()):
            origin = self.origins[source]
            window = window_of(origin["samples"] + earlier, origin["windows"], seed + (origin["key"] << 32))
            windows.append(firsts[source] + window)
        return self.train.batch(np.array(windows, np.int64))

    def cursors(self, samples: int) -> list[Cursor]:
        """Where each source stands after `samples` samples of the run, those of earlier runs included."""
        return _advanced(self.origins, self.mix.dealt(samples // self.repeats))

    def continued(self, cursors: Sequence[Cursor], samples: int) -> "Corpus":
        """The corpus whose sources stand at `cursors` at sample number `samples`. One with no cursor starts there."""
        back = [-count for count in self.mix.dealt(samples // self.repeats)]
        return replace(self, origins=_advanced(inherit(self._sources, cursors), back))

    def unseen(self, cursors: Sequence[Cursor]) -> list[str]:
        """The names of the sources that have no cursor: they are new, changed, or cut into other windows."""
        found, _ = match(self._sources, cursors)
        return [name for name, cursor in zip(self.names, found, strict=True) if cursor is None]

    def released_cursors(self, fingerprint: str, windows: int, weights: Sequence[float], samples: int) -> list[Cursor]:
        """The cursors of a format-1 checkpoint, or none if its sources are not among these.

        It records only one fingerprint of the whole mix, so arrangements of these sources are tried against that.
        """
        mix = Mix(weights or [1])
        arrangements = itertools.permutations(self._sources, len(mix.parts))
        for sources in itertools.islice(arrangements, 1 + _SEARCHED // len(mix.parts)):
            prints, counts = [source["data"] for source in sources], [source["windows"] for source in sources]
            choices = (_mix_fingerprint(prints, mix, mask_after) for mask_after in {None, self.mask_after})
            if sum(counts) == windows and fingerprint in choices:
                return _advanced(_first_cursors(prints, counts), mix.dealt(samples))
        return []

    @property
    def _sources(self) -> Sequence[Cursor]:
        return self.origins[: len(self.mix.parts)]


def split_corpus(
    sets: Sequence[DataSet],
    validation: DataSet | None,
    fraction: float,
    context: int,
    vocab: int,
    weights: Sequence[float] = (1,),
    boundaries: Boundaries = IGNORED,
    parts: Mapping[str, DataSet] | None = None,
) -> Corpus:
    """With no `validation`, holds out `fraction` of each data set, and at least one example or conversation.

    Each of `parts` is also validated on alone: whole or, if it is one of `sets`, on what is held out of it.
    """
    eot, separate = boundaries.eot, boundaries.separate
    mask_after = eot if boundaries.mask_after_eot else None

    def source(spans: Sequence[tuple[DataSet, int, int]]) -> Windows | Packed | Joined | Unpacked:
        if items := [(data, start, stop) for data, start, stop in spans if isinstance(data, Items)]:
            return Unpacked(items, vocab)
        sources: list[Windows | Packed] = []
        for _, alike in itertools.groupby(spans, lambda span: type(span[0])):
            run = list(alike)
            if text := [(data, start, stop) for data, start, stop in run if isinstance(data, TokenStream)]:
                sources.append(Windows(text, context, vocab, mask_after, eot if separate else None))
            sources += [
                Packed(data, start, stop, context, vocab, separate)
                for data, start, stop in run
                if isinstance(data, Conversations)
            ]
        return sources[0] if len(sources) == 1 else Joined(sources)

    def cut(data: DataSet) -> int:
        least = context + 1 if isinstance(data, TokenStream) else 1
        return max(min(int(len(data) * (1 - fraction)), len(data) - least), 0)

    cuts, held = [len(data) for data in sets], []
    if validation is not None:
        validation.fingerprint(vocab)  # checks its ids now, not at the first evaluation
        held = [(validation, 0, len(validation))]
    elif fraction:
        cuts = [cut(data) for data in sets]
        held = [(data, stop, len(data)) for data, stop in zip(sets, cuts, strict=True)]
    train = source([(data, 0, stop) for data, stop in zip(sets, cuts, strict=True)])
    mix, prints = Mix(weights), [data.fingerprint(vocab) for data in sets]
    fingerprint, origins = _mix_fingerprint(prints, mix, mask_after), _first_cursors(prints, train.counts)
    conversations = sum(stop for data, stop in zip(sets, cuts, strict=True) if isinstance(data, Conversations))
    names = [str(data) for data in sets]
    starts = {id(data): start for data, start, _ in held}
    alone = {name: source([(data, starts.get(id(data), 0), len(data))]) for name, data in (parts or {}).items()}
    pooled = source(held) if held else None
    longest = max(
        (int(data.lengths.max()) for data in (*sets, validation) if isinstance(data, Conversations | Items)), default=0
    )
    return Corpus(train, pooled, fingerprint, mix, origins, names, mask_after, conversations, alone, longest)


def _first_cursors(prints: Sequence[str], counts: Sequence[int]) -> list[Cursor]:
    sources = enumerate(zip(prints, counts, strict=True))
    return [{"data": data, "windows": windows, "key": key, "samples": 0} for key, (data, windows) in sources]


def _advanced(cursors: Sequence[Cursor], counts: Sequence[int]) -> list[Cursor]:
    """Moves the first cursors on by `counts`, and leaves the rest where they are."""
    moved = [cursor.copy() for cursor in cursors]
    for cursor, count in zip(moved, counts, strict=False):
        cursor["samples"] += count
    return moved


def _mix_fingerprint(prints: list[str], mix: Mix, mask_after: int | None) -> str:
    return prints[0] if len(prints) == 1 and mask_after is None else digest(prints, mix.parts, mask_after)
