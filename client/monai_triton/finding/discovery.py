"""Find the scans under some paths: volume files, and DICOM series in folders and zips.

All paths are searched as one, so what is found does not depend on how the files were named.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from monai_triton.core.contract import Limits
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.counting import counted
from monai_triton.finding.found import IMAGE_SUFFIX, Findings, FoundScan, NotRead, SearchPath
from monai_triton.finding.names import with_aliases
from monai_triton.finding.selection import Rules
from monai_triton.finding.studies import Studies
from monai_triton.finding.walk import Exclusions, walk
from monai_triton.formats import picture
from monai_triton.formats.dicom.slices import NotASlice
from monai_triton.formats.files import File, open_zip, partner, reading
from monai_triton.formats.kinds import DICOM_SUFFIXES, VOLUME_FORMATS
from monai_triton.formats.outputs import ours
from monai_triton.formats.volumes import codec

OURS = "written by monai-triton"
_EXCLUDED, _HIDDEN, _UNKNOWN = "excluded", "hidden, or a backup", "not a format that is read"
_DATA_SUFFIX = re.compile(r"\.img(\.gz)?$", re.I)  # a file of voxels whose header is another file
_PICTURE_SUFFIX = re.compile(r"\.(png|jpe?g)$", re.I)
_MAX_ZIP_ENTRIES = 200_000
_T = TypeVar("_T")


def discover(path: Path, rules: Rules, limits: Limits | None = None) -> list[FoundScan]:
    """Return the scans under one path. A file that is named is taken even if it is our output."""
    given = [SearchPath(path, path)]
    return _Search(given, limits or Limits(), (), as_given=True).run(rules).scans


def search(
    paths: Sequence[Path],
    rules: Rules,
    limits: Limits,
    exclude: Sequence[str] = (),
    globbed: Container[Path] = (),
    *,
    with_bar: bool = False,
) -> Findings:
    """Find the scans under all the paths. There is at least one, since an error counts as one."""
    given = [SearchPath(path, path, path in globbed) for path in dict.fromkeys(paths)]
    resampled = paths[0].name.endswith(tuple(ours.RESAMPLED_ENDINGS.values()))
    as_given = resampled and len(given) == 1 and not given[0].globbed
    return _Search(given, limits, exclude, as_given=as_given, with_bar=with_bar).run(rules)


class _Search:
    """One search. With `as_given`, a file that is named is taken even if it is our output."""

    def __init__(
        self,
        given: list[SearchPath],
        limits: Limits,
        exclude: Sequence[str],
        *,
        as_given: bool,
        with_bar: bool = False,
    ) -> None:
        self._given, self._limits, self._as_given = given, limits, as_given
        self._with_bar = with_bar
        self._exclusions = Exclusions(exclude, [each.path for each in given])
        self._results = ours.ResultsFolders()
        self._studies = Studies(single_slices=limits.takes_2d)
        self._real = cache(os.path.realpath)
        self._folders: set[str] = set()
        self._visited: set[object] = set()
        self._data_files: set[object] = set()  # they hold the voxels of another file's header
        self._beside: dict[Path, SearchPath] = {}  # folders in which a slice was named

    def run(self, rules: Rules) -> Findings:
        for given in self._counted(self._given, "path") if self._given[1:] else self._given:
            try:
                with reading(given.path):
                    self._search(given)
            except MonaiTritonError as error:
                given.add_file(File(given.path), error)
        for folder, given in self._beside.items():
            self._seek_beside(folder, given)
        return self._findings(rules, self._studies.choose(rules))

    def _key(self, file: File) -> object:
        """Return a key that is the same for a file by whichever links its folder was reached."""
        return self._real(file.path.parent), file.path.name, file.member

    def _search(self, given: SearchPath) -> None:
        file = File(given.path)
        if self._exclusions.match(given.path):
            given.left.append((file, _EXCLUDED))
        elif given.path.is_dir():
            self._walk(given)
        elif given.path.name.upper() == "DICOMDIR" and file.kind() == "dicom":
            given.root = given.path.parent
            self._walk(given)
        elif not self._as_given and self._results.holds(given.path):
            given.left.append((file, OURS))
        else:
            kind = file.kind() if file.size else None
            if kind == "dicom":  # one slice stands for its whole series
                given.root, given.is_folder = file.path.parent, True
                self._beside.setdefault(given.root, given)
            half = not kind and _DATA_SUFFIX.search(file.path.name) and partner(file, ".hdr")
            self._visit(given, half if half and half.kind() == "nifti" else file)

    def _walk(self, given: SearchPath) -> None:
        def admit(path: Path) -> bool:
            if reason := self._reason_to_leave(path):
                given.left.append((File(path), reason))
            return not reason

        def failed(error: OSError) -> None:
            folder = File(Path(error.filename))
            given.add_file(folder, ScanError(f"{folder}: {error.strerror}", "unreadable"))

        given.is_folder, given.fruitful = True, os.path.realpath(given.root) in self._folders
        folders = walk(given.root, self._folders, admit, failed)
        paths = (folder / name for folder, names in folders for name in names)
        for path in self._counted(filter(admit, paths), "file"):
            self._visit(given, File(path))

    def _counted(self, items: Iterable[_T], unit: str) -> Iterable[_T]:
        return counted("Searching", items, None, unit) if self._with_bar else items

    def _reason_to_leave(self, path: Path) -> str | None:
        if self._results.holds(path):
            return OURS
        if self._exclusions.match(path):
            return _EXCLUDED
        return _litter(path.name)

    def _visit(self, given: SearchPath, file: File) -> None:
        if (key := self._key(file)) in self._visited:
            given.fruitful = True
            return
        self._visited.add(key)
        try:
            with reading(file):
                self._take(given, file, file.kind())
        except MonaiTritonError as error:
            given.fruitful = True
            if error.code == "missing_extra":  # one error for the folder, not one for each file
                given.add_file(File(file.path if file.member else file.path.parent), error)
            elif not self._blame_slice(file, error, given):
                given.add_file(file, error)

    def _blame_slice(self, file: File, error: MonaiTritonError, given: SearchPath | None) -> bool:
        """Note an unreadable file for the series beside it. Return whether it is named as DICOM."""
        if is_slice := file.location.suffix.lower() in DICOM_SUFFIXES:
            self._studies.add_damaged(file, error, given)
        else:
            self._studies.add_unknown(file, error)
        return is_slice

    def _take(self, given: SearchPath, file: File, kind: str | None) -> None:
        if kind == "dicom":
            self._take_dicom(given, file)
        elif kind == "zip":
            self._take_members(given, file)
        elif kind is None and self._limits.takes_2d and picture.is_picture(file):
            self._take_picture(given, file)
        elif kind is None:
            self._take_unknown(file)
            given.left.append((file, _UNKNOWN))
        elif not (self._as_given and file.location == given.path) and self._is_ours(file, kind):
            given.left.append((file, OURS))
        else:
            data = codec(kind).data_files(file)
            self._data_files.update(map(self._key, data))
            given.add_file(file, partial(codec(kind).read, file), *data)

    def _take_dicom(self, given: SearchPath, file: File) -> None:
        if not (reason := self._studies.add(file, given)):
            given.fruitful = True
        elif self._limits.takes_2d and reason in (NotASlice.COLOUR, NotASlice.UNPLACED):
            given.add_file(file, partial(picture.read_dicom, file))
        else:
            given.left.append((file, reason))
            given.no_slices[reason] = None

    def _take_picture(self, given: SearchPath, file: File) -> None:
        named_alone = file.location == given.path and not given.globbed and len(self._given) == 1
        if file.location.name.endswith(ours.PREVIEW_ENDING) and not named_alone:
            given.left.append((file, OURS))
        else:
            stem = _PICTURE_SUFFIX.sub("", given.stem(file.location))
            given.add(FoundScan(str(file), stem, (file,), partial(picture.read, file)))

    def _is_ours(self, file: File, kind: str) -> bool:
        """Return whether we wrote the file. A scan saved with a mask's header is signed too."""
        if not (role := ours.role_of(file)):
            return False
        try:
            with reading(file):
                if ours.is_as_signed(file):
                    return True
                if role == "resampled":
                    return False
                voxels = codec(kind).read(file, self._limits).voxels
                if role == "probabilities":
                    return bool(0 <= voxels.min() <= voxels.max() <= 1)
                return ours.looks_drawn(voxels)
        except ScanError:  # a damaged output is still no scan
            return True

    def _take_unknown(self, file: File) -> None:
        """Note a file of no known format. It is an error only if it is named like a scan."""
        name = file.location.name
        if IMAGE_SUFFIX.search(name) and not _DATA_SUFFIX.search(name):
            cause = "the file is empty" if file.size == 0 else "not an image, or truncated"
            raise ScanError(cause, "unreadable")
        self._studies.add_unknown(file)

    def _take_members(self, given: SearchPath, file: File) -> None:
        if file.member and file.location.suffix.lower() == ".zip":
            raise ScanError("a zip inside a zip is not opened; unpack the outer one")
        # Office documents are zips too.
        if file.member or "[Content_Types].xml" in open_zip(file.path).namelist():
            given.left.append((file, _UNKNOWN))
            return
        for name in self._counted(_names_in_zip(file.path, self._limits), "file"):
            member = File(file.path, name)
            reason = _EXCLUDED if self._exclusions.match(member.location) else None
            if reason := reason or next(filter(None, map(_litter, name.split("/"))), None):
                given.left.append((member, reason))
            else:
                self._visit(given, member)

    def _seek_beside(self, folder: Path, given: SearchPath) -> None:
        """Read the other DICOM files of a folder, to complete the series of the named slices."""
        try:
            with reading(folder):
                files = [File(folder / name) for name in sorted(os.listdir(folder))]
        except ScanError as error:
            self._studies.add_damaged(File(given.path), error, given)
            return
        for file in files:
            if self._key(file) in self._visited:
                continue
            if reason := self._reason_to_leave(file.path):
                given.left += [(file, reason)] if reason == _EXCLUDED else []
                continue
            try:
                with reading(file):
                    kind = None if file.path.is_dir() else file.kind()
                    if kind == "dicom":
                        self._studies.add(file, None)
                    elif kind is None and file.path.is_file():
                        self._take_unknown(file)
            except MonaiTritonError as error:
                self._blame_slice(file, error, None)

    def _findings(self, rules: Rules, left_series: list[NotRead]) -> Findings:
        """Collect the scans. A path that the user named, and that gave none, is an error."""
        scans: dict[str, FoundScan] = {}
        not_read: list[NotRead] = []
        whole_folders = folders_given_whole([given.path for given in self._given])
        anything = any(given.scans for given in self._given)
        for given in self._given:
            left = [(f, why) for f, why in given.left if self._key(f) not in self._data_files]
            for file, reason in left:
                if reason == _UNKNOWN and _DATA_SUFFIX.search(file.location.name):
                    cause = "not an image, or its header is missing"
                    given.add_file(file, ScanError(f"{file}: {cause}", "unreadable"))
            swept_in = given.globbed or given.path.parent in whole_folders
            expected = given.left and all(why != _UNKNOWN for _, why in left)
            if not given.fruitful and not (anything and (swept_in or expected)):
                given.add_file(File(given.path), _why_empty(given, rules))
                left = [(file, why) for file, why in left if file.location != given.path]
            elif not given.fruitful and not given.left:
                left = [(File(given.path), "it holds nothing")]
            for scan in sorted(given.scans, key=lambda scan: scan.name):
                scans.setdefault(scan.identity, scan)
            not_read += [NotRead(str(file), why) for file, why in left]
        first = self._given[0]
        if not scans:
            first.add_file(File(first.path), _why_empty(first, rules))
        return Findings(
            with_aliases(scans.values() or first.scans, self._studies.patients),
            [*dict.fromkeys(not_read), *left_series],
            sorted(self._exclusions.unused),
        )


def _why_empty(given: SearchPath, rules: Rules) -> ScanError:
    reason = next((why for file, why in given.left if file.location == given.path), None)
    cause, code = "it holds no scan", "no_scan"
    if given.fruitful and rules.uids:
        cause = f"it holds no series with the UID {' or '.join(sorted(rules.uids))}"
        cause += " in the dates that --series takes" * bool(rules.dates or rules.turn)
    elif given.fruitful and rules.dates:
        cause = "it holds no study in the dates that --series takes"
    elif reason == _UNKNOWN and not os.path.getsize(given.path):
        cause, code = "the file is empty", "unreadable"
    elif reason == _UNKNOWN:
        titles = ", ".join(format.title for format in VOLUME_FORMATS.values())
        cause, code = f"not an image: it is neither {titles}, DICOM nor a zip", "not_an_image"
    elif reason in (OURS, _EXCLUDED):
        cause = f"it is not taken for a scan: {reason}"
    elif reason:
        cause, code = f"it is {reason}, not a slice of a volume", "not_a_volume"
    elif given.no_slices:
        cause = f"it holds no volume, only {' and '.join(given.no_slices)}"
    return ScanError(f"{given.path}: {cause}", code)


def _names_in_zip(path: Path, limits: Limits) -> list[str]:
    """Return the sorted names of a zip's files, or refuse a zip that cannot be read safely."""
    entries = [entry for entry in open_zip(path).infolist() if not entry.is_dir()]
    if len(entries) > _MAX_ZIP_ENTRIES:
        cause = f"it has {len(entries):,} entries, over the limit of {_MAX_ZIP_ENTRIES:,}"
        raise ScanError(cause, "too_large")
    limits.check_bytes(max((entry.file_size for entry in entries), default=0))
    if any(entry.flag_bits & 1 for entry in entries):
        raise ScanError("the zip is encrypted; unpack it first")
    checksums: dict[str, int] = {}
    for entry in entries:
        if checksums.setdefault(entry.filename, entry.CRC) != entry.CRC:
            raise ScanError(
                f"it holds different files named {entry.filename}, of which one hides the "
                "other; pack it again with its folders"
            )
    return sorted(checksums)


def _litter(name: str) -> str | None:
    """Return why a file or a folder of this name is never a scan, if that is so."""
    if name.upper() == "DICOMDIR":
        return "an index of DICOM files"
    hidden = name.startswith(".") and name not in (".", "..")
    return _HIDDEN if hidden or name == "__MACOSX" or re.search(r"\.~\d+~$", name) else None


def folders_given_whole(paths: list[Path]) -> set[Path]:
    """Return the folders all of whose entries are among the paths, as a shell's `*` gives them."""
    names, whole = defaultdict(set), set()
    for path in paths:
        names[path.parent].add(path.name)
    for folder, given in names.items():
        with contextlib.suppress(OSError):
            if len(given) > 1 and all(n in given or n[0] == "." for n in os.listdir(folder)):
                whole.add(folder)
    return whole
