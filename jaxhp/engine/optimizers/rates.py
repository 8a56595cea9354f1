"""Where an optax state holds the learning rate, as opposed to what it has learned of the gradients.

A checkpoint has only the names and types of the arrays, so those must tell. Both are as in a manifest's `types`.
"""

import re
from collections.abc import Mapping

_INJECTED = ("hyperparams.", "hyperparams_states.")  # by `inject_hyperparams`, beside a count


def rate_arrays(types: Mapping[str, str]) -> set[str]:
    """The counts of schedules, injected hyperparameters, and all of `reduce_on_plateau`."""
    found = set()
    for name, kind in types.items():
        if name.rpartition(".")[2] != "count" or kind != "int32[]":
            continue
        state = name.removesuffix("count")
        beside = [other for other in types if other.startswith(state)]
        injected = [other for other in beside if other.removeprefix(state).startswith(_INJECTED)]
        if injected or beside == [name]:
            found |= {name, *injected}
        elif f"{state}plateau_count" in types:
            found.update(beside)
    return found


def is_injected(name: str) -> bool:
    return f".{_INJECTED[0]}" in f".{name}"


def saved_names(ours: Mapping[str, str], theirs: Mapping[str, str]) -> dict[str, str] | None:
    """Their name for each of our arrays that they have. None if the states differ in more than how the rate is held.

    A schedule or `inject_hyperparams` moves the other arrays within the state, but keeps their order.
    """
    rates, their_rates = rate_arrays(ours), rate_arrays(theirs)
    moments, their_moments = sorted(ours.keys() - rates, key=_place), sorted(theirs.keys() - their_rates, key=_place)
    if [(_words(name), ours[name]) for name in moments] != [(_words(name), theirs[name]) for name in their_moments]:
        return None
    kept = {name: name for name in rates & their_rates if ours[name] == theirs[name]}
    return kept | dict(zip(moments, their_moments, strict=True))


def _words(name: str) -> list[str]:
    return [part for part in name.split(".") if not part.isdecimal() and part != "inner_state"]


def _place(name: str) -> tuple[list[str], list[int]]:
    return _words(name), [int(number) for number in re.findall(r"(?<![^.])\d+(?![^.])", name)]
