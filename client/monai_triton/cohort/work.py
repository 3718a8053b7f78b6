"""One scan of a run, from its files to its outcome. Whatever goes wrong with it ends here."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from monai_triton.client import Client
from monai_triton.cohort.records import Record, blank_record, failure
from monai_triton.core.contract import Limits
from monai_triton.core.errors import OutputError, ServerUnavailableError
from monai_triton.core.scan import Scan
from monai_triton.finding.found import Found
from monai_triton.result import Segmentation
from monai_triton.rpc.connection import UnreachableError
from monai_triton.rpc.replicas import DifferentWeightsError

if TYPE_CHECKING:
    from monai_triton.finding.pacs import Pacs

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
    overwrite: bool = False
    store_in: "Pacs | None" = None


@dataclass(frozen=True)
class Outcome:
    record: Record
    folder: Path
    reused: bool = False
    fatal: bool = False  # the next scan would fail in the same way
    notices: tuple[str, ...] = ()


class Worker:
    """What the scans of one run share."""

    def __init__(
        self, client: Client, settings: Settings, limits: Limits, inputs: set[Path]
    ) -> None:
        self._client, self.settings, self.limits = client, settings, limits
        self._inputs = inputs  # real paths
        self._unavailable = 0

    def guarded(
        self,
        found: Found,
        folder: Path,
        task: Callable[[], Outcome],
        failed: Callable[[Record], None] = lambda _: None,
    ) -> Outcome:
        """The boundary: no error of one scan, of whatever type, gets past it."""
        try:
            return task()
        except Exception as error:
            self._unavailable += isinstance(error, ServerUnavailableError)
            fatal = _is_fatal(error) or self._unavailable >= _UNAVAILABLE_IN_A_ROW
            record = blank_record(found) | failure(found, error)
        try:
            failed(record)
        except Exception as error:  # the first cause is the one to show
            fatal = fatal or _is_fatal(error)
        return Outcome(record, folder, fatal=fatal)

    def segment(self, scan: Scan) -> Segmentation:
        settings = self.settings
        result = self._client.segment(
            scan, mode=settings.mode, keep_largest=settings.keep_largest, version=settings.version
        )
        self._unavailable = 0
        return result

    def repeat(self, record: Record, scan: Scan) -> Segmentation:
        """With the model and the settings of an earlier result."""
        name, version, _ = record["made_from"]["model"]
        return self._client.segment(
            scan, model=name, version=version, **record["made_from"]["settings"]
        )

    def refuse_input(self, path: Path) -> None:
        if Path(os.path.realpath(path)) in self._inputs:
            raise OutputError(f"{path} is an input, and is not overwritten")


def _is_fatal(error: Exception) -> bool:
    full = isinstance(error, OutputError) and "space left" in str(error)
    return full or isinstance(error, UnreachableError | DifferentWeightsError)
