import argparse

from jaxhp.base.errors import InputError
from jaxhp.base.terminal import answer, counted, remark
from jaxhp.cli.model import add_model, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="printed too [none]")
    many = parser.add_argument_group("many prompts")
    many.add_argument("--prompts", metavar="FILE", help="JSON, CSV or Parquet, with prompt or messages in each record")
    many.add_argument("--out", metavar="FILE", help="a new file for those records, with completion and finish_reason")
    many.add_argument("--batch", type=int, metavar="N", help="the most prompts at a time [64 a replica, if they fit]")
    drawing = parser.add_argument_group("drawing", "The model's generation_config.json replaces these defaults.")
    drawing.add_argument("--tokens", type=int, metavar="N", help="the most to generate [100]")
    drawing.add_argument("--temperature", type=float, metavar="T", help="0 is greedy [1]")
    drawing.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens; 0 is all [0]")
    drawing.add_argument("--top-p", type=float, metavar="P", help="and from the fewest that reach P [1]")
    drawing.add_argument("--min-p", type=float, metavar="P", help="and from those P times as likely as the first [0]")
    drawing.add_argument("--repetition-penalty", type=float, metavar="R", help="on tokens that have come before [1]")
    drawing.add_argument("--seed", type=int, metavar="S", help="[0]")
    drawing.add_argument(
        "--stop",
        action="append",
        metavar="TEXT",
        help="end before it, as in $'\\n'; repeatable [none]",
    )
    parser.add_argument(
        "--chat", action="store_true", help="the prompt is a user's turn, and only the reply is printed"
    )
    parser.add_argument("--system", metavar="TEXT", help="with --chat, a system turn [none]")
    parser.add_argument("--mesh", help="devices to split the weights over [one, or all if the model is too large]")
    parser.add_argument(
        "--compute", choices=["float32", "float16", "bfloat16"], help="[float32 on CPU, or else the model's own]"
    )


def run(arguments: argparse.Namespace) -> None:
    drawing = ("tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop")
    options = {name: getattr(arguments, name) for name in ("chat", "system", "mesh", "compute", *drawing)}
    if arguments.prompts is not None:
        if arguments.prompt is not None or not arguments.out:
            raise InputError("--prompts needs --out FILE, and takes the place of --prompt.")
        load_model(arguments).generate_file(arguments.prompts, arguments.out, batch=arguments.batch, **options)
        return
    if arguments.out is not None or arguments.batch is not None:
        raise InputError("--out and --batch go with --prompts FILE. The text for one --prompt is printed.")
    completion = load_model(arguments).stream(arguments.prompt or "", **options)
    for piece in completion:
        answer(piece, end="")
    answer("")
    if arguments.chat:
        why = f"the model gave {completion.stop_token}" if completion.reason == "stop" else "--tokens allows no more"
        remark(f"Stopped after {counted(completion.tokens, 'token')}: {why}.")
