"""The table of volume formats. A file is recognised by its content, never by its name.

A format's key is the name of its module in this package. `volumes.Codec` says what that defines.
"""

import re
from dataclasses import dataclass

HEAD_BYTES = 544  # how much of a file is looked at

# NIfTI starts with its header's size in either byte order: 540 in version 2, and 348 in version 1.
NIFTI_2 = rb"(\x1c\x02\0\0|\0\0\x02\x1c)n[+i]2"
# A bare 348-byte header may be Analyze. It counts, so that it is refused and not passed over.
_NIFTI = NIFTI_2 + rb"|(\x5c\x01\0\0|\0\0\x01\x5c)(.{340}n[+i]1|.{344}\Z)"
_METAIMAGE = rb"(?=.*NDims)\s*(ObjectType|NDims|Comment)"


@dataclass(frozen=True)
class VolumeFormat:
    """How the files of a format are recognised and named."""

    title: str
    start: bytes  # a pattern for its first bytes, after any gzip is undone
    suffixes: tuple[str, ...]  # a file so named that is no image is an error, and not passed over
    writes: tuple[str, ...] = ()  # a mask's suffixes, the usual one first; none if it is only read

    @property
    def mask_tag(self) -> str:
        """The text that marks a mask's name in a results folder, unless its suffix does."""
        return "" if self.writes[0].startswith(".seg") else "_mask"


VOLUME_FORMATS = {
    "nifti": VolumeFormat("NIfTI", _NIFTI, (".nii", ".hdr", ".img"), (".nii.gz", ".nii")),
    "nrrd": VolumeFormat("NRRD", b"NRRD000", (".nrrd", ".nhdr"), (".seg.nrrd", ".nrrd")),
    "metaimage": VolumeFormat("MetaImage", _METAIMAGE, (".mha", ".mhd")),
}
VOLUME_SUFFIXES = tuple(suffix for format in VOLUME_FORMATS.values() for suffix in format.suffixes)
DICOM_SUFFIXES = (".dcm", ".ima")
WRITTEN_FORMATS = {name: format for name, format in VOLUME_FORMATS.items() if format.writes}
DICOM_FORMATS = ("dicom-seg", "rtstruct")
PER_LABEL = "per-label"  # a folder that is made from the mask
STL = "stl"  # another, with a mesh for each label
DICOM_SR = "dicom-sr"  # the volumes of a SEG's segments
OUTPUT_FORMATS = (*WRITTEN_FORMATS, *DICOM_FORMATS, PER_LABEL, DICOM_SR, STL)
# Formats that hold no mask, each with the mask's format that a results folder adds to it.
MADE_FROM = {PER_LABEL: "nifti", DICOM_SR: "dicom-seg", STL: "nifti"}


def kind_of(head: bytes) -> str | None:
    """Return a key of `VOLUME_FORMATS`, `dicom` or `zip`, or None for any other file."""
    if head[128:132] == b"DICM":
        return "dicom"
    for name, format in VOLUME_FORMATS.items():
        if re.match(format.start, head, re.DOTALL):
            return name
    if head.startswith(b"PK\x03\x04"):
        return "zip"
    # Old archives store DICOM with no preamble: it starts with a low tag of group 2 or 8.
    bare = len(head) > 256 and head[:2] in (b"\x02\x00", b"\x08\x00") and head[3] == 0
    return "dicom" if bare and b"1.2.840.10008" in head else None
