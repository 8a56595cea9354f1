import argparse
from dataclasses import asdict

from jaxhp.base.config.flat import FIELDS, RULES
from jaxhp.base.terminal import muted
from jaxhp.cli.output import add_json, print_json
from jaxhp.cli.settings import add_flags, read_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s RUN [--from STEP] [--to STEP] [--mesh M] [--json]"
    parser.epilog = "Here each setting's default is the run's own, with as many replicas as there are devices for."
    parser.add_argument("run", metavar="RUN", help="a run directory, which is not changed")
    parser.add_argument(
        "--from",
        dest="first",
        type=int,
        metavar="STEP",
        help="the first step [the one after the last checkpoint before]",
    )
    parser.add_argument("--to", dest="last", type=int, metavar="STEP", help="the last step [the run's]")
    parser.add_argument(
        "--tolerance", type=float, metavar="X", help="of the loss, relative [none for an exact run; else by its dtype]"
    )
    add_json(parser)
    add_flags(parser, [key for key in FIELDS if RULES[key].get("may_differ_in_replay")])


def run(arguments: argparse.Namespace) -> int:
    given = read_flags(arguments)
    from jaxhp.base.runtime import cluster
    from jaxhp.run.setup.own import OwnParts
    from jaxhp.tools.replay.replay import replay_settings

    with muted(arguments.json):
        found = replay_settings(arguments.run, arguments.first, arguments.last, arguments.tolerance, given, OwnParts())
    if arguments.json and cluster.leads():
        print_json(asdict(found))
    return 0 if found.ok else 1
