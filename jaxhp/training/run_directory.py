"""The run directory: every path in it, and every read and write outside a checkpoint."""

import itertools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxhp.config.flat import Flat
from jaxhp.config.yaml_file import read_settings, settings_text
from jaxhp.errors import InputError, RunError
from jaxhp.paths import absolute

_ALWAYS_STORED = {"mesh", "batch.local", "batch.micro", "batch.accumulation", "model.max_context", "precision.compute"}


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        if "://" in str(path):
            raise InputError(f"out is {path}, but must be a local path. Mount the bucket and give its folder.")
        self.path = Path(absolute(path))
        self.config, self.metrics = self.path / "config.yaml", self.path / "metrics.jsonl"
        self.checkpoints, self.tokenizer = self.path / "checkpoints", self.path / "tokenizer"
        self.tensorboard, self.profile = self.path / "tensorboard", self.path / "profile"

    @classmethod
    def new(cls) -> "RunDirectory":
        stamp = time.strftime("%Y%m%d-%H%M%S")
        for attempt in itertools.count(1):
            directory = cls(Path("runs", stamp if attempt == 1 else f"{stamp}-{attempt}"))
            with directory._writable():
                directory.path.parent.mkdir(exist_ok=True)
                try:
                    directory.path.mkdir()
                    break
                except FileExistsError:
                    continue
        return directory

    def stored_settings(self) -> Flat:
        """Empty if there is no run here."""
        with self._writable():
            if self.config.is_file() and self.checkpoints.is_dir():
                settings = read_settings(self.config)
                if not self.steps() and not settings.keys() >= _ALWAYS_STORED:
                    raise InputError(
                        f"out is {self.path}, which holds a config.yaml that jaxhp did not write. It would be "
                        "overwritten: choose another --out."
                    )
                return settings
            occupied = self.checkpoints.is_dir() and any(self.checkpoints.iterdir())
            if occupied or any(path.exists() for path in (self.config, self.metrics, self.tokenizer)):
                raise InputError(
                    f"out is {self.path}, which holds part of a run's files but not both config.yaml and "
                    "checkpoints/. They would be overwritten: choose another --out."
                )
        return {}

    def has_work(self) -> bool:
        return bool(self.steps() or any(self.read_metrics()))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Creates the directory and locks it. The system drops the lock when its holder dies."""
        from filelock import FileLock, Timeout

        if os.sep == "/" and "\\" in str(self.path) and not self.steps():
            # TensorStore reads it as a slash, and would write the checkpoints' arrays to another folder.
            raise InputError(f"out is {self.path}, but a checkpoint's path cannot hold a backslash. Choose another.")
        lock = FileLock(self.path / ".lock")
        with self._writable():
            self.checkpoints.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                raise InputError(f"another trainer is using {self.path}. Stop it, or choose another --out.") from None
        try:
            yield
        finally:
            lock.release()

    def write_settings(self, settings: Flat) -> None:
        with self.writing(self.config):
            _replace(self.config, settings_text(settings).encode())

    def write_tokenizer(self, save: Callable[[Path], None]) -> None:
        """A tokenizer that checkpoints already rely on stays as it is."""
        if self.steps() and self.tokenizer.is_dir():
            return
        with self._writable():
            (draft := self.path / ".tokenizer.draft").mkdir(exist_ok=True)
            save(draft)
            shutil.rmtree(self.tokenizer, ignore_errors=True)
            draft.rename(self.tokenizer)

    def read_metrics(self) -> Iterator[dict[str, Any]]:
        """Each whole line; one that a crash cut short ends them."""
        return (line for line, _ in self._metrics_lines())

    def set_metrics_aside(self) -> Path:
        aside = _unused(self.path / "metrics.unsaved", ".jsonl")
        with self._writable():
            return self.metrics.rename(aside)

    def rewind_metrics(self, step: int) -> int:
        """Drops the lines after `step`, which will be written again. Returns the last step that has one."""
        last, length = 0, 0
        for line, end in self._metrics_lines():
            if line["step"] > step:
                break
            last, length = line["step"], end
        with self._writable(), self.metrics.open("ab") as file:
            file.truncate(length)
        return last

    def append_metrics(self, line: dict[str, Any]) -> None:
        with self.writing(self.metrics), self.metrics.open("a") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")

    def sync_metrics(self) -> None:
        """Call before a save, so that no checkpoint outlives the lines that lead up to it."""
        with self.writing(self.metrics), self.metrics.open("a") as file:
            os.fsync(file.fileno())

    def steps(self) -> list[int]:
        """Of the checkpoints, oldest first. One that is still being written has another name."""
        names = os.listdir(self.checkpoints) if self.checkpoints.is_dir() else []
        return sorted(int(name) for name in names if name.isdecimal())

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / str(step)

    def mark(self, name: str) -> Path:
        return self.path / f".mark-{name}"

    def set_checkpoint_aside(self, step: int) -> Path:
        with self._writable():
            return self.checkpoint(step).rename(_unused(self.checkpoints / f"{step}.damaged"))

    def remove_checkpoint(self, step: int) -> None:
        # Renamed first, so that a kill cannot leave half of one under its own name.
        shutil.rmtree(self.checkpoint(step).rename(self.checkpoints / f"{step}.pruned"))

    def remove_leftovers(self) -> None:
        """Of saves and removals that a kill cut short."""
        for pattern in ("*.pruned", "*.orbax-checkpoint-tmp*"):
            for path in self.checkpoints.glob(pattern):
                shutil.rmtree(path)

    @contextmanager
    def writing(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"cannot write {path} ({error.strerror}). Make room, then resume.") from None

    @contextmanager
    def _writable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"out is {self.path}, which cannot be written ({error.strerror}). Choose another."
            ) from None

    def _metrics_lines(self) -> Iterator[tuple[dict[str, Any], int]]:
        if not self.metrics.exists():
            return
        with self.metrics.open("rb") as file:
            for number, raw in enumerate(file, 1):
                if not raw.endswith(b"\n"):
                    return
                try:
                    line = json.loads(raw)
                    line["step"] = int(line["step"])
                except (ValueError, KeyError, TypeError):
                    raise InputError(f"{self.metrics}: line {number} is not a step's metrics. Remove it.") from None
                yield line, file.tell()


def _unused(stem: Path, suffix: str = "") -> Path:
    names = (Path(f"{stem}{'' if n == 1 else f'-{n}'}{suffix}") for n in itertools.count(1))
    return next(name for name in names if not name.exists())


def _replace(path: Path, content: bytes) -> None:
    """Writes all of it or none."""
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
