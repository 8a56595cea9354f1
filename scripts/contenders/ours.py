"""jaxhp: the step that `jaxhp train` runs."""

from collections.abc import Callable

import jax
import numpy as np

from contenders import LR, Case, Tuning
from jaxhp.base.config.layout import parse_mesh
from jaxhp.base.config.settings import Config
from jaxhp.base.runtime.devices import find_devices, make_mesh
from jaxhp.cli.process import owned_by
from jaxhp.core.batches import Tokens
from jaxhp.engine.step.step import State
from jaxhp.run.load.starting import load_weights
from jaxhp.run.settings.recipe import resolve
from jaxhp.run.setup.job import set_up
from jaxhp.run.setup.own import OwnParts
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


def _from_scratch(case: Case) -> tuple[Program, State]:
    program = program_for(case)
    weights = jax.device_put(program.partition.stack(case.weights()), program.state_shardings.params)
    return program, program.first_state(weights)


def _from_model(case: Tuning) -> tuple[Program, State]:
    """As `jaxhp train --init` sets it up. Like transformers, it has no loss for the balance."""
    settings = {"init": case.folder, "platform": case.platform, "mesh": case.mesh, "steps": 1000}
    settings |= {"model.context": case.context, "batch.size": case.batch, "precision.compute": case.dtype}
    settings |= {"optimizer.lr": LR, "optimizer.schedule": "constant", "optimizer.warmup_steps": 0}
    settings |= {"lora.rank": case.rank} if case.rank else {"model.balance_weight": 0}
    own = OwnParts(data=case.tokens())
    with owned_by("train"):
        job = set_up({key: value for key, value in settings.items() if value is not None}, own)
    assert job.source
    program = Program(job.recipe, job.mesh, own)
    return program, program.first_state(*load_weights(job.source, program))


def build(case: Case | Tuning, option: str) -> Callable[[int], list[float]]:
    program, state = _from_scratch(case) if isinstance(case, Case) else _from_model(case)
    if case.platform != "cpu":
        print(f"jaxhp uses {program.describe()['kernel']}.")
    batch = Tokens(case.tokens(), np.ones((case.batch, case.context), np.float32))

    def run(steps: int) -> list[float]:
        nonlocal state
        reports = []
        for _ in range(steps):
            state, report = program.step(state, batch)
            reports.append(report)
        return [float(report.measured.loss) for report in reports]

    return run
