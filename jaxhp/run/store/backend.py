"""What a run directory needs of its storage. `disk.py` and `bucket.py` are the two kinds."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import BinaryIO, Protocol

from jaxhp.base.files.remote import AnyPath, SomePath


class Backend(Protocol[SomePath]):
    """Holds one run. Its methods raise OSError if the storage fails. The static ones take any run's checkpoint."""

    root: SomePath  # through which the checkpoints are reached
    local: Path  # where the small files are read and written

    def __init__(self, path: SomePath) -> None: ...

    @property
    def path(self) -> AnyPath:
        """What the user calls the run."""
        return self.root

    def is_gone(self) -> bool:
        """Whether it is known to be removed, which explains a failure to write."""
        return False

    def was_claimed(self) -> bool:
        """Whether a trainer has been here."""

    def claimed(self) -> AbstractContextManager[None]:
        """Creates the run, and keeps a second trainer out. Raises BlockingIOError if one is there."""

    def require_claim(self) -> None:
        """Raises RunError if another trainer has taken over. A lock cannot be taken from its holder."""
        return

    def probe(self) -> None:
        """Refuses storage that would fail this process only at a save, and not when it is claimed."""
        return

    def followed(self) -> AbstractContextManager[None]:
        """Within it, `root` and `local` lead to the run wherever it is moved."""
        return nullcontext()

    def refresh(self) -> None:
        """Brings the small files up to date, if they are a copy of what another trainer publishes."""
        return

    def publish(self) -> None:
        """Makes what has been written to the small files last."""

    def free_bytes(self) -> int | None:
        """For checkpoints. None if that is not known."""
        return None

    def remove(self, checkpoint: SomePath) -> None:
        """Wholly or not at all, unless it is in use."""

    def remove_leftovers(self) -> None:
        """Removes what a kill left of a save or of a removal."""

    @staticmethod
    def is_checkpoint(folder: SomePath) -> bool:
        """Whether a folder that is named after a step is a checkpoint that was committed."""

    @staticmethod
    def arrays() -> ModuleType:
        """Writes and commits them: it has `start_writing`, `read`, `storage_failed` and `cause`. It loads slowly."""

    @staticmethod
    def hold(checkpoint: SomePath) -> BinaryIO | None:
        """Keeps it from being pruned until the result is closed. Raises FileNotFoundError if it is too late."""

    @staticmethod
    def move(path: SomePath, to: SomePath) -> bool:
        """Returns False if it held nothing to keep, and is only gone."""
