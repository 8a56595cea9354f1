"""Kills a run with SIGKILL at random moments, reruns the same command each time, and compares it with a calm run."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from jaxhp.run.store.manifest import read_manifest
from jaxhp.run.store.run_directory import RunDirectory

SETTINGS = (
    "--model.layers 2 --model.width 16 --model.heads 2 --model.context 16 --model.dropout 0.1 --batch.size 8 "
    "--checkpoint.every 4 --eval.every 10 --eval.batches 1 --platform cpu --precision.loss-scale.initial 2^24 "
    "--precision.loss-scale.maximum 2^30 --precision.loss-scale.growth-interval 3"
)
STEPS_A_KILL = 8
EXACT = "--exact --model.width 24 --batch.size 12 --batch.micro 2"
EXACT_MESHES = ["data=1", "data=2", "fsdp=3", "data=3,fsdp=2"]
GRPO = "--grpo.completions 4 --grpo.tokens 8 --grpo.beta 0.05 --grpo.shown 3 --batch.generate 2"


def repeats_the_prompt(prompts: list[str], completions: list[str]) -> list[float]:
    """The reward under `--grpo`. Its second term tells apart the first completions, which are noise."""
    return [
        len({*prompt} & {*text}) + sum(map(str.isascii, text)) / 8
        for prompt, text in zip(prompts, completions, strict=True)
    ]


def grpo_flags(folder: Path) -> str:
    (prompts := folder / "prompts.jsonl").write_text(
        "".join(json.dumps({"prompt": f"{n}:"}) + "\n" for n in range(500))
    )
    return f"{GRPO} --data.train {prompts} --grpo.rewards {__file__}:repeats_the_prompt"


def start(run: RunDirectory, flags: str) -> subprocess.Popen:
    return launch(["train", "--out", str(run.path), *SETTINGS.split(), *flags.split()])


def launch(words: list[str]) -> subprocess.Popen:
    return subprocess.Popen([sys.executable, "-m", "jaxhp", *words], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)


def finish(process: subprocess.Popen) -> None:
    _, errors = process.communicate()
    if process.returncode:
        sys.exit(f"the run failed with status {process.returncode}:\n{errors.decode()}")


def logged(run: RunDirectory) -> int:
    return run.metrics.read_bytes().count(b"\n") if run.metrics.exists() else 0


def kill_once(process: subprocess.Popen, run: RunDirectory, rng: random.Random, late: bool) -> str:
    """Kills it during start-up, or else shortly after it has logged a new step. Returns what it was doing."""
    before = logged(run)
    while late and logged(run) <= before and process.poll() is None:
        time.sleep(0.005)
    time.sleep(rng.uniform(0, 0.6 if late else 4))
    if process.poll() is not None:
        finish(process)
        return "finished"
    process.kill()
    process.communicate()
    return "start-up" if not late else "saving" if any(Path(str(run.checkpoints)).glob("*.*")) else "training"


def outcome(run: RunDirectory) -> tuple:
    """Every metric but the timings, and the checksums of the weights and moments."""
    manifest = read_manifest(run.checkpoint(run.steps()[-1]))
    return [line | {"seconds": 0} for line in run.read_metrics()], replace(manifest, settings={})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mesh", default="1x1x1")
    parser.add_argument("--exact", action="store_true", help="resume on 1, 2, 3 or 6 replicas, drawn each time")
    parser.add_argument("--grpo", action="store_true", help="train on rewards, and compare every completion too")
    arguments = parser.parse_args()
    rng, steps = random.Random(arguments.seed), STEPS_A_KILL * (arguments.kills + 2)

    def flags() -> str:
        layout = f"{EXACT} --mesh {rng.choice(EXACT_MESHES)}" if arguments.exact else f"--mesh {arguments.mesh}"
        return f"{layout} {objective} --steps {steps}"

    with tempfile.TemporaryDirectory() as folder:
        objective = grpo_flags(Path(folder)) if arguments.grpo else ""
        calm, killed = RunDirectory(Path(folder, "calm")), RunDirectory(Path(folder, "killed"))
        finish(start(calm, flags()))
        moments = [
            kill_once(start(killed, flags()), killed, rng, late=rng.random() < 0.8) for _ in range(arguments.kills)
        ]
        finish(start(killed, flags()))
        identical = outcome(killed) == outcome(calm) and logged(killed) == steps
        identical &= not arguments.grpo or killed.completions.read_bytes() == calm.completions.read_bytes()
        # A torn checkpoint would be set aside and trained again, with the same outcome.
        identical &= not any(Path(folder, "killed", "checkpoints").glob("*.damaged*"))
    print(
        json.dumps(
            {"steps": steps, "kills": {m: moments.count(m) for m in sorted(set(moments))}, "identical": identical}
        )
    )
    return 0 if identical and "finished" not in moments else 1


if __name__ == "__main__":
    sys.exit(main())
