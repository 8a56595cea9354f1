"""The `jaxhp` command. Each command's module has `add_arguments(parser)` and `run(arguments)`."""

import argparse
import importlib
import re
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from jaxhp.base.errors import InputError, Interrupted, RunError, did_you_mean, odd_space
from jaxhp.base.private import flags_of
from jaxhp.base.terminal import answer, complain
from jaxhp.cli.interrupts import reliable_ctrl_c
from jaxhp.cli.output import guarded_streams
from jaxhp.cli.process import owned_by

COMMANDS = {
    "train": "train a GPT; with the --out of an earlier run, resume it",
    "prepare": "tokenize text once, for --data.train",
    "eval": "a model's loss and perplexity on a file",
    "sample": "generate text",
    "export": "write a folder that transformers loads",
    "plot": "draw runs' loss, learning rate, gradient norm and loss scale",
    "audit": "show each parameter's dtype, and what overflows or underflows",
    "plan": "memory, traffic and the best mesh, with no training",
    "verify": "compare this layout with one device",
    "replay": "compute a run's steps again, and name the first that differs",
    "fit": "the largest mesh of a run on some devices, and its number of processes",
}
_VERBATIM = "--prompt"  # the word after it is its value, whatever it looks like


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")

    def print_help(self, file: object = None) -> None:
        answer(self.format_help().rstrip())

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        """Parses the words. Flags may have underscores, and a value such as -1x2x2 is not taken for a flag."""
        flags = flags_of(self)
        tidy: list[str] = []  # the words as argparse should see them
        verbatim: dict[str, str] = {}  # the values that it must not see
        remaining = iter(words)
        for word in remaining:
            name, equals, value = word.partition("=")
            flag = name.replace("_", "-")
            if word == "--":
                tidy += [word, *remaining]
            elif flag == _VERBATIM and flag in flags:
                if (text := value if equals else next(remaining, None)) is None:
                    self.error(f"argument {flag}: expected one argument")
                verbatim[flags[flag].dest] = text
            elif re.match(r"-[\d.]", word) and tidy and tidy[-1] in flags:
                tidy[-1] += f"={word}"
            else:
                tidy.append(flag + equals + value if flag in flags else word)
        arguments, unknown = self.parse_known_args(tidy, argparse.Namespace(**verbatim))
        if unknown and not unknown[0].startswith("--"):
            self.error(f"unexpected argument {unknown[0]}")
        if unknown:
            name = unknown[0].partition("=")[0]
            hint = did_you_mean(name.replace("_", "-"), flags, f"See {self.prog} --help.")
            raise InputError(f"unknown flag {name}. {hint}")
        return arguments


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        with reliable_ctrl_c(), guarded_streams():
            try:
                return _dispatch(words)
            except (InputError, RunError) as error:
                complain(str(error))
                return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as interrupt:
        return 128 + interrupt.signals[0] if isinstance(interrupt, Interrupted) else 130


def _dispatch(words: list[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        answer("\n".join(["usage: jaxhp COMMAND [--help]\n", *(f"  {name:<9}{job}" for name, job in COMMANDS.items())]))
        return 0 if words else 2
    if words[0] == "--version":
        answer(importlib.import_module("importlib.metadata").version("jaxhp"))
        return 0
    try:
        command, arguments = _parse(words[0], words[1:])
    except InputError as error:
        if space := odd_space(" ".join(words)):
            raise InputError(f"{error} The command line holds {space}: retype it as a plain space.") from None
        raise
    with owned_by(words[0]):
        return command.run(arguments) or 0


def _parse(name: str, words: list[str]) -> tuple[ModuleType, argparse.Namespace]:
    if name not in COMMANDS:
        hint = did_you_mean(name, COMMANDS, f"The commands are {', '.join(COMMANDS)}.")
        raise InputError(f"unknown command {name}. {hint}")
    command = importlib.import_module(f"jaxhp.cli.{name}")
    parser = Parser(prog=f"jaxhp {name}", description=COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    return command, parser.read(words)
