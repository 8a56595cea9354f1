import argparse

from jaxhp.cli.output import add_json, print_json
from jaxhp.cli.settings import add_settings, read_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    given = read_arguments(arguments)
    from jaxhp.run.setup.own import BUILT_IN
    from jaxhp.tools.audit.audit import audit_settings, print_audit

    (print_json if arguments.json else print_audit)(audit_settings(given, BUILT_IN))
