"""jaxhp: the step that `jaxhp train` runs."""

from collections.abc import Callable

import jax
import numpy as np

from contenders import LR, Case
from jaxhp.base.config.layout import parse_mesh
from jaxhp.base.config.settings import Config
from jaxhp.base.runtime.devices import find_devices, make_mesh
from jaxhp.cli.process import owned_by
from jaxhp.core.batches import Tokens
from jaxhp.run.settings.recipe import resolve
from jaxhp.run.setup.program import Program


def program_for(case: Case) -> Program:
    settings = {
        "model": {name: getattr(case, name) for name in ("layers", "width", "heads", "context", "vocab")},
        "batch": {"size": case.batch, "accumulation": case.accumulation},
        "optimizer": {"lr": LR, "schedule": "constant", "warmup_steps": 0},
        "precision": {"compute": case.dtype},
        "exact": case.exact,
    }
    mesh = parse_mesh(case.mesh)
    with owned_by("train"):
        devices = find_devices(case.platform, mesh)
    return Program(resolve(Config.model_validate(settings), mesh, case.platform, None), make_mesh(mesh, devices))


def build(case: Case, option: str) -> Callable[[int], list[float]]:
    program = program_for(case)
    if case.platform != "cpu":
        print(f"jaxhp uses {program.describe()['kernel']}.")
    state = program.first_state(jax.device_put(program.partition.stack(case.weights()), program.state_shardings.params))
    batch = Tokens(case.tokens(), np.ones((case.batch, case.context), np.float32))

    def run(steps: int) -> list[float]:
        nonlocal state
        reports = []
        for _ in range(steps):
            state, report = program.step(state, batch)
            reports.append(report)
        return [float(report.measured.loss) for report in reports]

    return run
