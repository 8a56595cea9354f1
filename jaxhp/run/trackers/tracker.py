"""What jaxhp needs of a tracker's client."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import StrEnum, auto
from pathlib import Path
from typing import ClassVar

from jaxhp.base.config.rules import Value
from jaxhp.run.trackers.receipt import Receipt

PROJECT = "jaxhp"  # where a client needs one, and the environment names none

Settings = Mapping[str, Value]
Steps = Mapping[int, Mapping[str, float]]  # each step's numbers by name, in the order of the steps


class Outcome(StrEnum):
    FINISHED = auto()
    STOPPED = auto()  # to be resumed, or to be rolled back
    FAILED = auto()


class Tracker(ABC):
    """Writes one tracked run, and only ever appends to it. Any method may raise or hang."""

    module: ClassVar[str]  # of the client, which only the methods import

    def __init__(self, run: Path) -> None:
        self.run = run

    def last_step(self, receipt: Receipt) -> int | None:
        """The last step that the tracked run holds, or None if that cannot be known."""
        return receipt.step if receipt.closed else None

    @abstractmethod
    def open(self, receipt: Receipt, settings: Settings, first_step: int) -> str:
        """Resumes the tracked run, or starts it if the receipt has no id. Returns its id."""

    @abstractmethod
    def send(self, steps: Steps) -> None: ...

    @abstractmethod
    def close(self, outcome: Outcome) -> None:
        """Returns once the client has stored all that it was sent."""
