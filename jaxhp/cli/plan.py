import argparse
import os
import shlex
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxhp.cli.output import add_json, print_json
from jaxhp.cli.plan_report import print_plan
from jaxhp.cli.settings import add_settings, as_flags, read_arguments, read_flags
from jaxhp.config.chips import Target, parse_target
from jaxhp.config.flat import Flat, build
from jaxhp.config.layout import MeshShape, parse_mesh
from jaxhp.config.recipe import Recipe, resolve
from jaxhp.errors import InputError, RunError
from jaxhp.terminal import warn

if TYPE_CHECKING:
    from jaxhp.planning.search import Candidate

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
    from jaxhp.planning.plan import plan

    searched: dict[str, Any] = {}
    if arguments.devices:
        given, searched = _search(arguments, given, target)
    recipe = _recipe(given, target)
    if recipe.compute != "float32" and not target.chip.runs(recipe.compute):
        warn(f"{target.chip.name} has no fast {recipe.compute}, which the time ignores. Change --precision.compute.")
    found = plan(recipe, target.chip) | searched
    if arguments.compile or arguments.hlo:
        found |= _compile(recipe, target, arguments.hlo)
    print_json(found) if arguments.json else print_plan(found)


def _check_hlo_path(path: Path) -> None:
    """Only an earlier program may be replaced."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"hlo is {path}, but must name a file in a folder that can be written.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if file.read(len(_HLO_START)) != _HLO_START:
                raise InputError(f"hlo is {path}, which exists and is no compiled program. Name another file.")


def _compile(recipe: Recipe, target: Target, hlo: Path | None) -> dict[str, Any]:
    from jaxhp.planning.gpu import compile_for_gpu
    from jaxhp.planning.tpu import compile_for_tpu

    on_gpu = target.chip.platform == "gpu"
    figures, text = compile_for_gpu(recipe, target.chip) if on_gpu else compile_for_tpu(recipe, target)
    if hlo and text:
        try:
            hlo.write_text(text, encoding="utf-8")
        except OSError as error:
            raise RunError(f"{hlo} cannot be written ({error.strerror}).") from None
        figures["hlo"] = str(hlo)
    return figures


def _recipe(given: Flat, target: Target) -> Recipe:
    from jaxhp.model.kernels import kernel_on
    from jaxhp.planning.recipes import layer_without_data
    from jaxhp.training.microbatch import fit_microbatch

    layered, vocab = layer_without_data(given)
    mesh = parse_mesh(layered.config.mesh).filled(target.devices or 1)
    if target.devices and mesh.devices > target.devices:
        raise InputError(f"mesh {mesh} needs {mesh.devices} devices, but the target has {target.devices}.")
    recipe = resolve(layered.config, mesh, target.chip.platform, vocab, layered.inherited)
    kernel = kernel_on(target.chip, recipe.architecture, recipe.compute)
    return fit_microbatch(recipe, target.chip.usable_memory, kernel.name, layered.inherited)


def _search(arguments: argparse.Namespace, given: Flat, target: Target) -> tuple[Flat, dict[str, Any]]:
    """Returns the settings of the best layout, and what to report of the search."""
    from jaxhp.planning.search import LAYOUT_KEYS, layout_settings, on_fewer_devices, search

    flags = read_flags(arguments)
    rest = {key: value for key, value in given.items() if key not in LAYOUT_KEYS}
    config = build(given)
    if "batch.size" not in given and (config.batch.local or (config.batch.micro and config.batch.accumulation)):
        raise InputError("a search keeps the global batch, so give --batch.size.")
    base = _recipe(rest | {"mesh": str(MeshShape())}, target)
    pinned = {key: value for key, value in flags.items() if key in LAYOUT_KEYS}
    pinned["parallel.unroll"] = config.parallel.unroll
    search_on = partial(search, base.architecture, base.layout.batch, base.compute, target.chip, pinned=pinned)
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
        "ranked": [_row(candidate) for candidate in ranked[:SHOWN]],
        "on_fewer_devices": _row(fewer) if fewer else None,
        "command": shlex.join(words),
    }


def _row(candidate: "Candidate") -> dict[str, Any]:
    layout = candidate.layout
    return {
        "mesh": str(layout.mesh),
        "devices": layout.mesh.devices,
        "micro": layout.micro,
        "zero": layout.zero if layout.mesh.fsdp > 1 else None,
        "recompute": layout.recompute,
        "interleave": layout.interleave,
        "memory_bytes": candidate.memory,
        "estimated_step_seconds": candidate.seconds,
    }
