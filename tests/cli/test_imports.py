"""`pyproject.toml` declares every package that the source imports."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# Where it is not the package's name.
MODULE_OF = {
    "orbax_checkpoint": "orbax",
    "ruamel.yaml": "ruamel",
    "backports.zstd": "backports",
    "mlflow_skinny": "mlflow",
}
TRACKERS = ["tensorboard", "wandb", "trackio", "mlflow"]


def declared(extras):
    requirements = PROJECT["dependencies"] + [
        line for name in extras for line in PROJECT["optional-dependencies"][name]
    ]
    names = {re.match(r"[\w.-]+", line)[0].replace("-", "_") for line in requirements}
    return {MODULE_OF.get(name, name) for name in names}


def imported(folder):
    """Top-level names, from imports at any depth and from `require_extra`."""
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Import(names=aliases):
                    yield from (alias.name.partition(".")[0] for alias in aliases)
                case ast.ImportFrom(module=name, level=0):
                    yield name.partition(".")[0]
                case ast.Call(func=ast.Name(id="require_extra"), args=[ast.Constant(value=name), *_]):
                    yield name.partition(".")[0]


@pytest.mark.parametrize(
    ("folder", "extras"),
    [("jaxhp", ["plot", *TRACKERS]), ("scripts", ["plot", "bench"]), ("tests", ["plot", "bench", "dev", *TRACKERS])],
)
def test_every_import_is_declared(folder, extras):
    own = {"jaxhp", "tests", "examples", *(path.stem for path in (ROOT / "scripts").iterdir())}
    found = set(imported(folder)) - own - sys.stdlib_module_names - {"compression"}  # standard from Python 3.14
    assert "jax" in found and found - declared(extras) == set()
