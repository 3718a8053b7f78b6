"""The header and the rows of a CSV file, as people and spreadsheets save it."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from monai_triton.core.errors import ScanError

CASE = "case"
_DELIMITERS = ",;\t|"
_MAX_BYTES = 2**26
_MOST_TITLE_LINES = 200
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods; .xls
_EDGES = re.compile(r"^[\s\u200b-\u200f\u2060\ufeff\x1a]+|[\s\u200b-\u200f\u2060\ufeff\x1a]+$")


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
class Row:
    """The cells of one row, without the space around them."""

    line: int
    cells: list[str]


def column_key(name: str) -> str:
    """The same for `Image 2`, `image-2` and `IMAGE_2`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def read_sheet(file: Path) -> tuple[list[str], list[Row]]:
    """The header, and the rows below it that are not empty. Each is as long as the header."""
    lines = io.StringIO(_text(file), newline="").readlines()
    start, delimiter = _find_header(file, lines)
    first, *rows = _rows(file, lines, start, delimiter)
    header, keys = first.cells, [column_key(name) for name in first.cells]
    width = len(header)
    for row in rows:
        if any(row.cells[width:]):
            raise ManifestError.of(
                file,
                f"line {row.line} has {len(row.cells)} cells and the header {width}; put a cell "
                f"that holds {delimiter!r} in double quotes, or name the column",
            )
    whole = (Row(row.line, (row.cells + [""] * width)[:width]) for row in rows)
    return header, [row for row in whole if [column_key(cell) for cell in row.cells] != keys]


def _text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ManifestError.of(file, str(error.strerror)) from error
    if content.startswith(_WORKBOOKS):
        raise ManifestError.of(file, "it is a workbook; save the sheet as CSV UTF-8")
    if len(content) > _MAX_BYTES:
        raise ManifestError.of(file, "it is over 64 MB, too large for a table of cases")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = len(content[: error.start + 1].splitlines())
        raise ManifestError.of(
            file, f"it is not UTF-8 (line {line}); save it as CSV UTF-8"
        ) from None
    if "\0" in text:
        raise ManifestError.of(file, "it is not text; save the sheet as CSV UTF-8")
    return text


def _find_header(file: Path, lines: list[str]) -> tuple[int, str]:
    """A title may hold the word `case` too, so a row that also has `image` goes first."""
    candidates = []
    for start, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for delimiter in _DELIMITERS if CASE in line.casefold() else ():
            try:
                cells = next(csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                continue
            keys = [key for cell in cells if (key := column_key(cell))]
            if CASE in keys and len(keys) > 1:
                rank = 0 if "image" in keys else 1
                candidates.append((rank, -len(keys) * rank, start, delimiter))
    if candidates:
        return min(candidates)[2:]
    first = next((line.strip() for line in lines if column_key(line)), None)
    if first is None:
        raise ManifestError.of(file, "it is empty")
    raise ManifestError.of(
        file,
        "no row has the columns case and image, parted by commas, semicolons or tabs; "
        f"the first is {first[:200]!r}",
    )


def _rows(file: Path, lines: list[str], start: int, delimiter: str) -> Iterator[Row]:
    # Strict, since a quote that is never closed would swallow the rest. That forbids padding.
    quoted = re.compile(rf'((?<![^{delimiter}\r\n]) *"(?:[^"]|"")*") *')
    text = io.StringIO(quoted.sub(r"\1", "".join(lines[start:])), newline="")
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    line, width = start + 1, 0
    try:
        for cells in reader:
            # Ditto marks make one cell of the rows between them, whose cases would be lost.
            within = (part for cell in cells for part in cell.splitlines()[1:])
            if width and any(part.count(delimiter) >= width - 1 for part in within):
                raise csv.Error
            width = width or len(cells)
            if any(cells := [_cell(cell) for cell in cells]):
                yield Row(line, cells)
            line = start + reader.line_num + 1
    except csv.Error:
        raise ManifestError.of(file, _open_quote(line)) from None


def _cell(text: str) -> str:
    """`="007"` is how programs make Excel keep the zeros."""
    return re.sub(r'^="([^"]*)"$', r"\1", _EDGES.sub("", re.sub(r"\r\n?", "\n", text)))


def _open_quote(line: int) -> str:
    return (
        f'line {line} has a cell that starts with " and does not end with one; close it, and '
        'write a quote within it as ""'
    )
