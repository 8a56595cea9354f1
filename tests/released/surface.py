"""Describes what a user's program can call: the public names with their signatures, and every setting."""

import dataclasses
import inspect

import jaxhp
from jaxhp.base.config.flat import FIELDS
from jaxhp.core.precision.policy import Rule
from jaxhp.run.load.language_model import Evaluation, LanguageModel
from jaxhp.run.train import Result

# Users never import these, but public functions return them.
RETURNED = {"train()": Result, "load()": LanguageModel, "load().evaluate()": Evaluation, "dtype_policy()[name]": Rule}


def parameters(function):
    return [
        {"name": p.name, "kind": p.kind.name} | ({} if p.default is p.empty else {"default": repr(p.default)})
        for p in inspect.signature(function).parameters.values()
    ]


def members(cls):
    """The parameters of each public method. An attribute has None."""
    found = dict.fromkeys(field.name for field in dataclasses.fields(cls)) if dataclasses.is_dataclass(cls) else {}
    for name in vars(cls):
        if not name.startswith(("_", "model_")):
            member = getattr(cls, name)
            found[name] = parameters(member) if inspect.isfunction(member) or inspect.ismethod(member) else None
    return found


def python_names():
    found = {}
    for name in jaxhp.__all__:
        value = getattr(jaxhp, name)
        is_class = inspect.isclass(value)
        found[name] = (
            parameters(value) if (callable(value) and not is_class) or dataclasses.is_dataclass(value) else None
        )
        if is_class:
            found |= {f"{name}.{member}": signature for member, signature in members(value).items()}
    for name, cls in RETURNED.items():
        found |= {f"{name}.{member}": signature for member, signature in members(cls).items()}
    return found


def describe():
    return {
        "python": python_names(),
        "settings": {key: field.default for key, field in FIELDS.items()},
    }
