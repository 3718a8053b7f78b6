"""Puts one run's files into a folder, all together, in place of those of the run before."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from monai_triton.cohort import overview
from monai_triton.cohort.measured import StoredMeasures
from monai_triton.cohort.record.added import adopt_table, is_identified
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.merges import MergeOrder
from monai_triton.cohort.record.provenance import Provenance
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.steps.withdraw import as_now_listed, withdraw_unlisted
from monai_triton.core.atomic import PARTIAL_PREFIX
from monai_triton.core.digests import file_digest
from monai_triton.core.errors import OutputError
from monai_triton.core.summary import some
from monai_triton.formats.outputs import ours
from monai_triton.formats.outputs.access import allowed_mode
from monai_triton.formats.outputs.ours import HIDDEN, MEASURES_RECORD, MEASURES_TABLES


@contextlib.contextmanager
def other_folder(out: Path, private: Sequence[Path]) -> Iterator[Folder]:
    """Enter the folder that `-o` names. It is no more open than the `private` files."""
    if os.path.isdir(out / ours.REPORTS) and os.path.isdir(out / HIDDEN):
        raise OutputError(f"{out} holds other results; give the measures a folder of their own")
    access = allowed_mode(private, out)
    try:
        for folder in (out, out / HIDDEN):  # a results.csv in it is then no obstacle
            folder.mkdir(access, parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError.of(out, error) from error
    with Folder(out, access=access) as entered:
        entered.restrict()
        yield entered


@contextlib.contextmanager
def workplace(folder: Folder) -> Iterator[Path]:
    """Give a hidden folder for the unfinished files. If the run is killed, the next one removes it."""
    try:
        with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=folder.changes.staging) as path:
            yield Path(path)
    except OSError as error:
        raise OutputError.of(folder.path, error) from error


def publish(folder: Folder, work: Path, names: list[str], record: StoredMeasures) -> None:
    """Move in the named files. Of the last run's others, only meshes of unchanged masks stay."""
    earlier, seen = StoredMeasures.read(folder.path), record.seen
    same = {stem + ours.MESHES_ENDING for stem in seen if earlier.seen.get(stem) == seen[stem]}
    meshes = (name for name in earlier.files if _is_a_mesh(name))
    before = [name for name in (*MEASURES_TABLES, *meshes) if os.path.lexists(folder.path / name)]
    files = {name: earlier.files[name] for name in before if name.partition("/")[0] in same}
    files |= {name: file_digest(work / name) for name in names}
    left = [name for name in before if name not in files]
    changes = [earlier.change(n, work / n if n in files else None) for n in (*names, *left)]
    folder.commit_files(
        [*changes, earlier.change(MEASURES_RECORD, record.replace(files=files).render())]
    )
    if removed := [name for name in left if name not in folder.changes.set_aside]:
        folder.notices.append(f"files of an earlier measure were removed: {some(removed)}")


def _is_a_mesh(name: str) -> bool:
    """Anybody may edit the record, so it must not have us remove just any file."""
    stem = name.partition("/")[0].removesuffix(ours.MESHES_ENDING)
    return ours.is_mesh_path(name) and ours.is_output_of(stem, name)


def catch_up(folder: Folder, *, meshes: bool) -> bool:
    """Prepare a results folder, and return whether its table and page will have to be renewed.

    A correction is recorded only for `meshes`, since that rewrites the case's other mask files.
    """
    corrected = any(folder.masks(stem).changed for stem in folder.records)
    outdated = StoredMeasures.read(folder.path).outdated(folder)  # as by a correction's undoing
    if not (meshes or corrected or outdated or as_now_listed(folder)[1]):
        return False
    adopt_table(folder)
    withdraw_unlisted(folder)
    if meshes:
        overview.refresh(folder)
    return True


def tell_results(folder: Folder, read: Mapping[str, Record], *, behind: bool) -> None:
    """Put the measures into a results folder's methods, and renew its table and page if `behind`.

    `read` has the records whose masks were just read, with any correction.
    """
    if behind:
        folder.notices += overview.publish(folder, identify=is_identified(folder), keep_merged=True)
        return
    now = {
        s: read.get(s) or overview.record_now(folder.path, folder.masks(s))
        for s in folder.all_records
    }
    said = StoredMeasures.read(folder.path).said(folder)
    provenance = Provenance(now, MergeOrder.read(folder.path).models, said)
    folder.shared.publish(ours.PROVENANCE, provenance.render())
