"""A scan's record: its report, and what was made from what."""

import hashlib
import json
from pathlib import Path
from typing import Any

from monai_triton.core.errors import OutputError, ScanError, cause_of
from monai_triton.core.report import Report, warning
from monai_triton.core.scan import Scan
from monai_triton.finding.found import Found, digest_of
from monai_triton.formats.outputs.ours import checksum, output_names

FORMAT_VERSION = 1
UNUSABLE_EDIT = "unusable_edit"  # an error's code

Record = dict[str, Any]

# Records of 0.1.0 lack these. A change in them alone is not worth rewriting the user's copy.
BOOKKEEPING = (
    "name",
    "made_from",  # the one that they do have
    "distinction",
    "was_at",  # its last few sources, which a table may still name
    "stamp",
    "scan_sha256",  # of its files
    "scan_checksum",  # of its voxels and their grid
    "mask_checksum",
    "digests",  # of each file that is as we wrote it
    "kept",  # of each file that someone has changed, or may have, as it was last seen
    "stored",  # the archives that hold this mask
)
_TEXTS = ("identity", "source", "study_uid", "series_uid", "series_description")
_LABEL_KEYS = {"name", "value", "channel", "voxels", "volume_ml", "extent_mm"}


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def scan_checksum(scan: Scan) -> str:
    """It outlives packing the file, and a change to anything else in the header."""
    grid = None if scan.affine is None else (scan.affine.round(3) + 0).tolist()
    doubts = [entry["code"] for entry in scan.warnings]
    return digest_of(f"{checksum(scan.voxels)}|{scan.voxels.shape}|{grid}|{doubts}")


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


def is_transient(error: BaseException) -> bool:
    """Whether the fault is not the file's own, so that the next run tries it again."""
    if not isinstance(error, ScanError) or error.code in ("series", "changed", UNUSABLE_EDIT):
        return True
    while error.__cause__:
        error = error.__cause__
    return isinstance(error, MemoryError) or bool(getattr(error, "errno", None))


def failure(found: Found, error: BaseException) -> Record:
    message = cause_of(error)
    return {
        "error": message if found.name in message else f"{found.name}: {message}",
        "error_code": error.code if isinstance(error, ScanError) else "failed",
        "transient": is_transient(error),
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
        if value["format_version"] > FORMAT_VERSION and "identity" in value:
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
        and all(
            isinstance(e["voxels"] + (e["volume_ml"] or 0), int | float) for e in report["labels"]
        )
    )
