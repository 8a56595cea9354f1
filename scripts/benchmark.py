"""Times jaxhp against its rivals, in turn in one run, and prints medians, spread and ratios. Needs the bench extra."""

import argparse
import importlib.util
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import generation
import post_training
import whole_runs
from contenders import Case, Tuning

from jaxhp.base.config.layout import parse_mesh
from jaxhp.base.terminal import print_table
from jaxhp.cli.process import keep_freed_memory

SMALL, MEDIUM = Case(4, 128, 4, context=64, batch=12), Case(6, 384, 6, context=256, batch=8)
GPT2 = Case(12, 768, 12, context=256, batch=4, vocab=50257)
ACCUMULATING = replace(SMALL, batch=32, accumulation=4)
DEFAULT = replace(SMALL, batch=32, dtype="float16", mesh="8x1x1")  # what `jaxhp train` runs on 8 devices
SMALL_MOE = {  # its config.json
    "model_type": "qwen3_moe",
    "vocab_size": 1024,
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
    "norm_topk_prob": True,
}
TUNED = ", tuned malloc"  # jaxhp sets this for itself, so the rivals run both with it and without
ROUND_SECONDS, MAX_QUEUED = 1.0, 10
Contender = tuple[str, str, Case | Tuning]  # module, option, case
Times = dict[str, dict[str, float]]  # each contender's median, least and most seconds a step


def serve(pipe: Any, module: str, option: str, case: Case | Tuning) -> None:
    """Each contender has a process of its own, with its own devices and threads, and sleeps between its turns."""
    option, tuned, _ = option.partition(TUNED)
    if tuned:
        keep_freed_memory(parse_mesh(case.mesh).devices)
    run = importlib.import_module(f"contenders.{module}").build(case, option)
    while steps := pipe.recv():
        start = time.perf_counter()
        losses = run(steps)
        pipe.send(((time.perf_counter() - start) / steps, losses))


def race(contenders: dict[str, Contender], rounds: int) -> Times:
    pipes, losses, steps, processes = {}, {}, {}, []
    context = multiprocessing.get_context("spawn")
    for name, contender in contenders.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(theirs, *contender), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes[name].send(2)  # compiles and warms up
        losses[name] = pipes[name].recv()[1]
        pipes[name].send(1)
        steps[name] = min(max(round(ROUND_SECONDS / pipes[name].recv()[0]), 1), MAX_QUEUED)
    # The second loss follows an update, so it also checks the gradients' signs and the learning rate.
    expected, tolerance = losses["jaxhp"], 1e-4 if contenders["jaxhp"][2].dtype == "float32" else 1e-2
    for name, found in losses.items():
        if found and any(abs(ours / theirs - 1) > tolerance for ours, theirs in zip(expected, found, strict=True)):
            raise SystemExit(f"{name} computes the losses {found}, but jaxhp {expected}")
    seconds: dict[str, list[float]] = {name: [] for name in pipes}
    for _ in range(rounds):
        for name, pipe in pipes.items():
            pipe.send(steps[name])
            seconds[name].append(pipe.recv()[0])
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(0)
        process.join()
    return {name: {"median": statistics.median(s), "least": min(s), "most": max(s)} for name, s in seconds.items()}


def race_tuning(model: str | dict[str, Any], case: Tuning, rounds: int) -> Times:
    """Against peft on the model with that name, or against transformers on a random one with that config.json."""
    from contenders.hugging_face import write

    if case.rank:
        rival, modes = "peft", ["float32", "bfloat16", "autocast"]
    else:  # `batched_mm` copies an expert's weights for each token
        dtype = "float32" if case.dtype == "float32" else "autocast"
        rival, modes = "transformers", [f"{dtype} eager", f"{dtype} grouped_mm"]
    with tempfile.TemporaryDirectory() as folder:
        write(model, case.rank, folder)
        case = replace(case, folder=folder)
        tuned = TUNED * (case.platform == "cpu")  # which is the faster way here. Both together would need over 24 GB
        rivals = {f"{rival} {mode}": ("hugging_face", mode + tuned, case) for mode in modes}
        return race({"jaxhp": ("ours", "", case), **rivals}, rounds)


def _both_ways(case: Case, *options: str) -> list[str]:
    return [option + way for option in options for way in ("", TUNED)[: 1 + (case.platform == "cpu")]]


def against_pytorch(case: Case) -> dict[str, Contender]:
    modes = {f"PyTorch {mode}": ("pytorch", mode, case) for mode in _both_ways(case, "eager", "compiled")}
    return {"jaxhp": ("ours", "", case), **modes, "products alone": ("ceiling", "", case)}


def against_plain_jax(case: Case) -> dict[str, Contender]:
    return {
        "jaxhp": ("ours", "", case),
        **{f"plain JAX{way}": ("plain_jax", way, case) for way in _both_ways(case, "")},
    }


def against_exact(case: Case) -> dict[str, Contender]:
    return {"jaxhp": ("ours", "", case), "with --exact": ("ours", "", replace(case, exact=True))}


FROM_SCRATCH: dict[str, dict[str, Contender]] = {
    "4x128": against_pytorch(SMALL),
    "6x384": against_pytorch(MEDIUM),
    "124M": against_pytorch(GPT2),
    "8x1x1": against_plain_jax(replace(ACCUMULATING, mesh="8x1x1")),
    "4x1x2": against_plain_jax(replace(ACCUMULATING, mesh="4x1x2")),
    "2x2x2": {"jaxhp": ("ours", "", replace(ACCUMULATING, mesh="2x2x2")), "one device": ("ours", "", ACCUMULATING)},
    "exact": against_exact(DEFAULT),
    "exact-zero": against_exact(replace(DEFAULT, mesh="fsdp=8")),
    "exact-2x2x2": against_exact(replace(DEFAULT, mesh="2x2x2", accumulation=4)),
    "exact-accumulating": against_exact(replace(ACCUMULATING, mesh="8x1x1")),
    "gpu": against_pytorch(replace(GPT2, context=1024, batch=16, dtype="bfloat16", platform="gpu")),
}
RACES: dict[str, Callable[[int], Times]] = {
    **{name: partial(race, contenders) for name, contenders in FROM_SCRATCH.items()},
    "experts": partial(race_tuning, SMALL_MOE, Tuning(context=256, batch=8, dtype="float32")),
    "lora": partial(race_tuning, "HuggingFaceTB/SmolLM2-135M", Tuning(context=256, batch=4, rank=16)),
}
MEASURES: dict[str, Callable[[], dict[str, Any]]] = {
    "start-up": whole_runs.start_up,
    "loop": whole_runs.loop_overhead,
    "storage": whole_runs.slow_storage,
    "context": whole_runs.context_memory,
    "saving": whole_runs.saving,
    "host-memory": whole_runs.host_memory,
    "generation": generation.against_transformers,
    "dpo": partial(post_training.against_trl, "dpo"),
    "grpo": partial(post_training.against_trl, "grpo"),
}


def _has_gpu() -> bool:
    return Path("/dev/nvidiactl").exists() and importlib.util.find_spec("jax_plugins") is not None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join([*RACES, *MEASURES])} [all; gpu if there is one]")
    parser.add_argument("--rounds", type=int, default=7, help="timed turns for each contender [7]")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    arguments = parser.parse_args()
    parts = arguments.parts or [part for part in [*RACES, *MEASURES] if part != "gpu" or _has_gpu()]
    if unknown := set(parts) - {*RACES, *MEASURES}:
        parser.error(f"no such part: {', '.join(unknown)}")
    results: dict[str, Any] = {}
    for part in parts:
        if part in MEASURES:
            results[part] = MEASURES[part]()
            print_table([part, ""], [[name, f"{value:.4g}"] for name, value in results[part].items()])
        else:
            results[part] = times = RACES[part](arguments.rounds)
            for timed in times.values():
                timed["over_jaxhp"] = timed["median"] / times["jaxhp"]["median"]
            rows = [
                [name, *(f"{1000 * t[key]:.1f}" for key in ("median", "least", "most")), f"{t['over_jaxhp']:.2f}"]
                for name, t in times.items()
            ]
            print_table([part, "median ms", "least", "most", "time over jaxhp's"], rows)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
