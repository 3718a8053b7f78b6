"""Verdicts and edits, given as the review gives them."""

from monai_triton.cohort import edits, overview
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.verdicts import VerdictFile, add_entry, verdict_files
from tests.support.cohort import edit_mask


def file_of(out, stem):
    return verdict_files(Folder.read(out, during_run=True)).get(stem, VerdictFile())


def status(out, stem):
    return file_of(out, stem).status(Folder.read(out, during_run=True).masks(stem))


def say(out, stem, reader, verdict=None, note=None, *, settles=False, revision=None):
    """By a reader who has seen the case as it is now, unless `revision` says otherwise."""
    folder, file = Folder.read(out, during_run=True), file_of(out, stem)
    masks = folder.masks(stem)
    revision = revision or (file.revision if settles else file.revision_of(reader))
    seen = revision, file.status(masks).of(reader).note
    who = {"reader": reader, "settles": settles}
    return add_entry(folder, stem, masks.identity(), verdict, note, *seen, **who).status(masks)


def correct(out, stem, reader, column):
    """Add one voxel to the mask."""
    edit_mask(out / f"{stem}_mask.nii.gz", (column, 18, 9))
    with Folder(out) as folder:
        before = folder.records[stem].mask_checksum
        assert edits.take(folder, stem) is None
        record = folder.records[stem]
        folder.commit(record.with_edit(reader, before, record.mask_checksum))


def refresh(out):
    with Folder(out) as folder:
        overview.refresh(folder)
