"""The trackers by name. Each has an extra of that name, which installs its client."""

from collections.abc import Sequence
from importlib.util import find_spec

from jaxhp.base.config.settings import Config
from jaxhp.base.errors import InputError
from jaxhp.run.trackers.mlflow import MLflow
from jaxhp.run.trackers.tensorboard import TensorBoard
from jaxhp.run.trackers.tracker import Tracker
from jaxhp.run.trackers.trackio import Trackio
from jaxhp.run.trackers.wandb import WandB

TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": WandB, "trackio": Trackio, "mlflow": MLflow}


def chosen(config: Config) -> list[str]:
    return [name for name in TRACKERS if name in config.trackers or (name == "tensorboard" and config.tensorboard)]


def require_clients(names: Sequence[str]) -> None:
    """Imports none of them, which would take seconds."""
    for name in names:
        module = TRACKERS[name].module
        found = find_spec(module)
        if not found or not found.origin:  # a folder such as ./wandb passes for a package, but has no origin
            raise InputError(f"the {name} tracker needs {module}: install the {name} extra, or turn that tracker off.")
