"""results.csv: our rows, with the columns that the user added."""

import csv
import io
from collections.abc import Mapping

from monai_triton.cohort.added import Added, read_added
from monai_triton.cohort.folder import Folder
from monai_triton.cohort.records import Record, has_result
from monai_triton.cohort.rows import COLUMNS, PATIENT_COLUMNS, rows_of
from monai_triton.formats.outputs.ours import TABLE


def write_table(
    folder: Folder,
    records: Mapping[str, Record],
    *,
    identify: bool,
    renamed: Mapping[str, str] | None = None,
) -> None:
    """`renamed` gives the stems that results have taken since the table was last written."""
    added, left, path = Added(), None, folder.path / TABLE
    try:
        added = read_added(folder, renamed or {})
    except (OSError, ValueError, csv.Error) as error:
        cause = "it is not UTF-8" if isinstance(error, UnicodeError) else error
        left = (
            f"no column of {path} could be carried over, because {cause}. To keep yours, copy "
            "them to the new table, and save that as CSV UTF-8 with commas"
        )
    if count := added.homeless(records):
        left = (
            f"your cells in {count} row(s) of {path} were not carried over, because no one scan "
            "and label fits them now; they are in the table that was set aside"
        )
    if left:
        folder.notices[left] = None
    first = dict(reversed(folder.history))
    remade = [
        stem
        for stem in sorted(added.cells.keys() & records.keys() & first.keys())
        if not renamed
        and any(map(any, added.cells[stem].values()))
        and _is_another(first[stem], records[stem])
    ]
    for stem in remade:
        folder.notices[
            f"your columns stay with {stem}, though its scan or its model has changed"
        ] = None
    content = render_table(records, added, identify=identify)
    folder.publish(TABLE, content, keep_earlier=bool(left), identified=identify)


def _is_another(was: Record, now: Record) -> bool:
    if not (has_result(was) and has_result(now)):
        return False
    same_scan = was.get("scan_sha256") in (None, now.get("scan_sha256")) or (
        was.get("scan_checksum", "") == now.get("scan_checksum")
    )
    return not same_scan or was["made_from"]["model"] != now["made_from"]["model"]


def render_table(
    records: Mapping[str, Record], added: Added | None = None, *, identify: bool
) -> bytes:
    columns, added = (*COLUMNS, *PATIENT_COLUMNS) if identify else COLUMNS, added or Added()
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*columns, *(f"{n} (yours)" if n in columns else n for n in added.names)])
    for stem in sorted(records, key=lambda stem: f"{stem}.json"):
        rows = rows_of(records[stem])
        for row, theirs in zip(rows, added.of(stem, [row["label"] for row in rows]), strict=True):
            writer.writerow([*(row[name] for name in columns), *theirs])
    return text.getvalue().encode()
