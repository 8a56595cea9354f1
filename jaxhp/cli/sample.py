import argparse

from jaxhp.base.terminal import answer, counted, remark
from jaxhp.cli.model import add_model, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="printed too [none]")
    drawing = parser.add_argument_group("drawing", "The model's generation_config.json replaces these defaults.")
    drawing.add_argument("--tokens", type=int, metavar="N", help="the most to generate [100]")
    drawing.add_argument("--temperature", type=float, metavar="T", help="0 is greedy [1]")
    drawing.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens; 0 is all [0]")
    drawing.add_argument("--top-p", type=float, metavar="P", help="and from the fewest that reach P [1]")
    drawing.add_argument("--min-p", type=float, metavar="P", help="and from those P times as likely as the first [0]")
    drawing.add_argument("--repetition-penalty", type=float, metavar="R", help="on tokens that have come before [1]")
    drawing.add_argument("--seed", type=int, metavar="S", help="[0]")
    parser.add_argument(
        "--chat", action="store_true", help="the prompt is a user's turn, and only the reply is printed"
    )
    parser.add_argument("--system", metavar="TEXT", help="with --chat, a system turn [none]")
    parser.add_argument("--mesh", help="devices to split the weights over [one, or all if the model is too large]")


def run(arguments: argparse.Namespace) -> None:
    drawing = ("tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
    names = ("prompt", "chat", "system", "mesh", *drawing)
    completion = load_model(arguments).stream(**{name: getattr(arguments, name) for name in names})
    for piece in completion:
        answer(piece, end="")
    answer("")
    if arguments.chat:
        why = f"the model gave {completion.stop_token}" if completion.reason == "stop" else "--tokens allows no more"
        remark(f"Stopped after {counted(completion.tokens, 'token')}: {why}.")
