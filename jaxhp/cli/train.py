import argparse
import signal

from jaxhp.cli.settings import add_settings, read_arguments
from jaxhp.config.flat import build
from jaxhp.errors import Interrupted

add_arguments = add_settings


def run(arguments: argparse.Namespace) -> None:
    config = build(read_arguments(arguments))
    from jaxhp.training.run import train

    try:
        train(config)
    except Interrupted as stop:
        if stop.__cause__:
            raise stop.__cause__ from None
        # A scheduler must not requeue a run that has finished, but Ctrl-C still ends the script that called it.
        if not stop.finished or signal.SIGINT in stop.signals:
            raise
