import argparse
import os
import shlex
from functools import partial
from pathlib import Path

from jaxhp.base.config.chips import Target, parse_target
from jaxhp.base.config.flat import Flat, build
from jaxhp.base.config.layout import MeshShape
from jaxhp.base.errors import InputError, RunError
from jaxhp.cli.output import add_json, print_json
from jaxhp.cli.settings import add_settings, as_flags, read_arguments, read_flags
from jaxhp.tools.plan.figures import Searched
from jaxhp.tools.plan.report import print_plan

SHOWN = 8
_HLO_START = b"HloModule"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument(
        "--target", default="H100", metavar="T", help="a chip, or a TPU topology such as v5e:2x4 [H100]"
    )
    parser.add_argument("--devices", type=int, metavar="N", help="search the layouts of N devices; flags pin settings")
    parser.add_argument("--compile", action="store_true", help="run the target's real compiler; needs no accelerator")
    parser.add_argument("--hlo", type=Path, metavar="FILE", help="compile, and write the optimised program here")
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    given, target = read_arguments(arguments), parse_target(arguments.target)
    if arguments.devices is not None and not 0 < arguments.devices <= 2**16:
        raise InputError(f"devices is {arguments.devices}, but must be from 1 to {2**16}.")
    if target.devices and (arguments.devices or target.devices) != target.devices:
        raise InputError(f"devices is {arguments.devices}, but {arguments.target} has {target.devices}.")
    if arguments.hlo:
        _check_hlo_path(arguments.hlo)
    import jax

    jax.config.update("jax_platforms", "cpu")  # planning takes no accelerator from a run
    from jaxhp.tools.plan.plan import compile_step, estimate, recipe_on

    searched: Searched = {}
    if arguments.devices:
        given, searched = _search(arguments, given, target)
    recipe = recipe_on(target, given)
    figures = estimate(recipe, target.chip)
    figures = {**figures, **searched}
    if arguments.compile or arguments.hlo:
        compiled, text = compile_step(recipe, target)
        figures = {**figures, **compiled}
        if arguments.hlo and text:
            _write_hlo(arguments.hlo, text)
            figures["hlo"] = str(arguments.hlo)
    if arguments.json:
        print_json(figures)
    else:
        print_plan(figures)


def _check_hlo_path(path: Path) -> None:
    """Only an earlier program may be replaced."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"hlo is {path}, but must name a file in a folder that can be written.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if file.read(len(_HLO_START)) != _HLO_START:
                raise InputError(f"hlo is {path}, which exists and is no compiled program. Name another file.")


def _write_hlo(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise RunError(f"{path} cannot be written ({error.strerror}).") from None


def _search(arguments: argparse.Namespace, given: Flat, target: Target) -> tuple[Flat, Searched]:
    """Returns the settings of the best layout, and what to report of the search."""
    from jaxhp.tools.plan.plan import recipe_on
    from jaxhp.tools.plan.search import LAYOUT_KEYS, layout_settings, on_fewer_devices, search

    flags = read_flags(arguments)
    rest = {key: value for key, value in given.items() if key not in LAYOUT_KEYS}
    config = build(given)
    if "batch.size" not in given and (config.batch.local or (config.batch.micro and config.batch.accumulation)):
        raise InputError("a search keeps the global batch, so give --batch.size.")
    base = recipe_on(target, rest | {"mesh": str(MeshShape())})
    pinned = {key: value for key, value in flags.items() if key in LAYOUT_KEYS}
    pinned["parallel.unroll"] = config.parallel.unroll
    search_on = partial(search, base, target.chip, pinned=pinned)
    ranked = search_on(arguments.devices)
    if not ranked:
        raise RunError(
            f"no layout fits on {arguments.devices} x {target.chip.name}. Use more devices or a larger chip."
        )
    chosen = layout_settings(ranked[0].layout)
    # A flag cannot take back a setting of the file, so a file with one that is left over is spelled out instead.
    file = arguments.config if not given.keys() - rest.keys() - chosen.keys() else None
    shown = {key: value for key, value in (flags if file else rest).items() if key not in LAYOUT_KEYS} | chosen
    words = ["jaxhp", "train", *([str(file)] if file else []), *as_flags(shown)]
    fewer = on_fewer_devices(ranked[0], search_on)
    return rest | chosen, {
        "ranked": [candidate.row() for candidate in ranked[:SHOWN]],
        "on_fewer_devices": fewer.row() if fewer else None,
        "command": shlex.join(words),
    }
