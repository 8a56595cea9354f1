"""The values that a table's cells spell. A table has no types, so a cell is text unless its column says otherwise."""

import ast
import json
import re
import warnings
from contextlib import suppress

from jaxhp.data.formats.fields import LISTS, RECORD_MARKS, SIDES, TEXTS, are_messages, is_conversation, is_one_message

_EXCEL_CELL = 32_767  # characters, past which Excel drops the rest
_MARKS = {"": None, "true": True, "false": False, "0": 0, "1": 1, "0.0": 0, "1.0": 1, "0,0": 0, "1,0": 1}
_LIKE_MESSAGES = re.compile(r"""\s*\[\s*'?\{.*?["'](role|from)["']\s*:""", re.DOTALL)
_WORDS = {"None": "null", "nan": "null", "True": "true", "False": "false"}
_TOKEN = re.compile(
    r"""\s*+(?:
        (?P<string>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")
      | (?P<number>-?\d++(?:\.\d*+)?(?:e[-+]?\d++)?)
      | (?P<word>None|nan|True|False)
      | (?P<array>array\(|(?:,\s*+dtype=\w++)?\))
      | (?P<opening>[\[{]) | (?P<closing>[\]}]) | (?P<between>[,:])
    )""",
    re.VERBOSE,
)


def typed(cells: dict[str, str], has_marks: bool) -> dict:
    """The record that a row stands for. Raises ValueError, whose text continues a sentence that names the line."""
    record = {
        name: _mark(cell) if has_marks and name in RECORD_MARKS else _value(name, cell) for name, cell in cells.items()
    }
    if cells.get("text") == "" and is_conversation(without_text := record | {"text": None}, "text"):
        return without_text
    return record


def _mark(cell: str) -> object:
    return _MARKS.get(cell.strip().lower(), cell)


def _value(name: str, cell: str) -> object:
    if name in LISTS and not cell.strip():
        return None
    if name in TEXTS or not cell.lstrip().startswith(("[", "{")):
        return cell
    with suppress(ValueError, SyntaxError, RecursionError):
        value = _literal(cell)
        return value if name in LISTS or are_messages(value) or (name in SIDES and is_one_message(value)) else cell
    if _LIKE_MESSAGES.match(cell):
        raise ValueError(f"{name} is not a whole list of messages, as JSON or as Python prints it. {_remedy(cell)}")
    return cell


def _remedy(cell: str) -> str:
    if len(cell) == _EXCEL_CELL:
        return f"Excel cuts a cell at {_EXCEL_CELL:,} characters, as this one is. Use the file that it was opened from."
    if re.search(r"\s\.\.\.\s+'?\{", cell):
        return "NumPy wrote ... for the middle of it. Save the data with to_json."
    return "Mend its quotes and brackets, or remove the row."


def _literal(cell: str) -> object:
    try:
        return json.loads(cell, strict=False)  # a line may be broken inside a string, as a spreadsheet lets one type it
    except json.JSONDecodeError:
        return _printed(cell.strip())


def _printed(text: str) -> object:
    """The value that Python or NumPy prints so. pandas writes lists the first way, and `datasets` the second.

    `ast.literal_eval` will not do: NumPy puts no commas between items, so it would join `['a' 'b']` into `['ab']`.
    """
    parts: list[str] = []  # of the same value as JSON
    position, after_value, is_numpy = 0, False, False
    while position < len(text):
        if not (token := _TOKEN.match(text, position)):
            raise ValueError("this is not a literal")
        position, kind = token.end(), str(token.lastgroup)
        if kind == "array":
            is_numpy = True
            continue
        if after_value and kind not in ("closing", "between"):
            is_numpy = True
            parts.append(",")
        parts.append(_as_json(kind, token[kind]))
        after_value = kind not in ("opening", "between")
    # Arrays come from Arrow, which gives all objects of a column the same fields, null if lacking.
    return json.loads("".join(parts), object_hook=_without_nulls if is_numpy else None)


def _as_json(kind: str, token: str) -> str:
    if kind == "string":
        with warnings.catch_warnings(action="ignore"):  # of an unknown escape, which Python keeps as it is
            return json.dumps(ast.literal_eval(token))
    if kind == "number" and token.endswith("."):
        return f"{token}0"
    return _WORDS.get(token, token)


def _without_nulls(fields: dict) -> dict:
    return {name: value for name, value in fields.items() if value is not None}
