import argparse
from dataclasses import asdict

from jaxhp.base.terminal import muted
from jaxhp.cli.output import add_json, print_json
from jaxhp.cli.settings import add_settings, read_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    given = read_arguments(arguments)
    from jaxhp.run.setup.own import OwnParts
    from jaxhp.tools.verify.verify import verify_settings

    with muted(arguments.json):
        verification = verify_settings(given, OwnParts())
    if arguments.json:
        print_json(asdict(verification))
    return 0 if verification.ok else 1
