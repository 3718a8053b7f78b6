"""A draft's file: CSV or a workbook, and never in another file's place."""

import codecs
import io
import os
from pathlib import Path

from monai_triton.cohort.record.table import as_cell, as_csv
from monai_triton.core.atomic import write_bytes
from monai_triton.core.errors import OutputError
from monai_triton.drafting.rows import DraftRow

_WIDEST_COLUMN = 48


def check_target(file: Path) -> None:
    """Raise unless a draft can have this name."""
    if file.suffix.lower() not in (".csv", ".xlsx"):
        raise ValueError(f"a manifest is drafted as a .csv or an .xlsx file, not as {file.name}")
    if os.path.lexists(file):
        raise OutputError(f"{file} exists, and may hold your edits; give the draft another name")


def save(rows: list[DraftRow], file: Path, mode: int) -> None:
    """Write a new file. `mode` limits its permissions."""
    content = _workbook(rows) if file.suffix.lower() == ".xlsx" else _text(rows)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(mode & 0o666, exist_ok=False)
    except OSError as error:
        raise OutputError.of(file, error) from error
    try:
        write_bytes(file, content, mode)
    except BaseException:
        file.unlink()  # it only held the name
        raise


def _text(rows: list[DraftRow]) -> bytes:
    # Without the mark, Excel takes UTF-8 for the local code page.
    return codecs.BOM_UTF8 + as_csv([rows[0], *(map(as_cell, row.values()) for row in rows)])


def _workbook(rows: list[DraftRow]) -> bytes:
    import openpyxl  # it is slow to import
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
    from openpyxl.styles import Alignment, Font
    from openpyxl.utils import get_column_letter

    book = openpyxl.Workbook()
    sheet = book.worksheets[0]
    sheet.title, sheet.freeze_panes = "cases", "C2"
    for column, name in enumerate(rows[0], 1):
        values = [name, *(row[name] for row in rows)]
        for number, value in enumerate(values, 1):
            cell = sheet.cell(number, column)
            if isinstance(value, str):
                text = value.encode(errors="backslashreplace").decode()
                cell.value = ILLEGAL_CHARACTERS_RE.sub(" ", text)
                cell.data_type, cell.number_format = "s", "@"  # text, even after an =
            else:
                cell.value = value
                cell.alignment = Alignment(horizontal="left")  # else 1 and 00417 read as 100417
        sheet.cell(1, column).font = Font("Calibri", 11, bold=True)
        width = max(len(str(value or "")) for value in values) + 2
        sheet.column_dimensions[get_column_letter(column)].width = min(width, _WIDEST_COLUMN)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()
