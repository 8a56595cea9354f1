"""Reads what a tracker has stored with its own reader. Run it only in a network namespace, as a program."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Tracked:
    name: str
    settings: dict
    group: str | None = None
    status: str | None = None
    series: dict = field(default_factory=dict)  # each metric's [step, value] pairs

    def add(self, step, numbers):
        for name, value in numbers.items():
            self.series.setdefault(name, []).append([step, value])


def tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for folder in Path().glob("*/tensorboard"):
        events = EventAccumulator(str(folder), size_guidance={"scalars": 0, "tensors": 0}).Reload()
        settings = json.loads(events.Tensors("settings/text_summary")[-1].tensor_proto.string_val[0])
        series = {tag: [[one.step, one.value] for one in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
        yield Tracked(folder.parent.name, settings, series=series)


def wandb():
    """Offline, each start writes a folder. `wandb sync` joins those that have one id, in order."""
    found = {}
    for file in sorted(Path("wandb").glob("offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime):
        printed = subprocess.check_output([sys.executable, "-m", "wandb", "leet", "inspect", "--json", file])
        for record in map(json.loads, printed.splitlines()):
            match record:
                case {"run": run}:
                    tracked = found.setdefault(run["run_id"], Tracked(run["display_name"], {}, run["run_group"]))
                    tracked.settings = run["config"]["update"] | {"project": run["project"]}
                case {"history": {"item": item}}:
                    tracked.add(item["_step"], item)
                case {"exit": ending}:
                    tracked.status = "FAILED" if ending.get("exit_code") else "FINISHED"
    return found.values()


def trackio():
    from trackio import Api
    from trackio.sqlite_storage import SQLiteStorage

    for run in Api().runs(project := os.environ["TRACKIO_PROJECT"]):
        tracked = Tracked(run.name, run.config, run.config["_Group"])
        for row in SQLiteStorage.get_logs(project, run_id=run.id):
            tracked.add(row["step"], row)
        yield tracked


def mlflow():
    from mlflow import MlflowClient

    client = MlflowClient()
    for run in client.search_runs([client.get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"]).experiment_id]):
        data, info = run.data, run.info
        histories = {name: client.get_metric_history(info.run_id, name) for name in data.metrics}
        series = {name: sorted([one.step, one.value] for one in history) for name, history in histories.items()}
        yield Tracked(info.run_name, data.params | data.tags, data.tags["jaxhp.group"], info.status, series)


if __name__ == "__main__":
    print(json.dumps({name: [vars(one) for one in globals()[name]()] for name in sys.argv[1:]}))
