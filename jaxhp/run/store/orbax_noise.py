"""When a save or a restore fails, Orbax raises, and also prints a traceback for each operation that it abandons."""

import functools
import logging
import re
import sys

_ABANDONED = ("Event loop is closed", "Encountered error while reading array index")


@functools.cache
def silence_abandoned_work() -> None:
    """Hides those tracebacks, and absl's logs below CRITICAL.

    They arrive late and from other threads, so the filters stay for the life of the process.
    """
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    logging.getLogger("asyncio").addFilter(lambda record: not re.search("(?i)orbax|ocdbt", record.getMessage()))
    uncaught, unraisable = sys.excepthook, sys.unraisablehook

    def ours(error: BaseException | None) -> bool:
        return str(error).startswith(_ABANDONED)

    sys.excepthook = lambda kind, error, trace: None if ours(error) else uncaught(kind, error, trace)
    sys.unraisablehook = lambda event: None if ours(event.exc_value) else unraisable(event)
