import argparse
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from jaxhp.base.errors import InputError, require_extra
from jaxhp.base.terminal import printable, say
from jaxhp.cli.envelope import Envelope
from jaxhp.run.store.metrics_file import Line
from jaxhp.run.store.run_directory import RunDirectory

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

Curves = dict[str, Envelope]  # by the metric's name
PANELS = {
    "loss": "loss",
    "reward": "reward",
    "val_loss/": "validation loss of each set",
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "loss_scale": "loss scale",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run directories")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.png", help="also .svg or .pdf")
    parser.add_argument("--tokens", action="store_true", help="draw by tokens, not by steps")


def run(arguments: argparse.Namespace) -> None:
    runs = {}
    for name in arguments.runs:
        directory = RunDirectory(name)
        first = next(directory.read_metrics(), None)
        if not first:
            raise InputError(f"{name} has no metrics. Give the --out of a run that has done a step.")
        if arguments.tokens and "tokens" not in first:
            raise InputError(f"{name} counts no tokens, as it trains a model of your own. Leave out --tokens.")
        runs[name] = _from_branch_point(directory, arguments.tokens)
    if arguments.out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"out is {arguments.out}, but must end in .png, .svg or .pdf.")
    figure = draw(runs)
    figure.supxlabel("tokens" if arguments.tokens else "step")
    try:
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(arguments.out, dpi=110)
    except OSError as error:
        raise InputError(f"out is {arguments.out}, which cannot be written ({error.strerror}).") from None
    say(f"Wrote {arguments.out}")


def _from_branch_point(directory: RunDirectory, by_tokens: bool) -> Iterator[Line]:
    """The run's lines, with each one's place on the horizontal axis as its `step`. A fork's go on from its parent's."""
    parent = directory.read_parent()
    first = parent["tokens" if by_tokens else "steps"] if parent else 0
    return (line | {"step": first + line["tokens" if by_tokens else "step"]} for line in directory.read_metrics())


def draw(runs: Mapping[str, Iterable[Line]]) -> "Figure":
    """Returns a Matplotlib figure of each named run's lines of metrics, which it reads once and does not hold."""
    curves_of = {name: _curves(lines) for name, lines in runs.items()}
    shown = [key for key in PANELS if key == "loss" or any(_fills(key, curves) for curves in curves_of.values())]
    size = 11, 1 + 3 * math.ceil(len(shown) / 2)
    figure = require_extra("matplotlib.figure", "plot").Figure(figsize=size, layout="constrained")
    cells = ["loss"] * (len(shown) % 2) + shown  # with an odd number of panels, the loss is twice as wide
    panels = figure.subplot_mosaic([cells[n : n + 2] for n in range(0, len(cells), 2)], sharex=True)

    legend = [
        _draw_run(panels, name, curves, f"C{number % 10}") for number, (name, curves) in enumerate(curves_of.items())
    ]
    figure.legend(legend, [line.get_label() for line in legend], loc="outside upper center", ncols=3)
    for key, panel in panels.items():
        panel.set_title(PANELS[key])
        panel.grid(alpha=0.3)
        panel.tick_params(labelbottom=True)
    marks = {"val_loss": "dots: validation", "skipped": "crosses: skipped steps"}
    if drawn := [text for key, text in marks.items() if any(curves[key].count for curves in curves_of.values())]:
        panels["loss"].set_title(f"loss ({'; '.join(drawn)})")
    if "loss_scale" in panels:
        panels["loss_scale"].set_yscale("log", base=2)
    if any(any(curves["grad_norm"].points()[1]) for curves in curves_of.values()):
        panels["grad_norm"].set_yscale("log")
    return figure


def _draw_run(panels: Mapping[str, "Axes"], name: str, curves: Curves, colour: str) -> "Line2D":
    """Returns the line that stands for the run in the legend."""
    skipped = curves["skipped"]
    label = f" {_plain(name)}" + (f" ({skipped.count} skipped)" if skipped.count else "")
    lines = {
        key: panel.plot(*curves[key].points(), color=colour, linewidth=1, label=label)[0]
        for key, panel in panels.items()
        if key in curves
    }
    for key in panels.keys() & {"loss", "reward"}:
        if curves[f"val_{key}"].count:
            panels[key].plot(*curves[f"val_{key}"].points(), "o", color=colour, markeredgecolor="black")
    for key, curve in curves.items():
        if key.startswith("val_loss/"):
            steps, losses = curve.points()
            panels["val_loss/"].plot(steps, losses, ".-", color=colour, linewidth=1)
            text = _plain(key.removeprefix("val_loss/"))
            panels["val_loss/"].text(steps[-1], losses[-1], text, color=colour, size="small", ha="right", va="bottom")
    if steps := skipped.points()[0]:
        for panel in panels.values():
            panel.plot(steps, [0.97] * len(steps), "x", color=colour, transform=panel.get_xaxis_transform())
    return lines["loss"]


def _fills(panel: str, curves: Curves) -> bool:
    if panel == "loss_scale":  # a run that has none logs 1
        return any(scale != 1 for scale in curves[panel].points()[1])
    return any(curve.count for key, curve in curves.items() if key.startswith(panel))


def _plain(text: str) -> str:
    return printable(text).replace("$", r"\$")


def _curves(lines: Iterable[Line]) -> Curves:
    curves = {
        key: Envelope()
        for key in ("loss", "lr", "grad_norm", "loss_scale", "val_loss", "skipped", "reward", "val_reward")
    }
    for line in lines:
        for key, value in line.items():
            if (key in curves or key.startswith("val_loss/")) and isinstance(value, int | float) and value is not False:
                curves.setdefault(key, Envelope()).add(line["step"], value)
    return curves
