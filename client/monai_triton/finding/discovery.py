"""Find the scans under some paths: volume files, and DICOM series in folders and zips.

All paths are searched as one, so what is found does not depend on how the files were named.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from monai_triton.core.contract import Limits
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.finding.found import Findings, FoundScan, NotRead
from monai_triton.finding.selection import Rules
from monai_triton.finding.studies import Studies
from monai_triton.finding.walk import Exclusions, walk
from monai_triton.formats import detached, picture
from monai_triton.formats.files import File, open_zip, plain_name, reading
from monai_triton.formats.kinds import VOLUME_FORMATS
from monai_triton.formats.outputs import ours
from monai_triton.formats.volumes import codec, read_volume

OURS = "written by monai-triton"
_EXCLUDED, _HIDDEN, _STRANGER = "excluded", "hidden, or a backup", "not a format that is read"
_TITLES = ", ".join(format.title for format in VOLUME_FORMATS.values())
_STRANGER_ERROR = f"not an image: it is neither {_TITLES}, DICOM nor a zip"
_DICOM_SUFFIXES = (".dcm", ".ima")
_SUFFIXES = (*(s for f in VOLUME_FORMATS.values() for s in f.suffixes), ".zip", *_DICOM_SUFFIXES)
# A file with such a name that is not what it says is an error; any other stranger is only named.
_IMAGE_SUFFIX = re.compile(rf"(\.seg)?({'|'.join(map(re.escape, _SUFFIXES))})(\.gz)?$", re.I)
_DATA_SUFFIX = re.compile(r"\.img(\.gz)?$", re.I)  # of voxels whose header is another file
_PICTURE_SUFFIX = re.compile(r"\.(png|jpe?g)$", re.I)
_MAX_ZIP_ENTRIES = 200_000


def discover(path: Path, rules: Rules, limits: Limits | None = None) -> list[FoundScan]:
    """The scans under one path. A file is taken as it is, even if it is one of our masks."""
    return _Search([path], rules, limits or Limits(), (), (), as_given=True).run().scans


def search(
    paths: Sequence[Path],
    rules: Rules,
    limits: Limits,
    exclude: Sequence[str] = (),
    globbed: Collection[Path] = (),
) -> Findings:
    """The scans under all the paths: at least one, since what cannot be read counts as a scan."""
    paths = list(dict.fromkeys(paths))
    as_given = len(paths) == 1 and paths[0].name.endswith(tuple(ours.RESAMPLED_ENDINGS.values()))
    return _Search(paths, rules, limits, exclude, globbed, as_given=as_given and not globbed).run()


@dataclass(eq=False)
class _Given:
    """One of the paths, and what came of it."""

    path: Path
    root: Path  # outputs are named by their scan's path below this
    is_folder: bool = False
    fruitful: bool = False  # it led to a scan, though another path may have led there first
    found: list[FoundScan] = field(default_factory=list)
    left: list[tuple[File, str]] = field(default_factory=list)
    no_slices: dict[str, None] = field(default_factory=dict)  # what its DICOM files were instead

    def stem(self, location: Path) -> str:
        below = location.is_relative_to(self.root)
        inside = location.relative_to(self.root).parts if below else (location.name,)
        own = Path(os.path.realpath(self.root)).name
        parts = inside if inside and (self.is_folder or not below) else (own, *inside)
        joined = "_".join(_IMAGE_SUFFIX.sub("", part) for part in parts if part != "..")
        return plain_name(joined).encode()[-150:].decode(errors="ignore") or "scan"

    def failure(self, file: File, error: MonaiTritonError) -> FoundScan:
        return FoundScan(str(file), self.stem(file.location), (file,), error)


class _Search:
    def __init__(
        self,
        paths: Sequence[Path],
        rules: Rules,
        limits: Limits,
        exclude: Sequence[str],
        globbed: Collection[Path],
        *,
        as_given: bool,
    ) -> None:
        self._given = [_Given(path, path) for path in paths]
        self._rules, self._limits, self._as_given = rules, limits, as_given
        self._exclusions, self._globbed = Exclusions(exclude, paths), set(globbed)
        self._results = ours.ResultsFolders()
        self._studies = Studies[_Given](single_slices=limits.takes_2d)
        self._real = cache(os.path.realpath)
        self._folders: set[str] = set()
        self._visited: set[tuple[str, str, str | None]] = set()
        self._data_files: set[tuple[str, str, str | None]] = set()
        self._beside: dict[Path, _Given] = {}  # folders in which a slice was named

    def run(self) -> Findings:
        for given in self._given:
            try:
                with reading(given.path):
                    self._search(given)
            except MonaiTritonError as error:
                self._add(given, given.failure(File(given.path), error))
        for folder, given in self._beside.items():
            self._seek_beside(folder, given)
        chosen, left = self._studies.choose(self._rules, _Given.stem)
        for given, found in chosen:
            self._add(given, found)
        return self._findings(left)

    def _key(self, file: File) -> tuple[str, str, str | None]:
        return self._real(file.path.parent), file.path.name, file.member

    @staticmethod
    def _add(given: _Given, found: FoundScan) -> None:
        given.found.append(found)
        given.fruitful = True

    def _search(self, given: _Given) -> None:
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
            self._search_file(given, file)

    def _search_file(self, given: _Given, file: File) -> None:
        kind = file.kind() if file.size else None
        half = not kind and _DATA_SUFFIX.search(file.path.name) and detached.partner(file, ".hdr")
        if half and half.kind() == "nifti":
            file = half
        elif kind == "dicom":  # it stands for its series
            given.root, given.is_folder = file.path.parent, True
            self._beside.setdefault(given.root, given)
        self._visit(given, file)

    def _walk(self, given: _Given) -> None:
        def enter(folder: Path) -> bool:
            if reason := self._reason_to_leave(folder):
                given.left.append((File(folder), reason))
            return not reason

        def failed(folder: Path, error: OSError) -> None:
            problem = ScanError(f"{folder}: {error.strerror}", "unreadable")
            self._add(given, given.failure(File(folder), problem))

        given.is_folder, given.fruitful = True, os.path.realpath(given.root) in self._folders
        for folder, names in walk(given.root, self._folders, enter, failed):
            for name in names:
                if reason := self._reason_to_leave(folder / name):
                    given.left.append((File(folder / name), reason))
                else:
                    self._visit(given, File(folder / name))

    def _reason_to_leave(self, path: Path) -> str | None:
        if self._results.holds(path):
            return OURS
        if self._exclusions.match(path):
            return _EXCLUDED
        return _litter(path.name)

    def _visit(self, given: _Given, file: File) -> None:
        if (key := self._key(file)) in self._visited:
            given.fruitful = True
            return
        self._visited.add(key)
        try:
            with reading(file):
                self._take(given, file, file.kind())
        except MonaiTritonError as error:
            if error.code == "missing_extra":  # its neighbours would each fail in the same words
                place = file.path if file.member else file.path.parent
                given.found.append(given.failure(File(place), error))
            elif not self._blame_slice(file, error, given):
                given.found.append(given.failure(file, error))
            given.fruitful = True

    def _blame_slice(self, file: File, error: MonaiTritonError, given: _Given | None) -> bool:
        """Tell the series beside it of an unreadable file. True if its name says it is DICOM."""
        if is_slice := file.location.suffix.lower() in _DICOM_SUFFIXES:
            self._studies.add_damaged(file, error, given)
        else:
            self._studies.add_stranger(file, error)
        return is_slice

    def _take(self, given: _Given, file: File, kind: str | None) -> None:
        if kind == "dicom":
            self._take_dicom(given, file)
        elif kind == "zip":
            self._take_members(given, file)
        elif kind is None and self._limits.takes_2d and picture.is_picture(file):
            self._take_picture(given, file)
        elif kind is None:
            self._take_stranger(file)
            given.left.append((file, _STRANGER))
        elif not (self._as_given and file.location == given.path) and self._is_ours(file, kind):
            given.left.append((file, OURS))
        else:
            data = codec(kind).data_files(file)
            self._data_files.update(map(self._key, data))
            stem, load = given.stem(file.location), partial(read_volume, file, kind)
            self._add(given, FoundScan(str(file), stem, (file, *data), load))

    def _take_dicom(self, given: _Given, file: File) -> None:
        if not (reason := self._studies.add(file, given)):
            given.fruitful = True
            return
        from monai_triton.formats.dicom.reading import header, picture  # they need the extra

        if self._limits.takes_2d and reason in (header.COLOUR, header.UNPLACED):
            load = partial(picture.read, file)
            self._add(given, FoundScan(str(file), given.stem(file.location), (file,), load))
        else:
            given.left.append((file, reason))
            given.no_slices[reason] = None

    def _take_picture(self, given: _Given, file: File) -> None:
        named = file.location == given.path and given.path not in self._globbed
        if file.location.name.endswith(ours.PREVIEW_ENDING) and not (
            named and len(self._given) == 1
        ):
            given.left.append((file, OURS))
        else:
            stem = _PICTURE_SUFFIX.sub("", given.stem(file.location))
            self._add(given, FoundScan(str(file), stem, (file,), partial(picture.read, file)))

    def _is_ours(self, file: File, kind: str) -> bool:
        """A scan that a script saved with a mask's header has our signature too."""
        if not (signature := ours.signature_of(file)):
            return False
        try:
            with reading(file):
                if ours.is_as_signed(file):
                    return True
                if " resampled " in signature:
                    return False
                voxels = read_volume(file, kind, self._limits).voxels
                if " probabilities " in signature:
                    return bool(0 <= voxels.min() <= voxels.max() <= 1)
                return ours.looks_drawn(voxels)
        except ScanError:  # it is damaged
            return True

    def _take_stranger(self, file: File) -> None:
        name = file.location.name
        if _IMAGE_SUFFIX.search(name) and not _DATA_SUFFIX.search(name):
            cause = "the file is empty" if file.size == 0 else "not an image, or truncated"
            raise ScanError(cause, "unreadable")
        self._studies.add_stranger(file)

    def _take_members(self, given: _Given, file: File) -> None:
        if file.member:
            if file.location.suffix.lower() == ".zip":
                raise ScanError("a zip inside a zip is not opened; unpack the outer one")
            given.left.append((file, _STRANGER))  # a spreadsheet, say
            return
        entries = [entry for entry in open_zip(file.path).infolist() if not entry.is_dir()]
        if any(entry.filename == "[Content_Types].xml" for entry in entries):  # an Office file
            given.left.append((file, _STRANGER))
            return
        if len(entries) > _MAX_ZIP_ENTRIES:
            raise ScanError(
                f"it has {len(entries):,} entries, over the limit of {_MAX_ZIP_ENTRIES:,}",
                "too_large",
            )
        self._limits.check_bytes(max((entry.file_size for entry in entries), default=0))
        if any(entry.flag_bits & 1 for entry in entries):
            raise ScanError("the zip is encrypted; unpack it first")
        contents: dict[str, int] = {}
        for entry in entries:
            if contents.setdefault(entry.filename, entry.CRC) != entry.CRC:
                raise ScanError(
                    f"it holds different files named {entry.filename}, of which one hides the "
                    "other; pack it again with its folders"
                )
        for name in sorted(contents):
            member = File(file.path, name)
            reason = _EXCLUDED if self._exclusions.match(member.location) else None
            if reason := reason or next(filter(None, map(_litter, name.split("/"))), None):
                given.left.append((member, reason))
            else:
                self._visit(given, member)

    def _seek_beside(self, folder: Path, given: _Given) -> None:
        """The rest of the series of the slices that were named."""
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
                        self._take_stranger(file)
            except MonaiTritonError as error:
                self._blame_slice(file, error, None)

    def _findings(self, left_series: list[NotRead]) -> Findings:
        findings, seen = Findings(), set()
        typed = defaultdict(set)
        for given in self._given:
            typed[given.path.parent].add(given.path.name)
        all_named = cache(
            lambda folder: len(typed[folder]) > 1 and _visible(folder) <= typed[folder]
        )
        anything = any(given.found for given in self._given)
        for given in self._given:
            left = [(f, why) for f, why in given.left if self._key(f) not in self._data_files]
            for file, reason in left:
                if reason == _STRANGER and _DATA_SUFFIX.search(file.location.name):
                    problem = ScanError(
                        f"{file}: not an image, or its header is missing", "unreadable"
                    )
                    self._add(given, given.failure(file, problem))
            swept_in = given.path in self._globbed or all_named(given.path.parent)
            expected = given.left and all(why != _STRANGER for _, why in left)
            if not given.fruitful and not (anything and (swept_in or expected)):
                given.found.append(given.failure(File(given.path), self._why_empty(given)))
                left = [(file, why) for file, why in left if file.location != given.path]
            elif not given.fruitful and not given.left:
                left = [(File(given.path), "it holds nothing")]
            for found in sorted(given.found, key=lambda item: item.name):
                if found.identity not in seen:
                    seen.add(found.identity)
                    findings.scans.append(found)
            findings.not_read += [NotRead(str(file), why) for file, why in left]
        if not findings.scans:
            first = self._given[0]
            findings.scans.append(first.failure(File(first.path), self._why_empty(first)))
        findings.scans = self._studies.patients.with_aliases(findings.scans)
        findings.not_read = [*dict.fromkeys(findings.not_read), *left_series]
        findings.unused_globs = sorted(self._exclusions.unused)
        return findings

    def _why_empty(self, given: _Given) -> ScanError:
        own = next((why for file, why in given.left if file.location == given.path), None)
        cause, code = "it holds no scan", "no_scan"
        if given.fruitful and self._rules.uids:
            cause = f"it holds no series with the UID {' or '.join(sorted(self._rules.uids))}"
        elif own == _STRANGER and not os.path.getsize(given.path):
            cause, code = "the file is empty", "unreadable"
        elif own == _STRANGER:
            cause, code = _STRANGER_ERROR, "not_an_image"
        elif own in (OURS, _EXCLUDED):
            cause = f"it is not taken for a scan: {own}"
        elif own:
            cause, code = f"it is {own}, not a slice of a volume", "not_a_volume"
        elif given.no_slices:
            cause = f"it holds no volume, only {' and '.join(given.no_slices)}"
        return ScanError(f"{given.path}: {cause}", code)


def _litter(name: str) -> str | None:
    if name.upper() == "DICOMDIR":
        return "an index of DICOM files"
    hidden = name.startswith(".") and name not in (".", "..")
    return _HIDDEN if hidden or name == "__MACOSX" or re.search(r"\.~\d+~$", name) else None


def _visible(folder: Path) -> set[str]:
    """What a shell makes of `folder/*`."""
    try:
        return {name for name in os.listdir(folder) if not name.startswith(".")}
    except OSError:
        return {""}
