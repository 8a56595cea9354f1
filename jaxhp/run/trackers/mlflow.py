"""MLflow."""

import os
import re
import time

from jaxhp.run.trackers.receipt import Receipt
from jaxhp.run.trackers.tracker import Outcome, Settings, Steps, Tracker

_STATUS = {Outcome.FINISHED: "FINISHED", Outcome.STOPPED: "KILLED", Outcome.FAILED: "FAILED"}
_METRICS_A_REQUEST = 1000  # the most that a server takes
# In a metric's name: most punctuation, and what would make it another path when it is normalized.
_REFUSED = re.compile(r"[^\w.\-: /]|(?<![^/])[./]|/$")


class MLflow(Tracker):
    """It stores each request before it answers, and says what it holds. So a client that was killed leaves no doubt."""

    module = "mlflow"

    def last_step(self, receipt: Receipt) -> int | None:
        import mlflow

        try:
            tracked = mlflow.get_run(receipt.id)
        except mlflow.MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return int(tracked.data.metrics.get("step", 0)) if tracked.info.lifecycle_stage == "active" else None

    def open(self, receipt: Receipt, settings: Settings, first_step: int) -> str:
        import mlflow

        if receipt.branch > 1:
            os.environ.pop("MLFLOW_RUN_ID", None)
        exists = receipt.id or os.environ.get("MLFLOW_RUN_ID")
        tracked = mlflow.start_run(
            receipt.id or None, run_name=None if exists else receipt.name(), tags={"jaxhp.group": receipt.group}
        )
        self._client, self._id = mlflow.MlflowClient(), tracked.info.run_id
        # A parameter cannot change, so a setting that does becomes a tag.
        first, latest = tracked.data.params, tracked.data.tags
        mlflow.log_params({key: value for key, value in settings.items() if key not in first}, synchronous=True)
        for key, value in settings.items():
            if key in first and str(value) != latest.get(f"now.{key}", first[key]):
                mlflow.set_tag(f"now.{key}", str(value), synchronous=True)
        return self._id

    def send(self, steps: Steps) -> None:
        """No step is split between requests, so `last_step` is of a whole one."""
        from mlflow.entities import Metric

        request: list[Metric] = []
        now = int(time.time() * 1000)
        for step, numbers in steps.items():
            metrics = [Metric(_accepted(name), value, now, step) for name, value in {**numbers, "step": step}.items()]
            if len(request) + len(metrics) > _METRICS_A_REQUEST:
                self._client.log_batch(self._id, request, synchronous=True)
                request = []
            request += metrics
        self._client.log_batch(self._id, request, synchronous=True)

    def close(self, outcome: Outcome) -> None:
        import mlflow

        mlflow.end_run(_STATUS[outcome])


def _accepted(name: str) -> str:
    """With `_` and its code in hexadecimal for each character that MLflow would refuse."""
    return _REFUSED.sub(lambda found: f"_{ord(found[0]):x}", name)
