"""Which checkpoints to keep, and whether there is room for them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from jaxhp.base.config.flat import Flat
from jaxhp.base.config.settings import CheckpointSettings
from jaxhp.base.errors import InputError, RunError
from jaxhp.base.terminal import byte_size, warn
from jaxhp.run.settings import resume
from jaxhp.run.store.checkpoint_folder import foreign_entry
from jaxhp.run.store.manifest import DamagedError, Manifest
from jaxhp.run.store.run_directory import RunDirectory


def best(steps: Sequence[int], val_losses: Mapping[int, float], count: int) -> list[int]:
    return sorted((step for step in steps if step in val_losses), key=val_losses.__getitem__)[:count]


def ways_back(steps: Sequence[int], suspect: int) -> list[int]:
    """The checkpoints from before the `suspect` step. Failing those its own, as the batch after it may be at fault."""
    return [step for step in steps if step < suspect] or [step for step in steps if step == suspect]


def unwanted(
    steps: Sequence[int], val_losses: Mapping[int, float], settings: CheckpointSettings, suspects: Sequence[int] = ()
) -> list[int]:
    """Those of `steps`, which are in order, that no rule keeps. One keeps each suspect's last way back."""
    protected = best(steps, val_losses, settings.keep_best)
    protected += [step for suspect in suspects for step in ways_back(steps, suspect)[-1:]]
    older = steps[: -settings.keep] if settings.keep else []
    return [
        step
        for step in older
        if step not in protected and not (settings.keep_every and step % settings.keep_every == 0)
    ]


def prune(
    directory: RunDirectory,
    newest: int,
    val_losses: Mapping[int, float],
    settings: CheckpointSettings,
    suspects: Sequence[int] = (),
) -> None:
    """Removes the unwanted checkpoints before `newest`. One that cannot be removed stops nothing."""
    for step in unwanted([step for step in directory.steps() if step <= newest], val_losses, settings, suspects):
        name = f"checkpoints/{step}"
        try:
            if foreign := foreign_entry(directory.checkpoint(step)):
                warn(f"{name} is not pruned: jaxhp did not write the {foreign} in it.")
            elif _manifest(directory, step):
                directory.remove(step)
        except (OSError, RunError) as error:
            warn(f"{name} cannot be pruned ({getattr(error, 'strerror', None) or str(error).rstrip('.')}).")


def saved_val_losses(directory: RunDirectory, validation: str, settings: Flat) -> dict[int, float]:
    """The validation loss of each checkpoint that was evaluated as this run evaluates: on `validation`."""
    manifests = {step: manifest for step in directory.steps() if (manifest := _manifest(directory, step))}
    # Format 1 has its loss in the metrics, and knows its validation data by name only.
    format_1 = {step for step, manifest in manifests.items() if manifest.validation is None}
    lines = directory.read_metrics() if format_1 else ()
    logged = {line["step"]: line.get("val_loss") for line in lines if line["step"] in format_1}
    losses, changed = {}, False
    for step, manifest in manifests.items():
        loss, comparable = manifest.val_loss, manifest.validation == validation
        if step in format_1:
            loss = logged.get(step)
            comparable = resume.same_validation(manifest.settings, settings)
        if loss is not None and comparable:
            losses[step] = loss
        changed |= loss is not None and not comparable
    if changed:
        warn("the validation data has changed, so keep-best forgets earlier losses, and the old best may be pruned.")
    return losses


def require_room(directory: RunDirectory, size: int, steps: range, settings: CheckpointSettings, once: int = 0) -> None:
    """Refuses a volume that cannot take one more checkpoint of `size` bytes, and warns of one that may fill later.

    The first save also writes `once` bytes of frozen weights.
    """
    if (free := directory.free_bytes()) is None:
        return
    where = f"{directory.checkpoints} has {byte_size(free)} free"
    if free < size + once:
        takes = byte_size(size) + (f", and the frozen weights {byte_size(once)}" if once else "")
        raise InputError(f"{where}, but a checkpoint takes {takes}. Make room, or choose another --out.")
    more = _most_added(len(directory.steps()), steps, settings)
    if free < more * size + once:
        warn(
            f"{where}, but this run may add {more:,} checkpoints of {byte_size(size)}, and will stop when one does "
            "not fit. Make room, or keep fewer (--checkpoint.keep, keep-every and keep-best)."
        )


def _most_added(present: int, steps: range, settings: CheckpointSettings) -> int:
    """The most checkpoints that there can be during `steps`, beyond those `present` before."""

    def multiples(every: int) -> int:
        return steps[-1] // every - (steps[0] - 1) // every if every else 0

    scheduled = 1 + multiples(settings.every) + multiples(settings.keep_every)
    if not settings.keep:
        return scheduled
    # A new one is written before an old one goes.
    most = max(settings.keep + settings.keep_best - present, 0) + multiples(settings.keep_every) + 1
    return most if settings.every_minutes or settings.keep_best else min(most, scheduled)


def _manifest(directory: RunDirectory, step: int) -> Manifest | None:
    """None unless the folder is beyond doubt this run's checkpoint of that step. A storage fault raises."""
    with suppress(DamagedError, InputError):
        return directory.manifest(step)
    return None
