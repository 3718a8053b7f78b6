"""What the JSON files of a results folder share: typed models and format versions."""

import datetime
import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, GetPydanticSchema, TypeAdapter
from typing_extensions import Self, TypedDict

from monai_triton.core.errors import OutputError
from monai_triton.core.report import LabelEntry, ReportWarning, SegmentationReport, WeightsEntry

# What the server sent stays the very dictionary that it was, with the order of its keys.
AS_SENT = GetPydanticSchema(lambda _, schema_of: schema_of(Any))


class _ReportEssentials(TypedDict):
    """The part of a report without which a record counts as damaged."""

    model: str
    model_version: int
    mode: str
    weights: WeightsEntry
    warnings: list[ReportWarning]
    labels: list[LabelEntry]


_ESSENTIALS = TypeAdapter(_ReportEssentials)


def _checked(report: Any) -> Any:
    _ESSENTIALS.validate_python(report, strict=True)
    return report


StoredReport = Annotated[SegmentationReport, AS_SENT, AfterValidator(_checked)]


class StoredModel(BaseModel):
    """An immutable JSON object. It writes the keys that were read or set, unknown ones too."""

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True, protected_namespaces=())

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these changes. None removes an optional key."""
        fields = type(self).model_fields
        values = {key: getattr(self, key) for key in self.model_fields_set & fields.keys()}
        for key, value in changes.items():
            values[key] = value
            if not fields[key].is_required() and value is None:
                del values[key]
        return self.model_validate({**(self.model_extra or {}), **values})

    def as_json(self) -> dict[str, Any]:
        """Return the object as `json.dumps` takes it."""
        return self.model_dump(exclude_unset=True)


def time_now() -> str:
    """Return the time as it is stored: in UTC, to the second."""
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")


def parse_json(content: bytes | None) -> Any:
    """Return the parsed value, or None if the content is missing or is not JSON."""
    try:
        return json.loads(content or b"")
    except (ValueError, RecursionError):
        return None


def check_version(value: Any, file: Path, newest: int) -> None:
    """Raise if a file's JSON has a later format version than the newest that we can read."""
    if (version := value["format_version"]) > newest:
        raise OutputError(f"{file} has format version {version}; upgrade monai-triton to go on")


def read_bytes(path: Path) -> bytes | None:
    """Return a file's content: None if there is no file, and empty if it cannot be read."""
    try:
        return path.read_bytes() if path.is_file() else None
    except OSError:
        return b""
