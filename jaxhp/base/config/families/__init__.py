"""The families of the built-in GPT. Each is one `Family` record, in the module of its kin."""

from typing import TYPE_CHECKING, Literal

from jaxhp.base.config.families import deepseek, gemma, llama, openai, qwen
from jaxhp.base.config.families.record import Family

FAMILIES: dict[str, Family] = {
    family.name: family for kin in (openai, llama, qwen, gemma, deepseek) for family in kin.FAMILIES
}

if TYPE_CHECKING:
    FamilyName = str
else:
    FamilyName = Literal[*FAMILIES]

__all__ = ["FAMILIES", "Family", "FamilyName"]
