"""From the files, folders and globs that a user names to a list of inputs, each of a known kind."""

import functools
import glob
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from jaxhp.base.errors import InputError, file_error
from jaxhp.base.files.paths import absolute, as_path
from jaxhp.base.files.remote import AnyPath, RemotePath, is_url
from jaxhp.base.files.runs import CONFIG, METRICS, is_run_part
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
from jaxhp.data.find.splits import named_splits, released_side_files, side_files

FileId = tuple[int, int] | str  # device and inode, which all links to a file share; or a URL
Use = Literal["training", "validation", "any", "as released"]

_LITTER = ("thumbs.db", "desktop.ini", "__pycache__")
_NAMED = 8  # files that are left out, in a message
_WILDCARD = re.compile(r"[*?[]")


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turns a failure to read the file `name` into a message with its cause."""
    try:
        yield
    except OSError as error:
        check = "the URL, the credentials and the endpoint" if is_url(name) else "the path"
        message = f"cannot read {error.filename or name} ({error.strerror or error}). Check {check}."
        raise file_error(error, message) from None


def file_id(path: AnyPath) -> FileId:
    if isinstance(path, RemotePath):
        return path.url
    with reading(path):
        status = path.stat()
    return status.st_dev, status.st_ino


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
            is_glob = bool(_WILDCARD.search(name)) and (isinstance(path, RemotePath) or not path.exists())
            if is_glob and isinstance(path, RemotePath):
                inputs += choose(name, _remote_data(name, path, path.matches(), note))
            elif path.is_dir():
                files = _in_folder(name, path, note)
                if not parts_beside(path) and (lack := _missing_parts(files)):
                    raise InputError(lack)
                inputs += choose(name, files)
            elif data := data_beside(path):
                if data not in given:  # a shell's `*` names both a file and its index
                    inputs.append(identify(data))
            elif is_glob and isinstance(path, Path):
                inputs += choose(name, _listed(name, *_matches(path), note))
            elif suffix_of(path) in (".yaml", ".yml"):
                raise InputError(
                    f"{name} is a settings file, not data. It goes before the flags: jaxhp train {path.name} --..."
                )
            else:
                inputs.append(identify(path))
    if lack := _missing_parts([source.path for source in inputs]):  # a list or a glob may choose some on purpose
        note(lack)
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


def _in_folder(name: str, folder: AnyPath, note: Callable[[str], None]) -> Sequence[AnyPath]:
    if isinstance(folder, RemotePath):
        return _remote_data(name, folder, folder.files(), note)
    return _listed(name, folder, [folder], note)


def _remote_data(name: str, root: RemotePath, files: list[RemotePath], note: Callable[[str], None]) -> list[RemotePath]:
    """Those of `files` that a walk through the same folders on a disk would give."""
    named = len(list(itertools.takewhile(lambda part: not _WILDCARD.search(part), root.parts)))
    folders = {mark: {file.parent for file in files if file.name == mark} for mark in (RECORD, CONFIG, METRICS)}
    if runs := folders[CONFIG] & folders[METRICS]:
        note(f"{name} includes jaxhp's runs, so {and_more(sorted(map(str, runs)))} will be left out")
    not_walked = tuple(f"{folder}/" for folder in runs | folders[RECORD])

    def is_data(file: RemotePath) -> bool:
        if any(part.startswith(".") or part.lower() in _LITTER for part in file.parts[named:]):
            return False
        is_prepared = file.name == TOKENS and file.parent in folders[RECORD]
        return not str(file.parent if is_prepared else file).startswith(not_walked)

    kept = list(filter(is_data, files))
    if not kept:
        raise InputError(f"{name} has no files. Check the path.")
    return kept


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
    return [identify(path) for path in paths]


def _some(paths: Sequence[AnyPath]) -> str:
    """Names the first few. Of the shards in a folder, which differ only in their numbers, it names one."""
    kinds = {re.sub(r"[0-9]+", "", str(path)): path for path in reversed(paths)}
    first = [str(path) for path in sorted(kinds.values(), key=_natural)[:_NAMED]]
    return ", ".join(first) + (f" and {len(paths) - len(first):,} more" if len(paths) > len(first) else "")


def _matches(pattern: Path) -> tuple[Path, list[Path]]:
    """The folder in which a glob starts, and what it matches."""
    # The folders that exist are taken as they are, even with brackets in their names.
    root = next((folder for folder in pattern.parents if folder.is_dir()), Path())
    return root, [root / match for match in glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)]


def _listed(name: str, root: Path, matches: Sequence[Path], note: Callable[[str], None]) -> list[Path]:
    """The files in and among `matches`, without the run directories and caches below `root`.

    If `root` itself is a run directory, only the run's own files are left out.
    """
    own: list[Path] = []

    @functools.cache
    def left_out(path: Path) -> bool:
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
        note(f"{name} includes jaxhp's runs or caches, so {and_more(sorted(own))} will be left out")
    return files


def _walk(path: Path, left_out: Callable[[Path], bool], above: tuple[Path, ...] = ()) -> Iterator[Path]:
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
