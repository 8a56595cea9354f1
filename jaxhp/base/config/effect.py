"""Which settings can have no effect, because of the others or of a part that the user gave in Python."""

from collections.abc import Collection

from jaxhp.base.config.flat import FIELDS, RULES, Flat
from jaxhp.base.config.layout import parse_mesh


def idle(settings: Flat) -> dict[str, str]:
    """Each setting that `settings` leave without effect, and why."""
    defaults = {key: field.default for key, field in FIELDS.items()}
    axes = {f"mesh.{axis}": size for axis, size in parse_mesh(settings.get("mesh")).sizes.items()}
    known = defaults | settings | axes
    reasons = {}
    for key, rules in RULES.items():
        rule = rules.get("idle")
        if rule and rule.holds(known):
            reasons[key] = rule.reason.format(known[rule.key])
    return reasons


def replaced_by(own: Collection[str]) -> dict[str, str]:
    """Each setting that these parts of the user's own leave without effect, and why."""
    return {
        key: f"the run has its own {part}"
        for key, rules in RULES.items()
        for part in sorted(own)
        if part in rules.get("replaced_by", ())
    }
