"""A record's conversation, in the one form that templates take, and what the record says about its training.

A malformed record raises ValueError, whose text continues a sentence that names the line.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jaxhp.data.chat.template import ChatTemplate, Message, Variables, to_json
from jaxhp.data.formats.fields import MEDIA, RECORD_MARKS, has_messages, messages_field, parsed, shown

Span = tuple[int, int]  # start and stop

_RESULTS = ("tool", "function", "ipython")
ROLES = ("system", "developer", "user", "assistant", *_RESULTS)
REASONING = ("reasoning_content", "thinking", "reasoning")  # transformers takes each for the others
_OTHER_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model"), "assistant"
)
_MARKS = (*RECORD_MARKS, "training", "trainable", "loss", "loss_mask", "step_loss_mask", "loss_scale")
_SPELLED = {"true": True, "false": False, "1": 1, "0": 0, "nan": None}  # as tables and pandas leave them
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


@dataclass
class Turn:
    message: Message
    is_trained: bool
    masked: list[Span] = field(default_factory=list)  # of its content
    unreadable: str | None = None  # what it holds that no template can be given


class Conversation(NamedTuple):
    turns: list[Turn]
    variables: Variables


def read_conversation(record: dict, text_field: str, template: ChatTemplate, reply: str | None = None) -> Conversation:
    """`reply` names a field that follows `prompt` as a completion does, whatever else the record has."""
    name = None if reply else messages_field(record, text_field)
    turns = _turns(record, name, template) if name else _turns(record, reply or "completion", template, "assistant")
    # A column of replies, such as `chosen`, has its questions in `prompt`.
    if not name or (record.get("prompt") and name != "prompt" and all(one.message["role"] != "user" for one in turns)):
        turns[:0] = (replace(turn, is_trained=False) for turn in _turns(record, "prompt", template, "user"))
    if system := record.get("system"):
        opening = _turn({"role": "system", "content": system}, "system", template)
        told = [turn.message["content"] for turn in turns if turn.message["role"] == "system"]
        if told and not any(opening.message["content"].strip() in text for text in told):
            raise ValueError("its system field and its system turn differ. Keep one.")
        turns[:0] = [] if told else [opening]
    if turns:
        first = turns[0].message  # the template adds the start token
        if not turns[0].masked and template.tokenizer.start:
            first["content"] = first["content"].removeprefix(template.tokenizer.decode(template.tokenizer.start))
        if media := next((name for name in MEDIA if record.get(name)), None):
            turns[0].unreadable = f"the field {media}"
    return Conversation(turns, _variables(record))


def without_replies(record: dict, name: str) -> list:
    """The messages in that field, as they are written, without the assistant's turns that end them."""
    if not isinstance(messages := parsed(record[name]), list):
        raise ValueError(f"{name} is {shown(messages)}, not a list.")
    for count in range(len(messages), 0, -1):
        if _with_usual_names(parsed(messages[count - 1]), f"message {count} of {name}")["role"] != "assistant":
            return messages[:count]
    return []


def is_wanted(record: dict) -> bool:
    """Whether the record as a whole is to be trained on."""
    return _mark({name: record.get(name) for name in RECORD_MARKS}, "the record") is not False


def _is_bare(tool: dict) -> bool:
    """As ShareGPT's files give a function. Most templates take only OpenAI's form."""
    return "name" in tool and tool.keys().isdisjoint(("type", "function", "input_schema"))


def _as_served(function: dict) -> dict:
    return {"type": "function", "function": function}


def _variables(record: dict) -> Variables:
    tools = parsed(record.get("tools") or None) or None
    if functions := None if tools else parsed(record.get("functions")):  # OpenAI's older form
        tools = functions
    if tools and not (isinstance(tools, list) and all(isinstance(parsed(tool), dict) for tool in tools)):
        raise ValueError(f"tools is {shown(tools)}, not a list of objects.")
    if tools:
        tools = [_as_served(tool) if functions or _is_bare(tool) else tool for tool in map(parsed, tools)]
    options = parsed(record.get("chat_template_kwargs")) or {}
    if not isinstance(options, dict):
        raise ValueError(f"chat_template_kwargs is {shown(options)}, not an object.")
    return {"tools": tools} | {name: value for name, value in options.items() if value is not None}


def _turns(record: dict, name: str, template: ChatTemplate, role_of_text: str | None = None) -> list[Turn]:
    value = record[name]
    if role_of_text and isinstance(value, str) and not has_messages(record, name):
        return [_turn({"role": role_of_text, "content": value}, name, template)]
    if not isinstance(messages := parsed(value), list):
        raise ValueError(f"{name} is {shown(value)}, not {'a string or ' if role_of_text else ''}a list.")
    return [_turn(parsed(one), f"message {number} of {name}", template) for number, one in enumerate(messages, 1)]


def _turn(given: object, name: str, template: ChatTemplate) -> Turn:
    message = _with_usual_names(given, name)
    is_assistant, mark = message["role"] == "assistant", _mark(message, name)
    # OpenAI's `weight` is only for the assistant, so on other turns it asks for nothing.
    is_trained = mark is not False if is_assistant else bool(_mark(message | {"weight": None}, name))
    turn = Turn(message, is_trained)
    _read_content(turn, name)
    if (reasoning := next((message[key] for key in REASONING if key in message), None)) is not None:
        message.setdefault("thinking", reasoning)
        message["reasoning_content"] = reasoning
    if calls := parsed(message.pop("tool_calls", None)):
        if not isinstance(calls, list):
            raise ValueError(f"the tool_calls of {name} are {shown(calls)}, not a list.")
        message["tool_calls"] = [_call(parsed(call), name, template) for call in calls]
    if is_assistant and template.closer and (text := message["content"].rstrip()).endswith(template.closer):
        message["content"] = text.removesuffix(template.closer)  # the template adds it
    return turn


def _with_usual_names(given: object, name: str) -> Message:
    """From ShareGPT's names, and OpenAI's older ones."""
    # Tables give every message the same fields, with null for those that it lacks.
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    for usual, other in ("role", "from"), ("content", "value"), ("content", "refusal"):
        if other in message and not message.get(usual):
            message[usual] = message.pop(other)
    if "role" not in message:
        raise ValueError(f"{name} is {shown(given, 60)}, not an object with a role and a content.")
    if message["role"] == "function_call":
        message |= {"role": "assistant", "content": "", "function_call": message.get("content")}
    message["role"] = _OTHER_ROLES.get(str(message["role"]), message["role"])
    if message["role"] not in ROLES:
        raise ValueError(f"{name} has the role {shown(message['role'])}. It must be one of {', '.join(ROLES)}.")
    if (calls := parsed(message.get("function_call"))) and not message.get("tool_calls"):
        functions = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
    return message


def _read_content(turn: Turn, name: str) -> None:
    """Makes the content a string. Parts that are reasoning or tool calls go to those fields."""
    message = turn.message
    holds_more = any(message.get(key) for key in ("tool_calls", *REASONING))
    text, marks = "", []
    for part in _parts(message.get("content", "" if holds_more else None), message["role"], name):
        kind, mark = _kind(part), _mark(part, f"a part of {name}")
        value = next((part[key] for key in ("text", "value", "content", kind) if part.get(key) is not None), None)
        marks.append(mark)
        if kind in _TEXT_PARTS and isinstance(value, str):
            if mark is False:
                turn.masked.append((len(text), len(text) + len(value)))
            text += value
        elif mark is False and turn.is_trained:
            turn.unreadable = f"a masked part of type {kind}"
        elif kind in REASONING and isinstance(value, str):
            message["reasoning_content"] = message.get("reasoning_content", "") + value
        elif kind in ("tool_call", "tool_use"):
            function = parsed(value) or {"name": part.get("name"), "arguments": part.get("input")}
            call = {"type": "function", "function": function} | ({"id": part["id"]} if "id" in part else {})
            message["tool_calls"] = [*message.get("tool_calls", []), call]
        else:
            turn.unreadable = f"a part of type {kind}"
    message["content"] = text
    turn.masked += _masked_ranges(message, name)
    if (set(marks) == {False} or turn.masked == [(0, len(text))]) and not holds_more:
        turn.is_trained = False


def _parts(content: object, role: str, name: str) -> list[dict]:
    given: list = content if isinstance(content, list) else [content]
    parts = [{"text": part} if isinstance(part, str) else part for part in given]
    is_text = isinstance(content, str) or (given and all(_kind(part) in _TEXT_PARTS for part in given))
    if role in _RESULTS and content is not None and not is_text:
        return [{"text": to_json(content)}]
    if isinstance(content, dict) or not all(map(_kind, parts)):
        raise ValueError(f"the content of {name} is {shown(content)}, not text. Mend or remove the line.")
    return parts


def _kind(part: object) -> str | None:
    if not isinstance(part, dict):
        return None
    return str(part.get("type") or "") or ("text" if "text" in part else None)


def _masked_ranges(message: Message, name: str) -> list[Span]:
    """Axolotl's `train_detail`, whose ranges include their last character."""
    try:
        ranges = message.get("train_detail") or message.get("training_detail") or []
        return [(int(one["begin_offset"]), int(one["end_offset"]) + 1) for one in ranges if not one["train"]]
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"each train_detail of {name} needs begin_offset, end_offset and train.") from None


def _mark(holder: dict, name: str) -> bool | None:
    """Whether it asks to be trained on. None if it does not say."""
    given = {key: _SPELLED.get(str(holder[key]).lower(), holder[key]) for key in _MARKS if key in holder}
    marks = {key: value for key, value in given.items() if value is not None}
    if not isinstance(marks.get("label", True), bool):  # a class's name or number
        del marks["label"]
    for key, value in marks.items():
        if value not in (0, 1):
            raise ValueError(f"the {key} of {name} is {shown(value)}, but must be 0 or 1, or false or true.")
    if holder.get("masked") is True:
        return False
    return all(marks.values()) if marks else None


def function_of(call_or_tool: dict) -> dict:
    """The object with its name."""
    function = call_or_tool.get("function")
    return function if isinstance(function, dict) else call_or_tool


def with_function(call_or_tool: dict, **changes: object) -> dict:
    function = function_of(call_or_tool)
    return call_or_tool | (changes if function is call_or_tool else {"function": function | changes})


def _call(call: object, name: str, template: ChatTemplate) -> dict:
    """With its arguments as an object or as JSON, whichever the template encodes once."""
    if not isinstance(call, dict) or not isinstance(function_of(call).get("name"), str):
        raise ValueError(f"a tool call of {name} is {shown(call, 60)}, not an object with a function's name.")
    arguments, forms = function_of(call).get("arguments"), template.argument_forms
    if isinstance(arguments, str) and str not in forms:
        return with_function(call, arguments=parsed(arguments or "{}"))
    if isinstance(arguments, dict) and forms == {str}:
        return with_function(call, arguments=to_json(arguments))
    return call
