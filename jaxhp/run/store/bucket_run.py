"""A run directory in a bucket. It has the files of one on a disk, so a copy of either is the other.

Checkpoints go straight to the bucket. The small files are written to a private folder, and uploaded before each save.
A bucket cannot rename, so a checkpoint holds a mark from before its first byte is written until after its last, and
again while it is removed. Its manifest is written last and removed first, so one that has both is whole.
"""

import filecmp
import itertools
import re
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jaxhp.base.config.flat import Flat
from jaxhp.base.config.yaml_file import read_settings
from jaxhp.base.errors import InputError, file_error
from jaxhp.base.files import runs
from jaxhp.base.files.paths import absolute
from jaxhp.base.files.remote import AnyPath, RemotePath, is_url
from jaxhp.base.terminal import warn
from jaxhp.base.urls import split_login
from jaxhp.run.store import checkpoint_folder, metrics_file
from jaxhp.run.store.checkpoint_folder import METADATA, UNFINISHED
from jaxhp.run.store.lease import Lease
from jaxhp.run.store.manifest import MANIFEST, unless_damaged
from jaxhp.run.store.run_directory import RunDirectory

_LEASE = ".lease"
_FETCHED = re.compile(r"config.*\.yaml|parent\.json.*|metrics.*\.jsonl|tokenizer")  # the small files that a run reads


def open_run(name: str | AnyPath) -> RunDirectory:
    """The run directory of that name, on a disk or in a bucket. It need not exist."""
    if split_login(str(name))[1]:  # TensorStore would not get it
        raise InputError(f"{name} has a login, which only a URL of data may. Give credentials in the environment.")
    place = absolute(str(name))
    return BucketRun(RemotePath(place)) if is_url(place) else RunDirectory(place)


class BucketRun(RunDirectory):
    checkpoints: RemotePath
    frozen: RemotePath

    def __init__(self, url: RemotePath) -> None:
        if url.scheme == "hf" or len(url.parts) < 2 or re.search(r"[*?[\\]|//", url.key):
            raise InputError(
                f"{url} cannot hold a run. Name a folder in a bucket, such as s3://BUCKET/runs/first, with no "
                "wildcard or backslash."
            )
        scratch = Path(tempfile.mkdtemp(prefix="jaxhp-run-"))
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        super().__init__(scratch / "run")
        self._url, self._lease, self._is_claimed = url, Lease(url / _LEASE), False
        self._uploaded = scratch / "uploaded"  # the small files as the bucket has them
        self.checkpoints, self.frozen = url / runs.CHECKPOINTS, url / runs.FROZEN
        self._fetch()

    @property
    def path(self) -> RemotePath:
        return self._url

    def stored_settings(self) -> Flat:
        steps = self.steps()
        with self._reachable():
            was_claimed = (self._url / _LEASE).is_dir()
        if self.config.is_file() and (steps or was_claimed):
            return read_settings(self.config)
        if steps:
            with unless_damaged(self.checkpoint(steps[-1])):
                return self.manifest(steps[-1]).settings
        in_the_way = [path.name for path in (self.config, self.metrics, self.tokenizer) if path.exists()]
        if in_the_way and not was_claimed:
            raise InputError(
                f"out is {self._url}, which holds a {in_the_way[0]} that jaxhp did not write, or is no part of a "
                "whole run. It would be overwritten: choose another --out."
            )
        return {}

    def read_metrics(self) -> Iterator[metrics_file.Line]:
        if not self._is_claimed:
            self._fetch()
        yield from super().read_metrics()  # a generator, so that the private folder lives as long as it does

    def steps(self) -> list[int]:
        with self._reachable():
            return sorted(int(path.name) for path in self._numbered() if _is_whole(path))

    def mark(self, name: str) -> RemotePath:
        return self._url / f".mark-{name}"

    def probe(self) -> None:
        from jaxhp.run.store import bucket_io

        for client, attempt in ("fsspec", _probe), ("TensorStore", bucket_io.probe):
            try:
                attempt(self._url / f".probe-{uuid.uuid4().hex}")
            except FileNotFoundError:
                raise InputError(f"out is {self._url}, but there is no such bucket. Create it first.") from None
            except OSError as error:
                message = (
                    f"{client} cannot write, read and delete a file in {self._url} ({error.strerror}), as every save "
                    "must. Check its credentials, and that they have all three rights."
                )
                raise file_error(error, message) from None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with ExitStack() as stack:
            with self._writable():
                stack.enter_context(self._lease.held())
            self._fetch()  # the last trainer may have written since
            self._is_claimed = True
            stack.callback(setattr, self, "_is_claimed", False)
            yield

    @contextmanager
    def followed(self) -> Iterator[None]:
        yield  # a bucket's folders do not move

    def spelled_out(self, message: str) -> str:
        return message.replace(str(self._root), str(self._url))

    def require_claim(self) -> None:
        self._lease.require_held()

    def publish(self) -> None:
        with self.writing(self._url):
            self.require_claim()
            ours, theirs = _files_below(self._root), _files_below(self._uploaded)
            for name in sorted(ours, key=lambda name: (name == runs.METRICS, name)):  # lines leave it for another
                if name not in theirs or not filecmp.cmp(self._root / name, self._uploaded / name, shallow=False):
                    content = (self._root / name).read_bytes()
                    (self._url / name).write_bytes(content)
                    _write(self._uploaded / name, content)
            for name in theirs - ours:  # they have been moved aside
                (self._url / name).unlink()
                (self._uploaded / name).unlink()

    def make_way(self, path: AnyPath, why: str) -> None:
        if isinstance(path, Path):
            return super().make_way(path, why)
        with self.writing(path):
            self.require_claim()
            files = path.files()
            if files and path / UNFINISHED not in files:
                names = (f"{path.name}.{why}" + (f"-{n}" if n > 1 else "") for n in itertools.count(1))
                aside = next(other for other in map(path.with_name, names) if not other.exists())
                for file in files:
                    file.copy_to(aside / str(file.relative_to(path)))
                warn(f"{path} is moved aside, to {aside.name}.")
            _remove(path)

    def foreign_entry(self, step: int) -> Path | None:
        names = (file.relative_to(self.checkpoints / str(step)) for file in (self.checkpoints / str(step)).files())
        return next((name for name in names if not checkpoint_folder.is_own(name)), None)

    def remove(self, step: int) -> None:
        self.require_claim()
        _remove(self.checkpoints / str(step))

    def remove_leftovers(self) -> None:
        with self.writing(self.checkpoints):
            for path in self._numbered():
                is_marked = UNFINISHED in _names_in(path)
                if is_marked and _is_whole(path):
                    (path / UNFINISHED).unlink()
                elif is_marked:
                    _remove(path)
                elif not _is_whole(path):
                    path.remove_if_empty()

    def free_bytes(self) -> None:
        return None

    def _is_gone(self) -> bool:
        return False

    def _numbered(self) -> list[RemotePath]:
        return [self.checkpoints / name for name in _names_in(self.checkpoints) if checkpoint_folder.is_step(name)]

    def _fetch(self) -> None:
        """Makes the private folder a copy of the small files."""
        with self._reachable():
            paths = [self._url / name for name in _names_in(self._url) if _FETCHED.fullmatch(name)]
            files = [file for path in paths for file in (path.files() if path.is_dir() else [path])]
            contents = {file.relative_to(self._url): file.read_bytes() for file in files}
        for folder in self._root, self._uploaded:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            for name, content in contents.items():
                _write(folder / name, content)

    @contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"cannot read {self._url} ({error.strerror}). Check the URL, the credentials and the endpoint."
            raise file_error(error, message) from None


def _names_in(folder: RemotePath) -> set[str]:
    try:
        return {path.name for path in folder.iterdir()}
    except FileNotFoundError:
        return set()


def _is_whole(checkpoint: RemotePath) -> bool:
    names = _names_in(checkpoint)
    if UNFINISHED in names:  # a role that could not delete left that in every one
        return (checkpoint / MANIFEST).exists()
    # In a bucket with a hierarchical namespace, one that was removed may still have its folders.
    return checkpoint_folder.is_whole(names) and (METADATA in names or bool(checkpoint.files()))


def _remove(folder: RemotePath) -> None:
    """The mark goes in first and out last, so that a kill cannot leave a part that passes for a checkpoint."""
    if folder.files():
        (mark := folder / UNFINISHED).touch()
        (folder / MANIFEST).unlink()
        folder.remove_files(but=mark)
        mark.unlink()
        folder.remove_if_empty()


def _probe(file: RemotePath) -> None:
    file.write_bytes(file.name.encode())
    file.read_bytes()
    file.unlink()


def _files_below(folder: Path) -> set[str]:
    return {str(path.relative_to(folder)) for path in folder.rglob("[!.]*") if path.is_file()}


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
