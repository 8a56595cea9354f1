"""A program that was written against a release keeps working.

surface.json is `surface.describe()` of the last release. Entries may be added at a release, and never changed.
"""

import json
from pathlib import Path

import jaxhp
from tests.released import surface

RELEASED = json.loads((Path(__file__).parent / "surface.json").read_text())
# These defaults now come from the model's generation_config.json, as CHANGELOG.md says.
FROM_THE_MODEL = {"load().sample": ["tokens", "temperature", "top_k", "top_p", "seed"], "load().stream": ["tokens"]}
NEW_DEFAULTS = {"model.capacity_factor": 0.0}  # likewise in CHANGELOG.md


def accepts_every_old_call(old, new):
    positional = [parameter for parameter in old if parameter["kind"].startswith("POSITIONAL")]
    added = [parameter for parameter in new if parameter not in old]
    return (
        new[: len(positional)] == positional
        and all(parameter in new for parameter in old)
        and all("default" in parameter or parameter["kind"].startswith("VAR") for parameter in added)
    )


def test_every_public_name_takes_the_arguments_that_it_took():
    found = surface.python_names()
    for name, old in RELEASED["python"].items():
        assert name in found
        if name in FROM_THE_MODEL:
            old = [one | {"default": "None"} if one["name"] in FROM_THE_MODEL[name] else one for one in old]
        if name == "load":  # it now takes two, and `model` is the second
            old = old[1:]
        assert old is None or accepts_every_old_call(old, found[name]), name
    assert issubclass(jaxhp.InputError, ValueError) and issubclass(jaxhp.RunError, RuntimeError)


def test_load_still_takes_a_path_as_its_model():
    run = Path(__file__).parent / "format-1/run"
    assert jaxhp.load(model=run).architecture == jaxhp.load(run).architecture


def test_every_setting_keeps_its_name_and_default():
    found = surface.describe()["settings"]
    assert {key: found[key] for key in RELEASED["settings"]} == RELEASED["settings"] | NEW_DEFAULTS


def test_every_setting_is_in_the_manual():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    for key in surface.describe()["settings"]:
        name = key.rpartition(".")[2].replace("_", "-")
        assert f"`{name}`" in page or f".{name}`" in page, key
