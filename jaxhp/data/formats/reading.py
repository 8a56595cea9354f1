"""How raw inputs are read."""

from dataclasses import dataclass

from jaxhp.base.config.settings import DataSettings
from jaxhp.data.formats.fields import is_conversation


@dataclass(frozen=True)
class Reading:
    """The `data.` settings that decide the tokens of raw inputs."""

    field: str = "text"
    start_token: bool = False
    template_date: str | None = None
    as_released: bool = False  # as version 0.1.0 read them, for a run that it began

    @classmethod
    def of(cls, settings: DataSettings, as_released: bool = False) -> "Reading":
        return cls(settings.field, bool(settings.start_token), settings.template_date, as_released)

    def is_conversation(self, record: dict) -> bool:
        was_text = self.as_released and isinstance(record.get(self.field), str)
        return not was_text and is_conversation(record, self.field)
