"""Standard output: JSON for programs, and streams that are closed or full."""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from jaxhp.base.terminal import answer


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Keeps a standard stream that is closed or full from harming the command's files or its exit status."""
    # A closed stream's number would go to the next file that is opened, and libraries would write their logs into it.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    try:
        yield
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            try:
                stream.flush()
            except OSError:  # Python would try again as it exits, complain, and change the status to 120
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), stream.fileno())


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def print_json(result: Mapping[str, object]) -> None:
    """Each NaN and infinity becomes null, since JSON has neither."""
    finite = json.loads(json.dumps(result), parse_constant=lambda _: None)
    answer(json.dumps(finite, indent=2))
