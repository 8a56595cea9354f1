"""Alpaca's records, as messages."""

from jaxhp.data.formats.fields import parsed, shown


def with_messages(record: dict) -> dict:
    """The record with its `history`, `instruction`, `input` and `output` in `messages`.

    Raises ValueError, whose text continues a sentence that names the line.
    """
    question = [_text(record, "instruction")]
    if record.get("input") is not None:
        question.append(_text(record, "input"))
    rounds = [*_history(record), ["\n\n".join(filter(str.strip, question)), _text(record, "output")]]
    messages = [
        {"role": role, "content": text}
        for texts in rounds
        for role, text in zip(("user", "assistant"), texts, strict=True)
    ]
    return record | {"messages": messages}


def questions_of(record: dict) -> list[dict]:
    """Its messages up to the output, which it need not have."""
    return with_messages(record | {"output": ""})["messages"][:-1]


def _text(record: dict, name: str) -> str:
    if not isinstance(text := record[name], str):
        raise ValueError(f"{name} is {shown(text)}, not a string. Mend or remove it.")
    return text


def _history(record: dict) -> list[list[str]]:
    history = parsed(record.get("history") or [])
    if not isinstance(history, list) or not all(map(_is_round, history)):
        raise ValueError(f"history is {shown(history)}, not a list of [instruction, output] pairs of strings.")
    return history


def _is_round(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value)
