"""Tells a published data set's training files from its held-out ones, and from those that only come with it."""

import os
import re
from collections.abc import Iterable, Sequence

from jaxhp.base.files.remote import AnyPath
from jaxhp.data.find.kinds import ARROW, JSON_LINES, PARQUET, TABLES, suffix_of

_HELD_OUT_WORDS = "val|valid|validation|test|testing|held[-_]?out|holdout"
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(set|data)?(?![a-z])")
_HELD_OUT = re.compile(rf"(?<![a-z])({_HELD_OUT_WORDS}|dev|eval|evaluation)(set|data)?(?![a-z])")
_ONLY_HELD_OUT = re.compile(rf"({_HELD_OUT_WORDS})([-_.]?\d+|-of)*(\.\w+)*")  # a name that says nothing else
_CARD = re.compile(r"(readme|licen[cs]e|copying|notice|citation|changelog|datasheet|data(set)?_card)(\.[a-z]{2,3})*")
_BOOKKEEPING = re.compile(
    r"_success|_(common_)?metadata|(md5|sha\d+|check)sums?(\.txt)?|.*\.(md5|sha\d+|crc|png|jpe?g|gif)"
    r"|(dataset_(info|infos|dict)|state|croissant|metadata|stats|statistics|manifest)\.json"
    r"|(metadata|stats|statistics|manifest)\.[ct]sv"
)
_TOOLS = (".py", ".sh", ".ipynb", ".yaml", ".yml", ".toml", ".cff", ".bib", ".log", ".svg", ".pdf")


def side_files(paths: Sequence[AnyPath]) -> list[AnyPath]:
    """Those that are about the data, such as a README, a script or a checksum. None, if nothing else is there."""
    others = [path for path in paths if not _BOOKKEEPING.fullmatch(path.name.lower())]
    suffixes = set(map(suffix_of, others))
    has_columns, has_lines = suffixes & {*PARQUET, ARROW}, suffixes & {*JSON_LINES, *TABLES}
    kinds = (*_TOOLS, "", ".md") if has_columns else _TOOLS if has_lines else ()
    uncarded = [path for path in others if not _CARD.fullmatch(path.name.lower())]
    # Among texts, a README deep in the folders is one more text.
    top = shared_depth(path.parts for path in uncarded)
    deep = [] if kinds else [path for path in others if len(path.parts) > top + 1]
    data = {path for path in (*uncarded, *deep) if suffix_of(path) not in kinds}
    return [path for path in paths if path not in data] if data else []


def named_splits(paths: Sequence[AnyPath]) -> tuple[list[AnyPath], list[AnyPath]]:
    """Those whose name or folder says that they are for training, and those that it says are held out.

    A word such as `test` counts beside a name with `train`, or as the whole of a name at the top.
    """
    top = shared_depth(path.parts for path in paths)
    names = {path: tuple(part.lower() for part in path.parts[top:]) for path in paths}
    beside_training = {own[:n] for own in names.values() for n, name in enumerate(own) if _TRAINING.search(name)}

    def is_held_out(own: tuple[str, ...]) -> bool:
        return bool(_ONLY_HELD_OUT.fullmatch(own[0]) and not any(map(_TRAINING.search, own))) or any(
            own[:n] in beside_training and _HELD_OUT.search(name) and not _TRAINING.search(name)
            for n, name in enumerate(own)
        )

    training = [path for path, own in names.items() if any(map(_TRAINING.search, own)) and not is_held_out(own)]
    return training, [path for path, own in names.items() if is_held_out(own)]


def training_splits(names: list[str]) -> list[str]:
    """Of a DatasetDict's splits: those named for training, or else all that are not held out."""
    named = [name for name in names if _TRAINING.search(name.lower())]
    return named or [name for name in names if not _HELD_OUT.search(name.lower())]


def validation_splits(names: list[str]) -> list[str]:
    """Of a DatasetDict's splits: those that are held out, or else all."""
    return [name for name in names if _HELD_OUT.search(name.lower()) and not _TRAINING.search(name.lower())] or names


def released_side_files(paths: Sequence[AnyPath]) -> list[AnyPath]:
    """Those that version 0.1.0 left out. A run that it began goes on with all the others."""
    records = ("dataset_info.json", "dataset_infos.json", "state.json")
    suffixes = ("", ".md", ".py", ".png", ".jpg", ".yaml", ".yml", ".crc")
    has_parquet = any(suffix_of(path) == ".parquet" for path in paths)
    return [path for path in paths if has_parquet and (path.name in records or suffix_of(path) in suffixes)]


def shared_depth(paths: Iterable[Sequence[str]]) -> int:
    """How many folders they all are in, from the parts of each."""
    return len(os.path.commonprefix([list(parts[:-1]) for parts in paths]))  # noqa: RUF071
