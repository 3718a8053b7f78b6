"""The folder that a comparison is written to."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from monai_triton.cohort.comparing.tables import COLUMNS
from monai_triton.cohort.evaluation.files import renew
from monai_triton.cohort.record.folder import Folder
from monai_triton.core.errors import OutputError
from monai_triton.formats.outputs.access import allowed_mode
from monai_triton.formats.outputs.ours import HIDDEN, RUN_FILES, TABLE
from monai_triton.formats.outputs.replacing import digest_at

_LISTING = f"{HIDDEN}/comparison-files.json"


def comparison_folder(path: Path, compared: Sequence[Path]) -> Folder:
    """Return the folder, not yet entered. Raises if it holds results, or files under our names."""
    if path.exists() and not path.is_dir():
        raise OutputError(f"{path} is a file; -o takes a folder")
    (results := Folder(path)).load()
    if results.all_records:
        raise OutputError(f"{path} is a results folder; give the comparison one of its own")
    names = [n for n in (*RUN_FILES, *(f"{table}.csv" for table in COLUMNS)) if digest_at(path / n)]
    if names and not (path / HIDDEN).is_dir():
        raise OutputError(
            f"{path} holds {' and '.join(names)}, which compare did not write; choose another -o"
        )
    parts = (folder / name for folder in compared for name in (HIDDEN, TABLE))
    return Folder(path, access=allowed_mode(parts, path))


def write_comparison(folder: Folder, files: Mapping[str, bytes]) -> list[str]:
    """Put these files in the place of the last comparison's, and return the notices."""
    folder.restrict()
    renew(folder, _LISTING, files)
    return folder.all_notices()
