"""How raw inputs are read."""

from dataclasses import dataclass
from typing import Literal

from jaxhp.base.config.settings import DataSettings
from jaxhp.data.formats.fields import is_conversation

# What an example is: a window of text or of conversations, a chosen and a rejected sequence, or a prompt to reply to.
Form = Literal["windows", "pairs", "prompts"]


@dataclass(frozen=True)
class Reading:
    """The `data.` settings that decide the tokens of raw inputs."""

    field: str = "text"
    start_token: bool = False
    template_date: str | None = None
    as_released: bool = False  # as version 0.1.0 read them, for a run that it began
    form: Form = "windows"

    @classmethod
    def of(cls, settings: DataSettings, as_released: bool = False, form: Form = "windows") -> "Reading":
        return cls(settings.field, bool(settings.start_token), settings.template_date, as_released, form)

    @property
    def has_default_field(self) -> bool:
        return self.field == "text"

    def is_conversation(self, record: dict) -> bool:
        was_text = self.as_released and isinstance(record.get(self.field), str)
        return not was_text and is_conversation(record, self.field)
