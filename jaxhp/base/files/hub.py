"""Files of a Hugging Face model, from a folder or by name."""

import json
import os
import re
from pathlib import Path
from typing import Any

from jaxhp.base.errors import InputError, first_line

JsonObject = dict[str, Any]  # from a file that others wrote, so a value may be anything
_FIRST_FILES = ("config.json", "adapter_config.json", "tokenizer.json", "tokenizer_config.json")
_NAME = re.compile(r"(?P<repository>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)


def is_folder(model: str) -> bool:
    return os.path.isdir(os.path.expanduser(model))


def find_file(model: str, filename: str) -> Path | None:
    """Finds one of a model's files, or returns None if the model exists but has no such file.

    `model` is a folder, or a `name` or `name@revision` whose file is downloaded into Hugging Face's own cache.
    """
    folder = Path(os.path.expanduser(model))
    if folder.is_dir():
        return folder / filename if (folder / filename).is_file() else None
    if not (name := _NAME.fullmatch(model)) or folder.exists():
        raise InputError(f"{model} is neither a folder nor a Hugging Face name. Check the path.")
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    repository, revision = name["repository"], name["revision"]
    try:
        return Path(hf_hub_download(repository, filename, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        raise InputError(
            f"{repository} is gated. Accept its licence on its page at Hugging Face, and set HF_TOKEN to your token."
        ) from None
    except Exception as error:  # each HTTP client that the hub has used raises its own kinds
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status == 404:  # as a mirror says it
            return None

        def cached(filename: str) -> object:
            """Its path, a marker if it is known to be absent, or None."""
            return try_to_load_from_cache(repository, filename, revision=revision)

        is_cached = any(isinstance(cached(name), str) for name in _FIRST_FILES)
        if isinstance(error, errors.LocalEntryNotFoundError) and (
            cached(filename) or (is_cached and constants.HF_HUB_OFFLINE)
        ):
            return None
        fix = "Try again, or set HF_HUB_OFFLINE=1 to use what is cached" if is_cached else "Check the path or name"
        raise InputError(
            f"{model} is no folder here, and its {filename} cannot be fetched from Hugging Face "
            f"({first_line(error, 160)}). {fix}."
        ) from None


def pinned(model: str, *filenames: str) -> str:
    """A name with the commit that it stands for now, so that a push cannot mix the files of two. A folder as it is.

    The model is expected to have one of the `filenames`.
    """
    found = None if is_folder(model) else next(filter(None, (find_file(model, name) for name in filenames)), None)
    return f"{model.partition('@')[0]}@{found.parent.name}" if found else model


def read_optional(model: str, filename: str) -> JsonObject:
    """One of a model's JSON files, or an empty object if it has none."""
    path = find_file(model, filename)
    return read_json(path) if path else {}


def read_json(path: Path) -> JsonObject:
    try:
        loaded = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as JSON ({error}).") from None
    if not isinstance(loaded, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return loaded
