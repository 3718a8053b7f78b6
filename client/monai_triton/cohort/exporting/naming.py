"""The names under which cases are exported: their own, or numbers with a key that is kept apart."""

import csv
import io
import os
import re
import secrets
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from monai_triton.cohort.record.table import as_csv, as_users_cell
from monai_triton.core.errors import OutputError
from monai_triton.finding.found import digest_of
from monai_triton.formats.files import folded, plain_name

_HEADER = ["exported_as", "case"]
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
    """A CSV file with each case's number. Rows are only ever added to it."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._rows = self._read()

    def number_of(self, case: str) -> str | None:
        """Return the number that a case was given, if any."""
        return self._rows.get(_as_read(case))

    def add(self, cases: Iterable[str]) -> None:
        """Give a number to each of these cases that has none."""
        new: dict[str, str] = {}
        taken = set(self._rows.values())
        for case in (case for case in cases if not self.number_of(case)):
            while (number := str(secrets.choice(_NUMBERS))) in taken:
                pass
            taken.add(new.setdefault(case, number))
        if new:
            self._append([[number, as_users_cell(case)] for case, number in new.items()])
            self._rows = self._read()  # another export may have numbered the same cases first
        if not all(map(self.number_of, new)):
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

    def _read(self) -> dict[str, str]:
        """Return the numbers by case. A case's first row counts."""
        try:
            text = self._file.read_bytes().decode("utf-8-sig") if self._file.exists() else ""
            header, *lines = [*csv.reader(io.StringIO(text, newline=""))] or [_HEADER]
        except (OSError, UnicodeError, csv.Error):
            header, lines = [], []
        if header[:2] != _HEADER:
            raise OutputError(
                f"{self._file} cannot be read as a key, which is a CSV file in UTF-8 with the columns "
                f"{','.join(_HEADER)}; give --number-cases the earlier key, or a new file's name"
            )
        cases: dict[str, str] = {}  # by number
        for at, line in enumerate(lines, 2):
            if not any(line) or line == _HEADER:
                continue
            number, case = [*line, ""][:2]
            if (
                not (case and re.fullmatch(r"\d+", number))
                or cases.setdefault(number, case) != case
            ):
                raise OutputError(f"row {at} of {self._file} has no case with a number of its own")
        return {case: number for number, case in reversed(cases.items())}


def _as_read(case: str) -> str:
    """Return a name as a CSV reader gives it back, with any guard against formulas."""
    return next(csv.reader([as_csv([[as_users_cell(case)]]).decode()]))[0]
