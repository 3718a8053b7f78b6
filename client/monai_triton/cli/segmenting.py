"""`monai-triton segment`, from the user's arguments to the exit status."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from typer import BadParameter

from monai_triton.cli.bar import tell_of_waiting
from monai_triton.cli.console import note
from monai_triton.cli.outcomes import show_run
from monai_triton.client import Client
from monai_triton.cohort.memory import FolderMemory
from monai_triton.cohort.run import cohort_run, is_an_input, prepare, prepare_folder
from monai_triton.cohort.settings import CohortSettings
from monai_triton.cohort.to_file import to_file
from monai_triton.finding.found import Findings
from monai_triton.finding.inputs import Inputs
from monai_triton.formats.outputs.ours import PAGE, TABLE
from monai_triton.formats.outputs.writing import split_name

_OTHER_FILE = re.compile(
    r"\.(mha|mhd|nhdr|hdr|img|mg[hz]|mnc|gipl|vt[kip]|stl|obj|np[yz]|h5|mat|tiff?|png|jpe?g|csv|json|"
    r"zip|gz|bz2|zst)$",
    re.I,
)


def memory_of(out: Path, settings: CohortSettings) -> FolderMemory | None:
    """Return what the results folder remembers of earlier runs, or None if -o names a file."""
    return None if _names_a_file(out) else FolderMemory(out, settings)


def run(
    client: Client,
    inputs: Inputs,
    out: Path,
    settings: CohortSettings,
    memory: FolderMemory | None,
    *,
    jobs: int,
    as_json: bool,
    findings: Findings | None = None,
) -> int:
    """Segment the scans into a file or a folder, and return the exit status."""
    if not memory:
        if inputs.manifest:
            raise BadParameter(f"with a manifest, -o must name a folder, not {out}")
        sender, findings = prepare(client, inputs, out, settings, findings)
        _tell_channels(inputs, findings, sender.settings.channels)
        if len(scans := findings.scans) > 1:
            raise BadParameter(f"there are {len(scans)} scans, so -o must name a folder, not {out}")
        outcomes = (to_file(sender, scan, out) for scan in scans)
        return show_run(sender, outcomes, findings, out.parent, as_json)
    if is_an_input(out, inputs.typed):
        raise BadParameter(f"{out} is an input; give the results a folder of their own")
    sender, findings = prepare_folder(client, inputs, memory, findings, tell_of_waiting())
    _tell_channels(inputs, findings, sender.settings.channels)
    with cohort_run(sender, memory, lambda notice: note(f"note: {notice}")) as cohort:
        status = show_run(sender, cohort.start(findings.scans, jobs), findings, out, as_json)
    note(f"See {out / TABLE} and {out / PAGE}")
    return status


def _tell_channels(inputs: Inputs, findings: Findings, channels: Sequence[str]) -> None:
    """Say which file went to which channel, for the first scan that has several files."""
    scan = next((scan for scan in findings.scans if scan.channels and not scan.error), None)
    if scan and inputs.typed:
        pairs = zip(channels, scan.channels, strict=False)
        note("channels: " + ", ".join(f"{channel} = {part.name}" for channel, part in pairs))


def _names_a_file(out: Path) -> bool:
    return split_name(out)[1] is not None and not os.path.isdir(out)


def formats_for(out: Path, given: list[str]) -> tuple[str, ...] | None:
    """Return the formats to write, from --format and from the name that -o gives, if either says."""
    if not _names_a_file(out):
        if not os.path.isdir(out) and (_OTHER_FILE.search(out.name) or os.path.isfile(out)):
            raise BadParameter(
                f"no mask is written as {out.name}; give -o a folder, or a .nii.gz, .nii, "
                ".seg.nrrd or .dcm file"
            )
        return tuple(dict.fromkeys(given)) or None
    by_name = str(split_name(out)[1])
    if len(set(given)) > 1 or (given and given[0].replace("rtstruct", "dicom-seg") != by_name):
        raise BadParameter(f"{out} cannot hold {' and '.join(given)}; give -o a folder")
    return (given[0] if given else by_name,)
