import argparse
from dataclasses import asdict

from jaxhp.base.terminal import answer
from jaxhp.cli.model import add_model, load_model
from jaxhp.cli.output import add_json, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--data", nargs="+", required=True, metavar="PATH", help="anything that --data.train takes")
    parser.add_argument("--context", type=int, metavar="N", help="tokens in a window [the model's]")
    parser.add_argument("--mesh", help="as for train [every device on data]")
    parser.add_argument("--compute", default="float32", choices=["float32", "float16", "bfloat16"], help="[float32]")
    parser.add_argument("--dtype", help="of bare token files [uint16]")
    parser.add_argument("--field", help="the field or column that holds the text or the messages [text]")
    switch = argparse.BooleanOptionalAction
    parser.add_argument("--start-token", action=switch, help="begin each document with one [if the model expects one]")
    parser.add_argument("--separate-documents", action=switch, help="[as the run did; on for conversations]")
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    names = ("context", "mesh", "compute", "dtype", "field", "start_token", "separate_documents")
    options = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    found = load_model(arguments).evaluate(arguments.data, **options)
    if arguments.json:
        print_json(asdict(found))
    else:
        answer(f"loss {found.loss:.6f}  perplexity {found.perplexity:.3f}  tokens {found.tokens}")
