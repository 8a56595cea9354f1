"""Settings as flat `{"model.layers": 4}` mappings, the form in which sources are layered and compared."""

from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from jaxhp.base.config.fields import Section
from jaxhp.base.config.keys import fields_of, group_of, nest, unknown_setting
from jaxhp.base.config.rules import Binding, Declaration, Rules
from jaxhp.base.config.settings import Config
from jaxhp.base.errors import InputError
from jaxhp.base.urls import redacted

Flat = dict[str, Any]


def _holds_text(annotation: object) -> bool:
    return annotation is str or get_origin(annotation) is Literal or any(map(_holds_text, get_args(annotation)))


def _declaration(field: FieldInfo) -> Declaration:
    (declaration,) = (item for item in field.metadata if isinstance(item, Declaration))
    return declaration


def _rules(key: str) -> Rules:
    """A setting's own rules, over those of its section."""
    if not key:
        return {}
    return _rules(key.rpartition(".")[0]) | _declaration(_FIELDS_AND_GROUPS[key]).rules


_FIELDS_AND_GROUPS = dict(fields_of(Config))
FIELDS = {key: field for key, field in _FIELDS_AND_GROUPS.items() if not group_of(field)}
BINDINGS: dict[str, Binding] = {key: _declaration(field).binding for key, field in FIELDS.items()}
RULES: dict[str, Rules] = {key: _rules(key) for key in FIELDS}
TEXT_KEYS = {key for key, field in FIELDS.items() if _holds_text(field.annotation)}


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def flatten(nested: Mapping[Any, Any], prefix: str = "") -> Flat:
    """Flattens settings as users write them: nested or dotted, with dashes or underscores."""
    flat: Flat = {}
    for name, value in nested.items():
        key = prefix + str(name).replace("-", "_")
        inside = [known for known in FIELDS if known.startswith(key + ".")]
        if key in FIELDS:
            found = {key: value}
        elif not inside:
            raise unknown_setting(key, Config)
        elif value is None or isinstance(value, Mapping):
            found = flatten(value or {}, key + ".")
        else:
            shown = redacted(repr(value))
            raise InputError(f"{key} is {shown:.60}, but it is a group of settings. Set one, such as {inside[0]}.")
        if twice := found.keys() & flat.keys():
            raise InputError(f"{min(twice)} is set twice. Keep one.")
        flat |= found
    return flat


def build(flat: Flat) -> Config:
    """Checks each value against its type."""
    return Config.model_validate(nest(flat))


def given(section: Section, prefix: str = "") -> Flat:
    """The settings that were set, as opposed to left at their defaults."""
    flat: Flat = {}
    for name, value in section:
        if isinstance(value, Section):
            flat |= given(value, f"{prefix}{name}.")
        elif value is not None and (name in section.model_fields_set or value != FIELDS[prefix + name].default):
            flat[prefix + name] = value
    return flat


def values(config: Config) -> Flat:
    """Every setting, defaults included."""
    return flatten(config.model_dump())
