"""How a setting is declared: its type, default, help and rules. `rules.Binding` and `rules.Rules` explain those."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Self, Unpack

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from jaxhp.base.config.keys import setting_error
from jaxhp.base.config.rules import Binding, Declaration, Rules, Value

# Far past any real run. Beyond them, merely describing the model could take minutes or all memory.
MAX_LAYERS, MAX_WIDTH, MAX_MLP_WIDTH, MAX_EXPERTS = 2**11, 2**17, 2**20, 2**16
MAX_CONTEXT, MAX_VOCAB, MAX_BATCH, MAX_DEVICES = 2**22, 2**24, 2**22, 2**20


def as_number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str) and (power := re.fullmatch(r"2(?:\^|\*\*)(-?\d{1,3})", value)):
        return 2 ** int(power[1])
    return value


def _text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _not_empty(value: str) -> str:
    if not value:
        raise ValueError("should not be empty")
    return value


def as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(as_number)]
Natural = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(as_number)]
Positive = Annotated[float, Field(gt=0, lt=2.0**127), BeforeValidator(as_number)]
NonNegative = Annotated[float, Field(ge=0, lt=2.0**127), BeforeValidator(as_number)]
Ratio = Annotated[float, Field(ge=1, le=1e6), BeforeValidator(as_number)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(as_number)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_text)]
Texts = Annotated[list[Text], BeforeValidator(as_list)]
# `min_length` takes only valid UTF-8, which a file's name need not be.
FileName = Annotated[str, AfterValidator(_not_empty), BeforeValidator(_text)]
FileNames = Annotated[list[FileName], BeforeValidator(as_list)]


NOT_STORED, FREE = Binding.NOT_STORED, Binding.FREE
BINDS_SCALE, BINDS_DATA = Binding.BINDS_SCALE, Binding.BINDS_DATA
BINDS_RUN, BINDS_TRAINED, BINDS_WEIGHTS = Binding.BINDS_RUN, Binding.BINDS_TRAINED, Binding.BINDS_WEIGHTS


def setting(default: Value, help: str, binding: Binding, most: int | None = None, **stated: Unpack[Rules]) -> Any:
    """Declares a setting, up to `most` if it is a size. Like pydantic's `Field`, it passes for a value of any type."""
    field: Any = Field(default=default, description=help, le=most)
    field.metadata.append(Declaration(binding, stated))
    return field


def section(settings: type["Section"], **stated: Unpack[Rules]) -> Any:
    """Declares a group of settings, with the rules that they share."""
    field: Any = Field(default_factory=settings)
    field.metadata.append(Declaration(FREE, stated))
    return field


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise setting_error(error, Section.root) from None


class Section(BaseModel):
    """A group of settings. A bad value or an unknown name raises `InputError`, when it is built and when assigned."""

    root: ClassVar[type[BaseModel]]  # the group of all settings, by whose keys errors name them

    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    def __init__(self, /, **settings: Any) -> None:
        with _as_input_error():
            super().__init__(**settings)

    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]  # nested sections need not go through it

    def __setattr__(self, name: str, value: object) -> None:
        with _as_input_error():
            super().__setattr__(name, value)

    @classmethod
    def model_validate(cls, obj: object, **options: Any) -> Self:
        with _as_input_error():
            return super().model_validate(obj, **options)
