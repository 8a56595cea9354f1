"""A model's chat template, and what rendering small conversations tells of it."""

import datetime
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from jaxhp.base.errors import InputError, first_line
from jaxhp.data.tokenizers.tokenizer import Tokenizer

Message = dict[str, Any]
Variables = Mapping[str, Any]  # what a template gets besides the messages, such as `tools` and `enable_thinking`

ASK: Message = {"role": "user", "content": "Ask"}


class TemplateError(ValueError):
    """The template cannot render a conversation. Its text continues a sentence that names the place."""


class ChatTemplate:
    """A tokenizer's template, run in Jinja's sandbox with the names that transformers gives it.

    Args:
      date: the day that the template is told it is, as 2026-01-31. The default is today.
    """

    def __init__(self, tokenizer: Tokenizer, date: str | None = None) -> None:
        self.tokenizer = tokenizer
        day = datetime.date.fromisoformat(date) if date else datetime.date.today()
        jinja = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _Generation]
        )
        jinja.filters["tojson"] = to_json
        jinja.globals |= {"raise_exception": _refuse, "strftime_now": day.strftime, **tokenizer.special_tokens}
        try:
            self._templates = {name: jinja.from_string(text) for name, text in tokenizer.chat_templates.items()}
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"the chat template of {tokenizer.name} is broken at line {error.lineno}: {error}"
            ) from None

    def end_of_turn(self) -> int | None:
        """The special token that closes the assistant's turns, if one does. With no template, that is end-of-text."""
        if not self._templates:
            return self.tokenizer.eot
        return next(filter(self.tokenizer.added.get, self.tokenizer.encode(self._after_reply).tolist()), None)

    @cached_property
    def closer(self) -> str:
        """The text of `end_of_turn`."""
        return "" if (token := self.end_of_turn()) is None else self.tokenizer.decode([token])

    @cached_property
    def ending(self) -> str:
        """What follows the last turn's closer and the white space after it, as end-of-text does in Phi-3's."""
        return self._after_reply.partition(self.closer)[2].lstrip() if self.closer else ""

    @cached_property
    def _after_reply(self) -> str:
        with suppress(TemplateError):
            return self.render([ASK, {"role": "assistant", "content": "Reply"}], {}).rpartition("Reply")[2]
        return ""

    def has_rendered(self, prompt: str) -> bool:
        """Whether a prompt is in the template's form already: it has the words that follow a user's text."""
        return bool(self._after_asking) and self._after_asking in prompt

    @cached_property
    def _after_asking(self) -> str:
        with suppress(TemplateError):
            return self.render([ASK], {}, asks=True).rpartition(ASK["content"])[2].partition("<think>")[0].strip()
        return ""

    @cached_property
    def argument_forms(self) -> set[type]:
        """Which of `str` and `dict` a tool call's arguments may have, and come out neither quoted nor as Python's."""
        forms: set[type] = set()
        tool = {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}
        for arguments in '{"side":"north"}', {"side": "north"}:
            call = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": arguments}}
            messages = [ASK, {"role": "assistant", "content": "", "tool_calls": [call]}]
            with suppress(TemplateError):
                text = self.render(messages, {"tools": [{"type": "function", "function": tool}]})
                if "north" in text and (str(arguments) in text) == isinstance(arguments, str):
                    forms.add(type(arguments))
        return forms

    def render(self, messages: list[Message], variables: Variables, asks: bool = False) -> str:
        """`asks` adds the generation prompt."""
        if not self._templates:
            raise TemplateError(
                f"the tokenizer {self.tokenizer.name} has no chat template. Start from an instruction-tuned model, or "
                "name as the tokenizer a folder that has a chat_template.jinja beside the tokenizer's files."
            )
        usual = "tool_use" if variables.get("tools") and "tool_use" in self._templates else "default"
        if (name := str(variables.get("chat_template") or usual)) not in self._templates:
            raise TemplateError(f"none of the chat templates of {self.tokenizer.name} is named {name[:40]!r}.")
        given = {"tools": None, "documents": None, **variables, "messages": messages, "add_generation_prompt": asks}
        try:
            return self._templates[name].render(given)
        except Exception as error:  # a template may fail as any Python expression can
            raise TemplateError(f"the chat template refuses this conversation: {first_line(error, 200)}") from None


class _Generation(ext.Extension):
    """`{% generation %}` marks the assistant's text for transformers' own masks. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML's characters and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
