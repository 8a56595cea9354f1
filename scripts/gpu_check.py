"""Measures and tests jaxhp on one NVIDIA GPU, in under 8 minutes. Needs the cuda, dev and bench extras.

The most valuable result comes first, and each is printed and saved as it comes.
"""

import argparse
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmark import SMALL_MOE, race, race_tuning
from contenders import Case, Tuning
from generation import on_random_model
from whole_runs import reach, training

from jaxhp.base.config.chips import peak_flops
from jaxhp.base.config.flat import build
from jaxhp.base.errors import first_line
from jaxhp.base.runtime.flags import user_text
from jaxhp.models.counts import token_flops
from jaxhp.models.resolve import resolve_architecture

ROOT = Path(__file__).parents[1]
PARTS = ["124M", "tests", "experts", "generation", "exact", "1.3B", "sweep"]
COMPUTE = "bfloat16"
WARM_UP, TIMED = 4, 8  # steps of a whole run
TEST_SECONDS = 150  # so that slow tests leave time for what follows them
Figures = dict[str, Any]

GPT2 = "--model.layers 12 --model.width 768 --model.heads 12 --model.context 1024 --model.vocab 50257"
GPT3 = "--model.layers 24 --model.width 2048 --model.heads 16 --model.context 2048 --model.vocab 50257"
LLAMA = (
    "--model.family llama --model.layers 2 --model.width 2048 --model.heads 16 --model.kv-heads 4 "
    "--model.context 4096 --model.vocab 1024"
)
QWEN3_LAYER = SMALL_MOE | {"num_hidden_layers": 1, "hidden_size": 2048, "moe_intermediate_size": 768}  # of 30B-A3B
QWEN3_LAYER |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
QWEN3_LAYER |= {"num_experts": 128, "num_experts_per_tok": 8}
TINY = "--model.layers 2 --model.width 16 --model.heads 2 --model.context 16 --model.vocab 257"
# Each makes one change, with settings or with XLA's flags.
SWEEP = {
    "defaults": ("", ""),
    "triton": ("", "--xla_gpu_enable_triton_gemm=true"),
    "micro-8": ("--batch.micro 8", ""),
    "scan": ("--parallel.unroll 1", ""),
    "float32-logits": ("--precision.keep-fp32 Logits", ""),
    "merged-products": ("", "--xla_gpu_dot_merger_threshold_mb=1024"),
    "excess-precision": ("", "--xla_allow_excess_precision=true"),
    "residual-dropout": ("--model.dropout 0.1 --model.attention-dropout 0", ""),
    "all-dropout": ("--model.dropout 0.1", ""),
}


@dataclass(frozen=True)
class Machine:
    platform: str
    kind: str

    @property
    def rehearsing(self) -> bool:
        return self.platform == "cpu"


def against_pytorch(machine: Machine, batch: int) -> Figures:
    """In turns, on the same weights and batch. The vocabulary is padded for both, as PyTorch's fastest trainers do."""
    shape = (2, 16, 2, 16, batch, 257) if machine.rehearsing else (12, 768, 12, 1024, batch, 50304)
    case = Case(*shape, dtype=COMPUTE, platform=machine.platform)
    times = race({"jaxhp": ("ours", "", case), "PyTorch": ("pytorch", "compiled", case)}, rounds=5)
    rates = {f"{name} tokens/s": round(case.batch * case.context / timed["median"]) for name, timed in times.items()}
    return rates | {"jaxhp over PyTorch": round(times["PyTorch"]["median"] / times["jaxhp"]["median"], 3)}


def experts(machine: Machine) -> Figures:
    """In turns with transformers, on the same random weights and batch."""
    model, context = (SMALL_MOE | {"num_hidden_layers": 1}, 16) if machine.rehearsing else (QWEN3_LAYER, 4096)
    case = Tuning(context, batch=4, dtype=COMPUTE, platform=machine.platform)
    rates = {name: case.batch * context / timed["median"] for name, timed in race_tuning(model, case, rounds=5).items()}
    figures = {f"{name} tokens/s": round(rate) for name, rate in rates.items()}
    return figures | {"jaxhp over transformers": round(rates.pop("jaxhp") / max(rates.values()), 3)}


def gpu_tests(machine: Machine) -> Figures:
    """All of them, whichever fail. Out of time, pytest is interrupted, so that it still prints the causes."""
    words = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "--tb=short"]
    words += ["--numprocesses=auto", "--maxprocesses=10", "--dist=load"]  # most of their time is spent compiling
    if machine.rehearsing:
        words.append("--rehearse")
    with subprocess.Popen(words, cwd=ROOT, start_new_session=True) as pytest:
        try:
            status = pytest.wait(None if machine.rehearsing else TEST_SECONDS)
        finally:
            if pytest.returncode is None:
                pytest.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    pytest.wait(5)
                with suppress(ProcessLookupError):
                    os.killpg(pytest.pid, signal.SIGKILL)  # with the runs that it started, which would keep the GPU
    if status:
        return {"error": f"pytest exited with status {status}"}
    return {"outcome": "passed"}


def whole_run(machine: Machine, model: str, settings: str = "", xla_flags: str = "", batch: int = 64) -> Figures:
    """The speed of `jaxhp train` itself."""
    settings += f" {TINY if machine.rehearsing else model} --platform {machine.platform} --mesh 1x1x1"
    settings += f" --batch.size {batch} --precision.compute {COMPUTE} --steps 1000 --eval.every 1000"
    xla_flags = f"{user_text()} {xla_flags}".strip()
    start = time.perf_counter()
    environment = {"XLA_FLAGS": xla_flags, "XLA_PYTHON_CLIENT_PREALLOCATE": "true", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+") as output:
        with training(settings, output, **environment) as (process, run):
            start_up = reach(1, process, run) - start
            reach(WARM_UP + TIMED, process, run)
            lines, config = list(run.read_metrics())[: WARM_UP + TIMED], build(run.stored_settings())
        output.seek(0)
        kernel = next(line.removeprefix("kernel").strip() for line in output if line.startswith("kernel"))
    rate = lines[0]["tokens"] / statistics.median(line["seconds"] for line in lines[WARM_UP:])
    peak = peak_flops(machine.kind, COMPUTE)
    return {
        "tokens/s": round(rate),
        "utilisation": peak and round(rate * token_flops(resolve_architecture(config.model, None)) / peak, 3),
        "kernel": kernel,
        "microbatch": config.batch.micro,
        "last loss": lines[-1]["loss"],
        "seconds to step 1": round(start_up),
    } | ({"last checksum": lines[-1]["checksum"]} if config.exact else {})


def exact_runs(machine: Machine) -> Figures:
    """An exact step's time over the default's, and whether a second process gives its bits again."""
    default, first, second = (
        whole_run(machine, LLAMA, f"--batch.micro 4 {more}", batch=16) for more in ("", "--exact", "--exact")
    )
    figures = first | {"time over the default's": round(default["tokens/s"] / first["tokens/s"], 3)}
    same = (first["kernel"], first["last checksum"]) == (second["kernel"], second["last checksum"])
    return figures | {"same bits again": same} | ({} if same else {"error": "two exact runs have different bits"})


def within(seconds: float, measure: Callable[[], Figures]) -> Figures:
    """A failure becomes a result, so that the later parts still run."""
    if seconds < 1:
        return {"not run": "out of time"}

    def interrupt(*_: object) -> None:
        raise subprocess.TimeoutExpired("", seconds)

    signal.signal(signal.SIGALRM, interrupt)
    signal.alarm(int(seconds))
    try:
        return measure()
    except subprocess.TimeoutExpired:
        return {"not run": "stopped, out of time"}
    except (EOFError, ConnectionError):
        return {"error": "a contender failed, as printed above. If it ran out of memory, lower --batch"}
    except (Exception, SystemExit) as error:
        return {"error": first_line(error)}
    finally:
        signal.alarm(0)
        for contender in multiprocessing.active_children():
            contender.kill()
            contender.join()


def device_kind(platform: str) -> str:
    """Asked in another process, so that this one holds none of the GPU's memory."""
    code = f"import jax; print(jax.devices({platform!r})[0].device_kind)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit("JAX finds no GPU. Install the cuda extra, or use --rehearse to try this script on CPU.")
    return done.stdout.strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"of {', '.join(PARTS)}; or one of the sweep's [all]")
    parser.add_argument("--json", type=Path, default=Path("gpu_check.json"), metavar="FILE", help="[gpu_check.json]")
    parser.add_argument("--seconds", type=int, default=470, help="the time limit; what is left then is not run [470]")
    parser.add_argument("--batch", type=int, default=32, help="sequences in the race with PyTorch [32, for 80 GB]")
    parser.add_argument("--rehearse", action="store_true", help="on CPU with tiny models; the figures mean nothing")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*PARTS, *SWEEP}:
        parser.error(f"no such part: {', '.join(unknown)}. Choose from {', '.join([*PARTS, *SWEEP])}")
    if arguments.json.is_dir() or not os.access(arguments.json.parent, os.W_OK):
        parser.error(f"{arguments.json} cannot be written")
    if arguments.rehearse:
        print("This is a rehearsal with tiny models on CPU. Its figures mean nothing.")
    deadline, platform = time.monotonic() + arguments.seconds, "cpu" if arguments.rehearse else "gpu"
    machine = Machine(platform, device_kind(platform))
    measures: dict[str, Callable[[], Figures]] = {
        "124M": partial(against_pytorch, machine, arguments.batch),
        "tests": partial(gpu_tests, machine),
        "experts": partial(experts, machine),
        "generation": partial(on_random_model, platform),
        "exact": partial(exact_runs, machine),
        "1.3B": partial(whole_run, machine, GPT3),
        **{name: partial(whole_run, machine, GPT2, *change) for name, change in SWEEP.items()},
    }
    results: dict[str, Figures] = {}
    for name, measure in measures.items():
        if name in arguments.parts or (name in SWEEP and "sweep" in arguments.parts):
            results[name] = within(deadline - time.monotonic(), measure)
            print(f"{name}: {json.dumps(results[name])}", flush=True)
            arguments.json.write_text(json.dumps({"device": machine.kind, **results}, indent=2))
    failed = any("error" in figures for figures in results.values())
    return int(failed or all("not run" in figures for figures in results.values()))


if __name__ == "__main__":
    sys.exit(main())
