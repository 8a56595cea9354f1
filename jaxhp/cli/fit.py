import argparse

from jaxhp.base.config.fields import MAX_DEVICES
from jaxhp.base.config.layout import parse_mesh
from jaxhp.base.errors import InputError
from jaxhp.base.terminal import answer, muted
from jaxhp.cli.output import add_json, print_json
from jaxhp.cli.settings import add_settings, read_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--devices", type=int, required=True, metavar="N", help="how many there are")
    parser.add_argument("--per-process", type=int, default=1, metavar="N", help="the devices of each process [1]")
    add_json(parser)
    add_settings(parser)


def run(arguments: argparse.Namespace) -> None:
    given, devices, per_process = read_arguments(arguments), arguments.devices, arguments.per_process
    if not 1 <= per_process <= devices <= MAX_DEVICES:
        raise InputError(f"--devices must be from 1 to {MAX_DEVICES:,}, and --per-process from 1 to --devices.")
    from jaxhp.run.settings.elastic import largest_mesh
    from jaxhp.run.settings.merge import merge_settings

    with muted(True):  # `train` says all that again
        config = merge_settings(given).config
        if "batch.local" in given or {"batch.micro", "batch.accumulation"} <= given.keys():
            raise InputError(
                "batch.local, or micro with accumulation, fixes each replica's share, so the batch would change with "
                "the devices. Give batch.size instead, with batch.micro if you like."
            )
        mesh = largest_mesh(given, parse_mesh(config.mesh), devices, per_process)
    processes = mesh.devices // per_process
    if arguments.json:
        print_json({"mesh": str(mesh), "devices": mesh.devices, "processes": processes})
    else:
        answer(f"{mesh} {processes}")
