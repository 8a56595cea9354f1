"""Where a record is in its file, for messages."""

import contextlib
from collections.abc import Generator, Iterator
from typing import NamedTuple

from jaxhp.base.errors import InputError
from jaxhp.data.find.kinds import Input


class Place(NamedTuple):
    source: Input
    unit: str  # line, item or row
    number: int  # from 1

    def __str__(self) -> str:
        return f"{self.source.path}, {self.unit} {self.number:,}"

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns a ValueError into a message with the file and the place."""
        try:
            yield
        except ValueError as error:
            raise self.error(str(error)) from None

    def error(self, message: str) -> InputError:
        return InputError(f"{self}: {message}")


Records = Generator[tuple[Place, dict], None, None]
