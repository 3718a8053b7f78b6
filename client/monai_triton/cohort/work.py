"""One scan of a run: decide whether it is needed, then read, segment and write it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from monai_triton import atomic
from monai_triton.client import Client
from monai_triton.cohort.records import Folder, Record
from monai_triton.contract import Limits, Report
from monai_triton.errors import MonaiTritonError, OutputError, ScanError, ServerUnavailableError
from monai_triton.formats.found import Found
from monai_triton.formats.writing import ENDINGS, as_dicom, split_name
from monai_triton.preview import draw_preview
from monai_triton.replicas import DifferentWeightsError
from monai_triton.result import Segmentation
from monai_triton.scan import Scan
from monai_triton.transports.connection import UnreachableError

if TYPE_CHECKING:
    from monai_triton.formats.pacs import Pacs

_THUMBNAIL_SIZE = 190
# One scan may bring a model down. This many in a row mean that the model is at fault.
_UNAVAILABLE_IN_A_ROW = 6


@dataclass(frozen=True)
class Settings:
    mode: str = "exact"
    keep_largest: bool | None = None
    version: int | None = None
    formats: tuple[str, ...] = ("nifti",)
    preview: bool = False
    identify: bool = False
    retry_failed: bool = False
    store_in: "Pacs | None" = None


@dataclass(frozen=True)
class Outcome:
    record: Record
    folder: Path
    reused: bool = False
    fatal: bool = False  # the next scan would fail in the same way


class Worker:
    def __init__(
        self, client: Client, settings: Settings, limits: Limits, inputs: set[Path]
    ) -> None:
        self._client, self._settings, self._limits = client, settings, limits
        self._inputs = inputs
        self._unavailable = 0

    def to_file(self, found: Found, path: Path) -> Outcome:
        preview = path.with_name(f"{split_name(path)[0]}_preview.png")
        record = _blank_record(found)
        try:
            scan, result = self._segment(found, record)
            self._write(scan, result, {path: self._settings.formats[0]}, preview, record)
        except MonaiTritonError as error:
            record |= _failure(found, error)
        return Outcome(record, path.parent)

    def to_folder(self, found: Found, folder: Folder, stem: str, model: Report) -> Outcome:
        record = _blank_record(found)
        record["made_from"] = self._provenance(found, model)
        if (earlier := folder.record(stem)) and self._still_holds(earlier, record, folder):
            return Outcome(earlier, folder.path, reused=True)
        fatal = False
        try:
            scan, result = self._segment(found, record)
            record["made_from"] = self._provenance(found, result.report) | {
                "input": record["made_from"]["input"]
            }
            folder.forget(stem)  # from here on, its files are not what the old record says
            masks = {folder.path / f"{stem}{ENDINGS[f]}": f for f in self._settings.formats}
            self._write(scan, result, masks, folder.path / f"{stem}_preview.png", record)
            thumbnail = draw_preview(scan, result.mask, result.report, _THUMBNAIL_SIZE, "JPEG")
            atomic.write_bytes(folder.thumbnail(stem), thumbnail)
        except MonaiTritonError as error:
            record |= _failure(found, error)
            self._unavailable += isinstance(error, ServerUnavailableError)
            fatal = _is_fatal(error) or self._unavailable >= _UNAVAILABLE_IN_A_ROW
            if earlier and not earlier["error"] and record["transient"] and folder.record(stem):
                return Outcome(
                    record, folder.path, fatal=fatal
                )  # the earlier result is still whole
        # What an earlier run wrote and this one did not, such as another format, is now stale.
        for name in set((earlier or {}).get("outputs", ())) - set(record["outputs"]):
            if not earlier or _basis(earlier) != _basis(record) or record["error"]:
                (folder.path / Path(name).name).unlink(missing_ok=True)
            elif (folder.path / name).exists():
                record["outputs"].append(name)
        try:
            folder.write(stem, record)
        except OutputError as error:
            record, fatal = record | _failure(found, error), True
        return Outcome(record, folder.path, fatal=fatal)

    def _provenance(self, found: Found, model: Report) -> dict[str, Any]:
        settings = self._settings
        keep_largest = (
            model["keep_largest"] if settings.keep_largest is None else settings.keep_largest
        )
        return {
            "input": found.fingerprint(),
            "model": [model["model"], model["model_version"], model["weights"]["sha256"]],
            "settings": {"mode": settings.mode, "keep_largest": keep_largest},
            "wanted": sorted(
                [*settings.formats]
                + ["preview"] * settings.preview
                + ["identify"] * settings.identify
                + ([f"store {settings.store_in.url}"] if settings.store_in else [])
            ),
        }

    def _still_holds(self, earlier: Record, now: Record, folder: Folder) -> bool:
        if earlier["error"]:
            again = self._settings.retry_failed or earlier["transient"]
            return not again and earlier["made_from"] == now["made_from"]
        whole = all((folder.path / name).exists() for name in earlier["outputs"])
        return whole and earlier["made_from"] == now["made_from"]

    def _segment(self, found: Found, record: Record) -> tuple[Scan, Segmentation]:
        scan, settings = found.read(self._limits), self._settings
        if settings.identify and scan.stack:
            header = scan.stack.slices[0].header
            record["patient"] = {
                "id": str(header.get("PatientID") or ""),
                "name": str(header.get("PatientName") or ""),
            }
        result = self._client.segment(
            scan, mode=settings.mode, keep_largest=settings.keep_largest, version=settings.version
        )
        record["report"], self._unavailable = result.report, 0
        return scan, result

    def _write(
        self,
        scan: Scan,
        result: Segmentation,
        masks: dict[Path, str],
        preview: Path,
        record: Record,
    ) -> None:
        for path in (*masks, preview):
            if path.resolve() in self._inputs:
                raise OutputError(f"{path} is an input, and is not overwritten")
        for path, format in masks.items():
            record["outputs"] += [file.name for file in result.save(path, format)]
        if self._settings.preview:
            result.save_preview(preview)
            record["outputs"].append(preview.name)
        if self._settings.store_in:
            self._settings.store_in.store(as_dicom("dicom-seg", result.mask, scan, result.report))


def _basis(record: Record) -> list[object]:
    return [record["made_from"][key] for key in ("input", "model", "settings")]


def _blank_record(found: Found) -> Record:
    undecided = found.error is not None and found.error.code == "series"
    series = None if undecided else found.series
    return {
        "identity": found.identity,
        "source": found.source,
        "study_uid": found.series.study_uid if found.series else "",
        "series_uid": series.uid if series else "",
        "series_description": series.description if series else "",
        "outputs": [],
        "report": None,
        "error": None,
        "error_code": None,
        "transient": False,
    }


def _failure(found: Found, error: MonaiTritonError) -> Record:
    """A fault that is not the scan's own is transient: the next run tries that scan again."""
    message = str(error)
    return {
        "error": message if found.name in message else f"{found.name}: {message}",
        "error_code": error.code if isinstance(error, ScanError) else "failed",
        "transient": not isinstance(error, ScanError) or error.code == "series",
    }


def _is_fatal(error: MonaiTritonError) -> bool:
    full = isinstance(error, OutputError) and "space left" in str(error)
    return full or isinstance(error, UnreachableError | DifferentWeightsError)
