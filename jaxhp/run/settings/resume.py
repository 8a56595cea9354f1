"""Which stored settings a resumed run inherits, and which it may not change."""

from typing import Literal

from jaxhp.base.config.effect import idle
from jaxhp.base.config.flat import BINDINGS, FIELDS, RULES, Flat, build
from jaxhp.base.config.layout import parse_mesh
from jaxhp.base.config.rules import Binding, Handover
from jaxhp.base.errors import InputError
from jaxhp.models.resolve import blanks


def with_older(stored: Flat) -> Flat:
    """Adds each setting that did not exist when `stored` was written, with the value that runs had then."""
    older = {key: rules.get("older") for key, rules in RULES.items()}
    without_effect = idle(stored)
    return {key: value for key, value in older.items() if value is not None and key not in without_effect} | stored


def inherit(stored: Flat, given: Flat, kind: Literal["resume", "fork", "init"] = "resume") -> Flat:
    """The stored settings that stay in force under `given`. Those that only followed from another are chosen anew."""
    old_mesh, new_mesh = (parse_mesh(settings.get("mesh")).sizes for settings in (stored, stored | given))
    stored = with_older(stored)
    handover = Handover(kind, stored, given, old_mesh, new_mesh)
    chosen_anew = {key for key, rules in RULES.items() if "anew" in rules and rules["anew"](handover)}
    if handover.keeps_bits:
        chosen_anew -= {key for key, rules in RULES.items() if rules.get("decides_bits")}
    return {key: value for key, value in stored.items() if key not in given and key not in chosen_anew}


def defines_model(key: str, stored: Flat) -> bool:
    """Whether the weights that were trained under `stored` are of no use once this setting changes."""
    shapes = RULES[key].get("shapes_weights")
    return BINDINGS[key] is Binding.BINDS_WEIGHTS or bool(shapes and shapes.holds(stored))


def defines_trained(key: str, stored: Flat) -> bool:
    """Whether the optimizer's state is of no use then."""
    return BINDINGS[key] is Binding.BINDS_TRAINED or defines_model(key, stored)


def defines_run(key: str) -> bool:
    """Whether a change of this setting makes another run, as opposed to the same one done differently."""
    return BINDINGS.get(key) in (Binding.BINDS_RUN, Binding.BINDS_TRAINED, Binding.BINDS_WEIGHTS)


def conflicts(stored: Flat, given: Flat) -> list[str]:
    """The keys by which `given` describes another run than `stored`, which is empty if there is no run yet."""
    if not stored:
        return []
    had = _values_had(stored)
    # `resolve` refuses these while they stay idle. To wake one takes a change of another, which has its own rule.
    was_idle = idle(stored).keys() - stored.keys()
    return [key for key, value in given.items() if defines_run(key) and key not in was_idle and value != had.get(key)]


def _values_had(stored: Flat) -> Flat:
    """The values that a run had, stored or not. A setting that is still missing was unset, or replaced by a part."""
    had = with_older(stored)
    if "model.family" not in stored:  # the user's own model
        return had
    model = build({key: had[key] for key in FIELDS if key in had and key.startswith("model.")}).model
    return {f"model.{name}": value for name, value in blanks(model).items()} | had


def difference(key: str, stored: Flat, given: Flat, holder: str) -> str:
    """Describes a conflict. `holder` names what `stored` belongs to."""
    had = _values_had(stored)
    instead = f"has {had[key]!r}" if key in had else "was made without it"
    return f"{key} is {given[key]!r}, but {holder} {instead}"


def refuse_another_run(stored: Flat, given: Flat) -> None:
    if keys := conflicts(stored, given):
        past_forking = [key for key in keys if defines_trained(key, stored)]
        raise another_run(difference((past_forking or keys)[0], stored, given, "the run in --out"), not past_forking)


def another_run(difference: str, can_fork: bool = True) -> InputError:
    fork = ", with --fork to keep the weights" if can_fork else ""
    return InputError(f"{difference}. That is another run: choose a new --out{fork}.")


def changes(stored: Flat, in_force: Flat) -> dict[str, str]:
    """What differs, by key, as `old -> new`."""
    old = {key: value for key, value in with_older(stored).items() if key in stored or key in in_force}
    return {
        key: f"{old.get(key, 'unset')} -> {in_force.get(key, 'unset')}"
        for key in FIELDS
        if old.get(key) != in_force.get(key)
    }


def same_loss_scale(saved: Flat, in_force: Flat) -> bool:
    """Whether a saved loss scale still applies: it was found for one precision, from one starting point."""
    return not any(BINDINGS[key] is Binding.BINDS_SCALE for key in changes(saved, in_force))


def same_validation(saved: Flat, in_force: Flat) -> bool:
    """Whether, as far as settings can tell, two validation losses were measured on the same windows."""
    return not any(RULES[key].get("defines_validation") for key in changes(saved, in_force))
