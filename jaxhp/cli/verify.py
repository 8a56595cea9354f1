import argparse
from dataclasses import asdict

from jaxhp.cli.output import add_json, print_json
from jaxhp.cli.settings import add_settings, read_arguments
from jaxhp.config.layout import parse_mesh
from jaxhp.terminal import muted, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    given = read_arguments(arguments)
    from jaxhp.parallel.devices import find_devices
    from jaxhp.planning.recipes import layer_without_data

    layered, vocab = layer_without_data(given)
    mesh = parse_mesh(layered.config.mesh)
    devices = find_devices(layered.config.platform, mesh)
    recipe = layered.recipe(mesh.filled(len(devices)), devices[0], vocab)
    from jaxhp.planning.verify import STEPS, compare, narrowed

    tested = narrowed(recipe)
    shape, layout = tested.architecture, tested.layout
    smaller = {
        key: value
        for key, value in asdict(shape).items()
        if value != getattr(recipe.architecture, key) and not key.endswith("dropout")
    }
    with muted(arguments.json):
        if smaller:
            sizes = ", ".join(f"{key} {value}" for key, value in smaller.items())
            say(f"The model is too big for this machine, so it is narrowed to {sizes}. The layout is kept.")
        say(
            f"Comparing {STEPS} steps on {layout.mesh}, in {layout.accumulation} microbatches of {layout.micro}, with "
            f"one device, in float32 with dropout {shape.dropout:g}."
        )
        differences = list(compare(tested, devices))
        # A wrong gradient makes the later checks meaningless, so the first step with a mismatch speaks.
        failed = next((difference.step for difference in differences if difference.ratio > 1), None)
        worst = max((d for d in differences if failed in (None, d.step)), key=lambda difference: difference.ratio)
        what = worst.kind if worst.kind.endswith(worst.name) else f"{worst.kind} of {worst.name}"
        say(f"Worst: the {what} at step {worst.step}, off by {worst.error:.2g} where {worst.allowed:.2g} is allowed.")
        say(
            "OK: this layout gives the run of one device."
            if failed is None
            else "MISMATCH: this layout changes the run."
        )
    if arguments.json:
        print_json({"ok": failed is None, "worst": asdict(worst), "mesh": str(layout.mesh), "narrowed": smaller})
    return int(failed is not None)
