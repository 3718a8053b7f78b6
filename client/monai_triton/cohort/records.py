"""A scan's record: its report, and what was made from what."""

import hashlib
import json
from pathlib import Path
from typing import Any

from monai_triton.contract import Report, warning
from monai_triton.errors import OutputError, ScanError, cause_of
from monai_triton.formats.found import Found
from monai_triton.formats.ours import output_names

FORMAT_VERSION = 1

Record = dict[str, Any]

# Records of 0.1.0 lack these. A change in them alone is not worth rewriting the user's copy.
BOOKKEEPING = (
    "name",
    "made_from",  # the one that they do have
    "distinction",
    "stamp",
    "scan_sha256",
    "mask_checksum",
    "digests",  # of each file that is as we wrote it
    "kept",  # of each file that someone has changed, or may have, as it was last seen
    "stored",  # the archives that hold this mask
)
_TEXTS = ("identity", "source", "study_uid", "series_uid", "series_description")
_LABEL_KEYS = {"name", "value", "channel", "voxels", "volume_ml", "extent_mm"}


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def blank_record(found: Found) -> Record:
    undecided = isinstance(found.error, ScanError) and found.error.code == "series"
    series = None if undecided else found.series
    return {
        "format_version": FORMAT_VERSION,
        "identity": found.identity,
        "source": found.source,
        "study_uid": found.series.study_uid if found.series else "",
        "series_uid": series.uid if series else "",
        "series_description": series.title if series else "",
        "distinction": series.distinction if series else "",
        "outputs": [],
        "report": None,
        "error": None,
        "error_code": None,
        "transient": False,
    }


def failure(found: Found, error: BaseException) -> Record:
    """A fault that is not the scan's own is transient: the next run tries that scan again."""
    message, cause = cause_of(error), error
    while cause.__cause__:
        cause = cause.__cause__
    code = error.code if isinstance(error, ScanError) else "failed"
    of_the_machine = isinstance(cause, MemoryError) or getattr(cause, "errno", None)
    return {
        "error": message if found.name in message else f"{found.name}: {message}",
        "error_code": code,
        "transient": bool(of_the_machine) or code in ("failed", "series"),
    }


def has_result(record: Record) -> bool:
    return bool(record.get("report") and record["outputs"])


def warnings_of(record: Record) -> list[dict[str, str]]:
    report: Report = record["report"] or {"warnings": []}
    outdated = [warning("outdated", record["outdated"])] if record.get("outdated") else []
    return [*report["warnings"], *outdated]


def parse_json(content: bytes | None) -> Any:
    try:
        return json.loads(content or b"")
    except (ValueError, RecursionError):
        return None


def as_record(value: Any, stem: str, file: Path) -> Record | None:
    """None for what is damaged, is some other JSON, or is a copy of another scan's record."""
    try:
        newer = value["format_version"] > FORMAT_VERSION and value.keys() & {"identity", "source"}
        if newer:
            version = value["format_version"]
            raise OutputError(f"{file} has format version {version}; upgrade monai-triton to go on")
        report = value["report"]
        sound = (
            all(isinstance(value[key], str) for key in _TEXTS)
            and value.keys() >= {"error", "error_code", "transient"}
            and value["made_from"].keys() >= {"input", "model", "settings", "wanted"}
            and value.get("name", stem) == stem
            and set(value["outputs"]) <= output_names(stem)
            and (_is_report(report) if report else value["error"])
        )
    except (LookupError, TypeError, AttributeError):
        return None
    return dict(value) if sound else None


def _is_report(report: Report) -> bool:
    return (
        report.keys() >= {"model", "model_version", "mode"}
        and report["weights"].keys() >= {"source", "sha256"}
        and all(entry.keys() >= {"code", "message"} for entry in report["warnings"])
        and all(entry.keys() >= _LABEL_KEYS for entry in report["labels"])
    )
