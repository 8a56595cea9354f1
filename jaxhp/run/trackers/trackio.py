"""Trackio."""

import os

from jaxhp.run.trackers.receipt import Receipt
from jaxhp.run.trackers.tracker import PROJECT, Outcome, Settings, Steps, Tracker


class Trackio(Tracker):
    """It finds a run by its name."""

    module = "trackio"

    def open(self, receipt: Receipt, settings: Settings, first_step: int) -> str:
        import trackio

        self._tracked = trackio.init(
            project=os.environ.get("TRACKIO_PROJECT") or PROJECT,
            group=receipt.group,
            name=receipt.name(),
            resume="allow" if receipt.id else "never",
            config=dict(settings),
        )
        return receipt.name()

    def send(self, steps: Steps) -> None:
        for step, numbers in steps.items():
            self._tracked.log(dict(numbers), step=step)

    def close(self, outcome: Outcome) -> None:
        self._tracked.finish()
