"""Replacing one file wholly or not at all. For a whole folder, see `staging.py`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write, which takes the place of `path` if the block ends without an error.

    The hidden name is always the same, so the caller must be the only writer.
    """
    draft = path.with_name(f".{path.name}.draft")
    yield draft
    flush_to_disk(draft)
    draft.replace(path)


def flush_to_disk(path: Path) -> None:
    """Waits until the file is stored. Without that, a rename can outlive a power cut that its content does not."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
