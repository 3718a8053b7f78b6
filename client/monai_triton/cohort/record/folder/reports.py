"""Each record is stored twice: as a report that the user may read, and as a hidden copy."""

import json
import os
from pathlib import Path
from typing import Any

from monai_triton.cohort.record import upgrade
from monai_triton.cohort.record.records import BOOKKEEPING, FORMAT_VERSION, Record
from monai_triton.cohort.record.storage import check_version, parse_json, read_bytes
from monai_triton.core.digests import sha256
from monai_triton.formats.outputs.ours import ENDINGS, HIDDEN, REPORTS, is_output_of

report_name = (REPORTS + "/{}.json").format
copy_name = (HIDDEN + "/records/{}.json").format  # the record again, with the report's digest


def load_record(folder: Path, stem: str) -> tuple[Record | None, str | None]:
    """Return a scan's record, and its report's digest unless the report has to be restored.

    The copy counts if it is sound, since the user may have changed the report.
    """
    file = folder / report_name(stem)
    content, copy = read_bytes(file), parse_json(read_bytes(folder / copy_name(stem)))
    digest = sha256(content or b"")
    if not (isinstance(copy, dict) and (record := _as_record(copy.get("record"), stem, file))):
        return _as_record(parse_json(content), stem, file), digest
    if copy.get("sha256") == digest:
        return record, digest
    _as_record(parse_json(content), stem, file)  # raises if a later release has rewritten it
    masks = (folder / f"{stem}{ending}" for ending in ENDINGS.values())
    dropped = content is None and not any(map(os.path.exists, masks))
    return None if dropped else record, None


def _as_record(value: Any, stem: str, file: Path) -> Record | None:
    """Return None for what is damaged, is some other JSON, or is another scan's record."""
    try:
        if "identity" in value:
            check_version(value, file, FORMAT_VERSION if "tag" in value else 1)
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
