import argparse
import signal

from jaxhp.base.config.flat import build
from jaxhp.base.errors import Interrupted
from jaxhp.cli.settings import add_settings, read_arguments

add_arguments = add_settings


def run(arguments: argparse.Namespace) -> None:
    config = build(read_arguments(arguments))
    from jaxhp.run.train import train

    try:
        train(config)
    except Interrupted as stop:
        if stop.__cause__:
            raise stop.__cause__ from None
        # A scheduler must not requeue a run that has finished, but Ctrl-C still ends the script that called it.
        if not stop.finished or signal.SIGINT in stop.signals:
            raise
