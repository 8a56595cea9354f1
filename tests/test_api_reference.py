"""docs/api.md has a section for every public name, which names all its parameters and members."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
from flax import nnx
from pydantic import BaseModel

import jaxhp
from jaxhp.run.load.language_model import LanguageModel
from jaxhp.run.train import Result
from jaxhp.tools.replay.replay import Replay
from jaxhp.tools.verify.verify import Verification

PAGE = (Path(__file__).parents[1] / "docs/api.md").read_text()
SECTIONS = dict(re.findall(r"^### `([\w.]+)`\n(.*?)(?=^#|\Z)", PAGE, re.MULTILINE | re.DOTALL))

PUBLIC = {name: getattr(jaxhp, name) for name in jaxhp.__all__ if name != "layers"}
PUBLIC |= {f"layers.{name}": getattr(jaxhp.layers, name) for name in jaxhp.layers.__all__}
PUBLIC |= {returned.__name__: returned for returned in (Result, Verification, Replay, LanguageModel)}

CALL_FOR_USERS = {"training", "step", "layer", "positions", "dropout", "report"}
USED_BY_THE_TRAINER = {
    "CustomGPT": {"replaced", "builder"},
    "Call": {*vars(jaxhp.Call), *jaxhp.Call.__annotations__} - CALL_FOR_USERS,
    "Max": {"largest"},
    "GatedDeltaNet": {"kept_bytes"},
    "AttentionShape": {"key_heads", "kept_bytes", "workspace_bytes"},
    "Embed": {"dtype"},
    "Experts": {"rows", "arrivals"},
    "TokenEmbedding": {"add_adapter", "table"},
    "Logits": {"chunks"},
}
FOR_THE_ENGINE = {
    "fp32_params",
    "takes_adapter",
    "has_loops",
    "runs_user_code",
    "wraps_module",
    "writes_stream",
    "deterministic",
    "trained_steps",
    "writer",
}  # of any layer


def parameters(function):
    return set(inspect.signature(function).parameters) - {"self"}


def words_to_document(value):
    """A function's parameters, or a class's fields, public members and the parameters of its methods."""
    if not inspect.isclass(value):
        return parameters(value)
    if issubclass(value, BaseModel):
        return set(value.model_fields)
    internal = FOR_THE_ENGINE | USED_BY_THE_TRAINER.get(value.__name__, set())
    members = {name for name in vars(value) if not name.startswith("_")} - internal
    words = set(members)
    for name in members:
        member = getattr(value, name)
        if inspect.isfunction(member) or inspect.ismethod(member):
            words |= parameters(member)
    if dataclasses.is_dataclass(value):
        words |= {field.name for field in dataclasses.fields(value)} - internal
    if issubclass(value, nnx.Module):
        words |= parameters(value.__call__) | (parameters(value.__init__) - {"args", "kwargs"})
    return words


def test_the_page_has_a_section_for_each_public_name_and_no_other():
    assert sorted(SECTIONS) == sorted(PUBLIC)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_section_names_every_parameter_and_member(name):
    code = " ".join(re.findall(r"`+([^`]+)`+", SECTIONS[name]))
    assert words_to_document(PUBLIC[name]) - set(re.findall(r"\w+", code)) == set()


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_docstring(name):
    docstring = PUBLIC[name].__doc__
    assert docstring
    assert not docstring.startswith(f"{name}(")  # a dataclass without one is given its signature
