"""The text of a list or a table, and a table's rows, as people and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

import webencodings

_DELIMITERS = ",;\t|"
_MAX_FILE_BYTES = 2**26
MOST_TITLE_LINES = 200
_NAMES_OF_A_HEADER = 3  # a title may have fewer of the columns' names by chance
WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods; .xls
_BLANKS = "\u200b\u200c\u200d\u200e\u200f\u2060\ufeff\x1a" + "".join(
    filter(str.isspace, map(chr, range(0x3001)))
)


class SheetError(ValueError):
    """A file cannot be read as a list or a table. The message says why, without the file's name."""


class NoHeader(SheetError):
    """No row has the columns that a header needs."""


def column_key(name: str) -> str:
    """Return a key that is the same for the columns `Image 2`, `image-2` and `IMAGE_2`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def plain(cell: str) -> str:
    """Return a cell without the space around it, or the `="007"` that keeps zeros in Excel."""
    cell = cell.replace("\r\n", "\n").replace("\r", "\n").strip(_BLANKS)
    return re.sub(r'^="([^"]*)"$', r"\1", cell) if cell.startswith("=") else cell


class Sheet:
    """A table. Its header is the row with a `needed` column and the most `known` columns."""

    def __init__(self, content: bytes, needed: Collection[str], known: Collection[str]) -> None:
        lines = io.StringIO(decode(content), newline="").readlines()
        start, self.delimiter, header = _find_header(lines, needed, known)
        self.header = [plain(name) for name in header]
        # By the line that each starts on, padded to the header's length. None repeats the header.
        self.rows: dict[int, list[str]] = {}
        width, keys = len(header), [column_key(name) for name in self.header]
        named = next(index for index, key in enumerate(keys) if key)
        for line, cells in islice(_rows(lines, start, self.delimiter), 1, None):
            cells += [""] * (width - len(cells))
            if column_key(cells[named]) != keys[named] or [*map(column_key, cells[:width])] != keys:
                self.rows[line] = cells


def read_limited(file: Path) -> bytes:
    """Return the content of a list or a manifest, unless the file is too large to be either."""
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SheetError(error.strerror) from error
    if len(content) > _MAX_FILE_BYTES:
        raise SheetError("it is over 64 MB, too large for a table of cases")
    return content


def decode(content: bytes) -> str:
    """Return a file's text, which is UTF-8 unless a byte order mark says that it is UTF-16."""
    if content.startswith(WORKBOOKS):
        raise SheetError("it is a workbook; save the sheet as CSV UTF-8")
    try:
        text, _ = webencodings.decode(content, "utf-8", "strict")
    except UnicodeDecodeError as error:
        raise _not_text(error.object, error.start) from None
    if "\0" in text:  # no path can hold one
        raise _not_text(content, content.index(0))
    return str(text)


def _not_text(content: bytes, offset: int) -> SheetError:
    line = len(content[: offset + 1].splitlines())
    return SheetError(f"it is not UTF-8 (line {line}); save it as UTF-8 text or CSV UTF-8")


def header_rank(
    cells: list[str], needed: Collection[str], known: Collection[str]
) -> tuple[int, int] | None:
    """Return what is least for the likeliest header, or None if the row has no `needed` column."""
    keys = [key for cell in cells if (key := column_key(cell))]
    if len(keys) < 2 or (needed and not any(key in needed for key in keys)):
        return None
    names = min(len({key for key in keys if key in known}), _NAMES_OF_A_HEADER)
    return -names, -len(keys) * (names <= 1)


def _find_header(
    lines: list[str], needed: Collection[str], known: Collection[str]
) -> tuple[int, str, list[str]]:
    """Return the index of the header's line, the delimiter, and the header's cells."""
    candidates, known_keys = [], {column_key(name) for name in known}
    for start, line in enumerate(lines[:MOST_TITLE_LINES]):
        key = column_key(line)
        for delimiter in _DELIMITERS if not needed or any(name in key for name in needed) else ():
            rest = islice(lines, start, None)
            try:
                cells = next(csv.reader(rest, delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                continue
            if rank := header_rank(cells, needed, known_keys):
                candidates.append((rank, start, delimiter, cells))
    if candidates:
        return min(candidates)[1:]
    first = next((line.strip() for line in lines if column_key(line)), None)
    if first is None:
        raise SheetError("it is empty")
    raise NoHeader(
        f"no row has the columns {' and '.join(islice(known, 2))}, parted by commas, semicolons "
        f"or tabs; the first is {first[:200]!r}"
    )


def _rows(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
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
                yield line, cells
            line = end + 1
    except csv.Error:
        raise SheetError(
            f'line {line} has a cell that starts with " and does not end with one; close it, and '
            'write a quote within it as ""'
        ) from None


def _holds_rows(cell: str, delimiter: str, width: int) -> bool:
    """Return whether two stray quotes, such as ditto marks, have made one cell of several rows."""
    first, *others = (part.count(delimiter) for part in re.split(r"\r\n?|\n", cell))
    dittos = others and {cell[0], cell[-1]} <= {delimiter, "\r", "\n"}
    return width - 1 in others or bool(dittos and first + others[-1] == width - 1)
