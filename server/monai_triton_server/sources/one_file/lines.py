"""A YAML file whose values know their lines, so that a mistake can be shown where it is."""

import ast
import contextlib
import difflib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.summary import some
from monai_triton_server.messages import explained

_DEEPEST = 20  # an alias may hold itself
# As a script writes them: Norm.BATCH, np.float32.
_QUALIFIED = re.compile(r"(?:Norm|Act|np|numpy|torch)\.(\w+)")
_NO_TUPLES = "write a list in square brackets, as in [96, 96, 96]"


class YamlLineError(MonaiTritonError):
    """A mistake in a model's YAML file. The message names the line."""


@dataclass(frozen=True)
class YamlValue:
    """One value of the file. `line` is where the value's key stands, if it has a key."""

    file: str
    node: yaml.Node
    line: int

    @classmethod
    def read(cls, file: Path) -> "YamlValue":
        """Read a whole file."""
        try:
            node = yaml.compose(file.read_bytes(), yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            marks = [mark for mark in (error.context_mark, error.problem_mark) if mark]
            problem = " ".join(filter(None, (error.context and f"{error.context},", error.problem)))
            unclosed = "flow" in (error.context or "") or "quoted" in (error.context or "")
            line = marks[0 if unclosed else -1].line + 1
            if unclosed and re.search(r": *\([\"']", marks[-1].get_snippet(max_length=999) or ""):
                problem = _NO_TUPLES
            raise YamlLineError(f"{file.name}, line {line}: {problem}") from error
        except yaml.YAMLError as error:
            raise YamlLineError(f"{file.name} is not text in UTF-8; save it as that") from error
        if node is None:
            raise YamlLineError(f"{file.name} is empty; `monai-triton-server init` writes one")
        return cls(file.name, node, node.start_mark.line + 1)

    def mistake(self, message: str) -> YamlLineError:
        """Return an error that names this value's line."""
        return YamlLineError(f"{self.file}, line {self.line}: {message}")

    def unknown(self, name: str, what: str, valid: Collection[str]) -> YamlLineError:
        """Return the error for a name that is not `valid`, which suggests the nearest valid name."""
        by_lower = {other.lower(): other for other in sorted(valid, reverse=True)}
        close = difflib.get_close_matches(name.lower(), by_lower, 1, 0.5)
        if close:
            return self.mistake(f"{name} is not {what}; did you mean {by_lower[close[0]]}?")
        return self.mistake(f"{name} is not {what}; it may be {some(sorted(valid), 12)}")

    @contextlib.contextmanager
    def blamed(self, what: str) -> Iterator[None]:
        """Show any error of the block at this line."""
        try:
            with explained(what):
                yield
        except YamlLineError:
            raise
        except MonaiTritonError as error:
            raise self.mistake(str(error)) from error

    @property
    def is_list(self) -> bool:
        """Whether the value is a sequence."""
        return isinstance(self.node, yaml.SequenceNode)

    @property
    def is_text(self) -> bool:
        """Whether the value is neither a sequence nor a mapping."""
        return isinstance(self.node, yaml.ScalarNode)

    def __bool__(self) -> bool:
        """Whether the value is anything but null, in YAML's or in Python's spelling."""
        return not (self.is_text and self.node.value in ("", "~", "null", "None", "none"))

    def text(self) -> str:
        """Return the value as it is written, so that a label `no` or `01` stays that."""
        if not self.is_text:
            raise self.mistake("expected a single value here")
        return str(self.node.value)

    def one_of(self, what: str, valid: Collection[str]) -> str:
        """Return the value's text, or raise if that is not `valid`."""
        if self.text() not in valid:
            raise self.unknown(self.text(), what, valid)
        return self.text()

    def items(self) -> list["YamlValue"]:
        """Return a list's items. Any other value counts as a list of one."""
        if not self.is_list:
            return [self] if self else []
        return [YamlValue(self.file, node, node.start_mark.line + 1) for node in self.node.value]

    def entries(self) -> dict[str, "YamlValue"]:
        """Return a mapping's values, by their keys as written."""
        if not isinstance(self.node, yaml.MappingNode):
            if not self:
                return {}
            raise self.mistake("expected `name: value` here, with a space after the colon")
        found: dict[str, YamlValue] = {}
        for key, node in self.node.value:
            entry = YamlValue(self.file, node, key.start_mark.line + 1)
            name = YamlValue(self.file, key, entry.line).text()
            if name.endswith(")"):
                raise entry.mistake(_NO_TUPLES)
            if "=" in name or (":" in name and not entry):
                raise entry.mistake(
                    f"write `name: value`, with a colon and a space, and not {name}"
                )
            if name in found:
                raise entry.mistake(f"{name} is given twice, first at line {found[name].line}")
            found[name] = entry
        return found

    def plain(self, depth: int = 0) -> Any:
        """Return the value in Python's types. Text pasted from a script means what it meant there."""
        if depth > _DEEPEST:
            raise self.mistake("this value holds itself")
        if self.is_list:
            return [item.plain(depth + 1) for item in self.items()]
        if not self.is_text:
            return {name: entry.plain(depth + 1) for name, entry in self.entries().items()}
        with self.blamed("this value cannot be read"):
            value = yaml.SafeLoader("").construct_object(self.node)
        if not isinstance(value, str):
            return value
        if value.startswith(("$", "@", "%")):
            raise self.mistake(f"{value} is a bundle's expression; this file holds only values")
        with contextlib.suppress(ValueError, SyntaxError):  # in quotes too: "0.5", "false"
            return ast.literal_eval(value.title() if value in ("true", "false") else value)
        return found[1] if (found := _QUALIFIED.fullmatch(value)) else value
