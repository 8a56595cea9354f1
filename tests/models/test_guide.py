"""The README's fine-tuning command, on the guide's data and a real model."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests import runs

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_readmes_command_teaches_the_format_and_so_does_a_second_stage(tmp_path):
    def jaxhp(line):
        usual = {key: value for key, value in os.environ.items() if key != "XLA_FLAGS"}  # with fast machine code
        done = runs.in_new_process(shlex.split(line), cwd=tmp_path, env=usual)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    writer = re.search(r"```python\n(.*?)```", (ROOT / "docs/fine-tuning.md").read_text(), re.DOTALL)[1]
    subprocess.run([sys.executable, "-c", writer], cwd=tmp_path, check=True)
    (tmp_path / "train.jsonl").rename(tmp_path / "chats.jsonl")
    jaxhp(re.search(r"^jaxhp (train --init .*)$", (ROOT / "README.md").read_text(), re.MULTILINE)[1])
    assert 2 < runs.metrics(tmp_path / "runs/chat")[-1]["epoch"] < 4

    ask = '--chat --system "Log it." --prompt "The horse is in the shed."'
    assert jaxhp(f"sample runs/chat {ask}") == "shed: horse"
    jaxhp("train --init runs/chat --data.train chats.jsonl --lora.rank 8 --epochs 0.5 --out second")
    jaxhp("export second --out tuned --dtype bfloat16")
    assert jaxhp(f"sample tuned {ask}") == "shed: horse"
    run, export = (
        json.loads(jaxhp(f"eval {model} --data held-out.jsonl --json"))["loss"] for model in ("second", "tuned")
    )
    assert export == pytest.approx(run, rel=0.02)
