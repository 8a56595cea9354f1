"""`--profile`: a trace of a few steps, which XProf, TensorBoard and Perfetto open."""

from collections.abc import Callable
from pathlib import Path

import jax

from jaxhp.base.terminal import say

WARM_UP, TRACED = 2, 3


class Profile:
    def __init__(self, folder: Path | None, done: int, last: int) -> None:
        self._folder, self._tracing = folder, False
        self._after = max(min(done + WARM_UP, last - TRACED), done)

    def before_step(self, done: int, settle: Callable[[], None]) -> None:
        """`settle` waits for the steps that are queued, so that the trace holds whole ones."""
        if self._folder and done == self._after:
            settle()
            # JAX's Perfetto export wants a folder to itself.
            folder = self._folder / f"process-{jax.process_index()}" if jax.process_count() > 1 else self._folder
            jax.profiler.start_trace(folder, create_perfetto_trace=True)
            self._tracing = True
        elif self._tracing and done == self._after + TRACED:
            settle()
            self.close()

    def close(self) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
            say(f"The profile is in {self._folder}")
