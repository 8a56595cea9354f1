import argparse

from jaxhp.base.terminal import say
from jaxhp.cli.model import add_model, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, platform="cpu")  # a host holds more than one accelerator does
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"], help="[float32]")
    parser.add_argument("--adapter", action="store_true", help="write a LoRA run's adapters for peft, and do not merge")


def run(arguments: argparse.Namespace) -> None:
    folder = load_model(arguments).export(arguments.out, dtype=arguments.dtype, adapter=arguments.adapter)
    say(f"Exported to {folder}")
