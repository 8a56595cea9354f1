"""The run directory: every path in it, and who may write there.

People treat it as any other folder: they add files to it, and move, link and archive it and its parts. So jaxhp removes
or overwrites only what it can tell that it wrote. Anything else in its way is refused, or moved aside with a warning.
"""

import errno
import filecmp
import itertools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import cast

from jaxhp.base.config.flat import Flat
from jaxhp.base.config.yaml_file import read_settings, settings_text
from jaxhp.base.errors import InputError, RunError, file_error
from jaxhp.base.files import runs
from jaxhp.base.files.atomic import replacing
from jaxhp.base.files.locks import lock
from jaxhp.base.files.paths import absolute
from jaxhp.base.files.remote import AnyPath
from jaxhp.base.terminal import warn
from jaxhp.run.store import checkpoint_folder, metrics_file
from jaxhp.run.store.manifest import MANIFEST, DamagedError, Manifest, read_manifest, unless_damaged
from jaxhp.run.store.parent import Parent


class RunDirectory:
    """One on a disk. `bucket_run.open_run` opens any."""

    checkpoints: AnyPath
    frozen: AnyPath

    def __init__(self, path: str | Path) -> None:
        self._named = Path(absolute(path))
        self._reach_through(self._named)

    def _reach_through(self, root: Path) -> None:
        self._root = root
        self.config = root / runs.CONFIG
        self.metrics = root / runs.METRICS
        self.unsaved_metrics = root / "metrics.unsaved.jsonl"
        self.checkpoints = self._checkpoints = root / runs.CHECKPOINTS
        self.parent = root / "parent.json"
        self.frozen = root / runs.FROZEN
        self.tokenizer = root / "tokenizer"
        self.tensorboard = root / "tensorboard"

    @property
    def path(self) -> AnyPath:
        return self._present

    @property
    def _present(self) -> Path:
        """Where the directory is: the user's own name for it, unless it has moved while it is `followed`."""
        if self._root == self._named:
            return self._named
        present = Path(str(self._root.readlink()).removesuffix(" (deleted)"))
        return self._named if Path(os.path.realpath(self._named)) == present else present

    @property
    def profile(self) -> Path:
        return self._present / "profile"

    @classmethod
    def new(cls) -> "RunDirectory":
        stamp = time.strftime("%Y%m%d-%H%M%S")
        for attempt in itertools.count(1):
            directory = cls(Path("runs", stamp if attempt == 1 else f"{stamp}-{attempt}"))
            with directory._writable():
                directory._named.parent.mkdir(exist_ok=True)
                try:
                    directory._named.mkdir()
                    break
                except FileExistsError:
                    continue
        return directory

    def stored_settings(self) -> Flat:
        """The settings of the run here; empty if there is none. Refuses a folder whose files a run would overwrite."""
        with self._writable():
            if saved := [step for step in self.steps() if (self.checkpoint(step) / MANIFEST).exists()]:
                if self.config.is_file():
                    return read_settings(self.config)
                with unless_damaged(self.checkpoint(saved[-1])):
                    return self.manifest(saved[-1]).settings
            if runs.was_trained_in(self._root) and self.config.is_file() and self.checkpoints.is_dir():
                settings = read_settings(self.config)
                if settings.keys() >= runs.ALWAYS_STORED:
                    return settings
            in_the_way = [path for path in (self.config, self.metrics, self.tokenizer) if os.path.lexists(path)]
            if self.checkpoints.is_dir() and any(self.checkpoints.iterdir()):
                in_the_way.append(self._checkpoints)
        if self.checkpoints.is_symlink() and not self.checkpoints.exists():
            raise InputError(
                f"{self.checkpoints} links to {self._checkpoints.readlink()}, which is not there. Mend it."
            )
        if self.metrics in in_the_way and self.config in in_the_way and not self.checkpoints.exists():
            raise InputError(f"the run in {self.path} has lost its checkpoints/. Put it back, or choose another --out.")
        if in_the_way:
            raise InputError(
                f"out is {self.path}, which holds a {in_the_way[0].name} that jaxhp did not write, or is no part of a "
                "whole run. It would be overwritten: choose another --out."
            )
        return {}

    def has_work(self) -> bool:
        return bool(self.steps() or any(self.read_metrics()))

    def read_metrics(self) -> Iterator[metrics_file.Line]:
        return metrics_file.read(self.metrics)

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first. One that is still being written has another name."""
        try:
            return sorted(int(one.name) for one in self._checkpoints.iterdir() if checkpoint_folder.is_checkpoint(one))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise file_error(error, f"cannot read {self.checkpoints} ({error.strerror}).") from None

    def checkpoint(self, step: int) -> AnyPath:
        return self.checkpoints / str(step)

    def manifest(self, step: int) -> Manifest:
        manifest = read_manifest(self.checkpoint(step))
        if manifest.step != step:
            raise InputError(
                f"{self.checkpoint(step)} holds step {manifest.step}. Give it that name, or one that is not a number."
            )
        return manifest

    def newest_manifest(self) -> Manifest | None:
        """Returns that of the newest checkpoint that has a readable one. Restoring reports on the others."""
        for step in reversed(self.steps()):
            with suppress(DamagedError, InputError, RunError):
                return self.manifest(step)
        return None

    def owns_frozen(self) -> bool:
        """Whether `frozen/` has nothing but the parts that a run writes."""
        return self.frozen.is_dir() and all(path.name.startswith("part") for path in self.frozen.iterdir())

    def records(self, part: AnyPath, record: object) -> bool:
        """Whether that part of `frozen/` is whole, and has this manifest."""
        with suppress(OSError, ValueError):
            is_whole = not (part / checkpoint_folder.UNFINISHED).exists()
            return is_whole and json.loads((part / MANIFEST).read_bytes()) == record
        return False

    def foreign_entry(self, step: int) -> Path | None:
        """The path within that checkpoint of something that jaxhp did not write."""
        checkpoint = self._checkpoints / str(step)
        return None if checkpoint.is_symlink() else checkpoint_folder.foreign_entry(checkpoint)

    def remove(self, step: int) -> None:
        """Removes that checkpoint, unless it is a link to an archive, or the user has a link to it in the directory."""
        checkpoint, entries = self._checkpoints / str(step), [*self._root.iterdir(), *self._checkpoints.iterdir()]
        if checkpoint.resolve() not in {Path(os.path.realpath(path)) for path in entries if path.is_symlink()}:
            checkpoint_folder.remove(checkpoint)

    def remove_leftovers(self) -> None:
        checkpoint_folder.remove_leftovers(self._checkpoints)

    def free_bytes(self) -> int | None:
        """For checkpoints. None if that is not known: a mounted bucket may report no size."""
        volume = shutil.disk_usage(self._checkpoints)
        return volume.free if volume.total else None

    def mark(self, name: str) -> AnyPath:
        return self._root / f".mark-{name}"

    def probe(self) -> None:
        """Refuses storage that would fail this process only at a save. A disk shows that when it is claimed."""

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Creates the directory, and locks it against a second trainer."""
        if "\\" in str(self.path) and not self.steps():
            # TensorStore reads it as a slash, and would write the checkpoints' arrays to another folder.
            raise InputError(f"out is {self.path}, but a checkpoint's path cannot hold a backslash. Choose another.")
        with ExitStack() as stack:
            with self._writable():
                self._checkpoints.mkdir(parents=True, exist_ok=True)
                try:
                    locked = lock(stack.enter_context((self._root / runs.LOCK).open("ab")))
                except BlockingIOError:
                    raise InputError(
                        f"another trainer is using {self.path}. Stop it, or choose another --out."
                    ) from None
            if not locked:
                warn(f"the filesystem of {self.path} has no locks, so a second trainer there would go unnoticed.")
            yield

    @contextmanager
    def followed(self) -> Iterator[None]:
        """Reaches the directory through an open descriptor, on Linux, so that a rename disturbs not even a save."""
        descriptor = os.open(self._named, os.O_RDONLY)
        root = Path(f"/proc/self/fd/{descriptor}")
        if root.is_dir() and "\\" not in str(self._named):  # such a run's arrays lie where its name leads TensorStore
            self._reach_through(root)
        try:
            yield
        except (InputError, RunError) as error:
            error.args = (self.spelled_out(str(error)),)
            raise
        finally:
            self._named = self._present
            self._reach_through(self._named)
        # Not after a failure: writes that Orbax has abandoned would land in whatever is opened next.
        os.close(descriptor)

    def spelled_out(self, message: str) -> str:
        """The message with the user's name for the directory, in place of the descriptor's."""
        return message.replace(str(self._root), str(self.path))

    def require_claim(self) -> None:
        """Raises RunError if another trainer has taken over. A lock on a disk cannot be taken from its holder."""

    def publish(self) -> None:
        """Makes what has been written last. Call it before a save, so that no checkpoint outlives its metrics."""
        with self.writing(self.metrics):
            metrics_file.sync(self.metrics)

    def write_settings(self, settings: Flat) -> None:
        """Writes all of config.yaml or nothing."""
        with self.writing(self.config), replacing(self.config) as draft:
            draft.write_bytes(settings_text(settings).encode())
            if self.config.exists() and self.config.read_bytes() != settings_text(read_settings(self.config)).encode():
                edited = _unused(self._root / "config.edited", ".yaml")
                shutil.copyfile(self.config, edited)
                warn(f"config.yaml was edited by hand. As it is written anew, that text is kept in {edited.name}.")

    def read_parent(self) -> Parent | None:
        """None unless the run is a fork. A file of that name may be the user's own."""
        with suppress(OSError, ValueError):
            found = json.loads(self.parent.read_bytes())
            if isinstance(found, dict) and {key: type(value) for key, value in found.items()} == Parent.__annotations__:
                return cast(Parent, found)
        return None

    def write_parent(self, parent: Parent | None) -> None:
        if parent == self.read_parent():
            return
        self.make_way(self.parent, "old")
        if parent:
            with self.writing(self.parent), replacing(self.parent) as draft:
                draft.write_text(json.dumps(parent, indent=2) + "\n")

    def write_tokenizer(self, save: Callable[[Path], None]) -> None:
        """Has `save` write the tokenizer's folder, unless checkpoints already rely on the one that is there."""
        if self.steps() and self.tokenizer.is_dir():
            return
        draft = self._root / ".tokenizer.draft"
        with self.writing(self.tokenizer):
            save(draft)
            names = os.listdir(draft)
            same, _, _ = filecmp.cmpfiles(draft, self.tokenizer, names, shallow=False)
            if same == names:
                shutil.rmtree(draft)
            else:
                self.make_way(self.tokenizer, "old")
                draft.rename(self.tokenizer)

    def make_way(self, path: AnyPath, why: str) -> None:
        """Renames whatever is at `path` to `path.why`, with a warning."""
        if isinstance(path, Path) and os.path.lexists(path):
            with self.writing(path):
                aside = path.rename(_unused(path.with_name(f"{path.name}.{why}")))
            warn(self.spelled_out(f"{path} is moved aside, to {aside.name}."))

    @contextmanager
    def writing(self, path: AnyPath) -> Iterator[None]:
        """Turns a failure to write `path` into a message with its cause."""
        try:
            yield
        except OSError as error:
            if self._is_gone():
                raise RunError(f"{self.path} was removed or moved while the run was writing to it.") from None
            fix = "Make room" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "Mend that"
            raise RunError(f"cannot write {path} ({error.strerror}). {fix}, then resume.") from None

    def _is_gone(self) -> bool:
        return not self._present.is_dir()

    @contextmanager
    def _writable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise file_error(
                error, f"out is {self.path}, which cannot be written ({error.strerror}). Choose another."
            ) from None


def _unused(stem: Path, suffix: str = "") -> Path:
    """Returns the first of `stem`, `stem-2`, `stem-3` and so on, with `suffix`, that does not exist."""
    names = (Path(f"{stem}{'' if n == 1 else f'-{n}'}{suffix}") for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
