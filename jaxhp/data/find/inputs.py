"""From the files, folders and globs that a user names to a list of inputs, each of a known kind."""

import functools
import glob
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from jaxhp.base.errors import InputError
from jaxhp.base.files.paths import FileId, absolute, as_path, file_id, listed, reading
from jaxhp.base.files.remote import WILDCARD, AnyPath
from jaxhp.base.files.runs import is_run_part
from jaxhp.data.find.kinds import (
    RECORD,
    TOKENS,
    Input,
    data_beside,
    identify,
    is_index,
    is_tokens,
    part_name,
    parts_beside,
    suffix_of,
)
from jaxhp.data.find.own_files import is_own
from jaxhp.data.find.saved import Saved
from jaxhp.data.find.splits import named_splits, released_side_files, side_files, training_splits, validation_splits

Use = Literal["training", "validation", "any", "as released"]

_LITTER = ("thumbs.db", "desktop.ini", "__pycache__")
_NAMED = 8  # files that are left out, in a message
_SPLITS_FOR = {"training": training_splits, "validation": validation_splits}


def and_more(paths: Sequence[object]) -> str:
    """Names the first and counts the rest, for a message."""
    return f"{paths[0]} and {len(paths) - 1:,} more" if len(paths) > 1 else str(paths[0])


def find_inputs(
    names: Sequence[str],
    note: Callable[[str], None],
    want_text: bool = False,
    held_out: Collection[FileId] = (),
    use: Use = "any",
) -> list[Input]:
    """Lists the files that `names` stand for, in their order.

    Args:
      names: files, folders and globs, on disk or as URLs.
      note: is told of files that are left out.
      want_text: whether text or tokens are the data, where a folder or glob has both.
      held_out: validation files, to leave out of any folder or glob that has others.
      use: chooses among the splits of a data set. `as released` takes the files that version 0.1.0 took.
    """
    named = [as_path(absolute(name) if "://" in name else name) for name in names]
    given, inputs = set(named), []
    choose = functools.partial(_choose, note=note, want_text=want_text, held_out=held_out, use=use)
    for name, path in zip(names, named, strict=True):
        with reading(name):
            found = listed(path, is_glob := bool(WILDCARD.search(name)))
            if found.is_dir():
                files = _data_in(name, found, [found], note)
                if found == path and not parts_beside(path) and (lack := _missing_parts(files)):
                    raise InputError(lack)
                inputs += choose(name, files)
            elif data := data_beside(found):
                if data not in given:  # a shell's `*` names both a file and its index
                    inputs.append(identify(data))
            elif is_glob and not found.exists():
                inputs += choose(name, _data_in(name, *_matches(Path(str(path))), note))
            elif suffix_of(path) in (".yaml", ".yml"):
                raise InputError(
                    f"{name} is a settings file, not data. It goes before the flags: jaxhp train {path.name} --..."
                )
            else:
                inputs.append(identify(found))
    if lack := _missing_parts([source.path for source in inputs]):  # a list or a glob may choose some on purpose
        note(lack)
    if use == "as released":
        return [replace(source, kind="text") if source.kind == "table" else source for source in inputs]
    return inputs


def _missing_parts(files: Sequence[AnyPath]) -> str | None:
    """Describes a set of prepared parts of which `files` have only some. Refuses two splits of one set."""
    folders = {file.parent for file in files if file.name == TOKENS}
    counts: dict[AnyPath, int] = {}  # by the folder of the parts
    for folder in folders:
        if (count := parts_beside(folder)) and counts.setdefault(folder.parent, count) != count:
            raise InputError(f"{folder.parent} has parts of two splits, so documents would come twice. Keep one split.")
    for parent, count in counts.items():
        if missing := [number for number in range(count) if parent / part_name(number, count) not in folders]:
            return (
                f"{parent} lacks {len(missing):,} of its {count:,} parts, or they are not named. Wait for them, or "
                f"run jaxhp prepare with --part {missing[0]}/{count}."
            )
    return None


def _choose(
    name: str,
    paths: Sequence[AnyPath],
    note: Callable[[str], None],
    want_text: bool,
    held_out: Collection[FileId],
    use: Use,
) -> list[Input]:
    paths = sorted({path for path in paths if not (is_index(path) and data_beside(path))}, key=_natural)

    def without(unwanted: Sequence[AnyPath], reason: str, of: str = "") -> list[AnyPath]:
        """All of `paths` if nothing else would be left."""
        if not 0 < len(unwanted) < len(paths):
            return list(paths)
        note(f"{name} {reason}, so {_some(unwanted)} will be left out{of}")
        return sorted(set(paths) - set(unwanted), key=_natural)

    saved = Saved(paths)
    paths = saved.without_bookkeeping()
    if len(unlisted := saved.unlisted(paths)) == len(paths):
        raise InputError(f"{name} has no data, only the files that come with it. Check the path.")
    paths = without(unlisted, "has files that save_to_disk does not list")
    paths = without(saved.other_splits(paths, _SPLITS_FOR.get(use, list)), "has several splits", f" of {use}")
    sides = released_side_files(paths) if use == "as released" else side_files(paths)
    paths = without(sides, "has files that only come with the data")
    tokens = [path for path in paths if is_tokens(path)]
    text = [path for path in paths if not is_tokens(path)]
    paths = without(tokens if want_text else text, "has both token files and others")
    training, held = named_splits(paths) if use in ("training", "validation") else ([], [])
    validated = [path for path in paths if held_out and file_id(path) in held_out]
    paths = without(validated, "includes validation data", " of training")
    if use == "training":
        paths = without(sorted(set(held) & set(paths), key=_natural), "has held-out parts", " of training")
    elif held:
        paths = without(training, "has a training part", " of validation")
    return [identify(path) for path in saved.in_order(paths)]


def _some(paths: Sequence[AnyPath]) -> str:
    """Names the first few. Of the shards in a folder, which differ only in their numbers, it names one."""
    kinds = {re.sub(r"[0-9]+", "", str(path)): path for path in reversed(paths)}
    first = [str(path) for path in sorted(kinds.values(), key=_natural)[:_NAMED]]
    return ", ".join(first) + (f" and {len(paths) - len(first):,} more" if len(paths) > len(first) else "")


def _matches(pattern: Path) -> tuple[Path, list[Path]]:
    """The folder in which a glob on a disk starts, and what it matches."""
    # The folders that exist are taken as they are, even with brackets in their names.
    root = next((folder for folder in pattern.parents if folder.is_dir()), Path())
    return root, [root / match for match in glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)]


def _data_in(name: str, root: AnyPath, matches: Sequence[AnyPath], note: Callable[[str], None]) -> list[AnyPath]:
    """The files in and among `matches`, without the run directories and caches below `root`.

    If `root` itself is a run directory, only the run's own files are left out.
    """
    own: list[AnyPath] = []

    @functools.cache
    def left_out(path: AnyPath) -> bool:
        if path == root:
            return False
        if left_out(path.parent):
            return True
        if found := is_own(path) or is_run_part(path):
            own.append(path)
        return found

    files = [file for match in matches for file in _walk(match, left_out)]
    if not files:
        lack = "only what jaxhp wrote (runs or caches), which is not data" if own else "no files"
        raise InputError(f"{name} has {lack}. Check the path.")
    if own:
        note(f"{name} includes jaxhp's runs or caches, so {and_more(sorted(own, key=_natural))} will be left out")
    return files


def _walk(path: AnyPath, left_out: Callable[[AnyPath], bool], above: tuple[AnyPath, ...] = ()) -> Iterator[AnyPath]:
    if left_out(path):
        return
    if not path.is_dir():
        yield path
    elif (path / RECORD).exists():
        yield path / TOKENS
    elif (real := path.resolve()) not in above:  # a link may lead back up
        for child in path.iterdir():
            if not child.name.startswith(".") and child.name.lower() not in _LITTER:
                yield from _walk(child, left_out, (*above, real))


def _natural(path: AnyPath) -> list[tuple[list[int | str], str]]:
    """A sort key that puts shard 2 before shard 10, and does not depend on the locale."""
    return [
        ([int(run) if place % 2 else run for place, run in enumerate(re.split(r"([0-9]+)", part))], part)
        for part in path.parts
    ]
