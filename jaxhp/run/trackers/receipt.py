"""`trackers/NAME.json`: which tracked run a run goes to, and what has been sent there."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import get_type_hints

from jaxhp.base.errors import InputError
from jaxhp.base.files import runs
from jaxhp.base.files.atomic import replacing
from jaxhp.run.store.metrics_file import Line


class History:
    """A digest of lines of metrics, which is the same whenever their steps come out the same."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, line: Line) -> None:
        self._hash.update(json.dumps(line | {"seconds": None}, sort_keys=True).encode())

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()


@dataclass(frozen=True)
class Receipt:
    """It is written before the steps that it counts are sent, so the tracked run holds no others.

    Attributes:
      group: the name that a run's tracked runs share.
      branch: which of those this is, from 1.
      id: what the client knows it by. Empty until it is opened.
      step: the last step that was handed to the client.
      history: the `History` of the lines up to there.
      closed: whether the client has been closed since, and so has lost none of them.
    """

    group: str
    branch: int = 1
    id: str = ""
    step: int = 0
    history: str = History().digest
    closed: bool = False

    def name(self, stem: str | None = None) -> str:
        """Of the tracked run. `stem` is a name that the user has chosen."""
        return (stem or self.group) + (f"-{self.branch}" if self.branch > 1 else "")


@dataclass(frozen=True)
class ReceiptFile:
    run: Path
    tracker: str

    @property
    def path(self) -> Path:
        return self.run / runs.TRACKERS / f"{self.tracker}.json"

    def read(self) -> Receipt | None:
        try:
            found = json.loads(self.path.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            found = None
        if not isinstance(found, dict) or {key: type(value) for key, value in found.items()} != get_type_hints(Receipt):
            raise InputError(f"{self.path.relative_to(self.run)} is not as jaxhp writes it. Move it away.")
        return Receipt(**found)

    def write(self, receipt: Receipt) -> None:
        self.path.parent.mkdir(exist_ok=True)
        with replacing(self.path) as draft:
            draft.write_text(json.dumps(asdict(receipt), indent=2) + "\n")
