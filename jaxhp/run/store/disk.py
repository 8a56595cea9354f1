"""The `Backend` of a run on a disk. A lock keeps a second trainer out, and a rename commits or removes a checkpoint."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import BinaryIO

from jaxhp.base.files import runs
from jaxhp.base.files.locks import lock
from jaxhp.base.terminal import warn
from jaxhp.run.store import checkpoint_folder, metrics_file
from jaxhp.run.store.backend import Backend
from jaxhp.run.store.manifest import MANIFEST

_LEFTOVER = re.compile(r"\d+\.(pruned|orbax-checkpoint-tmp(-\d+)?)")


class Disk(Backend[Path]):
    def __init__(self, path: Path) -> None:
        self._named = self.root = self.local = path

    @property
    def path(self) -> Path:
        """The user's own name for it, unless it has moved while it is `followed`."""
        if self.root == self._named:
            return self._named
        present = Path(str(self.root.readlink()).removesuffix(" (deleted)"))
        return self._named if Path(os.path.realpath(self._named)) == present else present

    def is_gone(self) -> bool:
        return not self.path.is_dir()

    def was_claimed(self) -> bool:
        return runs.was_trained_in(self.root) and (self.root / runs.CHECKPOINTS).is_dir()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        (self.root / runs.CHECKPOINTS).mkdir(parents=True, exist_ok=True)
        with (self.root / runs.LOCK).open("ab") as file:
            if not lock(file):
                warn(f"the filesystem of {self.path} has no locks, so a second trainer there would go unnoticed.")
            yield

    @contextmanager
    def followed(self) -> Iterator[None]:
        """Reaches the directory through an open descriptor, on Linux, so that a rename disturbs not even a save."""
        descriptor = os.open(self._named, os.O_RDONLY)
        if (root := Path(f"/proc/self/fd/{descriptor}")).is_dir():
            self.root = self.local = root
        try:
            yield
        finally:
            self._named = self.root = self.local = self.path
        # Not after a failure: writes that were abandoned would land in whatever is opened next.
        os.close(descriptor)

    def publish(self) -> None:
        metrics_file.sync(self.root / runs.METRICS)
        if (completions := self.root / runs.COMPLETIONS).is_file():
            metrics_file.sync(completions)

    def free_bytes(self) -> int | None:
        volume = shutil.disk_usage(self.root / runs.CHECKPOINTS)
        return volume.free if volume.total else None  # a mounted bucket may report no size

    def remove(self, checkpoint: Path) -> None:
        """It is in use if a reader holds it, if it is a link to an archive, or if the run has a link to it."""
        links = (path for folder in (self.root, checkpoint.parent) for path in folder.iterdir() if path.is_symlink())
        if os.path.realpath(checkpoint) in map(os.path.realpath, links):
            return
        doomed = checkpoint.with_name(f"{checkpoint.name}.pruned")
        with suppress(BlockingIOError):
            with (checkpoint / MANIFEST).open("r+b") as file:
                lock(file)
                checkpoint.rename(doomed)  # first, so that a kill cannot leave half of one under its own name
            shutil.rmtree(doomed)

    def remove_leftovers(self) -> None:
        for path in (self.root / runs.CHECKPOINTS).iterdir():
            if _LEFTOVER.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)

    @staticmethod
    def is_checkpoint(folder: Path) -> bool:
        """One that is empty or out of reach counts, as a run that cannot see its work must not start anew."""
        try:
            names = set(os.listdir(folder))
        except NotADirectoryError:
            return False
        except OSError:
            return True
        return checkpoint_folder.is_whole(names) or names <= checkpoint_folder.INCIDENTAL

    @staticmethod
    def arrays() -> ModuleType:
        from jaxhp.run.store import orbax_io

        return orbax_io

    @staticmethod
    def hold(checkpoint: Path) -> BinaryIO:
        file = (checkpoint / MANIFEST).open("rb")
        lock(file, shared=True, wait=True)
        if not (checkpoint / MANIFEST).exists():
            file.close()
            raise FileNotFoundError(checkpoint)
        return file

    @staticmethod
    def move(path: Path, to: Path) -> bool:
        path.rename(to)
        return True
