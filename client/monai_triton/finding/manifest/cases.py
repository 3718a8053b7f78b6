"""The cases of a manifest. Whatever is wrong with them is named at once, before any work."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from monai_triton.finding.found import ManifestCase
from monai_triton.finding.manifest.lists import is_there, located, unreachable
from monai_triton.finding.manifest.sheet import (
    CASE,
    ManifestError,
    SheetRow,
    column_key,
    read_sheet,
)
from monai_triton.finding.selection import Rules, parse_rules
from monai_triton.formats.drawn.paths import reference_files
from monai_triton.formats.files import folded

_IMAGE, _REFERENCE, _SERIES = "image", "reference", "series"


@dataclass(frozen=True)
class Listed:
    """A case, and how its scan is found."""

    case: ManifestCase
    images: list[str]  # a path for each channel, or a series' UID in a PACS
    rules: Rules | None  # None: those of the whole run

    @property
    def uid(self) -> str | None:
        """The series' UID, if that alone picks its one image."""
        rules = self.rules
        alone = rules and len(rules.uids) == len(self.images) == 1 and not rules.filters
        return min(rules.uids) if rules and alone else None


class Manifest:
    """A file that has been read. What its columns mean depends on the model's channels."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._header, self._rows = read_sheet(file)
        self._keys = [column_key(name) for name in self._header]

    @property
    def names_channels(self) -> bool:
        """Whether only the model can tell which columns hold the images."""
        return not self._numbered()

    def cases(self, channels: Sequence[str], *, in_pacs: bool = False) -> list[Listed]:
        """In the file's order. `channels` is empty where the model is not known."""
        case, reference, series = (self._column(key) for key in (CASE, _REFERENCE, _SERIES))
        assert case is not None
        images = self._images(channels)
        others = self._others({case, reference, series, *images})
        rows = [row for row in self._rows if not _is_comment(row)]
        if not rows:
            raise ManifestError.of(self.file, "it has a header, but no case")
        problems, listed = list(_naming_problems(rows, case)), []
        for row in rows:
            cells = _Cells(self.file, self._header, row, row.cells[case], problems)
            paths = [cells.path(index, required=True, uid=in_pacs) for index in images]
            compared = "" if reference is None else cells.path(reference, required=False)
            columns = {name: row.cells[index] for index, name in others.items()}
            own = ManifestCase(
                row.cells[case], _absolute(compared), columns, os.path.abspath(self.file)
            )
            listed.append(Listed(own, paths, None if series is None else cells.rules(series)))
        if problems:
            raise ManifestError.of(self.file, *problems)
        return listed

    def references(self) -> dict[str, str | None]:
        """By case, with nothing checked."""
        case, reference = self._column(CASE), self._column(_REFERENCE)
        assert case is not None
        cells = {r.cells[case]: "" if reference is None else r.cells[reference] for r in self._rows}
        return {
            name: _absolute(cell and located(self.file, cell.strip('"')))
            for name, cell in cells.items()
        }

    def _column(self, *keys: str) -> int | None:
        places = [index for index, key in enumerate(self._keys) if key in keys]
        if len(places) > 1:
            names = " and ".join(repr(self._header[index]) for index in places)
            raise ManifestError.of(self.file, f"the columns {names} mean the same; rename one")
        return places[0] if places else None

    def _numbered(self) -> list[int]:
        """`image`, `image_2` and so on, in order."""
        keys = {key for key in self._keys if re.fullmatch(rf"{_IMAGE}\d*", key)}
        ordered = sorted(keys, key=lambda key: int(key.removeprefix(_IMAGE) or -1))
        return [index for key in ordered if (index := self._column(key)) is not None]

    def _images(self, channels: Sequence[str]) -> list[int]:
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
        raise ManifestError.of(self.file, f"the model needs {wanted}; the header has {has}")

    def _others(self, ours: set[int | None]) -> dict[int, str]:
        """The user's own columns, each with a name that no other has."""
        names: dict[int, str] = {}
        for index, name in enumerate(self._header):
            if index not in ours and (name or any(row.cells[index] for row in self._rows)):
                plain = name and name not in names.values()
                names[index] = name if plain else f"{name} column {index + 1}".lstrip()
        return names


@dataclass(frozen=True)
class _Cells:
    """Reads one row, and adds what is wrong with it to `problems`."""

    file: Path
    header: list[str]
    row: SheetRow
    case: str
    problems: list[str]

    def _problem(self, text: str) -> None:
        self.problems.append(f"line {self.row.line}, case {self.case!r}: {text}")

    def path(self, index: int, *, required: bool, uid: bool = False) -> str:
        cell, column = self.row.cells[index].strip('"'), self.header[index]
        if not cell and required:
            self._problem(f"it has no {column}")
        if not cell or uid:
            return cell
        path = located(self.file, cell)
        if not (is_there(path) if required else reference_files(path)):
            cause = unreachable(cell) or ("holds no mask" if os.path.isdir(path) else "is missing")
            self._problem(f"its {column} {cause}: {cell if unreachable(cell) else path}")
        return path

    def rules(self, index: int) -> Rules | None:
        texts = [text.strip() for text in self.row.cells[index].split(";") if text.strip()]
        try:
            return parse_rules(texts) if texts else None
        except ValueError as error:
            self._problem(f"{error}; rename the column {self.header[index]!r} if it is your own")
            return None


def _absolute(path: str) -> str | None:
    return os.path.abspath(path) if path else None


def _is_comment(row: SheetRow) -> bool:
    return bool(re.match(r"#(?!\d)", row.cells[0])) and not any(row.cells[1:])


def _naming_problems(rows: list[SheetRow], column: int) -> Iterator[str]:
    alike = defaultdict(list)
    marked = sum(row.cells[0].startswith("#") for row in rows)
    for row in rows:
        if name := row.cells[column]:
            alike[folded(name)].append(row)
            if cause := unreachable(ManifestCase(name, None, {}).stem):
                yield f"line {row.line}: the case {cause}"
        else:
            yield f"line {row.line} has no case; fill it in, or delete the row"
        if row.cells[0].startswith("#") and marked < len(rows):
            yield f"line {row.line} starts with #; delete the row to leave it out, or else the #"
    for same in (same for same in alike.values() if len(same) > 1):
        names = " and ".join(dict.fromkeys(repr(row.cells[column]) for row in same))
        yield f"the case {names} is repeated, on lines {', '.join(str(row.line) for row in same)}"
