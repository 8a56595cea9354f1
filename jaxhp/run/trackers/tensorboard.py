"""TensorBoard, through tensorboardX: events in the run directory."""

import json
import textwrap
import time

from jaxhp.base.files import runs
from jaxhp.run.trackers.receipt import Receipt
from jaxhp.run.trackers.tracker import Outcome, Settings, Steps, Tracker


class TensorBoard(Tracker):
    """All branches share a folder, where each hides those before it."""

    module = "tensorboardX"

    def open(self, receipt: Receipt, settings: Settings, first_step: int) -> str:
        from tensorboardX import SummaryWriter

        self._writer = SummaryWriter(
            str(self.run / runs.TENSORBOARD),
            purge_step=first_step,
            flush_secs=10,
            filename_suffix=f".{time.time_ns()}",  # or it would overwrite a file that was begun in the same second
        )
        code_block = textwrap.indent(json.dumps(settings, indent=0), "    ")
        self._writer.add_text("settings", code_block, first_step)
        return receipt.name()

    def send(self, steps: Steps) -> None:
        for step, numbers in steps.items():
            for name, number in numbers.items():
                self._writer.add_scalar(name, number, step)

    def close(self, outcome: Outcome) -> None:
        self._writer.close()
