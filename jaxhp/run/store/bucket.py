"""The `Backend` of a run in a bucket. It has the files of one on a disk, so a copy of either is the other.

Checkpoints go straight to the bucket. The small files are written to a private folder, and uploaded before each save.
A bucket cannot rename, so a checkpoint holds a mark from before its first byte is written until after its last, and
again while it is removed. Its manifest is written last and removed first, so one that has both is whole.
"""

import filecmp
import re
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from jaxhp.base.errors import InputError, file_error
from jaxhp.base.files import runs
from jaxhp.base.files.paths import reading
from jaxhp.base.files.remote import RemotePath
from jaxhp.run.store import checkpoint_folder
from jaxhp.run.store.backend import Backend
from jaxhp.run.store.checkpoint_folder import METADATA, UNFINISHED
from jaxhp.run.store.lease import Lease
from jaxhp.run.store.manifest import MANIFEST

_LEASE = ".lease"
# The small files that a run reads.
_FETCHED = re.compile(r"config.*\.yaml|parent\.json.*|(metrics|completions).*\.jsonl|tokenizer|trackers")


class Bucket(Backend[RemotePath]):
    def __init__(self, url: RemotePath) -> None:
        if url.scheme == "hf" or len(url.parts) < 2 or re.search(r"[*?[\\]|//", url.key):
            raise InputError(
                f"{url} cannot hold a run. Name a folder in a bucket, such as s3://BUCKET/runs/first, with no "
                "wildcard or backslash."
            )
        scratch = Path(tempfile.mkdtemp(prefix="jaxhp-run-"))
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        self.root = url
        self.local, self._uploaded = scratch / "run", scratch / "uploaded"  # the second as the bucket has them
        self._lease, self._is_claimed = Lease(url / _LEASE), False
        self.refresh()

    def was_claimed(self) -> bool:
        return (self.root / _LEASE).is_dir() or runs.was_trained_in(self.root)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with self._lease.held():
            self.refresh()  # the last trainer may have written since
            self._is_claimed = True
            try:
                yield
            finally:
                self._is_claimed = False

    def require_claim(self) -> None:
        self._lease.require_held()

    def probe(self) -> None:
        from jaxhp.run.store import bucket_io  # which loads JAX

        for client, attempt in ("fsspec", _probe), ("TensorStore", bucket_io.probe):
            try:
                attempt(self.root / f".probe-{uuid.uuid4().hex}")
            except FileNotFoundError:
                raise InputError(f"out is {self.root}, but there is no such bucket. Create it first.") from None
            except OSError as error:
                message = (
                    f"{client} cannot write, read and delete a file in {self.root} ({error.strerror}), as every save "
                    "must. Check its credentials, and that they have all three rights."
                )
                raise file_error(error, message) from None

    def refresh(self) -> None:
        if self._is_claimed:
            return
        with reading(self.root):
            paths = [self.root / name for name in _names_in(self.root) if _FETCHED.fullmatch(name)]
            files = [file for path in paths for file in (path.files() if path.is_dir() else [path])]
            contents = {file.relative_to(self.root): file.read_bytes() for file in files}
        for folder in self.local, self._uploaded:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            for name, content in contents.items():
                _write(folder / name, content)

    def publish(self) -> None:
        self.require_claim()
        ours, theirs = _files_below(self.local), _files_below(self._uploaded)
        for name in sorted(ours, key=lambda name: (name == runs.METRICS, name)):  # lines leave it for another
            if name not in theirs or not filecmp.cmp(self.local / name, self._uploaded / name, shallow=False):
                content = (self.local / name).read_bytes()
                (self.root / name).write_bytes(content)
                _write(self._uploaded / name, content)
        for name in theirs - ours:  # they have been moved aside
            (self.root / name).unlink()
            (self._uploaded / name).unlink()

    def remove(self, checkpoint: RemotePath) -> None:
        self.require_claim()
        _remove(checkpoint)

    def remove_leftovers(self) -> None:
        for name in filter(checkpoint_folder.is_step, _names_in(self.root / runs.CHECKPOINTS)):
            path = self.root / runs.CHECKPOINTS / name
            is_marked, is_whole = UNFINISHED in _names_in(path), self.is_checkpoint(path)
            if is_marked and is_whole:
                (path / UNFINISHED).unlink()
            elif is_marked:
                _remove(path)
            elif not is_whole:
                path.remove_if_empty()

    @staticmethod
    def is_checkpoint(folder: RemotePath) -> bool:
        names = _names_in(folder)
        if UNFINISHED in names:  # a role that could not delete left that in every one
            return (folder / MANIFEST).exists()
        # In a bucket with a hierarchical namespace, one that was removed may still have its folders.
        return checkpoint_folder.is_whole(names) and (METADATA in names or bool(folder.files()))

    @staticmethod
    def arrays() -> ModuleType:
        from jaxhp.run.store import bucket_io

        return bucket_io

    @staticmethod
    def hold(checkpoint: RemotePath) -> None:
        """A bucket has no locks, so this only looks."""
        (checkpoint / MANIFEST).stat()

    @staticmethod
    def move(path: RemotePath, to: RemotePath) -> bool:
        files = path.files()
        kept = [] if path / UNFINISHED in files else files
        for file in kept:
            file.copy_to(to / str(file.relative_to(path)))
        _remove(path)
        return bool(kept)


def _names_in(folder: RemotePath) -> set[str]:
    try:
        return {path.name for path in folder.iterdir()}
    except FileNotFoundError:
        return set()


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
