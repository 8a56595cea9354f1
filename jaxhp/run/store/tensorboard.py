"""A copy of the metrics as TensorBoard events."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from jaxhp.base.errors import require_extra
from jaxhp.run.store.metrics_file import Line


@contextmanager
def events(folder: Path | None, first_step: int) -> Iterator[Callable[[Line], None]]:
    """Yields a function that writes a line of metrics, or does nothing if there is no `folder`."""
    if folder is None:
        yield lambda line: None
        return
    # `purge_step` hides what a crashed run wrote past its checkpoint.
    with closing(
        require_extra("tensorboardX", "plot").SummaryWriter(str(folder), purge_step=first_step, flush_secs=10)
    ) as writer:

        def write(line: Line) -> None:
            for name, value in line.items():
                if name != "step" and isinstance(value, int | float):
                    writer.add_scalar(name, float(value), line["step"])

        yield write
