"""Trains exact runs on several layouts, and compares every bit of the results.

By default that is one long run in each dtype, with processes of its own for each layout. With --draws it is that many
short runs, each with a drawn model, features, dtype and pair of layouts.
"""

import argparse
import operator
import socket
import sys
import tempfile
from pathlib import Path

from kill_drill import finish, launch, outcome

from jaxhp.run.store.run_directory import RunDirectory

SETTINGS = (
    "--exact --platform cpu --model.layers 2 --model.width 48 --model.heads 4 --model.context 32 --model.dropout 0.1 "
    "--batch.size 24 --batch.micro 2 --eval.every 50 --eval.batches 2"
)
# The scale keeps growing until it overflows, so the layouts must also agree on which steps to skip.
NEAR_OVERFLOW = (
    "--precision.loss-scale.initial 2^22 --precision.loss-scale.maximum 2^30 --precision.loss-scale.growth-interval 8"
)
LAYOUTS = ["data=1", "data=2", "fsdp=3/zero=1", "data=6/processes=2", "data=3,fsdp=2/zero=2", "data=2,fsdp=3/zero=3"]


def train(run: RunDirectory, layout: str, other_axes: str, flags: list[str]) -> None:
    mesh, *named = layout.split("/")
    options = dict(option.split("=") for option in named)
    words = ["train", "--out", str(run.path), "--mesh", ",".join(filter(None, [mesh, other_axes])), *flags]
    if "zero" in options:
        words += ["--parallel.zero", options["zero"]]
    commands = [words]
    if count := int(options.get("processes", 0)):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            joining = f"--distributed.coordinator 127.0.0.1:{probe.getsockname()[1]} --distributed.processes {count}"
        commands = [[*words, *joining.split(), "--distributed.process-id", str(number)] for number in range(count)]
    for process in [launch(command) for command in commands]:
        finish(process)


def compare_drawn(numbers: range) -> bool:
    import drawn_runs
    import jax

    from jaxhp.cli.process import set_up_process

    set_up_process("cpu", drawn_runs.DEVICES)
    same = 0
    with tempfile.TemporaryDirectory() as folder:
        drawn_runs.write_data(Path(folder))
        for number in numbers:
            drawn = drawn_runs.draw(number, Path(folder))
            agreements = list(map(operator.eq, *map(drawn.results, drawn.layouts)))
            where = [f"step {step + 1}" for step in range(drawn_runs.STEPS)] + ["validation"]
            verdict = "same bits" if all(agreements) else f"DIFFERS in {where[agreements.index(False)]}"
            print(f"draw {number}: {verdict}: {drawn}", flush=True)
            same += all(agreements)
            jax.clear_caches()
    print(f"{same} of {len(numbers)} draws agree, on JAX {jax.__version__}.")
    return same == len(numbers)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to jaxhp train.", allow_abbrev=False)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float16", "bfloat16"])
    parser.add_argument("--layouts", nargs="+", default=LAYOUTS, help="each is MESH[/zero=STAGE][/processes=N]")
    parser.add_argument("--other-axes", default="", help="of every mesh, as in pipe=2,tensor=2")
    parser.add_argument("--draws", type=int, metavar="N", help="compare that many drawn runs instead")
    parser.add_argument("--first", type=int, default=0, metavar="K", help="the number of the first draw [0]")
    arguments, more = parser.parse_known_args()
    if arguments.draws is not None:
        if more or arguments.draws < 1:
            parser.error("--draws takes a number from 1 up, and no settings: it draws them")
        return 0 if compare_drawn(range(arguments.first, arguments.first + arguments.draws)) else 1
    all_same = True
    for dtype in arguments.dtypes:
        flags = [
            *SETTINGS.split(),
            "--precision.compute",
            dtype,
            *(NEAR_OVERFLOW.split() if dtype == "float16" else []),
        ]
        expected = None
        for layout in arguments.layouts:
            with tempfile.TemporaryDirectory() as folder:
                train(run := RunDirectory(Path(folder, "run")), layout, arguments.other_axes, flags + more)
                lines, checksums = outcome(run)
            expected = expected or (lines, checksums)
            differing = [ours["step"] for ours, theirs in zip(lines, expected[0], strict=True) if ours != theirs]
            same = (lines, checksums) == expected
            verdict = "same bits" if same else f"DIFFERS from step {min(differing, default=len(lines))}"
            skipped = sum(line["skipped"] for line in lines)
            print(f"{dtype:<9}{layout:<36}loss {lines[-1]['loss']}, {skipped} skipped: {verdict}", flush=True)
            all_same &= same
    return 0 if all_same else 1


if __name__ == "__main__":
    sys.exit(main())
