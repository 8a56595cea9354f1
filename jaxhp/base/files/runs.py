"""How to recognize a run directory. The trainer must not overwrite other folders, and the data must leave runs out."""

import re

from jaxhp.base.files.paths import lexists
from jaxhp.base.files.remote import AnyPath

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
COMPLETIONS = "completions.jsonl"
CHECKPOINTS = "checkpoints"
FROZEN = "frozen"
TENSORBOARD = "tensorboard"
TRACKERS = "trackers"
LOCK = ".lock"
# The settings that every run's config.yaml holds, and a hand-written one hardly would.
ALWAYS_STORED = {"mesh", "batch.local", "batch.micro", "batch.accumulation", "precision.compute"}

_PART = re.compile(
    r"config\.yaml|parent\.json|(metrics|completions)(\.unsaved.*)?\.jsonl"
    r"|checkpoints|frozen|tokenizer|tensorboard|trackers|profile"
)


def was_trained_in(folder: AnyPath) -> bool:
    """Whether `folder` has the files that a trainer leaves. A config.yaml alone may be a copy of some run's."""
    return _has(folder, CHECKPOINTS, LOCK) or _has(folder, CHECKPOINTS, CONFIG, METRICS)


def is_run(folder: AnyPath) -> bool:
    """Whether `folder` is a run directory, or a partial copy of one."""
    if was_trained_in(folder):
        return True
    # A copy has no lock, and a run may have no metrics yet, or its checkpoints elsewhere.
    has_results = _has(folder, CHECKPOINTS) or _has(folder, METRICS)
    return has_results and _names_stored_settings(folder / CONFIG)


def is_run_part(path: AnyPath) -> bool:
    """Whether `path` is one of the files and folders that a run keeps in its directory."""
    return bool(_PART.fullmatch(path.name)) and is_run(path.parent)


def _has(folder: AnyPath, *names: str) -> bool:
    return all(lexists(folder / name) for name in names)


def _names_stored_settings(config: AnyPath) -> bool:
    """Looks for the keys line by line, because someone else's config.yaml need not parse as jaxhp's settings."""
    if not config.is_file():
        return False
    with config.open("rb") as file:
        keys = {line.partition(b":")[0].strip() for line in file}
    return all(setting.rpartition(".")[2].encode() in keys for setting in ALWAYS_STORED)
