"""The options that several commands share, and the clients that are made from them."""

import math
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from monai_triton.cli import console
from monai_triton.core.report import Mode
from monai_triton.formats.kinds import OUTPUT_FORMATS

if TYPE_CHECKING:
    from monai_triton.client import Client
    from monai_triton.finding.pacs import Pacs

HOUR_S = 3600
OUT_HELP = "The results folder. For one scan, it may be a .nii.gz, .nii, .seg.nrrd or .dcm file."
_MODES = (
    "exact runs every window of the scan, focused runs only those around the wanted labels, and "
    "fast runs one pass in place of the windows."
)
_FORMATS = {name: name for name in OUTPUT_FORMATS}
Format = Enum("Format", _FORMATS, type=str)  # type: ignore[misc]  # the choices of --format


def amount(help: str) -> Any:
    """Return an option for a size or a time, which must be finite and not negative."""

    def check(value: float) -> float:
        if not 0 <= value < math.inf:
            raise typer.BadParameter("it must be a number of 0 or more")
        return value

    return typer.Option(callback=check, help=help)


def _patient_by_default(context: typer.Context, seconds: float) -> float:
    from monai_triton.rpc.connection import ProgressTimeout

    source = context.get_parameter_source("timeout")
    return ProgressTimeout(seconds) if source and source.name == "DEFAULT" else seconds


ModeOption = Annotated[Mode, typer.Option(help=_MODES)]
FolderModeOption = Annotated[
    Mode | None, typer.Option(help=f"{_MODES} Default: the results folder's mode, or else exact.")
]
ModelsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--model",
        metavar="NAME",
        help="The model. Repeat it to run several on each scan, or to add one to a results "
        "folder. Default: the results folder's models, or spleen_seg.",
    ),
]
MergeOption = Annotated[
    bool | None,
    typer.Option(
        "--merge/--no-merge",
        help="Also merge the models' masks into one. Where they overlap, the later --model wins.",
        show_default=False,
    ),
]
KeepOption = Annotated[
    bool | None,
    typer.Option(
        "--keep-largest/--keep-all",
        help="Keep only each label's largest connected part, or all its parts. Default: the "
        "results folder's setting, or else the model's.",
        show_default=False,
    ),
]
LabelsOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME,...",
        help="Segment only these labels, given by name or by value. May be repeated. Default: the "
        "results folder's labels, or else all.",
    ),
]
ProbabilitiesOption = Annotated[
    bool | None,
    typer.Option(
        "--probabilities/--no-probabilities",
        help="Also write the labels' probabilities as a NIfTI file. This needs exact mode.",
        show_default=False,
    ),
]
FormatOption = Annotated[
    list[Format] | None,
    typer.Option(
        "--format",
        help="Write the mask in this format. per-label adds a file for each label, stl a mesh for "
        "each, and dicom-sr a report of the SEG's volumes. May be repeated. Default: the results "
        "folder's, or nifti.",
    ),
]
PreviewOption = Annotated[
    bool | None,
    typer.Option(
        "--preview/--no-preview",
        help="Also write a PNG that shows the mask on the scan, in three planes.",
        show_default=False,
    ),
]
JsonOption = Annotated[
    bool, typer.Option("--json", help="Print one JSON object per line, in place of plain text.")
]
SeriesOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="RULE",
        help="Choose among the series of a DICOM study. A rule is a UID, all, most-slices, "
        "thinnest, modality=CT, description=TEXT, number=N, volume=N, thickness<=3, "
        "date>=2024-01-31, date=first or date=latest. 'not RULE' and 'RULE or RULE' work too. May "
        "be repeated.",
    ),
]
ColumnOption = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="OURS=YOURS",
        help="Say which of the manifest's columns is which, as in case=PatientID, image=Path or "
        "case=PatientID+Visit. May be repeated. The results folder remembers it.",
    ),
]
ExcludeOption = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Leave out files and folders that match. May be repeated."),
]
AcceptOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CODE,...",
        help="Segment a scan that would be refused with this code. Its report records that.",
    ),
]
SwitchOption = Annotated[
    bool,
    typer.Option(
        "--switch-model",
        help="Let the results folder take another model or version. Its cases are segmented "
        "again, and their earlier masks and corrections are moved to set_aside/.",
    ),
]
IdentifyOption = Annotated[
    bool,
    typer.Option(
        "--identify",
        help="Put patients' names and IDs into the results and file names, and the study's date "
        "and accession number into the table.",
    ),
]
OverwriteOption = Annotated[
    bool,
    typer.Option(
        "--overwrite",
        help="Also replace masks that you corrected, and files of yours that have an output's name.",
    ),
]
Results = Annotated[Path, typer.Argument(metavar="RESULTS", help="A folder that segment wrote.")]
Host = Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 means every address.")]
Port = Annotated[
    int, typer.Option(min=0, max=65535, help="The port to listen on. 0 takes a free port.")
]
Transport = Annotated[
    Literal["auto", "shm", "cuda-shm", "wire"],
    typer.Option(help="How scans reach the server. auto uses shared memory where that works."),
]
Access = Annotated[
    Literal["owner", "group", "all"],
    typer.Option(help="Who may open shared memory. Widen it if the server runs as another user."),
]
Urls = Annotated[
    list[str] | None,
    typer.Option(
        "--url",
        metavar="URL",
        envvar="MONAI_TRITON_URL",
        help="The Triton server, as grpc://, http://, grpcs:// or https://HOST:PORT. Repeat it "
        "to share the work among several servers. Default: grpc://localhost:8001.",
    ),
]
Model = Annotated[str, typer.Option(help="The name of the model on the server.")]
Timeout = Annotated[float, typer.Option(help="The most seconds for a call, retries included.")]
PatientTimeout = Annotated[
    float,
    typer.Option(
        callback=_patient_by_default,
        show_default=False,
        help="The most seconds for a call, retries included. Default: a call goes on while the "
        "server makes progress, and fails after 600 s without any.",
    ),
]
Token = Annotated[
    str | None,
    typer.Option(envvar="MONAI_TRITON_TOKEN", help="A bearer token for Triton's proxy, if any."),
]
CaFile = Annotated[Path | None, typer.Option(help="A file of certificates to trust for TLS.")]


def new_client(urls: list[str] | None, **options: Any) -> "Client":
    """Return a `Client` with these options. A bad option ends the command with status 2."""
    from monai_triton.client import DEFAULT_URL, Client

    with console.wrong_call():
        return Client(urls or DEFAULT_URL, **options)


def new_pacs(url: str, timeout_s: float, ca_file: Path | None) -> "Pacs":
    """Return the DICOMweb archive at `url`, with any token that the environment has for it."""
    from monai_triton.finding.pacs import Pacs

    return Pacs.at(url, timeout_s, ca_file)
