"""The figures of `benchmark.py` that come from running the real command."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from contenders import Case

from jaxhp.base.config.settings import Config
from jaxhp.run.store.run_directory import RunDirectory


@contextmanager
def training(
    settings: str, output: IO | None = None, **environment: str
) -> Iterator[tuple[subprocess.Popen, RunDirectory]]:
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, "-m", "jaxhp", "train", "--platform", "cpu", "--out", folder, *settings.split()]
        with subprocess.Popen(words, stdout=output or subprocess.DEVNULL, env=os.environ | environment) as process:
            try:
                yield process, RunDirectory(folder)
            finally:
                process.kill()


def reach(step: int, process: subprocess.Popen, run: RunDirectory) -> float:
    """The time at which the run logged that step."""
    while not run.metrics.exists() or run.metrics.read_bytes().count(b"\n") < step:
        if process.poll() is not None:
            raise SystemExit(f"the run ended before step {step}")
        time.sleep(0.05)
    return time.perf_counter()


def start_up() -> dict[str, float]:
    """Seconds from the main job's launch until step 1 is logged."""
    figures = {}
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)  # or the first run would not be cold
    with tempfile.TemporaryDirectory() as cache:
        for name in ("cold", "warm"):
            start = time.perf_counter()
            with training("--mesh 2x2x2", XDG_CACHE_HOME=cache) as (process, run):
                figures[f"{name} seconds"] = reach(1, process, run) - start
    return figures


def loop_overhead() -> dict[str, float]:
    """The share of the main job's time that its main thread computes outside the step, between evaluations."""
    code = """
import time, jaxhp.cli, jaxhp.run.loop.loop as loop
compiled, inside, marks = loop.cluster.compiled, [], []
def timed(*args):
    step = compiled(*args)
    def call(*args):
        marks.append((time.perf_counter(), time.thread_time() - sum(inside)))
        start = time.thread_time()
        result = step(*args)
        inside.append(time.thread_time() - start)
        return result
    return call if len(args) == 3 and hasattr(args[1], "params") else step
loop.cluster.compiled = timed
jaxhp.cli.main(["train", "--platform", "cpu", "--mesh", "2x2x2", "--steps", "90", "--out", OUT])
print((marks[-1][1] - marks[10][1]) / (marks[-1][0] - marks[10][0]))"""
    with tempfile.TemporaryDirectory() as folder:
        said = subprocess.check_output([sys.executable, "-c", code.replace("OUT", repr(folder))])
    return {"share outside the step": float(said.split()[-1])}


def slow_storage() -> dict[str, float]:
    """The time of a step of 256 samples, which a pause makes last 100 ms, with and without 2 ms added to every read."""
    code = """
import os, sys, time, jaxhp.cli, jaxhp.run.loop.loop as loop
compiled, pread, delay = loop.cluster.compiled, os.pread, float(sys.argv[1])
def paced(*args):
    step = compiled(*args)
    def call(*args):
        end = time.perf_counter() + 0.1
        result = loop.jax.block_until_ready(step(*args))
        time.sleep(max(end - time.perf_counter(), 0))
        return result
    return call if len(args) == 3 and hasattr(args[1], "params") else step
loop.cluster.compiled = paced
os.pread = lambda *args: time.sleep(delay) or pread(*args)
sys.exit(jaxhp.cli.main(sys.argv[2:]))"""
    settings = "--model.layers 1 --model.width 8 --model.heads 1 --model.context 8 --batch.size 256 --steps 100"
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        np.random.default_rng(0).integers(256, size=10**6, dtype=np.uint16).tofile(tokens := Path(folder, "tokens.bin"))
        for milliseconds in (0, 2):
            run = RunDirectory(Path(folder, str(milliseconds)))
            paths = ["--out", str(run.path), "--data.train", str(tokens)]
            words = ["train", *paths, "--platform", "cpu", "--data.tokenizer", "bytes"]
            subprocess.check_output([sys.executable, "-c", code, str(milliseconds / 1000), *words, *settings.split()])
            seconds = statistics.mean(line["seconds"] for line in run.read_metrics())
            figures[f"ms a step, at {milliseconds} ms a read"] = 1000 * seconds
    quick, slow = figures.values()
    return figures | {"ratio": slow / quick}


def context_memory() -> dict[str, float]:
    from contenders.ours import program_for

    figures = {}
    for context in (1024, 4096):
        program = program_for(Case(4, 128, 4, context, batch=1))
        step = program.step.lower(program.abstract_state(), program.abstract_batch()).compile()
        figures[f"temporary MB at {context}"] = step.memory_analysis().temp_size_in_bytes / 1e6
    short, long = figures.values()
    return figures | {"ratio": long / short}


def saving() -> dict[str, float]:
    """How long the first save of GPT-2 124M, which also compiles, holds up the loop, against the shipped interval."""
    model = "--model.layers 12 --model.width 768 --model.heads 12 --model.vocab 50257 --model.max-context 1024"
    with training(f"{model} --precision.compute float32 --batch.size 1 --checkpoint.every 3") as (process, run):
        pause = -reach(3, process, run) + reach(4, process, run) - [*run.read_metrics()][3]["seconds"]
    return {"seconds blocked": pause, "share of the interval": pause / (60 * Config().checkpoint.every_minutes)}


def host_memory() -> dict[str, float]:
    """The memory of a tiny run that evaluates every 100 steps and saves every 250, just before each 1,000th step.

    The resident size also holds what is free but that the command keeps from the system, so both are given.
    """
    code = """
import ctypes, json, os, sys, jaxhp.cli, jaxhp.run.loop.loop as loop
mallinfo, line, figures = ctypes.CDLL(None).mallinfo2, loop.metrics_line, {}
mallinfo.restype = type("Info", (ctypes.Structure,), {"_fields_": [("sizes", ctypes.c_size_t * 10)]})
def measured(report, parameters, step, *rest):
    if step % 1000 == 990:
        sizes, pages = mallinfo().sizes, int(open("/proc/self/statm").read().split()[1])
        figures[f"MB resident at step {step}"] = pages * os.sysconf("SC_PAGE_SIZE") / 1e6
        figures[f"MB allocated at step {step}"] = (sizes[4] + sizes[7]) / 1e6  # hblkhd and uordblks
    return line(report, parameters, step, *rest)
loop.metrics_line = measured
jaxhp.cli.main(sys.argv[1:])
print(json.dumps(figures))"""
    model = "--model.layers 1 --model.width 16 --model.heads 2 --model.context 16 --batch.size 8 --mesh 2x1x1"
    with tempfile.TemporaryDirectory() as folder:
        words = ["train", "--out", folder, *f"--platform cpu {model} --steps 15000 --checkpoint.every 250".split()]
        return json.loads(subprocess.check_output([sys.executable, "-c", code, *words]).splitlines()[-1])
