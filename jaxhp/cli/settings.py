"""`[CONFIG.yaml] [settings]`: a flag for each setting."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from jaxhp.base.config.flat import FIELDS, Flat, build, flag, given

LENGTHS = {"steps", "epochs"}  # a flag for either replaces both of a file's


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [CONFIG.yaml] [--SETTING VALUE ...]"
    parser.add_argument("config", nargs="?", type=Path, metavar="CONFIG.yaml", help="settings, which flags override")
    add_flags(parser, FIELDS)


def add_flags(parser: argparse.ArgumentParser, keys: Iterable[str]) -> None:
    groups: dict[str, Any] = {}
    for key in keys:
        field, section = FIELDS[key], key.rpartition(".")[0]
        if section not in groups:
            groups[section] = parser.add_argument_group(section.replace("_", "-") or "run")
        group = groups[section]
        default = "" if field.default in (None, []) else f" [{field.default}]"
        common: dict[str, Any] = {"dest": key, "default": argparse.SUPPRESS, "help": f"{field.description}{default}"}
        is_switch = field.annotation in (bool, bool | None)
        if is_switch or key == "checkpoint.keep_best":  # the latter is a switch, or a count
            if is_switch:
                group.add_argument(flag(key), action="store_true", **common)
            else:
                group.add_argument(flag(key), nargs="?", const=1, metavar="N", **common)
            group.add_argument(
                _negative(key), action="store_false", dest=key, default=argparse.SUPPRESS, help="the opposite"
            )
        elif get_origin(field.annotation) is list:
            group.add_argument(flag(key), nargs="*", action="extend", metavar="X", **common)
        else:
            group.add_argument(flag(key), metavar=_choices(field.annotation) or "X", **common)


def read_arguments(arguments: argparse.Namespace) -> Flat:
    """The settings that the user gave: the file's, under the flags'."""
    from jaxhp.base.config.yaml_file import read_settings

    in_file = read_settings(arguments.config) if arguments.config else {}
    flags = read_flags(arguments)
    if flags.keys() & LENGTHS:
        in_file = {key: value for key, value in in_file.items() if key not in LENGTHS}
    return given(build(in_file | flags))


def read_flags(arguments: argparse.Namespace) -> Flat:
    return given(build({key: value for key, value in vars(arguments).items() if key in FIELDS}))


def as_flags(settings: Flat) -> list[str]:
    words = []
    for key, value in settings.items():
        if isinstance(value, bool):
            words.append(flag(key) if value else _negative(key))
        else:
            words += [flag(key), *map(str, value if isinstance(value, list) else [value])]
    return words


def _negative(key: str) -> str:
    section, _, name = key.rpartition(".")
    return flag(f"{section}.no_{name}".lstrip("."))


def _choices(annotation: object) -> str:
    if get_origin(annotation) is Literal:
        return "|".join(get_args(annotation))
    return "".join(_choices(part) for part in get_args(annotation))
