"""The files that hold the rows of a folder from `save_to_disk`, which the `datasets` library lists in its own."""

import json
from collections.abc import Callable, Sequence

from jaxhp.base.errors import InputError
from jaxhp.base.files.paths import reading
from jaxhp.base.files.remote import AnyPath
from jaxhp.data.find.kinds import ARROW, suffix_of

_STATE, _INFO, _SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"


class Saved:
    """The Datasets and DatasetDicts among the files of a folder or glob."""

    def __init__(self, paths: Sequence[AnyPath]) -> None:
        self._paths, present = paths, set(paths)
        folders = dict.fromkeys(path.parent for path in paths if suffix_of(path) == ARROW or _is_state(path, present))
        self._shards = {folder: _shards(folder, present) for folder in folders if (folder / _STATE).exists()}
        self._splits = {path.parent: _listed(path, "splits") for path in paths if path.name == _SPLITS and folders}

    def without_bookkeeping(self) -> list[AnyPath]:
        own = {folder / name for folder in self._shards for name in (_STATE, _INFO)}
        own |= {folder / _SPLITS for folder in self._splits}
        return [path for path in self._paths if path not in own]

    def unlisted(self, paths: Sequence[AnyPath]) -> list[AnyPath]:
        """Those in a Dataset that are not its rows, such as the cache of a `map` or the shards of an earlier save."""
        listed = {shard for shards in self._shards.values() for shard in shards}
        saves = {folder for folder in self._shards if folder.name not in self._splits.get(folder.parent, [folder.name])}
        return [path for path in paths if path.parent in saves or (path.parent in self._shards and path not in listed)]

    def other_splits(self, paths: Sequence[AnyPath], choose: Callable[[list[str]], list[str]]) -> list[AnyPath]:
        """Those in the splits of a DatasetDict that `choose` does not take."""
        others = set()
        for folder, splits in self._splits.items():
            if not (chosen := choose(splits)) and splits:
                raise InputError(
                    f"{folder} has only held-out splits ({', '.join(splits)}). "
                    f"To train on one all the same, name it: {folder / splits[0]}"
                )
            if lacking := [name for name in chosen if folder / name not in self._shards]:
                raise InputError(f"{folder} lacks its split {lacking[0]}, which {_SPLITS} lists. Copy all of it.")
            if chosen and not any(self._shards[folder / name] for name in chosen):
                raise InputError(f"{folder / chosen[0]} has no rows. Check the path.")
            others |= {folder / name for name in splits if name not in chosen}
        return [path for path in paths if path.parent in others]

    def in_order(self, paths: Sequence[AnyPath]) -> list[AnyPath]:
        """With each Dataset's shards in the order of its rows."""
        given = {path: path for path in paths}  # a remote one knows its size, which an equal path does not
        left = {folder: filter(given.__contains__, shards) for folder, shards in self._shards.items()}
        return [given[next(left[path.parent])] if path.parent in left else path for path in paths]


def _is_state(path: AnyPath, present: set[AnyPath]) -> bool:
    """Other programs have files of that name too."""
    if path.name != _STATE or path.with_name(_INFO) not in present:
        return False
    with reading(path):
        return b'"_data_files"' in path.read_bytes()


def _shards(folder: AnyPath, present: set[AnyPath]) -> list[AnyPath]:
    shards = [folder / name for name in _listed(folder / _STATE, "_data_files", "filename")]
    if lacking := [shard for shard in shards if shard not in present and not shard.exists()]:
        raise InputError(f"{folder} lacks {lacking[0].name}, which {_STATE} lists. Copy all of it.")
    return shards


def _listed(path: AnyPath, key: str, inner_key: str | None = None) -> list[str]:
    with reading(path):
        content = path.read_bytes()
    try:
        return [str(entry[inner_key] if inner_key else entry) for entry in json.loads(content)[key]]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({type(error).__name__}: {error}). Save the data set again.") from None
