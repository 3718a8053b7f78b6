"""Each record is stored twice: as a report that the user may read, and as a hidden copy."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from monai_triton.cohort.record import upgrade
from monai_triton.cohort.record.records import BOOKKEEPING, FORMAT_VERSION, Record
from monai_triton.cohort.record.storage import check_version, parse_json, read_bytes, sha256
from monai_triton.formats.outputs.ours import ENDINGS, HIDDEN, REPORTS, is_output_of

report_name = (REPORTS + "/{}.json").format
copy_name = (HIDDEN + "/records/{}.json").format  # the record again, with the report's digest


class LoadedRecord(NamedTuple):
    """What a scan's report and its hidden copy hold."""

    record: Record | None
    report_digest: str | None  # None if the report must be restored; "" if we did not write it


def load_record(folder: Path, stem: str) -> LoadedRecord:
    """Read a scan's record. The copy counts if it is sound, since the user may change a report."""
    file = folder / report_name(stem)
    content, copy = read_bytes(file), parse_json(read_bytes(folder / copy_name(stem)))
    copied = _as_record(copy.get("record"), stem, file) if isinstance(copy, dict) else None
    if content and copied and copy.get("sha256") == sha256(content):
        return LoadedRecord(copied, copy["sha256"])
    reported = _as_record(report := parse_json(content), stem, file)
    if content and reported and (not copied or upgrade.outranks_copy(report)):
        return LoadedRecord(reported, "" if copied else sha256(content))
    masks = (folder / f"{stem}{ending}" for ending in ENDINGS.values())
    dropped = content is None and not any(map(os.path.exists, masks))
    return LoadedRecord(None if dropped else copied, None)


def _as_record(value: Any, stem: str, file: Path) -> Record | None:
    """Return None for what is damaged, is some other JSON, or is another scan's record."""
    try:
        if "identity" in value:
            check_version(value, file, FORMAT_VERSION)
        record = upgrade.converted(Record.model_validate(value), stem)
    except (LookupError, TypeError, ValueError):
        return None
    complete = "made_from" in value and (record.report or record.error)
    of_this_scan = record.name == stem and all(is_output_of(stem, n) for n in record.outputs)
    return record if complete and of_this_scan else None


def encode_report(record: Record) -> bytes:
    """Return the content of the record's report."""
    return json.dumps(_reported(record), indent=1).encode()


def encode_copy(record: Record, report_digest: str) -> bytes:
    """Return the content of the record's hidden copy."""
    return json.dumps({"sha256": report_digest, "record": record.as_json()}).encode()


def differ_only_in_bookkeeping(first: Record, second: Record) -> bool:
    """Return whether one report will do for both records."""
    one, other = _reported(first), _reported(second)
    return all(one.get(key) == other.get(key) for key in {*one, *other} - BOOKKEEPING)


def _reported(record: Record) -> dict[str, Any]:
    return record.shown(identify="identify" in record.made_from.wanted).as_json()
