"""Library calls leave the caller's process as they found it. The commands set theirs up."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import runs

NOTEBOOK = Path(__file__).with_name("notebook.py")


def run_python(*words, folder, **variables):
    """In a process with none of the tests' settings. Returns its last line, as JSON."""
    bare = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_", "MALLOC_"))}
    environment = bare | {"XDG_CACHE_HOME": str(folder / "cache")} | variables
    done = subprocess.run([sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
def test_a_notebook_goes_from_one_device_to_eight_and_back_and_keeps_its_process(tmp_path, text):
    found = run_python(NOTEBOOK, text, folder=tmp_path, XLA_FLAGS=os.environ["XLA_FLAGS"])
    assert found["after"] == found["before"]
    assert found["before"]["frees_large_blocks"] and not (tmp_path / "cache/jaxhp/compiled").exists()
    moved = runs.metrics(tmp_path / "moved")
    unmoved = runs.train(tmp_path / "unmoved", text, "--steps 3 --precision.compute float32")
    np.testing.assert_allclose(runs.column(moved, "loss"), runs.column(unmoved, "loss"), rtol=1e-5)
    np.testing.assert_allclose(*found["evaluations"], rtol=1e-5)
    assert found["logits"] == [1, 4, 257]


COMMAND = """
import json, os, sys
from jaxhp.cli import main
assert main(["train", "--no-such-flag"]) == 2 and "jax" not in sys.modules
hook = sys.excepthook
assert main("train --platform cpu --mesh 3x1x1 --batch.size 8".split()) == 2  # refused once it has its devices
import jax
sys.path.append(sys.argv[1])
from notebook import frees_large_blocks
print(json.dumps({
    "devices": len(jax.devices()),
    "platforms": jax.config.values["jax_platforms"],
    "cache": jax.config.values["jax_compilation_cache_dir"],
    "share": os.environ["XLA_CLIENT_MEM_FRACTION"],
    "frees_large_blocks": frees_large_blocks(),
    "quiets_orbax": sys.excepthook is not hook,
}))
"""


def test_a_command_sets_its_process_up(tmp_path):
    assert run_python("-c", COMMAND, NOTEBOOK.parent, folder=tmp_path) == {
        "devices": 3,
        "platforms": "cpu",
        "cache": str(tmp_path / "cache/jaxhp/compiled"),
        "share": "0.9",
        "frees_large_blocks": False,
        "quiets_orbax": True,
    }
