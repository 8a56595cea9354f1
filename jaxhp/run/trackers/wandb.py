"""Weights & Biases."""

import uuid

from jaxhp.run.trackers.receipt import Receipt
from jaxhp.run.trackers.tracker import PROJECT, Outcome, Settings, Steps, Tracker


class WandB(Tracker):
    module = "wandb"

    def open(self, receipt: Receipt, settings: Settings, first_step: int) -> str:
        import wandb

        chosen = wandb.setup().settings  # in the environment, or in the client's own files
        new_id = chosen.run_id if chosen.run_id and receipt.branch == 1 else uuid.uuid4().hex[:12]
        self._tracked = wandb.init(
            project=chosen.project or PROJECT,
            group=chosen.run_group or receipt.group,
            name=receipt.name(chosen.run_name),
            id=receipt.id or new_id,
            resume="allow",
            config=dict(settings),
            allow_val_change=True,
            settings=wandb.Settings(console="off", quiet=True),
        )
        if self._tracked.disabled:
            raise RuntimeError("its mode is `disabled`")  # or the receipt would count steps that went nowhere
        return self._tracked.id

    def send(self, steps: Steps) -> None:
        for step, numbers in steps.items():
            self._tracked.log(dict(numbers), step=step, commit=True)

    def close(self, outcome: Outcome) -> None:
        self._tracked.finish(exit_code=int(outcome is Outcome.FAILED))
