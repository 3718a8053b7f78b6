"""The table in a manifest's file, which is text or a workbook, whatever its name."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from monai_triton.finding.found import ManifestLayout
from monai_triton.finding.manifest.columns import CASE, IMAGE, KINDS, OWN_CASE, OWN_UID, PERSONS
from monai_triton.finding.manifest.sheet import (
    MOST_TITLE_LINES,
    WORKBOOKS,
    NoHeader,
    Sheet,
    SheetError,
    column_key,
    header_rank,
    plain,
    read_limited,
)

if TYPE_CHECKING:
    from monai_triton.finding.manifest.workbook import Worksheet

_OF_CASES, _OF_IMAGES = {CASE}.union(*OWN_CASE), {IMAGE}.union(*OWN_UID)
_ALSO_CELLS = {CASE, IMAGE, *PERSONS, *KINDS}  # as under Group or Modality


class NoSheet(SheetError):
    """The file lacks the sheet that was named."""


@dataclass(frozen=True)
class ManifestTable:
    """A header, and the rows below it by their number. No row is shorter than the header."""

    header: list[str]
    rows: dict[int, list[str]]
    line: str = "line"  # what its user calls a row
    hidden_rows: frozenset[int] = frozenset()
    hidden_columns: frozenset[int] = frozenset()
    fault: str | None = None  # why some cell of it cannot be known


_Reader = Callable[[Collection[str], Collection[str]], ManifestTable]  # by needed and known keys


def read_table(file: Path, layout: ManifestLayout) -> ManifestTable:
    """Return the file's table of cases, or raise `SheetError`."""
    content = read_limited(file)
    named = (part for _, name in layout.columns for part in (name, *name.split("+")))
    stated = {key for part in named if (key := column_key(part))}
    if not content.startswith(WORKBOOKS):
        if layout.sheet:
            raise NoSheet("it is no workbook, so it has no sheet to choose")
        table = _with_header(partial(_of_text, content), stated)
    else:
        from monai_triton.finding.manifest.workbook import read_workbook  # it is slow to import

        table = _of_workbook(read_workbook(content), layout.sheet, stated)
    if table.fault:
        raise SheetError(table.fault)
    return table


def _with_header(read: _Reader, stated: set[str]) -> ManifestTable:
    """Seek the header in the surest ways first. Without any known name, it is the widest row."""
    known, ours = stated | _OF_CASES | _OF_IMAGES, [CASE, IMAGE]
    with contextlib.suppress(NoHeader):
        if set(ours) <= set(map(column_key, (table := read([CASE], ours)).header)):
            return table
    with contextlib.suppress(NoHeader):
        if _fit(table := read(stated | (known - _ALSO_CELLS), known), stated) >= (0, 2):
            return table
    for needed, names in (([CASE], ours), (known, known)):
        with contextlib.suppress(NoHeader):
            return read(needed, names)
    return read((), ours)


def _fit(table: ManifestTable, stated: set[str]) -> tuple[int, int]:
    """Count the columns that the user has named, and whether there are a case's and an image's."""
    keys = set(map(column_key, table.header))
    return len(keys & stated), bool(keys & _OF_CASES) + bool(keys & _OF_IMAGES)


def _of_text(content: bytes, needed: Collection[str], known: Collection[str]) -> ManifestTable:
    sheet = Sheet(content, needed, known)
    rows, width = {n: [*map(plain, row)] for n, row in sheet.rows.items()}, len(sheet.header)
    faults = (
        f"line {line} has {len(row)} cells and the header {width}; put a cell that holds "
        f"{sheet.delimiter!r} in double quotes, or name the column"
        for line, row in rows.items()
        if any(row[width:])
    )
    return ManifestTable(sheet.header, rows, fault=next(faults, None))


def _of_workbook(sheets: list["Worksheet"], wanted: str, stated: set[str]) -> ManifestTable:
    """Return the table of the wanted sheet, or else of the one visible sheet that lists cases."""
    names = ", ".join(repr(sheet.name) + " (hidden)" * (not sheet.visible) for sheet in sheets)
    chosen = [
        s for s in sheets if (s.name.casefold() == wanted.casefold() if wanted else s.visible)
    ]
    if not chosen:
        raise NoSheet(f"it has no sheet {wanted!r}, only {names}")
    if not (tables := dict(_tables(chosen, stated))):
        raise SheetError(f"no table with columns for {CASE} and {IMAGE} shows in {names}")
    scores = {name: _fit(table, stated) for name, table in tables.items()}
    if len(best := [name for name in tables if scores[name] == max(scores.values())]) > 1:
        raise SheetError(
            f"its sheets {' and '.join(map(repr, best))} may each be meant; name one with --sheet"
        )
    return tables[best[0]]


def _tables(sheets: list["Worksheet"], stated: set[str]) -> Iterator[tuple[str, ManifestTable]]:
    for sheet in sheets:
        with contextlib.suppress(NoHeader):
            yield sheet.name, _with_header(partial(_of_sheet, sheet), stated)


def _of_sheet(sheet: "Worksheet", needed: Collection[str], known: Collection[str]) -> ManifestTable:
    rows = {n: cells for n, row in sheet.rows.items() if any(cells := [*map(plain, row)])}
    titles = (n for n in rows if n <= MOST_TITLE_LINES)
    ranked = [(rank, n) for n in titles if (rank := header_rank(rows[n], needed, known))]
    if not ranked:
        raise NoHeader
    top = min(ranked)[1]
    width = max(len(cells) for n, cells in rows.items() if n >= top)
    rows = {n: cells + [""] * (width - len(cells)) for n, cells in rows.items() if n >= top}
    header = rows.pop(top)
    named = [at for at, title in enumerate(header) if column_key(title) in known]
    # Merged cells repeat these names in a header's second row, which names the other columns.
    again = [n for n, row in rows.items() if named and all(row[at] == header[at] for at in named)]
    if top + 1 in again:
        header = [lower or upper for lower, upper in zip(rows[top + 1], header, strict=True)]
    rows = {n: row for n, row in rows.items() if n not in again}
    fault = next((fault for n, fault in sorted(sheet.faults.items()) if n >= top), None)
    return ManifestTable(header, rows, "row", sheet.hidden_rows, sheet.hidden_columns, fault)
