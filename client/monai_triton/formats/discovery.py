"""Find the scans under a path: volume files, and DICOM series in folders and zips."""

import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from monai_triton.contract import Limits
from monai_triton.errors import ScanError
from monai_triton.formats import nifti
from monai_triton.formats.files import File, Kind, open_zip, reading
from monai_triton.formats.found import Found
from monai_triton.formats.selection import Rules
from monai_triton.formats.studies import Studies
from monai_triton.scan import Scan

# A file with such a name that is not what it says is an error; any other stranger is passed over.
_IMAGE_SUFFIX = re.compile(r"(\.seg)?\.(nii|hdr|img|nrrd|nhdr|mha|mhd|zip|dcm|ima)(\.gz)?$", re.I)
_DICOM_SUFFIXES = (".dcm", ".ima")
_LITTER = ("__MACOSX", "DICOMDIR")
RESULTS_MARK = ".monai-triton"  # a folder with this in it holds results, not scans
_PREAMBLE_BYTES = 132
_MAX_ZIP_ENTRIES = 200_000


def discover(
    path: Path, rules: Rules, limits: Limits | None = None, cache: dict[Path, Studies] | None = None
) -> list[Found]:
    """At least one entry. What cannot be read is an entry too, which carries the error.

    `cache` spares sorting a folder again for each of its files that is given.
    """
    search = _Search(path, limits or Limits())
    try:
        with reading(path):
            found = (
                search.folder(rules)
                if path.is_dir()
                else search.file(rules, {} if cache is None else cache)
            )
            if not found:
                raise ScanError(search.studies.why_empty(rules) or "it holds no scan", "no_scan")
    except ScanError as error:
        return [search.failed(File(path), error)]
    return sorted(found, key=lambda item: item.name)


class _Search:
    def __init__(self, root: Path, limits: Limits) -> None:
        self._root, self._limits = root, limits
        self._found: list[Found] = []
        self.studies = Studies()

    def folder(self, rules: Rules) -> list[Found]:
        for file in self._walk():
            self._visit(file)
        return self._found + self._series(rules)

    def file(self, rules: Rules, cache: dict[Path, Studies]) -> list[Found]:
        file = File(self._root)
        if file.size == 0:
            raise ScanError("the file is empty", "unreadable")
        kind = file.kind()
        if kind is None and (header := nifti.partner(file, ".hdr")) and header.kind() == "nifti":
            file, kind = header, "nifti"
        if kind is None:
            raise ScanError(
                "not an image: it is neither NIfTI, NRRD, MetaImage, DICOM nor a zip",
                "not_an_image",
            )
        if kind == "dicom" and file.path.name.upper() == "DICOMDIR":
            self._root = self._root.parent
            return self.folder(rules)
        if kind == "dicom":
            return self._series_of(file, cache)
        self._take(file, kind)
        return self._found + self._series(rules)

    def _series_of(self, file: File, cache: dict[Path, Studies]) -> list[Found]:
        """One file stands for its series, which is sought among the files beside it."""
        self.studies.add(file, alone=True)
        if reason := self.studies.passed_over():
            raise ScanError(f"it is {reason}, not a slice of a volume", "not_a_volume")
        self._root = folder = file.path.parent
        if folder not in cache:
            self.studies = cache[folder] = Studies()
            for path in sorted(folder.iterdir()):
                if path.is_file() and (path == file.path or not _is_litter(path.name)):
                    self._visit(File(path), dicom_only=True)
        self.studies = cache[folder]
        return [
            item
            for item in self._series(Rules(several=True))
            if item.series and file in item.series.files
        ]

    def _walk(self) -> Iterator[File]:
        def unreadable(error: OSError) -> None:
            problem = ScanError(f"{error.filename}: {error.strerror}", "unreadable")
            self._found.append(self.failed(File(Path(error.filename)), problem))

        seen = set()
        for folder, folders, names in os.walk(self._root, onerror=unreadable, followlinks=True):
            real = os.path.realpath(folder)
            if real in seen or RESULTS_MARK in folders:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if not _is_litter(name))
            paths = (Path(folder, name) for name in sorted(names) if not _is_litter(name))
            yield from (File(path) for path in paths if path.is_file() or not path.exists())

    def _visit(self, file: File, *, dicom_only: bool = False) -> None:
        suffix = file.location.suffix.lower()
        try:
            with reading(file):
                kind = file.kind()
                if (
                    kind is None
                    and _IMAGE_SUFFIX.search(file.location.name)
                    and not self._is_data_half(file)
                ):
                    cause = "the file is empty" if file.size == 0 else "not an image, or truncated"
                    raise ScanError(cause, "unreadable")
                if kind is None and file.size < _PREAMBLE_BYTES:
                    self.studies.add_stub(file)
                if kind == "dicom" or (kind and not dicom_only):
                    self._take(file, kind)
        except ScanError as error:
            if suffix in _DICOM_SUFFIXES:
                self.studies.add_damaged(file, error)
            elif not dicom_only:
                self._found.append(self.failed(file, error))

    @staticmethod
    def _is_data_half(file: File) -> bool:
        return ".img" in file.location.name.lower() and nifti.partner(file, ".hdr") is not None

    def _take(self, file: File, kind: Kind) -> None:
        if kind == "dicom":
            self.studies.add(file)
        elif kind == "zip":
            for member in self._members(file):
                self._visit(member)
        else:
            # A detached header's voxels lie in a file of the same stem.
            stem = _IMAGE_SUFFIX.sub("", file.path.name)
            detached = re.search(r"\.(hdr|nhdr|mhd)(\.gz)?$", file.path.name, re.I)
            beside = (
                sorted(p for p in file.path.parent.iterdir() if p.name.startswith(f"{stem}."))
                if detached
                else []
            )
            paths = tuple(beside) or (file.path,)
            self._found.append(
                Found(
                    str(file), self._stem(file.location), paths, partial(_read_volume, file, kind)
                )
            )

    def _members(self, file: File) -> list[File]:
        if file.member:
            if file.location.suffix.lower() == ".zip":
                raise ScanError("a zip inside a zip is not opened; unpack the outer one")
            return []  # a spreadsheet, say
        entries = [entry for entry in open_zip(file.path).infolist() if not entry.is_dir()]
        if len(entries) > _MAX_ZIP_ENTRIES:
            raise ScanError(
                f"it has {len(entries):,} entries, over the limit of {_MAX_ZIP_ENTRIES:,}",
                "too_large",
            )
        self._limits.check_bytes(max((entry.file_size for entry in entries), default=0))
        if any(entry.flag_bits & 1 for entry in entries):
            raise ScanError("the zip is encrypted; unpack it first")
        names = sorted(entry.filename for entry in entries)
        return [
            File(file.path, name) for name in names if not any(map(_is_litter, name.split("/")))
        ]

    def _series(self, rules: Rules) -> list[Found]:
        return list(self.studies.choose(rules, self._stem))

    def _stem(self, location: Path) -> str:
        """The path below the root, or the root's own name, as one file name."""
        inside = (
            location.relative_to(self._root).parts
            if location.is_relative_to(self._root)
            else (location.name,)
        )
        parts = (
            inside
            if inside and self._root.is_dir()
            else (self._root.absolute().resolve().name, *inside)
        )
        joined = "_".join(_IMAGE_SUFFIX.sub("", part) for part in parts if part != "..")
        return (
            re.sub(r"[^\w.+-]+", "_", joined).lstrip(".").encode()[-150:].decode(errors="ignore")
            or "scan"
        )

    def failed(self, file: File, error: ScanError) -> Found:
        return Found(str(file), self._stem(file.location), (file.path,), error)


def _is_litter(name: str) -> bool:
    return (name.startswith(".") and name not in (".", "..")) or name.upper() in _LITTER


def _read_volume(file: File, kind: Kind, limits: Limits) -> Scan:
    if kind == "nifti":
        return nifti.read(file, limits)
    from monai_triton.formats import itk

    return itk.read(file, kind, limits)
