"""A YAML file as plain data that remembers its lines.

Scalars stay text, for the schema to interpret: YAML 1.1 would turn `off` into false and `0123` into 83.
Only under `sglang:`, where we know no types, do booleans and numbers take theirs from their spelling.
"""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import yaml
from pydantic import JsonValue

from radixkv.config.errors import ConfigError
from radixkv.config.json_types import JsonObject
from radixkv.config.section import spelling

# Room for 10,000 tenants, each with its keys and limits.
MAX_CHARACTERS = 4_000_000
MAX_DEPTH = 16
MAX_VALUES = 200_000
_LIMITS = f"{MAX_CHARACTERS:,} characters, {MAX_VALUES:,} values and {MAX_DEPTH} levels"

_VARIABLE = re.compile(r"\$\$\{|\$\{(?:(?P<name>\w+)(?::-(?P<default>[^{}]*))?\})?")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,18})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")
# Blanks that PyYAML trips on though their meaning is plain: a no-break space pasted from a web page, and
# tabs that do not indent.
_ODD_BLANK = re.compile(r"\xa0|(?<=:)\t++|(?<!\t)\t++(?= *+(#|$))", re.MULTILINE)
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + name for name in ("str", "int", "float", "bool", "null", "timestamp", "value", "merge")}

Key = tuple[str, ...]


class Document:
    """The settings as the operator gave them, with the place of each key.

    A file that cannot be read or parsed raises ConfigError. A fault in a single key is added to `faults`
    instead, and the key is left out, so that one run can report them all.
    """

    def __init__(
        self, path: Path | None = None, *, under: Key = (), variables: Mapping[str, str] = os.environ
    ) -> None:
        """Without `path` the document is empty. `under` is the section whose contents the file holds."""
        self.path, self._variables = path, variables
        self.data: JsonObject = {}
        self.faults: list[ConfigError] = []
        self._lines: dict[str, int] = {}  # by dotted key
        self.overridden: dict[str, str] = {}  # the place of each key that was set from outside
        self._values = 0
        self._characters = 0
        if path is None:
            return
        root = self._parse(_ODD_BLANK.sub(" ", self._read(path)))
        if not isinstance(root, yaml.MappingNode):
            raise self._error("expected settings such as 'model: NAME', one to a line", root)
        self.data = self._mapping(root, under, 0)

    def get(self, key: str) -> JsonValue:
        """The value of a dotted key as it was written, or None."""
        value: JsonValue = self._root(key)
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def place(self, key: str) -> str:
        """Where a dotted key was set, or else its nearest parent."""
        parts = key.split(".")
        for end in range(len(parts), 0, -1):
            parent = ".".join(parts[:end])
            if parent in self.overridden:
                return self.overridden[parent]
            if line := self._lines.get(parent) or self._lines.get(f"release.{parent}"):
                return f"{self.path}: line {line}"
        return str(self.path or "")

    def override(self, key: str, value: JsonValue, place: str) -> None:
        """Sets a dotted key from outside the file. Errors in it will name `place`."""
        *parents, name = key.split(".")
        holder = self._root(key)
        for parent in parents:
            if holder.get(parent) is None:
                holder[parent] = {}
            holder = holder[parent]
            if not isinstance(holder, dict):
                return  # the file's own fault, which the loader reports
        holder[name] = value
        self.overridden[key] = place

    def remove(self, key: str) -> bool:
        """Removes a dotted key, or else its nearest parent. Returns whether there was one."""
        holder, name = self._nearest(key)
        found = name in holder
        holder.pop(name, None)
        return found

    def _root(self, key: str) -> JsonObject:
        release = self.data.get("release")
        is_nested = isinstance(release, dict) and "kv-cache" in release and key.startswith("kv-cache")
        return self.data["release"] if is_nested else self.data

    def _nearest(self, key: str) -> tuple[JsonObject, str]:
        """The deepest part of a dotted key that is present, as its mapping and its name there."""
        found = holder, _ = self._root(key), key
        name = ""
        for part in key.split("."):
            name += part
            if isinstance(holder, dict) and name in holder:
                found, holder, name = (holder, name), holder[name], ""
            else:
                name += "."  # a tenant's name may hold dots
        return found

    def _read(self, path: Path) -> str:
        try:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(MAX_CHARACTERS + 1)
        except OSError as error:
            raise self._error(f"cannot read it: {error.strerror}") from None
        except UnicodeDecodeError:
            raise self._error("not UTF-8 text; save it as UTF-8") from None
        if len(text) > MAX_CHARACTERS:
            raise self._error(f"longer than the limit of {MAX_CHARACTERS:,} characters")
        return text

    def _parse(self, text: str) -> yaml.Node | None:
        try:
            # The composer recurses, so the flat stream of events is bounded first.
            depth = 0
            for count, event in enumerate(yaml.parse(text, yaml.CSafeLoader)):
                depth += isinstance(event, yaml.CollectionStartEvent)
                depth -= isinstance(event, yaml.CollectionEndEvent)
                if depth > MAX_DEPTH or count > 3 * MAX_VALUES:
                    raise self._error(f"beyond the limit of {_LIMITS}", event)
            return yaml.compose(text, yaml.CSafeLoader)
        except yaml.MarkedYAMLError as error:
            line, index = (
                (error.problem_mark.line, error.problem_mark.index) if error.problem_mark else (0, 0)
            )
            cause = ", ".join(filter(None, (error.context, error.problem)))
            if "nesting depth" in cause:  # the scanner reads ahead, so its own limit can come first
                cause = f"beyond the limit of {_LIMITS}"
            elif text.startswith("\t", index):
                cause = "a tab; indent with spaces"
            elif "${" in text[max(index - 1, 0) : index + 2]:
                cause += '; inside { } or [ ], put "${NAME}" in quotes'
            elif "alias" in cause or "anchor" in cause:
                cause = "a bad alias or anchor; put a value that starts with * or & in quotes"
        except yaml.reader.ReaderError as error:
            line = text.encode().count(b"\n", 0, error.position)
            cause = "a control character; save it as UTF-8 text"
        raise ConfigError(f"not valid YAML: {cause}", place=f"{self.path}: line {line + 1}")

    def _spend(self, node: yaml.Node, *, values: int = 0, text: str = "", depth: int = 0) -> None:
        self._values += values
        self._characters += len(text)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS or depth > MAX_DEPTH:
            raise self._error(f"with aliases and variables expanded, beyond the limit of {_LIMITS}", node)
        if _NOT_TEXT.search(text):
            raise self._error("holds a NUL or a character that is not valid Unicode", node)

    def _convert(self, node: yaml.Node, key: Key, depth: int) -> JsonValue:
        self._spend(node, values=1, depth=depth)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*key, str(i)), depth + 1) for i, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        return self._scalar(node, key)

    def _mapping(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, JsonValue]:
        merged: dict[str, JsonValue] = {}
        own: dict[str, JsonValue] = {}
        for name_node, value_node in node.value:
            try:
                if name_node.tag == _TAG + "merge":
                    merged = self._merged(value_node, key, depth + 1) | merged
                    continue
                name = self._name(name_node, key)
                if name in own:
                    first = self._lines[".".join((*key, name))]
                    raise self._error(f"duplicate key, first set on line {first}", name_node, (*key, name))
                self._lines[".".join((*key, name))] = name_node.start_mark.line + 1
                own[name] = self._convert(value_node, (*key, name), depth + 1)
            except ConfigError as error:
                if not error.key:
                    raise
                self._spend(node, values=1)
                self.faults.append(error)
        return merged | own

    def _merged(self, node: yaml.Node, key: Key, depth: int) -> dict[str, JsonValue]:
        """What `<<` stands for. Earlier mappings win."""
        merged: dict[str, JsonValue] = {}
        for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            if not isinstance(source, yaml.MappingNode):
                raise self._error("'<<' merges only mappings", source, key)
            self._spend(source, values=1, depth=depth)
            merged = self._mapping(source, key, depth) | merged
        return merged

    def _name(self, node: yaml.Node, parent: Key) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise self._error("a key must be a name", node, parent)
        self._spend(node, text=node.value)
        if parent[:1] == ("sglang",) and len(parent) > 1:
            return str(node.value)
        users_own = parent == ("tenants",)
        name = str(node.value).strip() if users_own else spelling(node.value).lstrip("-")
        # Not echoed, because `{api-key:SECRET}` is one name to YAML.
        if ":" in name or ("=" in name and not users_own):
            raise self._error("write 'key: value', with a colon and then a space", node, parent)
        return name

    def _scalar(self, node: yaml.ScalarNode, key: Key) -> JsonValue:
        if node.tag not in _PLAIN_TAGS:
            raise self._error(
                "YAML tags are not supported; put a value that starts with ! in quotes", node, key
            )
        if node.tag == _TAG + "null":
            if key[0] == "sglang" and len(key) == 2 and not node.value:
                raise self._error("needs a value; for a switch, write true", node, key)
            return None
        text = _VARIABLE.sub(lambda found: self._variable(found, node, key), node.value)
        self._spend(node, text=text)
        if key[0] != "sglang":
            return text.strip()
        plain = not node.style
        if plain and text.lower() in yaml.SafeLoader.bool_values:
            return yaml.SafeLoader.bool_values[text.lower()]
        # A flag's own value goes on as text, so quotes change nothing, and `weight-version: 1.10` must
        # keep its zero. Deeper down it is JSON, where quotes make a string.
        if _NUMBER.fullmatch(text) and (plain if len(key) > 2 else str(json.loads(text)) == text):
            return float(text) if re.search("[.eE]", text) else int(text)
        return text

    def _variable(self, found: re.Match[str], node: yaml.Node, key: Key) -> str:
        if found[0] == "$${":
            return "${"
        if found["name"] is None:
            raise self._error("write ${NAME}, ${NAME:-default}, or $${ for the characters ${", node, key)
        # An empty variable would turn `${DISK}/kv` into `/kv`, and an API key into no key.
        value = self._variables.get(found["name"]) or found["default"]
        if value is None:
            raise self._error(f"the environment variable {found['name']} is unset or empty", node, key)
        return value

    def _error(self, cause: str, at: yaml.Node | yaml.Event | None = None, key: Key = ()) -> ConfigError:
        place = f"{self.path}: line {at.start_mark.line + 1}" if at and at.start_mark else str(self.path)
        return ConfigError(cause, ".".join(key), place=place)
