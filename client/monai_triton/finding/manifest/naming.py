"""The names of a manifest's cases, and what may be wrong with them."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator

from monai_triton.finding.found import ManifestCase
from monai_triton.finding.manifest.header import ManifestHeader
from monai_triton.finding.manifest.lists import unreachable
from monai_triton.formats.files import folded

_ERROR_CELL = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_TELLS_APART = re.compile("visit|time|date|phase|seriesnumber")

_Rows = dict[int, list[str]]


def case_name(row: list[str], header: ManifestHeader) -> str:
    """Return a row's case, or "" if one of its cells is empty."""
    parts = [row[at] for at in header.case]
    return "_".join(parts) if all(parts) else ""


def naming_problems(
    rows: _Rows, header: ManifestHeader, others: list[int], line: str
) -> Iterator[str]:
    """Yield the problems. `others` are the user's own columns, and `line` is the word for a row."""
    alike = defaultdict(list)
    marked = sum(row[0].startswith("#") for row in rows.values())
    for number, row in rows.items():
        if error := next(filter(_ERROR_CELL.fullmatch, (row[at] for at in header.case)), None):
            yield f"{line} {number} has the spreadsheet's error {error} for its case"
            continue
        if name := case_name(row, header):
            alike[folded(name)].append(number)
            if cause := unreachable(ManifestCase(name, None, {}).stem):
                yield f"{line} {number}: the case {cause}"
        else:
            empty = next(header.titles[at] for at in header.case if not row[at])
            yield f"{line} {number} has no {empty}; fill it in, or delete the row"
        if row[0].startswith("#") and marked < len(rows):
            yield f"{line} {number} starts with #; delete the row to leave it out, or else the #"
    repeated = [numbers for numbers in alike.values() if len(numbers) > 1]
    for numbers in repeated:
        names = " and ".join(dict.fromkeys(repr(case_name(rows[n], header)) for n in numbers))
        cure = _cure(rows, header, others, repeated) if numbers is repeated[-1] else ""
        yield f"the case {names} is repeated, on {line}s {', '.join(map(str, numbers))}{cure}"


def _cure(rows: _Rows, header: ManifestHeader, others: list[int], repeated: list[list[int]]) -> str:
    """Say how to name cases by a further column, with one that would do."""
    apart = (
        header.titles[at]
        for at in sorted(others, key=lambda at: not _TELLS_APART.search(header.keys[at]))
        if all(row[at] for row in rows.values())
        and all(len({folded(rows[n][at]) for n in same}) == len(same) for same in repeated)
    )
    names = [*(header.titles[at] for at in header.case), next(filter(None, apart), "VISIT")]
    unmark = "take away an x, or " * (header.use is not None)
    option = shlex.quote(f"case={'+'.join(names)}")
    return f"; {unmark}give each row its own name, or name cases by two columns: --column {option}"
