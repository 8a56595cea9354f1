"""The MODEL argument of `eval`, `sample` and `export`."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxhp.run.load.language_model import LanguageModel


def add_model(parser: argparse.ArgumentParser, platform: str = "auto") -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a run directory, a checkpoint, or a Hugging Face model or peft adapter"
    )
    parser.add_argument("--averaged", action="store_true", help="take the run's average of the weights")
    parser.add_argument("--tokenizer", help="for a model that carries none")
    parser.add_argument("--platform", default=platform, choices=["auto", "cpu", "gpu", "tpu"], help=f"[{platform}]")


def load_model(arguments: argparse.Namespace) -> "LanguageModel":
    from jaxhp.run.load.load import load

    return load(
        arguments.model, averaged=arguments.averaged, tokenizer=arguments.tokenizer, platform=arguments.platform
    )
