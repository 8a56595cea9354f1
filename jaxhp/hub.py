"""Files of a Hugging Face model, from a folder or by name."""

import json
import os
import re
from pathlib import Path
from typing import Any

from jaxhp.errors import InputError, first_line


def find_file(model: str, filename: str) -> Path | None:
    """None if the model exists but has no such file. A name downloads into Hugging Face's own cache."""
    folder = Path(os.path.expanduser(model))
    if folder.is_dir():
        return folder / filename if (folder / filename).is_file() else None
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model, re.ASCII) or folder.exists():
        raise InputError(f"{model} is neither a folder nor a Hugging Face name. Check the path.")
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, filename))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # each HTTP client that the hub has used raises its own kinds
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:  # as a mirror says it
            return None
        cause = first_line(error, 160)
        raise InputError(
            f"{model} is no folder here, and its {filename} cannot be fetched from Hugging Face ({cause}). "
            "Check the path or name."
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        loaded = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as JSON ({error}).") from None
    if not isinstance(loaded, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return loaded
