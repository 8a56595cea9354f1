"""One turn as the model would say it: where the template puts it, and whether it and its cause are there whole."""

import bisect
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from jaxhp.data.chat.messages import REASONING, Span, Turn, function_of, with_function
from jaxhp.data.chat.template import ASK, ChatTemplate, Message, TemplateError, Variables, to_json
from jaxhp.data.formats.fields import parsed

_TAG = "Zq9{}x"  # no template trims, escapes or splits it
_TAGS = re.compile(r"Zq9(\d+)x")
_THINK = re.compile(r"</?think>")
_EMPTY_THOUGHT = "<|channel>thought\n<channel|>"
_PART_OF_A_MARKER = re.compile(r"[<\[][^<>\[\]\s]{0,30}\Z")


class Place(NamedTuple):
    """Where a turn is in a text. Each position is at or after the one before."""

    opening: int  # after the last text of the messages before it; only the template's own words follow
    start: int  # of its targets, which is after the generation prompt
    core: int  # of the first thing that the message holds
    stop: int
    masked: tuple[Span, ...] = ()  # counted from `core`

    def moved(self, by: int) -> "Place":
        return Place(self.opening + by, self.start + by, self.core + by, self.stop + by, self.masked)

    def targets(self) -> list[Span]:
        bounds = [self.start, *(self.core + bound for span in self.masked for bound in span), self.stop]
        return list(zip(bounds[::2], bounds[1::2], strict=True))


class LeftOut(Exception):
    """A turn cannot be trained on. The text says why, to follow "as".

    Args:
      lasts: whether the same goes for all later turns.
    """

    def __init__(self, reason: str, lasts: bool = False) -> None:
        super().__init__(reason)
        self.lasts = lasts


class Renderer:
    """Renders parts of one conversation."""

    def __init__(self, template: ChatTemplate, variables: Variables) -> None:
        self._template, self._variables = template, variables

    def text(self, turns: list[Turn]) -> str:
        """The text that ends with the last of `turns`."""
        return self._prompt_and_text([turn.message for turn in turns])[1]

    def locate(self, turns: list[Turn], unchecked: int) -> tuple[str, Place]:
        """That text, and where the last turn is. Raises LeftOut if the template drops any of it, or of its cause.

        Args:
          unchecked: how many of the turns before the last one have not been looked for in an earlier prompt.
        """
        turn, messages = turns[-1], [one.message for one in turns]
        if unreadable := next((one.unreadable for one in turns[-1 - unchecked :] if one.unreadable), None):
            raise LeftOut(f"{unreadable} cannot be given to a template", lasts=True)
        prompt, text = self._prompt_and_text(messages)
        if prompt and (start := self._end_of_prompt(prompt, text)) is not None:
            opening = len(prompt) - self._check_cause(messages[:-1], unchecked)
        else:  # no prompt asks for it, or what precedes it is rendered in another way once it follows
            self._check_cause(messages[:-1], unchecked, reply=turn.message)
            opening = start = self._end_of_header(messages, text)
        core = start + _first_held(turn.message, text[start:])
        return text, Place(max(min(opening, start), 0), start, core, len(text), self._masked(turns, text, core))

    def _render(self, messages: list[Message], asks: bool = False) -> str:
        return self._template.render(messages, self._variables, asks)

    def _prompt_and_text(self, messages: list[Message]) -> tuple[str, str]:
        """The prompt that asks for the last message, if that is a reply, and the text with that message."""
        text = self._render(messages)
        prompt = self._render(messages[:-1], asks=True) if messages[1:] and messages[-1]["role"] == "assistant" else ""
        # Gemma 4's puts this in the prompt, so that every reply follows it, but not before a reply that it is given.
        if prompt[(same := agreement(prompt, text)) :] == _EMPTY_THOUGHT:
            return prompt, prompt + text[same:]
        spoken = [message for message in messages if message["role"] != "system"]
        # Mistral's template puts the system's text into the user's turn, but only while that is the last.
        if not text.startswith(prompt) and 1 < len(spoken) < len(messages):
            with suppress(TemplateError):
                bare_prompt, bare_text = self._prompt_and_text(spoken)
                if text == bare_text and text.startswith(bare_prompt):
                    return prompt, prompt + text.removeprefix(bare_prompt)
        return prompt, text

    def _header(self) -> str:
        """What the generation prompt adds."""
        asking = self._render([ASK], asks=True)
        return asking[agreement(self._render([ASK]), asking) :]

    def _end_of_prompt(self, prompt: str, text: str) -> int | None:
        """The prompt may go on to begin the reply, as with <think>, and this reply may begin otherwise."""
        same = agreement(prompt, text)
        return same if same == len(prompt) or same > len(prompt) - len(self._header()) else None

    def _end_of_header(self, messages: list[Message], text: str) -> int:
        """After as much of the generation prompt as comes last before the place where another reply would differ."""
        if messages[-1]["role"] != "assistant":  # which has no prompt, and so begins with its content
            return agreement(text, self._render([*messages[:-1], messages[-1] | {"content": _TAG}]))
        other = self._render([*messages[:-1], {"role": "assistant", "content": _TAG}])
        body, header = agreement(text, other), self._header()
        beginnings = [header, *(header[: mark.start()] for mark in re.finditer("(?<=.)<", header, re.DOTALL))]
        found, length = max((text.rfind(beginning, 0, body), len(beginning)) for beginning in beginnings)
        if found < 0:
            raise TemplateError(
                "the chat template does not begin an assistant's turn with its generation prompt, so the turn's "
                "tokens cannot be told apart. Change the conversation or the template."
            )
        return found + length

    def _check_cause(self, messages: list[Message], unchecked: int, reply: Message | None = None) -> int:
        """Tags what a turn answers, and looks for the tags in its prompt, or else in the text that ends with `reply`.

        Returns how many characters follow the last tag.
        """
        names: list[str] = []

        def tagged(text: str, name: str, at_both_ends: bool = False) -> str:
            if not text.strip():
                return text
            names.extend([name] * (1 + at_both_ends))
            body, first, last = text.rstrip(), _TAG.format(len(names) - 2), _TAG.format(len(names) - 1)
            return f"{first if at_both_ends else ''}{body}{last}{text[len(body) :]}"

        def renamed(items: list[dict], name: str) -> list[dict]:
            return [with_function(item, name=tagged(str(function_of(item).get("name", "")), name)) for item in items]

        def with_tags(message: Message) -> Message:
            if calls := message.get("tool_calls"):
                return message | {"tool_calls": renamed(calls, "an earlier tool call")}
            role, content = message["role"], message["content"]
            if role == "assistant":  # whose reasoning is not meant to stay
                is_reasoning = not content.rpartition("</think>")[2].strip()
                return message if is_reasoning else message | {"content": tagged(content, "an earlier reply")}
            return message | {"content": tagged(content, f"a turn of the role {role}", at_both_ends=True)}

        checked, variables = len(messages) - unchecked, dict(self._variables)
        if not reply or reply["role"] == "assistant":
            told = "".join(message["content"] for message in messages if message["role"] in ("system", "developer"))
            tools = variables.get("tools") or []
            if not all(str(function_of(tool).get("name", "")) in told for tool in tools):
                variables["tools"] = renamed(tools, "the tools")
            if isinstance(documents := variables.get("documents"), list):
                variables["documents"] = [
                    one | {"text": tagged(one["text"], "the documents")} if _has_text(one) else one for one in documents
                ]
        marked = [*messages[:checked], *map(with_tags, messages[checked:]), *([reply] if reply else [])]
        prompt = self._template.render(marked, variables, asks=not reply)
        found = {int(tag[1]): tag.end() for tag in _TAGS.finditer(prompt)}
        if dropped := next((name for number, name in enumerate(names) if number not in found), None):
            raise LeftOut(f"the chat template drops {dropped}", lasts=True)
        return len(prompt) - max(found.values(), default=0)

    def _masked(self, turns: list[Turn], text: str, core: int) -> tuple[Span, ...]:
        """Each masked part begins where the text changes if the part does."""
        *earlier, turn = turns
        content, spans, reached = turn.message["content"], [], 0
        for start, stop in sorted(turn.masked):
            part = content[(start := max(start, reached)) : stop]
            reached = max(stop, reached)
            if not part.strip():
                continue
            start += len(part) - len(part.lstrip())
            changed = turn.message | {"content": f"{content[:start]}\0{content[start:]}"}
            at = common_length(text, self.text([*earlier, Turn(changed, True)]))
            if not text.startswith(part.strip(), at):
                raise LeftOut("the chat template changes a masked part")
            before = common_length(part[: len(part) - len(part.lstrip())][::-1], text[min(core, at) : at][::-1])
            spans.append((at - before - core, at + common_length(part.lstrip(), text[at:]) - core))
        return tuple(spans)


def _has_text(document: object) -> bool:
    return isinstance(document, dict) and isinstance(document.get("text"), str)


def _first_held(message: Message, text: str) -> int:
    """Where in `text` the first thing that the message holds is. Raises LeftOut unless each has a place of its own."""
    first = len(text)
    for piece, name in sorted(_held(message), key=lambda held: -len(held[0])):
        spellings = (piece, to_json(piece)[1:-1], json.dumps(piece)[1:-1], repr(piece)[1:-1])
        if not (spelling := next((one for one in spellings if one in text), None)):
            raise LeftOut(f"the chat template drops or changes {name}")
        first = min(first, text.index(spelling))
        text = text.replace(spelling, "\0" * len(spelling), 1)
    return first if first < len(text) else 0


def _held(message: Message) -> Iterator[tuple[str, str]]:
    """Each text that a message holds, and what it is. Templates may trim them, and space <think> in their own way."""
    thoughts = [message.get(key) for key in (*REASONING, "thought", "tool_plan")]
    thoughts = [thought for number, thought in enumerate(thoughts) if thought not in thoughts[:number]]
    functions = [function_of(call) for call in message.get("tool_calls", [])]
    *inline, reply = _THINK.split(message["content"])
    values = {
        "the reply's text": [reply],
        "reasoning": [inline, [_THINK.split(one) if isinstance(one, str) else one for one in thoughts]],
        "a tool call": [[one["name"], one.get("arguments", parsed(one.get("parameters")))] for one in functions],
    }
    return ((piece, name) for name, value in values.items() for text in _texts(value) if (piece := text.strip()))


def _texts(value: object) -> Iterator[str]:
    """Without true, false and null, which templates spell in several ways."""
    if isinstance(value, dict | list):
        for inner in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(inner)
    elif not isinstance(value, bool | None):
        yield str(value)


def common_length(one: str, other: str) -> int:
    if other.startswith(one):
        return len(one)
    return bisect.bisect(range(1, len(one) + 1), False, key=lambda length: not other.startswith(one[:length]))


def agreement(one: str, other: str) -> int:
    """How far `other` begins as `one` does. The `<t` of <think> and <tool_call> is no agreement."""
    if (length := common_length(one, other)) == len(one):
        return length
    partial = _PART_OF_A_MARKER.search(one, max(length - 31, 0), length)
    return partial.start() if partial else length
