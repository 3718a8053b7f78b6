"""Keeps each case's merged mask in step with its models' masks, corrections included.

A merged mask that no longer fits them, and cannot be made again, is removed.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.merges import MergedCase, MergeOrder, merged_stems
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.steps.send import Outcome, is_fatal
from monai_triton.cohort.steps.write import MaskResult, kinds_among
from monai_triton.cohort.stored import StoredCase
from monai_triton.core.digests import sha256
from monai_triton.core.errors import MonaiTritonError, OutputError, cause_of
from monai_triton.core.scan import Scan
from monai_triton.core.summary import some
from monai_triton.formats.outputs.ours import ENDINGS, MERGED
from monai_triton.formats.outputs.writing import encode_mask
from monai_triton.merging import merge
from monai_triton.result import Segmentation


def update(
    folder: Folder,
    order: Sequence[str],
    stems: Iterable[str],
    read: Callable[[], Scan],
    fresh: Mapping[str, MaskResult] = {},
) -> Iterator[Outcome]:
    """Merge the masks of one case's records, and yield the outcome if anything had to be done.

    `fresh` has by stem the results that need not be read from their files.
    """
    records = [folder.records[stem] for stem in stems if stem in folder.records]
    if not (parts := _parts(folder, order, records)):
        return
    first, stem = parts[0], parts[0].case_stem
    formats = {kind for part in parts for kind in kinds_among(part.outputs) if kind in ENDINGS}
    names = {
        f"{MERGED}/{stem}{end}": format for format, end in ENDINGS.items() if format in formats
    }
    earlier, made_of = MergedCase.read(folder.path, stem), _digest(parts)
    kept = earlier.digests if earlier.made_of == made_of else {}
    kept = {name: digest for name, digest in kept.items() if (folder.path / name).exists()}
    if names.keys() <= kept.keys():
        return
    record = first.replace(outputs=[], report=None).without_error()
    try:
        scan = read()
        results = [_result(folder, part, scan, fresh.get(part.name)) for part in parts]
        _check_values(parts[:-1])
        whole = MaskResult.of(merge(results), scan)
        files = {
            path.as_posix(): content
            for name in names.keys() - kept.keys()
            for path, content in encode_mask(
                Path(name), names[name], whole.mask, scan, whole.report
            ).items()
            if path.as_posix() not in kept
        }
        digests = kept | {name: sha256(content) for name, content in files.items()}
        MergedCase(made_of=made_of, digests=digests).commit(folder, stem, files)
        yield Outcome(record.replace(outputs=list(names), report=whole.report), merged=True)
    except MonaiTritonError as error:
        record = record.replace(error=f"{stem}: its masks cannot be merged: {cause_of(error)}")
        yield Outcome(record, fatal=is_fatal(error), merged=True)


def follow(folder: Folder, skip: Container[str | None] = (), *, identify: bool) -> None:
    """Merge anew, with no server, the masks of each case whose stem is not among `skip`."""
    order = MergeOrder.read(folder.path).models
    for stem, records in folder.cases().items() if order else ():
        if stem not in skip and not folder.roster.is_busy(stem):
            read = partial(_scan_of, folder, records[0])
            for outcome in update(folder, order, [record.name for record in records], read):
                folder.notices += filter(None, [outcome.record.shown(identify=identify).error])


def drop_outdated(folder: Folder) -> None:
    """Remove the merged masks that no longer fit their parts, and name the cases that have none."""
    order, cases = MergeOrder.read(folder.path).models, folder.cases()
    left = {s for s, own in cases.items() if own[0].is_withdrawn or folder.roster.is_busy(s)}
    for stem in sorted(set(merged_stems(folder.path)) - left):
        parts = _parts(folder, order, cases.get(stem, []))
        if MergedCase.read(folder.path, stem).made_of != _digest(parts):
            MergedCase().commit(folder, stem)
    if order and (lacking := sorted(cases.keys() - left - {*merged_stems(folder.path)})):
        folder.notices.append(
            f"{len(lacking)} case(s) have no merged mask, which needs a mask of each of "
            f"{', '.join(order)}: {some(lacking)}"
        )


def _scan_of(folder: Folder, record: Record) -> Scan:
    return StoredCase(folder.path, folder.masks(record.name)).scan


def _parts(folder: Folder, order: Sequence[str], records: Iterable[Record]) -> list[Record]:
    """Return a case's records in the order of their models, or none if any has no usable mask."""

    def is_usable(record: Record) -> bool:
        masks = folder.masks(record.name)
        sound = record.mask_checksum and not (record.is_withheld or record.outdated)
        return bool(sound and masks.sha256 and not masks.changed)

    usable = {r.model.name: r for r in records if r.model.name in order and is_usable(r)}
    return [usable[name] for name in order] if len(usable) == len(order) else []


def _digest(parts: Sequence[Record]) -> str:
    facts = [
        (*r.model, r.made_from.settings.labels, r.mask_checksum, r.scan_checksum) for r in parts
    ]
    series = [r.scan_digest for r in parts if r.series_uid]  # DICOM outputs repeat its headers
    return sha256(ascii([facts, series]).encode())


def _result(folder: Folder, record: Record, scan: Scan, fresh: MaskResult | None) -> Segmentation:
    assert record.report
    mask = fresh or StoredCase(folder.path, folder.masks(record.name), scan).mask
    assert mask.voxels is not None
    return Segmentation(mask.voxels, record.report, None, scan)


def _check_values(earlier: Sequence[Record]) -> None:
    """Raise if a correction has added a label that would give the later models other values."""
    for record in earlier:
        assert record.report
        highest = max(label["value"] for label in record.known_labels)
        if added := [
            label["name"] for label in record.report["labels"] if label["value"] > highest
        ]:
            raise OutputError(
                f"the mask of {record.model.name} was given {some(added)}, which that model does "
                "not have, so the values of the later models would differ from other cases'. Draw "
                "it in the last model's mask"
            )
