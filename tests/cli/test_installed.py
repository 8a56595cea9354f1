"""The package as users get it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import runs

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def bare_environment():
    return {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}


def test_the_main_job_learns_with_no_other_flag(tmp_path):
    words = [sys.executable, ROOT / "scripts/train.py", "--mesh", "2x2x2", "--platform", "cpu"]
    said = subprocess.run(
        words, cwd=tmp_path, env=bare_environment(), capture_output=True, text=True, check=True
    ).stdout
    assert "2 replicas x 4 microbatches x 4" in said and "float16 products" in said
    assert any((Path(os.environ["XDG_CACHE_HOME"]) / "jaxhp/compiled").glob("*train_step*"))
    (out,) = (tmp_path / "runs").iterdir()
    losses = runs.column(runs.metrics(out), "loss")
    assert 5.2 < losses[0] < 5.8 and max(losses[-20:]) < 3


def test_an_installed_copy_trains_outside_the_checkout(tmp_path):
    """It goes from Git's URL to a wheel, as `pip install` of that URL does, and installs the wheel."""

    def run(*words, **options):
        return subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True, **options).stdout

    pip = [sys.executable, "-m", "pip"]
    run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+{ROOT.as_uri()}")
    (wheel,) = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-deps", "--target", tmp_path / "site", wheel)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert str(tmp_path) in run(sys.executable, "-c", "import jaxhp; print(jaxhp.__file__)", **outside)
    run(tmp_path / "site/bin/jaxhp", "train", "--out", "run", *runs.SMALL.split(), **outside)
    assert len(runs.metrics(tmp_path / "run")) == 12
