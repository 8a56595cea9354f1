"""Packages import in the order that docs/design.md lists them."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TABLE = (ROOT / "docs/design.md").read_text().partition("## The code")[2].partition("\n## ")[0]
ORDER = re.findall(r"^\| `(\w+)` \|", TABLE, re.MULTILINE)


def imported_packages(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [f"{node.module}.{node.names[0].name}" for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.split(".")[1] for name in names if name.startswith("jaxhp.")}


def test_the_table_lists_every_package():
    assert sorted(ORDER) == sorted(path.parent.name for path in ROOT.glob("jaxhp/*/__init__.py"))


@pytest.mark.parametrize("package", ORDER)
def test_a_package_imports_only_those_below_it(package):
    allowed = {*ORDER[ORDER.index(package) :], "errors", "terminal", "urls"}
    upward = {path.name: imported_packages(path) - allowed for path in ROOT.glob(f"jaxhp/{package}/*.py")}
    assert {name: found for name, found in upward.items() if found} == {}
