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
from typing import Any, cast

from jaxhp.base.config.flat import Flat
from jaxhp.base.config.yaml_file import read_settings, settings_text
from jaxhp.base.errors import InputError, RunError, file_error
from jaxhp.base.files import runs
from jaxhp.base.files.atomic import replacing
from jaxhp.base.files.paths import absolute, as_path, lexists, reading, refuse_broken_link
from jaxhp.base.files.remote import AnyPath, RemotePath, SomePath
from jaxhp.base.terminal import warn
from jaxhp.base.urls import split_login
from jaxhp.run.store import checkpoint_folder, metrics_file
from jaxhp.run.store.backend import Backend
from jaxhp.run.store.bucket import Bucket
from jaxhp.run.store.disk import Disk
from jaxhp.run.store.manifest import MANIFEST, DamagedError, Manifest, read_manifest, unless_damaged
from jaxhp.run.store.parent import Parent


def backend_of(path: AnyPath) -> type[Backend[Any]]:
    return Bucket if isinstance(path, RemotePath) else Disk


class RunDirectory:
    """The one of that name, on a disk or in a bucket. It need not exist."""

    def __init__(self, name: str | AnyPath) -> None:
        if split_login(str(name))[1]:  # TensorStore would not get it
            raise InputError(f"{name} has a login, which only a URL of data may. Give credentials in the environment.")
        path = as_path(absolute(str(name)))
        self._backend = backend_of(path)(path)
        self._locate()

    def _locate(self) -> None:
        root, local = self._backend.root, self._backend.local
        self.checkpoints: AnyPath = root / runs.CHECKPOINTS
        self.frozen: AnyPath = root / runs.FROZEN
        self.config = local / runs.CONFIG
        self.metrics = local / runs.METRICS
        self.unsaved_metrics = local / "metrics.unsaved.jsonl"
        self.completions = local / runs.COMPLETIONS
        self.parent = local / "parent.json"
        self.tokenizer = local / "tokenizer"

    @property
    def path(self) -> AnyPath:
        return self._backend.path

    @property
    def profile(self) -> Path:
        return (self.path if isinstance(self.path, Path) else self._backend.local) / "profile"

    @classmethod
    def new(cls) -> "RunDirectory":
        stamp = time.strftime("%Y%m%d-%H%M%S")
        for attempt in itertools.count(1):
            directory = cls(path := Path("runs", stamp if attempt == 1 else f"{stamp}-{attempt}"))
            with directory._writable():
                path.parent.mkdir(exist_ok=True)
                try:
                    path.mkdir()
                    break
                except FileExistsError:
                    continue
        return directory

    def stored_settings(self) -> Flat:
        """The settings of the run here; empty if there is none. Refuses a folder whose files a run would overwrite."""
        with self._writable():
            saved = (step for step in reversed(self.steps()) if (self.checkpoint(step) / MANIFEST).exists())
            if newest := next(saved, None):
                if self.config.is_file():
                    return read_settings(self.config)
                with unless_damaged(self.checkpoint(newest)):
                    return self.manifest(newest).settings
            if self.config.is_file() and self._backend.was_claimed():
                settings = read_settings(self.config)
                if settings.keys() >= runs.ALWAYS_STORED:
                    return settings
            in_the_way: list[AnyPath] = list(filter(lexists, (self.config, self.metrics, self.tokenizer)))
            if self.checkpoints.is_dir() and any(self.checkpoints.iterdir()):
                in_the_way.append(self.checkpoints)
        refuse_broken_link(self.checkpoints)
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
        self._backend.refresh()
        yield from metrics_file.read(self.metrics)  # a generator, so that the backend's files live as long as it does

    def steps(self) -> list[int]:
        """The steps that have a whole checkpoint, oldest first."""
        with reading(self.checkpoints), suppress(FileNotFoundError, NotADirectoryError):
            numbered = (path for path in self.checkpoints.iterdir() if checkpoint_folder.is_step(path.name))
            return sorted(int(path.name) for path in numbered if self._backend.is_checkpoint(path))
        return []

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
        return self.frozen.is_dir() and all(
            path.name.startswith(("part", "reference")) for path in self.frozen.iterdir()
        )

    def records(self, part: AnyPath, record: object) -> bool:
        """Whether that part of `frozen/` is whole, and has this manifest."""
        with suppress(OSError, ValueError):
            is_whole = not (part / checkpoint_folder.UNFINISHED).exists()
            return is_whole and json.loads((part / MANIFEST).read_bytes()) == record
        return False

    def remove(self, step: int) -> None:
        self._backend.remove(self.checkpoint(step))

    def remove_leftovers(self) -> None:
        with self.writing(self.checkpoints):
            self._backend.remove_leftovers()

    def free_bytes(self) -> int | None:
        return self._backend.free_bytes()

    def mark(self, name: str) -> AnyPath:
        return self._backend.root / f".mark-{name}"

    def probe(self) -> None:
        self._backend.probe()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Creates the directory, and keeps a second trainer out."""
        if "\\" in str(self.path) and not self.steps():
            # TensorStore reads it as a slash, and would look for the checkpoints' arrays in another folder.
            raise InputError(f"out is {self.path}, but a checkpoint's path cannot hold a backslash. Choose another.")
        with ExitStack() as stack:
            with self._writable():
                try:
                    stack.enter_context(self._backend.claimed())
                except BlockingIOError:
                    raise InputError(
                        f"another trainer is using {self.path}. Stop it, or choose another --out."
                    ) from None
            yield

    def require_claim(self) -> None:
        self._backend.require_claim()

    @contextmanager
    def followed(self) -> Iterator[None]:
        """Within it, the directory may be renamed."""
        with ExitStack() as stack:
            stack.callback(self._locate)
            stack.enter_context(self._backend.followed())
            self._locate()
            try:
                yield
            except (InputError, RunError) as error:
                error.args = (self.spelled_out(str(error)),)
                raise

    def spelled_out(self, message: str) -> str:
        """The message with the user's name for the directory, in place of the backend's."""
        return message.replace(str(self._backend.local), str(self.path))

    def publish(self) -> None:
        """Makes what has been written last. Call it before a save, so that no checkpoint outlives its metrics."""
        with self.writing(self.path):
            self._backend.publish()

    def write_settings(self, settings: Flat) -> None:
        """Writes all of config.yaml or nothing."""
        with self.writing(self.config), replacing(self.config) as draft:
            draft.write_bytes(settings_text(settings).encode())
            if self.config.exists() and self.config.read_bytes() != settings_text(read_settings(self.config)).encode():
                edited = _unused(self.config.with_name("config.edited"), ".yaml")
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
        draft = self.tokenizer.with_name(".tokenizer.draft")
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
        with self.writing(path):
            self.require_claim()
            if lexists(path) and backend_of(path).move(path, aside := _unused(path.with_name(f"{path.name}.{why}"))):
                warn(self.spelled_out(f"{path} is moved aside, to {aside.name}."))

    @contextmanager
    def writing(self, path: AnyPath) -> Iterator[None]:
        """Turns a failure to write `path` into a message with its cause."""
        try:
            yield
        except OSError as error:
            if self._backend.is_gone():
                raise RunError(f"{self.path} was removed or moved while the run was writing to it.") from None
            fix = "Make room" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "Mend that"
            raise RunError(f"cannot write {path} ({error.strerror}). {fix}, then resume.") from None

    @contextmanager
    def _writable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise file_error(
                error, f"out is {self.path}, which cannot be written ({error.strerror}). Choose another."
            ) from None


def _unused(stem: SomePath, suffix: str = "") -> SomePath:
    """Returns the first of `stem`, `stem-2`, `stem-3` and so on, with `suffix`, that does not exist."""
    names = (stem.with_name(f"{stem.name}{'' if n == 1 else f'-{n}'}{suffix}") for n in itertools.count(1))
    return next(name for name in names if not lexists(name))
