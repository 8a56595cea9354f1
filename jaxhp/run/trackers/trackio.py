"""Trackio."""

import os
import re
import warnings

from jaxhp.run.trackers.receipt import Receipt
from jaxhp.run.trackers.tracker import PROJECT, Outcome, Settings, Steps, Tracker

# When it loses metrics it only warns. Those that a server does not take, it keeps and sends later by itself.
_LOSS = re.compile(r"could not be persisted|could be lost|may be dropped|failed to process metrics|finish\(\) failed")


class Trackio(Tracker):
    """It finds a run by its name."""

    module = "trackio"

    def open(self, receipt: Receipt, settings: Settings, first_step: int) -> str:
        import trackio

        self._losses: list[str] = []
        warnings.filterwarnings("default", category=UserWarning)
        warnings.showwarning = self._note  # type: ignore[assignment]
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
        self._require_no_loss()

    def close(self, outcome: Outcome) -> None:
        self._tracked.finish()
        self._require_no_loss()

    def _note(self, warning: Warning | str, *where: object) -> None:
        if _LOSS.search(str(warning)):
            self._losses.append(str(warning))
        else:
            print(warning)

    def _require_no_loss(self) -> None:
        if self._losses:
            raise RuntimeError(self._losses[0])
