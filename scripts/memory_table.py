"""Prints `jaxhp plan`'s memory estimate beside a compiler's peak. Needs the tpu or cuda extra, and no device."""

import argparse
import io
import json
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

import own_step

import jaxhp

SMALL = "--model.layers 12 --model.width 768 --model.heads 12 --model.context 1024"
MEDIUM = "--model.layers 24 --model.width 1024 --model.heads 16 --model.context 1024"
LARGE = "--model.layers 24 --model.width 2048 --model.heads 16 --model.context 2048"
HUGE = "--model.layers 32 --model.width 4096 --model.heads 32 --model.context 2048"
LLAMA = "--model.family llama --model.no-tie-embeddings"
FULL, SELECTIVE = "--parallel.recompute full", "--parallel.recompute selective"

# Model, target, and layout.
TPU_CASES = [
    (SMALL, "v5e:2x4", "--mesh 2x2x2 --batch.micro 8"),
    (SMALL, "v5e:2x4", "--mesh 8x1x1 --batch.micro 8"),
    (MEDIUM, "v5e:2x4", "--mesh fsdp=8 --batch.micro 4"),
    (MEDIUM, "v5e:2x4", f"--mesh 1x4x2 --batch.micro 4 --parallel.interleave 2 {SELECTIVE}"),
    (LARGE, "v5e:2x4", f"--mesh fsdp=2,tensor=4 --batch.micro 2 --parallel.zero 1 --parallel.sequence {SELECTIVE}"),
    (LARGE, "v5e:2x4", f"--mesh fsdp=2,pipe=4 --batch.micro 2 --parallel.zero 2 {FULL}"),
    (f"{HUGE} {LLAMA}", "v5e:4x8", f"--mesh fsdp=32 --batch.micro 2 {FULL}"),
    (HUGE, "v5e:4x8", f"--mesh 1x8x4 --batch.micro 1 --parallel.sequence {SELECTIVE}"),
    (f"{MEDIUM} --model.experts 8", "v5e:2x4", f"--mesh fsdp=2,expert=4 --batch.micro 4 {SELECTIVE}"),
    (f"{LARGE} {LLAMA}", "v5e:2x4", "--mesh data=2,tensor=4 --batch.micro 1"),
]
GPU_CASES = [
    (SMALL, "H100", "--mesh 8x1x1 --batch.micro 32"),
    (LARGE, "H100", "--mesh 2x2x2 --batch.micro 4"),
    (LARGE, "H100", "--mesh fsdp=8 --batch.micro 8"),
    (MEDIUM, "H100", f"--mesh 2x4x2 --batch.micro 16 --parallel.interleave 2 {SELECTIVE}"),
    (f"{MEDIUM} --model.experts 8", "H100", "--mesh fsdp=2,expert=8 --batch.micro 8"),
    (HUGE, "H100", "--mesh data=4,fsdp=8,tensor=2 --batch.micro 2 --parallel.zero 1 --parallel.sequence"),
    (f"{HUGE} {LLAMA} --model.kv-heads 8", "H100", f"--mesh fsdp=32 --batch.micro 8 {FULL}"),
    (f"{HUGE} {LLAMA}", "H100", f"--mesh fsdp=4,pipe=4,tensor=4 --batch.micro 4 --parallel.zero 2 {SELECTIVE}"),
]
# A few layers of published shapes.
FAMILIES = {
    "qwen3_5": "layers 4 width 4096 heads 16 kv-heads 4 head-width 256 delta-heads 32 delta-key-heads 16 "
    "delta-key-width 128 value-width 128 mlp-width 12288",
    "qwen3_5_moe": "layers 4 width 2048 heads 16 kv-heads 2 head-width 256 delta-heads 32 delta-key-heads 16 "
    "delta-key-width 128 value-width 128 mlp-width 512 experts 256 experts-per-token 8",
    "gemma4": "layers 4 width 2560 heads 8 kv-heads 2 head-width 256 full-head-width 512 mlp-width 10240 "
    "sliding-window 512 window-pattern SF shared-kv-layers 2 layer-input-width 256",
    "gpt_oss": "layers 2 width 2880 heads 64 kv-heads 8 head-width 64 mlp-width 2880 sliding-window 128 experts 32 "
    "experts-per-token 4",
    "deepseek_v3": "layers 2 width 2048 heads 16 head-width 192 rope-width 64 value-width 128 latent-width 512 "
    "mlp-width 11264 dense-layers 1 experts 64 experts-per-token 6 expert-width 1408",
    "olmo3": "layers 4 width 4096 heads 32 mlp-width 11008",
}
FAMILY_CASES = [
    (
        re.sub(r"(\S+) (\S+)", r"--model.\1 \2", f"family {family} context 4096 {sizes}"),
        "H100",
        f"--mesh {'expert' if 'experts' in sizes else 'fsdp'}=8 --batch.micro 4",
    )
    for family, sizes in FAMILIES.items()
]
# A user's model, mesh, and recompute.
OWN_CASES = [
    ("convolutional network", "8x1x1", "none"),
    ("transformer of Flax's layers", "fsdp=8", "none"),
    ("transformer of jaxhp's layers", "2x2x2", "none"),
    ("transformer of jaxhp's layers", "fsdp=8", "full"),
]
OWN_MICRO = 2048
CASES = {"tpu": TPU_CASES, "gpu": GPU_CASES, "families": FAMILY_CASES, "own": OWN_CASES}


def gpt_row(model: str, target: str, layout: str) -> str:
    words = f"plan {model} {layout} --model.vocab 50257 --batch.accumulation 8 --precision.compute bfloat16"
    words += f" --target {target} --compile --json"
    done = subprocess.run([sys.executable, "-m", "jaxhp", *words.split()], stdout=subprocess.PIPE, check=True)
    found = json.loads(done.stdout)
    family = re.findall(r"family (\w+)", model)
    name = " ".join([f"{found['parameters'] / 1e9:.2f}B", *(family or ["experts"] * ("experts" in model))])
    return row(name, target, layout.replace("--parallel.", "").replace("--batch.", "").replace("--mesh ", ""), found)


def own_row(model: str, mesh: str, recompute: str) -> str:
    batch, parallel = {"micro": OWN_MICRO, "accumulation": 4}, {"recompute": recompute}
    settings = {"mesh": mesh, "batch": batch, "parallel": parallel, "precision": {"compute": "bfloat16"}}
    parts: dict[str, Any] = {"model": own_step.MODELS[model], "loss": own_step.loss, "data": own_step.examples()}
    with redirect_stdout(io.StringIO()):
        found = jaxhp.plan(jaxhp.Config.model_validate(settings), **parts, compile=True)
    return row(model, "H100", mesh + f" recompute {recompute}" * (recompute != "none"), found)


def row(name: str, target: str, layout: str, found: Mapping[str, Any]) -> str:
    estimate, peak = found["memory_bytes"]["total"], found.get("compiled_peak_bytes", float("nan"))
    chips = target if ":" in target else f"{found['devices']} x {target}"
    return f"| {name} | {chips} | {layout} | {estimate / 2**30:.2f} | {peak / 2**30:.2f} | {estimate / peak - 1:+.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=CASES)
    parser.add_argument("rows", nargs="*", type=int, help="from 0 [all]")
    arguments = parser.parse_args()
    cases, make_row = CASES[arguments.table], own_row if arguments.table == "own" else gpt_row
    print("| Model | Target | Layout | Estimate, GiB | Compiler, GiB | Off by |\n|---|---|---|---|---|---|")
    for case in [cases[number] for number in arguments.rows] or cases:
        print(make_row(*case), flush=True)


if __name__ == "__main__":
    main()
