"""Settings as flat `{"model.layers": 4}` mappings, the form in which sources are layered and compared."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from jaxhp.base.config.rules import Binding, Declaration, Rules
from jaxhp.base.config.settings import Config, Section
from jaxhp.base.errors import InputError, did_you_mean, odd_space
from jaxhp.base.urls import redacted

Flat = dict[str, Any]


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting and every group of settings, by its dotted key."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if inner := _section(field):
            yield from _fields(inner, f"{prefix}{name}.")


def _section(field: FieldInfo) -> type[Section] | None:
    return field.annotation if isinstance(field.annotation, type) and issubclass(field.annotation, Section) else None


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


_FIELDS_AND_GROUPS = dict(_fields(Config))
FIELDS = {key: field for key, field in _FIELDS_AND_GROUPS.items() if not _section(field)}
BINDINGS: dict[str, Binding] = {key: _declaration(field).binding for key, field in FIELDS.items()}
RULES: dict[str, Rules] = {key: _rules(key) for key in FIELDS}
TEXT_KEYS = {key for key, field in FIELDS.items() if _holds_text(field.annotation)}
_GROUPS = {section.__name__: key for key, field in _FIELDS_AND_GROUPS.items() if (section := _section(field))}


def setting_error(error: ValidationError) -> InputError:
    """Says which setting is unknown or has a bad value."""
    first = error.errors()[0]
    path = [_GROUPS.get(error.title, ""), *first["loc"]]
    key, value = ".".join(part for part in path if part and isinstance(part, str)), first["input"]
    if first["type"] in ("extra_forbidden", "no_such_attribute"):
        nested = f"{key} must be nested, as in {redacted(repr(nest({key: value}))):.100}."
        return InputError(nested if key in FIELDS else _unknown(key))
    rule = first["msg"].removeprefix("Input ").removeprefix("Value error, ").split(", unable to")[0]
    if first["type"] == "string_unicode":
        rule = "should be valid UTF-8"
    if isinstance(value, str) and (space := odd_space(value)):
        rule += f", but holds {space}"
    return InputError(f"{key or 'the config'} is {redacted(repr(value)):.60}: it {rule}.")


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _unknown(key: str) -> str:
    hint = did_you_mean(key, [*FIELDS, *_GROUPS.values()], "`jaxhp train --help` lists the settings.")
    return f"unknown setting {key:.100}. {hint}"


def flatten(nested: Mapping[Any, Any], prefix: str = "") -> Flat:
    """Flattens settings as users write them: nested or dotted, with dashes or underscores."""
    flat: Flat = {}
    for name, value in nested.items():
        key = prefix + str(name).replace("-", "_")
        inside = [known for known in FIELDS if known.startswith(key + ".")]
        if key in FIELDS:
            found = {key: value}
        elif not inside:
            raise InputError(_unknown(key))
        elif value is None or isinstance(value, Mapping):
            found = flatten(value or {}, key + ".")
        else:
            shown = redacted(repr(value))
            raise InputError(f"{key} is {shown:.60}, but it is a group of settings. Set one, such as {inside[0]}.")
        if twice := found.keys() & flat.keys():
            raise InputError(f"{min(twice)} is set twice. Keep one.")
        flat |= found
    return flat


def nest(flat: Flat) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        section = nested
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    return nested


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
