"""Change a config.pbtxt without losing its owner's comments and layout."""

import re
from collections.abc import Iterator

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as pb

from monai_triton_server.repository.layout import ModelConfig, config_text, parse_config

_STRING_OR_COMMENT = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|(#.*)""")

_Setting = tuple[str, str | None]  # a top-level field and, for a parameter, its key


def edited(text: str, wanted: ModelConfig) -> str:
    """Return a config's `text` with only those statements written anew that `wanted` changes."""
    old, new = _settings(parse_config(text)), _settings(wanted)
    statements = _statements(text)
    changed = {key for key in old.keys() | new.keys() if old.get(key) != new.get(key)}
    # A line may hold several settings, and a repeated field may be spread over several statements.
    while also := {key for _, keys in statements if keys & changed for key in keys} - changed:
        changed |= also

    def take(keys: set[_Setting]) -> str:
        return "".join(new.pop(key) for key in list(new) if key in keys)

    parts = [
        "".join(_comments(lines)) + take(keys) if keys & changed else lines
        for lines, keys in statements
    ]
    return "".join(parts) + take(changed)


def _settings(config: ModelConfig) -> dict[_Setting, str]:
    """Return the text of each setting, as protobuf would write it."""
    parts: dict[_Setting, dict[str, object]] = {}
    for field, value in config.ListFields():
        for key in sorted(value) if field.name == "parameters" else [None]:
            parts[field.name, key] = {field.name: value if key is None else {key: value[key]}}
    return {setting: config_text(pb.ModelConfig(**part)) for setting, part in parts.items()}


def _statements(text: str) -> list[tuple[str, set[_Setting]]]:
    """Split a config into the shortest runs of lines that parse, each with the settings it makes."""
    runs: list[str] = []
    pending = ""
    for line in text.removesuffix("\n").split("\n"):
        if runs and not pending and line.lstrip().startswith((",", ";", '"', "'")):
            pending = runs.pop()  # the last statement goes on
        pending += f"{line}\n"
        try:
            parse_config(pending)
        except text_format.ParseError:
            continue
        runs.append(pending)
        pending = ""
    return [(run, _keys(run)) for run in (["".join(runs) + pending] if pending else runs)]


def _keys(statement: str) -> set[_Setting]:
    # A number that is set to its default, such as `max_batch_size: 0`, leaves no trace when parsed.
    defaults = re.findall(r"^\s*(max_batch_size)\b", statement, re.M)
    return {*_settings(parse_config(statement)), *((name, None) for name in defaults)}


def _comments(lines: str) -> Iterator[str]:
    return (f"{found[1]}\n" for found in _STRING_OR_COMMENT.finditer(lines) if found[1])
