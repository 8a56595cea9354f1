"""Who may import whom. Imports inside functions and under `TYPE_CHECKING` count like any other."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[1]
TABLE = (ROOT / "docs/design.md").read_text().partition("## The code")[2].partition("\n## ")[0]
LEVELS = {f"jaxhp.{name}": int(level) for level, name in re.findall(r"^\| (\d+) \| `(\w+)` \|", TABLE, re.MULTILINE)}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.glob("jaxhp/**/*.py"))
}


class Import(NamedTuple):
    module: str
    name: str | None = None  # None for the module itself


def imports_in(text, package):
    """What a file in `package` takes from jaxhp: by a statement, or by a module's name in `import_module`."""
    found = []
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Import(aliases):
                found += [Import(alias.name) for alias in aliases]
            case ast.ImportFrom(module, aliases, level):
                source = importlib.util.resolve_name("." * level + (module or ""), package)
                for alias in aliases:
                    whole = f"{source}.{alias.name}"
                    found.append(Import(whole) if whole in FILES else Import(source, alias.name))
            case ast.Call(ast.Name("import_module") | ast.Attribute(_, "import_module"), [ast.Constant(module)]):
                found.append(Import(module))
    return {one for one in found if within(one.module, "jaxhp")}


def within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


IMPORTS = {
    module: imports_in(path.read_text(), ".".join(path.parent.relative_to(ROOT).parts))
    for module, path in FILES.items()
}


def assert_only(package, is_allowed):
    """Fails with each import of the package's files that is not allowed."""
    modules = [module for module in FILES if within(module, package)]
    assert modules
    wrong = {
        f"{FILES[module].relative_to(ROOT)} imports {'.'.join(filter(None, one))}"
        for module in modules
        for one in IMPORTS[module]
        if not is_allowed(one)
    }
    assert not wrong, "\n".join(sorted(wrong))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("import numpy, jaxhp.run.train", Import("jaxhp.run.train")),
        ("def later():\n    from jaxhp.run import train", Import("jaxhp.run.train")),
        ("if TYPE_CHECKING:\n    from jaxhp.run.train import Result", Import("jaxhp.run.train", "Result")),
        ("from ...run import train", Import("jaxhp.run.train")),
        ("importlib.import_module('jaxhp.run.train')", Import("jaxhp.run.train")),
        ("from jaxhp import train", Import("jaxhp", "train")),
    ],
)
def test_each_way_to_import_is_seen(text, expected):
    assert imports_in(text, "jaxhp.base.config") == {expected}


def test_the_table_lists_every_package():
    assert set(LEVELS) == {".".join(module.split(".")[:2]) for module in FILES} - {"jaxhp", "jaxhp.__main__"}


@pytest.mark.parametrize("package", LEVELS)
def test_a_package_imports_only_lower_levels(package):
    lower = [other for other, level in LEVELS.items() if level < LEVELS[package]]
    assert_only(package, lambda one: within(one.module, package, *lower))


def a_circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]


def test_there_is_no_circle_of_files():
    def loaded_by(module):
        """An import also runs each `__init__.py` above its module, unless that is above the importer too."""
        named = {one.module for one in IMPORTS[module]}
        return named | {above for above in FILES for one in named if within(one, above) and not within(module, above)}

    graph, circles = {module: sorted(loaded_by(module)) for module in FILES}, []
    while circle := a_circle_in(graph):
        circles.append(" imports ".join(circle))
        graph[circle[0]].remove(circle[1])  # so that the next one is found too
    assert not circles, "\n".join(circles)


def test_the_built_in_models_use_only_what_a_users_model_can():
    from jaxhp import layers

    def is_public(one):
        is_layer = one.module == "jaxhp.layers" and one.name in layers.__all__
        protocols = "jaxhp.core.protocols", "jaxhp.core.outline"  # of a model, and of one that is yet to be built
        return is_layer or one.module in protocols or within(one.module, "jaxhp.base", "jaxhp.models")

    assert_only("jaxhp.models", is_public)


def test_hugging_faces_forms_need_no_layer():
    assert_only("jaxhp.models.hf", lambda one: within(one.module, "jaxhp.base", "jaxhp.models"))


def test_only_a_run_and_what_is_above_it_sees_the_whole_recipe():
    seeing = [module for module in FILES if any(one.name == "Recipe" for one in IMPORTS[module])]
    below = [module for module in seeing if not within(module, "jaxhp.run", "jaxhp.tools", "jaxhp.cli")]
    assert seeing and not below, "\n".join(below)
