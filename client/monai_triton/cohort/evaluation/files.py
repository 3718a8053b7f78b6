"""A set of files, such as plots, that a command writes anew each time and that no record lists."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from monai_triton.cohort.record.changes import ANYTHING, UNKNOWN, Change
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.storage import check_version, parse_json, read_bytes
from monai_triton.cohort.record.table import as_cell, as_csv, as_users_cell
from monai_triton.core.digests import sha256
from monai_triton.formats.outputs.ours import PLOTS
from monai_triton.formats.outputs.replacing import digest_at

FORMAT_VERSION = 1  # of a listing
_USERS_COLUMNS = ("case", "case_b")


def renew(folder: Folder, listing: str, files: Mapping[str, bytes]) -> None:
    """Put these files in the place of those that the `listing` names.

    The listing has the digests that we wrote them with, so a file that has changed is set aside.
    """
    before: dict[str, str] = {}
    stored = parse_json(read_bytes(folder.path / listing))
    if isinstance(stored, dict) and {"format_version", "files"} <= stored.keys():
        check_version(stored, folder.path / listing, FORMAT_VERSION)
        before = stored["files"]
    names, changes = [*sorted(before.keys() - files.keys()), *files], []
    if not _takes_files(plots := folder.path / PLOTS):
        folder.notices.append(f"no plot is saved, since {plots} is a file, a link or read-only")
        names = [name for name in names if not name.startswith(f"{PLOTS}/")]
    digests = {name: sha256(files[name]) for name in names if name in files}
    for name in names:
        if digest_at(folder.path / name) != digests.get(name):
            changes.append(Change(name, files.get(name), before.get(name, UNKNOWN)))
    if digests != before:
        content = json.dumps({"format_version": FORMAT_VERSION, "files": digests}).encode()
        changes.append(Change(listing, content, ANYTHING))
    folder.commit_files(changes)


def _takes_files(path: Path) -> bool:
    """Return whether files can be renamed into this folder. A link may lead to another disk."""
    is_folder = path.is_dir() and not path.is_symlink()
    return not os.path.lexists(path) or (is_folder and os.access(path, os.W_OK))


def table_file(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    """Return these columns of the rows as CSV, in which no cell is a formula."""

    def cell(row: Mapping[str, object], column: str) -> str:
        value = row[column]
        return as_users_cell(str(value)) if value and column in _USERS_COLUMNS else as_cell(value)

    return as_csv([columns]) + as_csv((cell(row, column) for column in columns) for row in rows)
