"""The cases of a manifest. All their problems are reported together, before any work."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from monai_triton.core.errors import ScanError
from monai_triton.finding.found import ManifestCase
from monai_triton.finding.manifest.lists import is_there, located, unreachable
from monai_triton.finding.manifest.raters import rater_of
from monai_triton.finding.manifest.sheet import Sheet, SheetError, column_key, plain, read_limited
from monai_triton.finding.selection import Rules, parse_rules
from monai_triton.formats.drawn.paths import reference_files
from monai_triton.formats.files import folded

_CASE, _IMAGE, _REFERENCE, _SERIES = "case", "image", "reference", "series"


@dataclass(frozen=True)
class ManifestRow:
    """A manifest's case, and how its scan is found."""

    case: ManifestCase
    images: list[str]  # a path for each channel, or a series' UID in a PACS
    rules: Rules | None  # None if the run's `--series` applies

    @property
    def uid(self) -> str | None:
        """The series' UID, if the case has one image and that UID is its only rule."""
        rules = self.rules
        alone = (
            rules and len(rules.uids) == len(self.images) == 1 and not (rules.filters or rules.turn)
        )
        return min(rules.uids) if rules and alone else None


class Manifest:
    """A table of cases. What its columns mean depends on the model's channels."""

    def __init__(self, file: Path) -> None:
        self.file = file
        try:
            sheet = Sheet(read_limited(file), [_CASE], [_CASE, _IMAGE])
        except SheetError as error:
            raise self._error(str(error)) from None
        self._rows = {line: [*map(plain, row)] for line, row in sheet.rows.items()}
        self._header, self._keys = sheet.header, [column_key(name) for name in sheet.header]
        for line, row in self._rows.items():
            if any(row[len(self._header) :]):
                raise self._error(
                    f"line {line} has {len(row)} cells and the header {len(self._header)}; put a "
                    f"cell that holds {sheet.delimiter!r} in double quotes, or name the column"
                )
        self._case = self._column(_CASE) or 0  # the header was found by this column
        self._reference = self._column(_REFERENCE)
        self._raters = self._rater_columns()

    @property
    def names_channels(self) -> bool:
        """Whether the image columns are named after a model's channels, and not numbered."""
        return not self._numbered()

    def cases(self, channels: Sequence[str], *, in_pacs: bool = False) -> list[ManifestRow]:
        """Return the cases in the file's order. `channels` is empty if the model is not known."""
        images, series = self._images(channels), self._column(_SERIES)
        others = self._others({self._case, self._reference, *self._raters, series, *images})
        rows = {line: row for line, row in self._rows.items() if not _is_comment(row)}
        if not rows:
            raise self._error("it has a header, but no case")
        problems, cases = list(_naming_problems(rows, self._case)), []
        for line, row in rows.items():
            name = row[self._case]
            paths = [row[at].strip('"') if in_pacs else self._path(row, at) for at in images]
            faults = [
                self._fault(row, at)
                for at, path in zip(images, paths, strict=True)
                if not (path and (in_pacs or is_there(path)))
            ]
            for at in (self._reference, *self._raters):
                if at is not None and (mask := self._path(row, at)) and not reference_files(mask):
                    faults.append(self._fault(row, at))
            rules = None if series is None else self._rules(row, series, faults)
            columns = {title: row[at] for at, title in others.items()}
            cases.append(ManifestRow(self._stated(row, columns), paths, rules))
            problems += [f"line {line}, case {name!r}: {fault}" for fault in faults]
        if problems:
            raise self._error(*problems)
        return cases

    def references(self) -> dict[str, dict[str, str]]:
        """Return each case's `ManifestCase.references`, without checking that anything exists."""
        return {row[self._case]: self._stated(row, {}).references for row in self._rows.values()}

    def _stated(self, row: list[str], columns: dict[str, str]) -> ManifestCase:
        paths = {rater: self._path(row, at) for at, rater in self._raters.items()}
        raters = {rater: os.path.abspath(path) for rater, path in paths.items() if path}
        reference, file = _absolute(self._path(row, self._reference)), os.path.abspath(self.file)
        return ManifestCase(row[self._case], reference, columns, file, raters)

    def _rater_columns(self) -> dict[int, str]:
        """Return the rater's name for each column such as `reference_anna`."""
        raters, rows = {}, self._rows.values()
        for at, header in enumerate(self._header):
            if at != self._reference and self._keys[at].startswith(_REFERENCE):
                paths = [path for row in rows if (path := self._path(row, at))]
                if rater := rater_of(header, paths):
                    self._column(self._keys[at])  # raises if two columns mean the same
                    raters[at] = rater
        return raters

    def _error(self, *problems: str) -> ScanError:
        start = f"{self.file}: "
        if len(problems) > 1:
            start = f"{self.file} has {len(problems)} problems:\n  "
        return ScanError(start + "\n  ".join(problems), "manifest")

    def _column(self, *keys: str) -> int | None:
        places = [index for index, key in enumerate(self._keys) if key in keys]
        if len(places) > 1:
            names = " and ".join(repr(self._header[index]) for index in places)
            raise self._error(f"the columns {names} mean the same; rename one")
        return places[0] if places else None

    def _numbered(self) -> list[int]:
        """Return the columns `image`, `image_2` and so on, in that order."""
        keys = {key for key in self._keys if re.fullmatch(rf"{_IMAGE}\d*", key)}
        ordered = sorted(keys, key=lambda key: int(key.removeprefix(_IMAGE) or -1))
        return [index for key in ordered if (index := self._column(key)) is not None]

    def _images(self, channels: Sequence[str]) -> list[int]:
        """Return the column of each channel, or the one column that holds all the channels."""
        numbered = self._numbered()
        if numbered and len(channels) in (0, len(numbered)):
            return numbered
        keys = [column_key(name) for name in channels]
        named = [self._column(key, _IMAGE + key) for key in keys]
        if len(numbered) == 1 and named[0] is None:
            named[0] = numbered[0]
        found = [index for index in named if index is not None]
        if len(numbered) <= 1 and found and len(set(found)) == len(channels):
            return found
        if len(numbered) == 1 and not any(key in self._keys for key in keys):
            return numbered  # one file may hold all the channels
        has = ", ".join(repr(name) for name in self._header if name)
        wanted = f"one column, {_IMAGE}"
        if len(channels) > 1:
            wanted = f"a column for each of {', '.join(channels)}, so named or as image, image_2..."
        raise self._error(f"the model needs {wanted}; the header has {has}")

    def _others(self, used: set[int | None]) -> dict[int, str]:
        """Return the user's own columns, each with a unique name."""
        names: dict[int, str] = {}
        for index, name in enumerate(self._header):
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
        cell, column, path = row[at].strip('"'), self._header[at], self._path(row, at)
        if cause := unreachable(cell):
            return f"its {column} {cause}: {cell}"
        cause = "holds no mask" if os.path.isdir(path) else "is missing"
        return f"its {column} {cause}: {path}" if cell else f"it has no {column}"

    def _rules(self, row: list[str], at: int, faults: list[str]) -> Rules | None:
        texts = [text.strip() for text in row[at].split(";") if text.strip()]
        try:
            return parse_rules(texts) if texts else None
        except ValueError as error:
            faults.append(f"{error}; rename the column {self._header[at]!r} if it is your own")
            return None


def _absolute(path: str) -> str | None:
    return os.path.abspath(path) if path else None


def _is_comment(row: list[str]) -> bool:
    return bool(re.match(r"#(?!\d)", row[0])) and not any(row[1:])


def _naming_problems(rows: dict[int, list[str]], column: int) -> Iterator[str]:
    alike = defaultdict(list)
    marked = sum(row[0].startswith("#") for row in rows.values())
    for line, row in rows.items():
        if name := row[column]:
            alike[folded(name)].append(line)
            if cause := unreachable(ManifestCase(name, None, {}).stem):
                yield f"line {line}: the case {cause}"
        else:
            yield f"line {line} has no case; fill it in, or delete the row"
        if row[0].startswith("#") and marked < len(rows):
            yield f"line {line} starts with #; delete the row to leave it out, or else the #"
    for lines in (lines for lines in alike.values() if len(lines) > 1):
        names = " and ".join(dict.fromkeys(repr(rows[line][column]) for line in lines))
        yield f"the case {names} is repeated, on lines {', '.join(map(str, lines))}"
