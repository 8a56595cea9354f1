"""The dotted keys of a tree of settings, such as `model.layers`, and the errors that name one."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from jaxhp.base.errors import InputError, did_you_mean, odd_space
from jaxhp.base.urls import redacted


def fields_of(root: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting and every group of settings, by its key."""
    for name, field in root.model_fields.items():
        yield prefix + name, field
        if group := group_of(field):
            yield from fields_of(group, f"{prefix}{name}.")


def group_of(field: FieldInfo) -> type[BaseModel] | None:
    return field.annotation if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel) else None


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        section = nested
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    return nested


def setting_error(error: ValidationError, root: type[BaseModel]) -> InputError:
    """Says which setting is unknown or has a bad value. `error` is from `root`, or from one of its groups."""
    fields, first = dict(fields_of(root)), error.errors()[0]
    groups = {group.__name__: key for key, field in fields.items() if (group := group_of(field))}
    path = [groups.get(error.title, ""), *first["loc"]]
    key, value = ".".join(part for part in path if part and isinstance(part, str)), first["input"]
    if first["type"] in ("extra_forbidden", "no_such_attribute"):
        if key not in fields or group_of(fields[key]):
            return unknown_setting(key, root)
        return InputError(f"{key} must be nested, as in {redacted(repr(nest({key: value}))):.100}.")
    rule = first["msg"].removeprefix("Input ").removeprefix("Value error, ").split(", unable to")[0]
    if first["type"] == "string_unicode":
        rule = "should be valid UTF-8"
    if isinstance(value, str) and (space := odd_space(value)):
        rule += f", but holds {space}"
    return InputError(f"{key or 'the config'} is {redacted(repr(value)):.60}: it {rule}.")


def unknown_setting(key: str, root: type[BaseModel]) -> InputError:
    hint = did_you_mean(key, dict(fields_of(root)), "`jaxhp train --help` lists the settings.")
    return InputError(f"unknown setting {key:.100}. {hint}")
