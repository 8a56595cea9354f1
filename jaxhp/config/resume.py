"""Which stored settings a resumed run inherits, and which it may not change."""

import math

from jaxhp.config.flat import FIELDS, Flat
from jaxhp.config.layout import parse_mesh
from jaxhp.errors import InputError

_BINDING = ("model.", "seed", "batch.size", "data.validation_fraction")
_SPLIT = ("batch.local", "batch.micro", "batch.accumulation")


def inherit(stored: Flat, given: Flat) -> Flat:
    """The stored settings that stay in force under `given`. Those that only followed from another are chosen anew."""

    def changed(key: str) -> bool:
        return key in given and given[key] != stored.get(key)

    stale = set(given)
    old, new = (parse_mesh(settings.get("mesh")).sizes for settings in (stored, stored | given))
    if any(new[axis] not in (-1, size) for axis, size in old.items()):
        stale.add("parallel.interleave")
    if new != old or changed("parallel.interleave") or stale & set(_SPLIT):
        stale.update(_SPLIT)
    if changed("precision.compute"):
        stale.add("precision.loss_scale.mode")
    if changed("optimizer.lr") and math.isclose(stored.get("optimizer.min_lr", 0), stored["optimizer.lr"] / 10):
        stale.add("optimizer.min_lr")
    return {key: value for key, value in stored.items() if key not in stale}


def conflicts(stored: Flat, given: Flat) -> list[str]:
    """The keys by which `given` describes a different run, as opposed to the same one done differently."""
    stored = with_implied(stored)
    return [key for key, value in given.items() if key.startswith(_BINDING) and value != stored.get(key, value)]


def with_implied(stored: Flat) -> Flat:
    """Adds what a run had without storing it: attention drops out as the rest does, unless it was told otherwise."""
    return ({"model.attention_dropout": stored["model.dropout"]} if "model.dropout" in stored else {}) | stored


def refuse_another_run(stored: Flat, given: Flat) -> None:
    for key in conflicts(stored, given):
        raise another_run(f"{key} is {given[key]!r}, but the run in --out has {with_implied(stored)[key]!r}")


def another_run(difference: str) -> InputError:
    return InputError(f"{difference}. That is another run: choose a new --out, with --fork to keep the weights.")


def changes(stored: Flat, in_force: Flat) -> dict[str, str]:
    """What differs, by key, as `old -> new`."""
    return {
        key: f"{stored.get(key, 'unused')} -> {in_force.get(key, 'unused')}"
        for key in FIELDS
        if stored.get(key) != in_force.get(key)
    }


def same_loss_scale(saved: Flat, in_force: Flat) -> bool:
    """Whether a saved loss scale still applies: it was found for one precision, from one starting point."""
    rules = ("minimum", "maximum", "growth_interval", "hysteresis", "max_skips")
    return not any(key.startswith("precision.") and not key.endswith(rules) for key in changes(saved, in_force))
