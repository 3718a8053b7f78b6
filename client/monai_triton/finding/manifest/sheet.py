"""The header and the rows of a CSV file, as people and spreadsheets save it."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from monai_triton.core.errors import ScanError

CASE = "case"
_DELIMITERS = ",;\t|"
_MAX_MANIFEST_BYTES = 2**26
_MOST_TITLE_LINES = 200
_NAMES_OF_A_HEADER = 3  # a title may have fewer of the columns' names by chance
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods; .xls
_BLANKS = "\u200b\u200c\u200d\u200e\u200f\u2060\ufeff\x1a" + "".join(
    filter(str.isspace, map(chr, range(0x3001)))
)


class SheetError(ValueError):
    """Why a file cannot be read as a table."""


class ManifestError(ScanError):
    """All that is wrong with a manifest."""

    code = "manifest"

    @classmethod
    def of(cls, file: Path, *problems: str) -> "ManifestError":
        """With a line for each problem, if there are several."""
        if len(problems) == 1:
            return cls(f"{file}: {problems[0]}")
        return cls("\n  ".join([f"{file} has {len(problems)} problems:", *problems]))


@dataclass(frozen=True)
class SheetRow:
    """The cells of one row, and the line that it starts on."""

    line: int
    cells: list[str]


def column_key(name: str) -> str:
    """The same for `Image 2`, `image-2` and `IMAGE_2`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def plain(cell: str) -> str:
    """Without the space around it. `="007"` is how programs make Excel keep the zeros."""
    cell = cell.replace("\r\n", "\n").replace("\r", "\n").strip(_BLANKS)
    return re.sub(r'^="([^"]*)"$', r"\1", cell) if cell.startswith("=") else cell


class Sheet:
    """A table, whose header is the row with one of the columns `needed` and most of those `known`."""

    def __init__(self, content: bytes, needed: Collection[str], known: Collection[str]) -> None:
        self._lines = io.StringIO(_text(content), newline="").readlines()
        self._start, self.delimiter, header = _find_header(self._lines, needed, known)
        self.header = [plain(name) for name in header]

    def rows(self) -> Iterator[SheetRow]:
        """Those that are neither empty nor the header again. None is shorter than the header."""
        width, keys = len(self.header), [column_key(name) for name in self.header]
        named = next(index for index, key in enumerate(keys) if key)
        for row in islice(_rows(self._lines, self._start, self.delimiter), 1, None):
            cells = row.cells + [""] * (width - len(row.cells))
            if column_key(cells[named]) != keys[named] or [*map(column_key, cells[:width])] != keys:
                yield SheetRow(row.line, cells)


def read_sheet(file: Path) -> tuple[list[str], list[SheetRow]]:
    """A manifest's header, and its rows of plain cells. Each is as long as the header."""
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_MANIFEST_BYTES + 1)
        if len(content) > _MAX_MANIFEST_BYTES:
            raise SheetError("it is over 64 MB, too large for a table of cases")
        sheet = Sheet(content, [CASE], [CASE, "image"])
        rows = [SheetRow(row.line, [plain(cell) for cell in row.cells]) for row in sheet.rows()]
    except OSError as error:
        raise ManifestError.of(file, str(error.strerror)) from error
    except SheetError as error:
        raise ManifestError.of(file, str(error)) from None
    width = len(sheet.header)
    for row in rows:
        if any(row.cells[width:]):
            raise ManifestError.of(
                file,
                f"line {row.line} has {len(row.cells)} cells and the header {width}; put a cell "
                f"that holds {sheet.delimiter!r} in double quotes, or name the column",
            )
    return sheet.header, [SheetRow(row.line, row.cells[:width]) for row in rows]


def _text(content: bytes) -> str:
    if content.startswith(_WORKBOOKS):
        raise SheetError("it is a workbook; save the sheet as CSV UTF-8")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = len(content[: error.start + 1].splitlines())
        raise SheetError(f"it is not UTF-8 (line {line}); save it as CSV UTF-8") from None
    if "\0" in text:
        raise SheetError("it is not text; save the sheet as CSV UTF-8")
    return text


def _find_header(
    lines: list[str], needed: Collection[str], known: Collection[str]
) -> tuple[int, str, list[str]]:
    candidates, known_keys = [], {column_key(name) for name in known}
    for start, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for delimiter in _DELIMITERS if any(name in line.casefold() for name in needed) else ():
            rest = islice(lines, start, None)
            try:
                cells = next(csv.reader(rest, delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                continue
            keys = [key for cell in cells if (key := column_key(cell))]
            if len(keys) > 1 and any(name in keys for name in needed):
                names = min(len(known_keys.intersection(keys)), _NAMES_OF_A_HEADER)
                candidates.append((-names, -len(keys) * (names == 1), start, delimiter, cells))
    if candidates:
        return min(candidates)[2:]
    first = next((line.strip() for line in lines if column_key(line)), None)
    if first is None:
        raise SheetError("it is empty")
    raise SheetError(
        f"no row has the columns {' and '.join(islice(known, 2))}, parted by commas, semicolons "
        f"or tabs; the first is {first[:200]!r}"
    )


def _rows(lines: list[str], start: int, delimiter: str) -> Iterator[SheetRow]:
    # Strict, since a quote that is never closed would swallow the rest. That forbids padding.
    quoted = re.compile(rf'(?<![^{delimiter}\r\n]) *("(?:[^"]|"")*") *')
    text = io.StringIO(quoted.sub(r"\1", "".join(lines[start:])), newline="")
    padded = f"{delimiter} " in lines[start]  # else a space is part of the user's text
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=padded, strict=True)
    line, width = start + 1, 0
    try:
        for cells in reader:
            end = start + reader.line_num
            if width and end > line and any(_holds_rows(c, delimiter, width) for c in cells):
                raise csv.Error
            width = width or len(cells)
            if any(map(plain, cells)):
                yield SheetRow(line, cells)
            line = end + 1
    except csv.Error:
        raise SheetError(
            f'line {line} has a cell that starts with " and does not end with one; close it, and '
            'write a quote within it as ""'
        ) from None


def _holds_rows(cell: str, delimiter: str, width: int) -> bool:
    """Two stray quotes, such as ditto marks, make one cell of all that is between them."""
    first, *others = (part.count(delimiter) for part in re.split(r"\r\n?|\n", cell))
    dittos = others and {cell[0], cell[-1]} <= {delimiter, "\r", "\n"}
    return width - 1 in others or bool(dittos and first + others[-1] == width - 1)
