"""The cases of a manifest. All their problems are reported together, before any work."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from monai_triton.core.errors import ScanError
from monai_triton.core.summary import some
from monai_triton.finding.found import ManifestCase, ManifestLayout
from monai_triton.finding.manifest.columns import CASE, OWN_UID, REFERENCE, SERIES, places_of
from monai_triton.finding.manifest.header import ManifestHeader
from monai_triton.finding.manifest.lists import is_there, located, unreachable
from monai_triton.finding.manifest.naming import case_name, naming_problems
from monai_triton.finding.manifest.raters import rater_of
from monai_triton.finding.manifest.sheet import SheetError, column_key
from monai_triton.finding.manifest.table import ManifestTable, NoSheet, read_table
from monai_triton.finding.selection import Rules, parse_rules
from monai_triton.formats.drawn.paths import reference_files

_MARKS = dict.fromkeys(("x", "1", "1.0", "y", "yes", "true", "✓", "✔"), True)
_MARKS |= dict.fromkeys(("", "0", "0.0", "n", "no", "false", "-"), False)
_UNSTATED = ManifestLayout()


@dataclass(frozen=True)
class ManifestRow:
    """A manifest's case, and how its scan is found."""

    case: ManifestCase
    images: list[str]  # a path for each channel, or a series' UID in a PACS
    rules: Rules | None  # None if the run's `--series` applies

    @property
    def uid(self) -> str | None:
        """The series' UID, if the case has one image, and its rules need to see no other series."""
        rules = self.rules
        alone = rules and len(rules.uids) == len(self.images) == 1 and not rules.turn
        return min(rules.uids) if rules and alone else None


class Manifest:
    """A table of cases. What its columns mean depends on the model's channels."""

    def __init__(
        self, file: Path, layout: ManifestLayout = _UNSTATED, remembered: ManifestLayout = _UNSTATED
    ) -> None:
        """Read the file. What is `remembered` of an earlier run counts as far as it still fits."""
        self.file = file
        with self._refusing():
            self._table, self._layout = _read(file, layout, remembered)
            self._header = ManifestHeader(self._table.header, self._layout)
            rows = ((n, row) for n, row in self._table.rows.items() if not _is_comment(row))
            self._rows = {n: row for n, row in rows if self._is_used(n, row)}
            self._raters = self._rater_columns()

    @property
    def names_channels(self) -> bool:
        """Whether the image columns may be named after a model's channels, and not numbered."""
        header, first = self._header, next(iter(self._rows.values()), [])
        with self._refusing():
            if header.numbered():
                return False
        own = header.likeliest(OWN_UID)
        others = set(range(len(first))) - {*own, *header.case, header.reference, *self._raters}
        return not own or any(is_there(self._path(first, at)) for at in others if first[at])

    def cases(self, channels: Sequence[str], *, in_pacs: bool = False) -> list[ManifestRow]:
        """Return the cases in the file's order. `channels` is empty if the model is not known."""
        header, line = self._header, self._table.line
        with self._refusing():
            images, series = header.images(channels, in_pacs=in_pacs), header.column(SERIES)
            self._check_rows()
        others = self._others({header.reference, *self._raters, series, header.use, *images})
        problems = list(naming_problems(self._rows, header, [*others, *header.facts], line))
        cases = []
        for number, row in self._rows.items():
            paths = [_uid(row[at]) if in_pacs else self._path(row, at) for at in images]
            faults = [
                self._fault(row, at)
                for at, path in zip(images, paths, strict=True)
                if not (path and (in_pacs or is_there(path)))
            ]
            for at in (header.reference, *self._raters):
                if at is not None and (mask := self._path(row, at)) and not reference_files(mask):
                    faults.append(self._fault(row, at))
            rules = None if series is None else self._rules(row, series, faults)
            case = self._stated(row, {title: row[at] for at, title in others.items()})
            cases.append(ManifestRow(case, paths, rules))
            problems += [f"{line} {number}, case {case.name!r}: {fault}" for fault in faults]
        if problems:
            raise self._error(*problems)
        return cases

    def references(self) -> dict[str, dict[str, str]]:
        """Return each case's `ManifestCase.references`, without checking that anything exists."""
        cases = (self._stated(row, {}) for row in self._rows.values())
        return {case.name: case.references for case in cases}

    def _is_used(self, number: int, row: list[str]) -> bool:
        if (at := self._header.use) is None:
            return True
        if (used := _MARKS.get(row[at].casefold())) is None:
            raise SheetError(
                f"{self._table.line} {number} has {row[at]!r} in the column "
                f"{self._header.titles[at]!r}; put an x there to take the row, or else nothing"
            )
        return used

    def _check_rows(self) -> None:
        if not self._rows and self._table.rows and (at := self._header.use) is not None:
            raise SheetError(f"no row has an x in the column {self._header.titles[at]!r}")
        if not self._rows:
            raise SheetError("it has a header, but no case")
        # A filter may be meant to choose the cases, or may have been forgotten.
        if hidden := [str(number) for number in self._rows if number in self._table.hidden_rows]:
            raise SheetError(
                f"its row(s) {some(hidden, 10)} are hidden, as by a filter; show them to take "
                "their cases, or delete them"
            )

    def _stated(self, row: list[str], columns: dict[str, str]) -> ManifestCase:
        paths = {rater: self._path(row, at) for at, rater in self._raters.items()}
        raters = {rater: os.path.abspath(path) for rater, path in paths.items() if path}
        reference = _absolute(self._path(row, self._header.reference))
        name, file = case_name(row, self._header), os.path.abspath(self.file)
        return ManifestCase(name, reference, columns, file, raters, self._layout)

    def _rater_columns(self) -> dict[int, str]:
        """Return the rater's name for each column such as `reference_anna`."""
        raters, header = {}, self._header
        for at, key in enumerate(header.keys):
            if at != header.reference and key.startswith(REFERENCE):
                paths = [path for row in self._rows.values() if (path := self._path(row, at))]
                if rater := rater_of(header.roles[at], paths):
                    header.column(key)  # raises if two columns mean the same
                    raters[at] = rater
        return raters

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except SheetError as error:
            raise self._error(str(error)) from None

    def _error(self, *problems: str) -> ScanError:
        start = f"{self.file}: "
        if len(problems) > 1:
            start = f"{self.file} has {len(problems)} problems:\n  "
        return ScanError(start + "\n  ".join(problems), "manifest")

    def _others(self, used: set[int | None]) -> dict[int, str]:
        """Return the user's own columns, each with a unique name."""
        header, names = self._header, dict[int, str]()
        used = used | self._table.hidden_columns.difference(header.case) | set(header.facts)
        if [column_key(header.titles[at]) for at in header.case] == [CASE]:
            used |= set(header.case)  # a column of another name stays, to join tables by
        for index, name in enumerate(header.titles):
            if index not in used and (name or any(row[index] for row in self._rows.values())):
                unique = name and name not in names.values()
                names[index] = name if unique else f"{name} column {index + 1}".lstrip()
        return names

    def _path(self, row: list[str], at: int | None) -> str:
        """Return the path in a cell, or "" if the cell is empty or there is no such column."""
        cell = "" if at is None else row[at].strip('"')
        return cell and located(self.file, cell)

    def _fault(self, row: list[str], at: int) -> str:
        """Say why a cell leads to no scan or mask."""
        cell, column, path = row[at].strip('"'), self._header.titles[at], self._path(row, at)
        if cause := unreachable(cell):
            return f"its {column} {cause}: {cell}"
        cause = "holds no mask" if os.path.isdir(path) else "is missing"
        advice = "; a UID needs --pacs" * bool(re.fullmatch(r"uid=.+|\d+(\.\d+){4,}", cell))
        return f"its {column} {cause}: {path}{advice}" if cell else f"it has no {column}"

    def _rules(self, row: list[str], at: int, faults: list[str]) -> Rules | None:
        texts = [text.strip() for text in row[at].split(";") if text.strip()]
        try:
            return parse_rules(texts) if texts else None
        except ValueError as error:
            faults.append(
                f"{error}; rename the column {self._header.titles[at]!r} if it is your own, or "
                "pass --column series="
            )
            return None


def _read(
    file: Path, stated: ManifestLayout, remembered: ManifestLayout
) -> tuple[ManifestTable, ManifestLayout]:
    """Return the table and its layout: the stated one, with what still fits of the remembered."""
    kept = [pair for pair in remembered.columns if pair[0] not in dict(stated.columns)]
    layout = ManifestLayout((*stated.columns, *kept), stated.sheet or remembered.sheet)
    try:
        table = read_table(file, layout)
    except NoSheet:
        layout = replace(layout, sheet=stated.sheet)
        table = read_table(file, layout)
    gone = {role for role, name in kept if places_of(name, table.header) is None}
    return table, replace(layout, columns=tuple(p for p in layout.columns if p[0] not in gone))


def _uid(cell: str) -> str:
    return cell.strip('"').removeprefix("uid=")


def _absolute(path: str) -> str | None:
    return os.path.abspath(path) if path else None


def _is_comment(row: list[str]) -> bool:
    return bool(re.match(r"#(?!\d)", row[0])) and not any(row[1:])
