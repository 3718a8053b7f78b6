"""The names under which cases are exported: their own, or numbers with a key that is kept apart."""

import csv
import io
import os
import secrets
from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from pathlib import Path

from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.storage import check_version
from monai_triton.cohort.record.table import as_csv, as_users_cell
from monai_triton.core.errors import OutputError
from monai_triton.finding.found import digest_of
from monai_triton.formats.files import folded, plain_name

FORMAT_VERSION = 1
_HEADER = ["exported_as", "case", "results", "scan", "format_version"]
# Drawn at random, so that not even the order of arrival shows. No spreadsheet changes them.
_NUMBERS = range(1_000_000, 10_000_000)


def safe_names(stems: Sequence[str]) -> list[str]:
    """Return names that no shell needs quoted, and that stay apart in nnU-Net's own files."""
    plain = [plain_name(stem) for stem in stems]
    uses = Counter(map(folded, plain))

    def safe(stem: str, name: str) -> str:
        # nnU-Net takes a case that ends in _seg for another case's mask, and never trains on it.
        doubtful = (name != stem and uses[folded(name)] > 1) or name.endswith("_seg") or not name
        return f"{name}_{digest_of(stem)[:8]}" if doubtful else name

    return list(map(safe, stems, plain))


class NumberKey:
    """A CSV file with each case's number. Rows are only ever added to it.

    A number belongs to a scan, since names change, and two studies may use the same ones.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        self._rows = self._read()

    def numbers_of(self, records: Sequence[Record]) -> dict[str, str]:
        """Return by stem the numbers that these cases were given. No two get the same."""
        stems: dict[str, str] = {}  # by number
        waiting = {record.name: record for record in records}
        for by_name in (True, False):  # only names tell apart the cases of one scan
            for stem, record in list(waiting.items()):
                for number, case in self._rows.get(_scan_of(record), ()):
                    if number not in stems and (not by_name or case == _as_read(record)):
                        stems[number] = waiting.pop(stem).name
                        break
        return {stem: number for number, stem in stems.items()}

    def add(self, records: Sequence[Record], results: Path, exported: Set[str]) -> None:
        """Add a row for each case that has no number or a new name, if its stem is `exported`."""
        numbers, new = self.numbers_of(records), []
        taken = {number for rows in self._rows.values() for number, _ in rows}
        for record in (record for record in records if record.name in exported):
            if not (number := numbers.get(record.name, "")):
                while (number := str(secrets.choice(_NUMBERS))) in taken:
                    pass
                taken.add(number)
            if (number, _as_read(record)) not in self._rows.get(_scan_of(record), ()):
                cells = record.case_name, os.path.abspath(results)
                new.append(
                    [number, *map(as_users_cell, cells), _scan_of(record), str(FORMAT_VERSION)]
                )
        if new:
            self._append(new)
            self._rows = self._read()  # another export may have numbered the same cases first
        if not exported <= self.numbers_of(records).keys():
            raise OutputError(f"{self._file} changed while it was written; export again")

    def _append(self, rows: list[list[str]]) -> None:
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with open(self._file, "a+b", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
                file.seek(0)
                if not (before := file.read()):
                    rows = [_HEADER, *rows]
                file.write(b"\r\n" * (before[-1:] not in b"\n") + as_csv(rows))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OutputError.of(self._file, error) from error

    def _read(self) -> dict[str, list[tuple[str, str]]]:
        """Return by scan each row's number and case, in the file's order."""
        try:
            text = self._file.read_bytes().decode("utf-8-sig") if self._file.exists() else ""
            header, *lines = [*csv.reader(io.StringIO(text, newline=""))] or [_HEADER]
        except (OSError, UnicodeError, csv.Error):
            header, lines = [], []
        if header[: len(_HEADER)] != _HEADER:
            raise OutputError(
                f"{self._file} cannot be read as a key, which is a CSV file in UTF-8 with the columns "
                f"{','.join(_HEADER)}; give --number-cases the earlier key, or a new file's name"
            )
        rows, scans = defaultdict(list), dict[str, str]()
        for at, line in enumerate(lines, 2):
            if not any(line) or line == _HEADER:
                continue
            number, case, _, scan, version = [*line, *[""] * len(_HEADER)][: len(_HEADER)]
            if version.isdecimal():
                check_version({"format_version": int(version)}, self._file, FORMAT_VERSION)
            if not (scan and number.isdecimal()) or scans.setdefault(number, scan) != scan:
                raise OutputError(f"row {at} of {self._file} has no scan with a number of its own")
            rows[scan].append((number, case))
        return rows


def _scan_of(record: Record) -> str:
    """Return the checksum of a case's scan. The letters keep a spreadsheet from making it a number."""
    return f"scan-{record.scan_checksum or record.scan_digest}"


def _as_read(record: Record) -> str:
    """Return a case's name as a CSV reader gives it back, with any guard against formulas."""
    return next(csv.reader([as_csv([[as_users_cell(record.case_name)]]).decode()]))[0]
