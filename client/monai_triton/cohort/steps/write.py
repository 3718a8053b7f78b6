"""Make a result's files for a results folder. A format that fails costs none of the others."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.cohort.record.records import Record, Unedited
from monai_triton.cohort.settings import PREVIEW, PROBABILITIES, CohortSettings
from monai_triton.core.digests import sha256
from monai_triton.core.errors import OutputError
from monai_triton.core.report import SegmentationReport
from monai_triton.core.scan import Scan
from monai_triton.formats.files import File
from monai_triton.formats.kinds import DICOM_SR, PER_LABEL, STL
from monai_triton.formats.outputs import meshes, ours, per_label
from monai_triton.formats.outputs.dicom import encode_dicom
from monai_triton.formats.outputs.preview import draw_preview
from monai_triton.formats.outputs.replacing import may_replace
from monai_triton.formats.outputs.writing import encode_mask, encode_probabilities
from monai_triton.result import Segmentation

# By kind of output, which is a format, the preview or the probabilities.
ENDINGS = ours.ENDINGS | {PREVIEW: ours.PREVIEW_ENDING, PROBABILITIES: ours.PROBABILITIES_ENDING}
ENDINGS[DICOM_SR] = ours.SR_ENDING
_THUMBNAIL_SIZE = 190


@dataclass(frozen=True)
class MaskResult:
    """A mask with its report, from the model or from an earlier run's files."""

    voxels: NDArray[Any] | None  # None if no file holds the mask exactly
    report: SegmentationReport
    checksum: str | None
    # The files that already hold this result, with their digests from before they were read. So
    # the next run notices a later save.
    in_place: Mapping[str, str] = field(default_factory=dict)
    unedited: Unedited | None = None
    changed: bool = False  # whether it is another mask than the record has
    # Only where the model was asked for them in this run: with the report that names them.
    probabilities: tuple[NDArray[Any], SegmentationReport] | None = None

    @classmethod
    def of(cls, made: Segmentation, scan: Scan) -> "MaskResult":
        """Return the result that the model gave for this scan."""
        mask, report, given = scan.as_volume(made.mask), made.report, made.probabilities
        probabilities = None if given is None else (scan.as_volume(given), report)
        return cls(mask, report, mask_checksum(mask), changed=True, probabilities=probabilities)

    @property
    def mask(self) -> NDArray[Any]:
        """The voxels without a channel axis, unless there are several channels."""
        assert self.voxels is not None
        return self.voxels[0] if self.voxels.shape[:-3] == (1,) else self.voxels


def mask_checksum(voxels: NDArray[Any]) -> str:
    """Return a checksum that is the same for the same labels, whichever type holds them."""
    voxels = voxels if voxels.ndim == 4 else voxels[None]
    return ours.checksum(voxels.astype(np.uint8 if voxels.max() < 256 else np.uint16, copy=False))


def names_of(kind: str, stem: str, report: SegmentationReport) -> list[str]:
    """Return the names of the files of one kind, without that of a resampled scan."""
    if kind in (PER_LABEL, STL):
        files = meshes.mesh_names(report) if kind == STL else per_label.file_names(report)
        return [ours.label_path(stem, name) for name in files]
    return [stem + ENDINGS[kind]]


def kinds_among(names: Collection[str]) -> list[str]:
    """Return the kinds of output that one scan's files are of."""
    volumes = [name for name in names if not ours.is_label_path(name)]
    has_meshes = any(map(ours.is_mesh_path, names))
    kinds = [kind for kind, end in ENDINGS.items() if any(n.endswith(end) for n in volumes)]
    return kinds + [PER_LABEL] * (len(volumes) < len(names)) + [STL] * has_meshes


def kinds_of(record: Record) -> list[str]:
    """Return the kinds of output that a result keeps up. An empty mask has no mesh to show for it."""
    empty = not (record.report and meshes.mesh_names(record.report))
    return kinds_among(record.outputs) + [STL] * (empty and STL in record.made_from.wanted)


class Outputs:
    """Encodes one scan's files. Of those on disk, only the record's outputs are the scan's own."""

    def __init__(
        self, settings: CohortSettings, folder: Path, record: Record, scan: Scan, result: MaskResult
    ) -> None:
        self._settings, self._folder, self._stem = settings, folder, record.name
        self._record, self._scan, self._result = record, scan, result
        self.names: list[str] = []
        self.files: dict[str, bytes] = {}  # those that are to be written
        self.problems: list[Exception] = []

    def add(self, kinds: Iterable[str]) -> "Outputs":
        """Encode the files of each kind that are not there yet, and note what fails."""
        for kind in dict.fromkeys(kinds):
            try:
                if kind != PROBABILITIES or self._result.probabilities:  # no mask gives them
                    self._add(kind)
            except Exception as error:
                self.problems.append(error)
        self.names += sorted(self._result.in_place.keys() - self.names)
        return self

    def _add(self, kind: str) -> None:
        names, in_place = names_of(kind, self._stem, self._result.report), self._result.in_place
        if self._scan.resampled and kind in ours.RESAMPLED_ENDINGS:
            names.append(self._stem + ours.RESAMPLED_ENDINGS[kind])
        if names - in_place.keys():
            files = {n: content for n, content in self._encode(kind, names) if n not in in_place}
            for name, content in files.items():
                self._refuse_foreign(name, content)
            self.files |= files
        self.names += names

    def _encode(self, kind: str, names: list[str]) -> Iterable[tuple[str, bytes]]:
        path, result, scan = self._folder / names[0], self._result, self._scan
        if kind in (PER_LABEL, STL):
            if (labels := path.parent).is_symlink() or (labels.exists() and not labels.is_dir()):
                raise OutputError(f"{labels} is a file or a link, not a folder; move it away")
            there = {Path(name).name for name in result.in_place.keys() & names}
            encode = meshes.encode_meshes if kind == STL else per_label.encode_labels
            encoded = encode(result.mask, scan, result.report, there)
            return [(ours.label_path(self._stem, name), content) for name, content in encoded]
        if kind == PREVIEW:
            contents = [draw_preview(scan, result.mask, result.report)]
        elif kind == DICOM_SR:
            contents = [encode_dicom(kind, result.mask, scan, result.report, seg=self._seg())]
        elif kind == PROBABILITIES:
            assert result.probabilities
            probabilities, report = result.probabilities
            contents = [encode_probabilities(path, probabilities, scan, report)]
        else:
            contents = list(encode_mask(path, kind, result.mask, scan, result.report).values())
        return zip(names, contents, strict=True)

    def _seg(self) -> bytes:
        """Return the SEG as the folder will have it."""
        name = self._stem + ENDINGS["dicom-seg"]
        if name not in self.names:
            self._add("dicom-seg")
        return self.files.get(name) or (self._folder / name).read_bytes()

    def _refuse_foreign(self, name: str, content: bytes) -> None:
        self._settings.refuse_input(path := self._folder / name)
        allowed = self._settings.overwrite or name in self._record.outputs
        if not (allowed or may_replace(path, File(path, content=content))):
            raise OutputError(
                f"{path} exists, and monai-triton did not write it; move it away, or pass --overwrite"
            )

    def strays(self) -> list[str]:
        """Return the labels' files, meshes and probabilities that an earlier mask has left behind."""
        labels = (
            file
            for ending, suffix in ours.LABEL_FOLDERS.items()
            for file in (self._folder / (self._stem + ending)).glob(f"*{suffix}")
        )
        names = {ours.label_path(self._stem, file.name) for file in labels} - set(self.names)
        strays = [name for name in sorted(names) if ours.is_as_signed(File(self._folder / name))]
        name = self._stem + ours.PROBABILITIES_ENDING
        if name not in self.names and ours.role_of(File(self._folder / name)) == "probabilities":
            strays.append(name)
        return strays

    def finish(self) -> Record:
        """Store the result in any archive, and return the record with the result and its files."""
        record, result = self._record, self._result
        digests = {name: sha256(content) for name, content in self.files.items()}
        digests |= {n: now for n, now in result.in_place.items() if now == record.digests.get(n)}
        known = {record.mask_checksum, *(edit.after for edit in record.edits)}
        if record.edits and result.unedited and result.checksum not in known:
            # An edit in another program must not cut off those that it builds on.
            record = record.with_edit("", record.mask_checksum, result.checksum)
        return record.replace(
            outputs=self.names,
            report=result.report,
            mask_checksum=result.checksum,
            digests=digests,
            kept={name: now for name, now in result.in_place.items() if name not in digests},
            unedited=result.unedited,
            stored=self._store([] if result.changed else record.stored),
        )

    def _store(self, stored: list[str]) -> list[str]:
        """Send the result to the archive, unless `stored` names it. Return what is stored now."""
        archive, result, wanted = self._settings.store_in, self._result, self._settings.to_store
        if not archive or set(wanted) <= set(stored):
            return stored
        try:
            if result.mask.any():  # an archive's users would take an empty SEG for a volume of 0
                made = result.mask, self._scan, result.report
                seg = self.files.get(self._stem + ENDINGS["dicom-seg"])
                archive.store(seg := seg or encode_dicom("dicom-seg", *made))
                if DICOM_SR in self._settings.formats:
                    archive.store(encode_dicom(DICOM_SR, *made, seg=seg))
        except Exception as error:
            self.problems.append(error)
            return stored
        return list(dict.fromkeys([*stored, *wanted]))

    def thumbnail(self) -> bytes:
        """Return the picture for index.html."""
        result = self._result
        return draw_preview(self._scan, result.mask, result.report, _THUMBNAIL_SIZE, "JPEG")
