"""A bad setting raises `InputError` with its cause, and with advice that works when it is followed."""

import pickle
import re

import pytest

from jaxhp import Config, InputError
from jaxhp.run.settings import origin, resume
from tests import tiny


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Config(steps=-1), "steps is -1: it should be greater than or equal to 1."),
        (lambda: Config(model={"width": "wide"}), "model.width is 'wide': it should be a valid integer."),
        (lambda: Config(stpes=1), "unknown setting stpes. Did you mean steps?"),
        (lambda: Config(**{"model.layers": 2}), "model.layers must be nested, as in {'model': {'layers': 2}}."),
        (lambda: Config.model_validate({"seed": True}), "seed is True: it should be a number."),
        (lambda: setattr(Config(), "steps", 0), "steps is 0: it should be greater than or equal to 1."),
        (lambda: setattr(Config().model, "layer", 2), "unknown setting model.layer. Did you mean model.layers?"),
        (
            lambda: setattr(Config().precision.loss_scale, "initial", 0),
            "precision.loss_scale.initial is 0: it should be greater than 0.",
        ),
    ],
)
def test_a_bad_config_raises_input_error(mistake, message):
    with pytest.raises(InputError) as caught:
        mistake()
    assert str(caught.value) == str(pickle.loads(pickle.dumps(caught.value))) == message


def refused(mesh, **settings):
    with pytest.raises(InputError) as caught:
        tiny.recipe(mesh, **settings)
    return str(caught.value)


def offered(message):
    return [int(size) for size in re.search(r"(?:one of|Use|axis) (\d+(?:, \d+)*)[.,]", message)[1].split(", ")]


SMOL = {"model__family": "llama", "model__width": 576, "model__heads": 9, "model__kv_heads": 3, "model__experts": 6}


@pytest.mark.parametrize(("axis", "size"), [("tensor", 2), ("fsdp", 5), ("expert", 4)])
def test_a_mesh_that_does_not_divide_the_model_is_what_has_to_change(axis, size):
    message = refused(f"{axis}={size}", **SMOL, batch__size=576)
    assert "Make that axis" in message and len(offered(message)) > 1
    for other in offered(message):
        assert tiny.recipe(f"{axis}={other}", **SMOL, batch__size=576).layout.mesh.devices == other


@pytest.mark.parametrize(
    ("mesh", "settings", "key"),
    [
        ("1x1x1", {"model__family": "llama", "model__width": 20, "model__heads": 3}, "model__width"),
        ("1x1x1", {"model__family": "llama", "model__heads": 4, "model__kv_heads": 3}, "model__kv_heads"),
        ("1x2x1", {"parallel__interleave": 2, "batch__micro": 3}, "batch__micro"),
        ("1x2x1", {"parallel__interleave": 2, "batch__accumulation": 3}, "batch__accumulation"),
    ],
)
def test_every_size_that_is_offered_is_accepted(mesh, settings, key):
    for size in offered(refused(mesh, **settings)):
        assert tiny.recipe(mesh, **settings | {key: size}).in_force()[key.replace("__", ".")] == size


@pytest.mark.parametrize(
    ("given", "forks"),
    [
        ({"seed": 5}, True),
        ({"model.dropout": 0.5}, True),
        ({"model.width": 8}, False),
        ({"seed": 5, "model.layers": 1}, False),
    ],
)
def test_a_fork_is_advised_only_where_one_is_accepted(given, forks):
    stored = tiny.recipe("1x1x1").in_force()
    with pytest.raises(InputError, match="another run") as caught:
        resume.refuse_another_run(stored, given)
    assert ("--fork" in str(caught.value)) == forks
    if forks:
        origin.from_fork(stored, given)


def test_a_setting_that_was_left_to_its_default_is_not_called_unused():
    assert resume.changes({}, {"parallel.unroll": 1}) == {"parallel.unroll": "unset -> 1"}
