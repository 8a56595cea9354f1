"""Settings in YAML files."""

import io
import os
import sys
from pathlib import Path
from typing import Any, BinaryIO

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.representer import RoundTripRepresenter

from jaxhp.base.config.flat import TEXT_KEYS, Flat, build, flatten, given
from jaxhp.base.config.keys import nest
from jaxhp.base.config.settings import Config
from jaxhp.base.errors import InputError, odd_space
from jaxhp.base.files.paths import absolute

MAX_BYTES = 1 << 18  # apart from the lists of data, so that a corpus that is given by mistake is not read to its end
MAX_DEPTH = 16
MAX_ALIASES = 16  # aliases of aliases multiply: a few dozen lines can stand for gigabytes

_DATA_LISTS = ("data.train", "data.validation", "data.weights")
_STRING, _NULL = "tag:yaml.org,2002:str", "tag:yaml.org,2002:null"
_NOT_SETTINGS = "expected `key: value` settings, such as `steps: 200`. Data goes after --data.train."


def read_settings(path: Path) -> Flat:
    """Returns the checked settings of a YAML file."""
    try:
        with path.open("rb") as file:
            source = _Source(file)
            try:
                return given(build(flatten(_load(source))))
            except InputError as error:
                raise InputError(f"{path}: {error}{source.odd_space_note()}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot read the settings file ({error.strerror}). Check the path.") from None


def settings_text(flat: Flat) -> str:
    """Returns the YAML from which `read_settings` gets the same settings."""
    yaml, text = YAML(), io.StringIO()
    yaml.Representer = _Representer
    yaml.width = sys.maxsize  # a folded line can lose spaces
    yaml.dump(nest(flat), text)
    return text.getvalue()


class _Representer(RoundTripRepresenter):
    def represent_text(self, text: str) -> ScalarNode:
        """Only double quotes can hold every character, as an escape."""
        return self.represent_scalar(_STRING, text, style=None if text.isprintable() else '"')


_Representer.add_representer(str, _Representer.represent_text)


class _Source:
    """A settings file that lets itself be read only `MAX_BYTES` past its start, or past the last entry of a list."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._head = file, b""
        self.allowance = MAX_BYTES

    def read(self, size: int) -> bytes:
        chunk = self._file.read(size)
        self.allowance -= len(chunk)
        if self.allowance < 0:
            raise InputError(
                f"a settings file may hold {MAX_BYTES:,} bytes at most, apart from its lists of files. "
                "Data goes after --data.train."
            )
        if len(self._head) < MAX_BYTES:
            self._head += chunk
        return chunk

    def odd_space_note(self) -> str:
        """A sentence on the first character that looks like a space and that YAML takes for a letter, if any."""
        for number, line in enumerate(self._head.decode("utf-8-sig", "replace").split("\n"), 1):
            if space := odd_space(line.partition(" #")[0] if not line.startswith("#") else ""):
                return f" Line {number} holds {space}: retype it as a plain space."
        return ""


class _Composer(Composer):
    """Holds a file to the limits while it is parsed, and keeps text settings as typed: `out: 1.10` is not 1.1."""

    source: _Source

    def __init__(self, loader: YAML) -> None:
        super().__init__(loader)
        self._keys: list[str] = []  # the setting that each open node belongs to
        self._aliases = 0

    def compose_node(self, parent: Node | None, index: Any) -> Node:
        """`index` is the key's node for a value in a mapping, None for a key, and the position for an item."""
        event = self.parser.peek_event()
        if parent is None and isinstance(event, events.SequenceStartEvent):
            raise InputError(_NOT_SETTINGS)
        self._aliases += isinstance(event, events.AliasEvent)
        if len(self._keys) > MAX_DEPTH or self._aliases > MAX_ALIASES:
            raise InputError(
                f"line {event.start_mark.line + 1} is past the limit of {MAX_DEPTH} levels of nesting and "
                f"{MAX_ALIASES} aliases. Write the settings out plainly."
            )
        key = self._keys[-1] if self._keys else ""
        if isinstance(index, ScalarNode) and index.value != "<<":  # a merge adds to the mapping that holds it
            key = f"{key}.{index.value}".removeprefix(".").replace("-", "_")
        self._keys.append(key)
        node = super().compose_node(parent, index)
        self._keys.pop()
        if not isinstance(node, ScalarNode) or (isinstance(parent, MappingNode) and index is None):
            return node
        if key in _DATA_LISTS:
            self.source.allowance = MAX_BYTES
        if key in TEXT_KEYS and node.tag != _NULL and getattr(event, "tag", None) is None:
            return ScalarNode(_STRING, node.value, node.start_mark, node.end_mark)
        return node


class _Constructor(SafeConstructor):
    def construct_object(self, node: Node, deep: bool = False) -> Any:
        """Gives the line of a value that does not fit its type, such as `!!bool maybe`."""
        try:
            return super().construct_object(node, deep)
        except (LookupError, ValueError):
            problem = f"{node.value!r:.60} is no {str(node.tag).rpartition(':')[2]}"
            raise ConstructorError(problem=problem, problem_mark=node.start_mark) from None


def _load(source: _Source) -> dict:
    yaml: Any = YAML(typ="safe", pure=True)
    yaml.Composer, yaml.Constructor = _Composer, _Constructor
    yaml.composer.source = source
    try:
        loaded = yaml.load(source)
    except InputError:
        raise
    except (YAMLError, ValueError, TypeError, AssertionError) as error:
        if isinstance(error, AssertionError) and "version" in str(error):  # how the library refuses `%YAML 1.3`
            raise InputError("its %YAML line names a version other than 1.1 or 1.2. Remove that line.") from None
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1}" if mark else "the file"
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise InputError(f"{where} is not valid YAML: {problem:.200}.") from None
    if not isinstance(loaded, dict | None):
        raise InputError(_NOT_SETTINGS)
    return loaded or {}


def as_config(config: Config | str | os.PathLike | None) -> Config:
    """What the Python interface takes as its `config`."""
    if isinstance(config, str | os.PathLike):
        return build(read_settings(Path(absolute(config))))
    if not isinstance(config, Config | None):
        raise InputError(f"config is a {type(config).__name__}, but must be a jaxhp.Config or a YAML file's path.")
    return Config() if config is None else config
