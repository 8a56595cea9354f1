"""`jaxhp.verify`: checks on this machine that a layout gives the run of one device."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import jax

from jaxhp.base.config.flat import Flat, given
from jaxhp.base.config.layout import parse_mesh
from jaxhp.base.config.settings import Config
from jaxhp.base.config.yaml_file import as_config
from jaxhp.base.errors import InputError
from jaxhp.base.runtime.devices import find_devices
from jaxhp.base.runtime.host import settings_restored
from jaxhp.base.terminal import answer, counted, warn
from jaxhp.data.sampling.examples import Indexed
from jaxhp.models.custom import CustomGPT
from jaxhp.objectives.token_loss import TokenLoss
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.settings.recipes import merge_without_data
from jaxhp.run.setup.hardware import recipe_for, require_memory
from jaxhp.run.setup.own import OwnParts

if TYPE_CHECKING:  # these load Flax, which a refusal of bad input should not wait for
    import optax

    from jaxhp.core.build import Build
    from jaxhp.engine.per_example.loss import Loss
    from jaxhp.tools.verify.compare import Difference


@dataclass(frozen=True)
class Verification:
    """What `verify` returns. It is true if the layout passed.

    Attributes:
      ok: whether every difference from one device is within promise 1.
      worst: the largest difference for its tolerance, with its `step`, `kind`, `name`, `error` and `allowed`.
      mesh: the mesh that was checked.
      narrowed: the sizes of a built-in model that were reduced to fit this machine.
    """

    ok: bool
    worst: "Difference"
    mesh: str
    narrowed: dict[str, int]

    def __bool__(self) -> bool:
        return self.ok


@settings_restored()
def verify(
    config: Config | str | os.PathLike | None = None,
    *,
    model: "Build | CustomGPT | None" = None,
    loss: "Loss | TokenLoss | None" = None,
    data: Indexed | None = None,
    validation: Indexed | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    rewards: Sequence[object] = (),
    callbacks: Sequence[object] = (),
) -> Verification:
    """Runs three steps in float32 on the config's mesh and on one device, and compares them. It writes no file.

    It compares the initial weights, and each step's loss, gradients and update, and prints the worst difference. With
    `exact` it then compares every bit of three steps, in the run's own dtype, with those on another number of replicas.

    Args:
      config, model, loss, data, validation, optimizer, rewards, callbacks: as for `train`. A model of your own is run
        at its full size: on random tokens if it takes tokens, or else on the first batches of `data`. No reward or
        callback is called.

    Returns:
      The verdict and the worst difference.

    Raises:
      InputError: for whatever `train` would refuse.

    Example:
      >>> assert jaxhp.verify(jaxhp.Config(mesh="2x2x2"), model=build, loss=loss, data=examples)
    """
    return verify_settings(given(as_config(config)), OwnParts.given(model, loss, data, validation, optimizer, rewards))


def verify_settings(settings: Flat, own: OwnParts) -> Verification:
    merged, vocab = merge_without_data(own.implied(settings), own.names)
    mesh = parse_mesh(merged.config.mesh)
    devices = find_devices(merged.config.platform, mesh)
    recipe = recipe_for(merged, own, mesh.filled(len(devices)), devices[0], vocab)
    from jaxhp.tools.verify.compare import STEPS, compare, in_float32, narrowed

    small = narrowed(recipe)
    tested = in_float32(small)
    layout, sizes, before = tested.layout, tested.model.sizes(), recipe.model.sizes()
    _require_memory(tested, own, devices[0])
    smaller = {key: value for key, value in sizes.items() if value != before[key] and not key.endswith("dropout")}
    dropout = f" with dropout {sizes['dropout']:g}" if "dropout" in sizes else ""
    if smaller:
        listed = ", ".join(f"{key} {value}" for key, value in smaller.items())
        answer(f"The model is too big for this machine, so it is narrowed to {listed}. The layout is kept.")
    microbatches = counted(layout.accumulation, "microbatch", "microbatches")
    answer(
        f"Comparing {STEPS} steps on {layout.mesh}, in {microbatches} of {layout.micro}, with one device, "
        f"in float32{dropout}."
    )

    differences = list(compare(tested, devices, own))
    # A wrong gradient makes the later checks meaningless, so the first step with a mismatch speaks.
    failed = next((difference.step for difference in differences if difference.ratio > 1), None)
    worst = max((d for d in differences if failed in (None, d.step)), key=lambda difference: difference.ratio)
    what = worst.kind if worst.kind.endswith(worst.name) else f"{worst.kind} of {worst.name}"
    answer(f"Worst: the {what} at step {worst.step}, off by {worst.error:.2g} where {worst.allowed:.2g} is allowed.")
    if failed is None and layout.exact and (changed := _first_changed_bit(small, devices, own)):
        answer(f"MISMATCH: at step {changed.step}, {counted(int(changed.error), 'value')} of {changed.name} differ.")
        return Verification(False, changed, str(layout.mesh), smaller)
    ok = failed is None
    answer("OK: this layout gives the run of one device." if ok else "MISMATCH: this layout changes the run.")
    return Verification(ok, worst, str(layout.mesh), smaller)


def _first_changed_bit(recipe: Recipe, devices: list[jax.Device], own: OwnParts) -> "Difference | None":
    from jaxhp.tools.verify.compare import STEPS, compare_bits, other_replicas

    other = other_replicas(recipe.layout)
    if other and other.mesh.devices > len(devices) and recipe.platform == "cpu":
        devices = find_devices("cpu", other.mesh)
    if other is None or other.mesh.devices > len(devices):
        warn("no other number of replicas fits this batch and these devices, so no bits are compared.")
        return None
    answer(f"Comparing every bit of {STEPS} steps in {recipe.compute} with those on {other.mesh}.")
    changed = next((difference for difference in compare_bits(recipe, other, devices, own) if difference.error), None)
    if changed is None:
        answer("Every bit is the same.")
    return changed


def _require_memory(tested: Recipe, own: OwnParts, device: jax.Device) -> None:
    layout = tested.layout
    try:
        for each in (layout, layout.on_one_device()):
            require_memory(replace(tested, layout=each), device, own)
    except InputError:
        raise InputError(
            f"a batch of {layout.batch:,} sequences on {layout.mesh} cannot be compared in this machine's memory, even "
            "with a narrowed model. Use a smaller --batch.size or fewer replicas."
        ) from None
