"""The sheets of an .xlsx workbook, with each cell as its user sees it."""

import io
import re
import warnings
import zipfile
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from monai_triton.finding.manifest.sheet import SheetError
from monai_triton.finding.manifest.shown import shown

_MAX_UNPACKED_BYTES = 2**27
_INEXACT = 10**15  # a spreadsheet keeps 15 digits of a number
_SAVE_AS = "save it as .xlsx or as CSV UTF-8"


@dataclass(frozen=True)
class Worksheet:
    """One sheet. Rows are known by their number, and columns by their index."""

    name: str
    visible: bool
    rows: dict[int, list[str]]  # those that hold anything
    faults: dict[int, str]  # why a row's cells cannot be known
    hidden_rows: frozenset[int]
    hidden_columns: frozenset[int]


def read_workbook(content: bytes) -> list[Worksheet]:
    """Return a workbook's sheets, or raise `SheetError`."""
    if not content.startswith(b"PK"):
        raise SheetError(f"it is an old .xls workbook, or has a password; {_SAVE_AS}, with none")
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
        if "xl/workbook.xml" not in archive.namelist():
            raise SheetError(f"it is a zip, or an .ods or .xlsb workbook; {_SAVE_AS}")
        if sum(entry.file_size for entry in archive.infolist()) > _MAX_UNPACKED_BYTES:
            raise SheetError("it unpacks to over 128 MB, too large for a table of cases")
        # A program that cannot compute formulas stores 0 for each, and asks for this.
        uncomputed = re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions that it does not read
            values, formulas = (
                openpyxl.load_workbook(io.BytesIO(content), data_only=only, keep_links=False)
                for only in (True, False)
            )
        pairs = zip(values.worksheets, formulas.worksheets, strict=True)
        return [_worksheet(*pair, bool(uncomputed)) for pair in pairs]
    except (SheetError, MemoryError):
        raise
    except Exception as error:  # a damaged file may raise any type
        raise SheetError(f"it is a damaged workbook ({type(error).__name__})") from error


def _worksheet(sheet: Any, with_formulas: Any, uncomputed: bool) -> Worksheet:
    texts, faults = defaultdict[int, dict[int, str]](dict), dict[int, str]()
    # `iter_rows` would make every empty cell up to the furthest that has a style.
    for (row, column), cell in sheet._cells.items():
        value = unescape(cell.value) if isinstance(cell.value, str) else cell.value
        lacking = (value is None and cell.data_type != "str") or (uncomputed and value == 0)
        if lacking and with_formulas.cell(row, column).data_type == "f":
            faults[row] = (
                f"{cell.coordinate} is a formula whose result was never stored; open the workbook "
                "in a spreadsheet and save it"
            )
        elif isinstance(value, int | float) and abs(value) >= _INEXACT:
            faults[row] = (
                f"{cell.coordinate} is a number of over 15 digits, of which a spreadsheet loses "
                "the last; format the column as text, and enter its numbers again"
            )
        elif value is not None:
            texts[row][column] = shown(value, cell.number_format)
    for merged in sheet.merged_cells.ranges:  # one cell beside several rows is of them all
        if text := texts[merged.min_row].get(merged.min_col):
            for row in range(merged.min_row, merged.max_row + 1):
                texts[row][merged.min_col] = text
    rows = {
        number: [cells.get(column, "") for column in range(1, max(cells) + 1)]
        for number, cells in sorted(texts.items())
        if cells
    }
    hidden = (each for each in sheet.column_dimensions.values() if each.hidden)
    return Worksheet(
        sheet.title,
        sheet.sheet_state == "visible",
        rows,
        faults,
        frozenset(number for number, row in sheet.row_dimensions.items() if row.hidden),
        frozenset(at for each in hidden for at in range(each.min - 1, each.max)),
    )
