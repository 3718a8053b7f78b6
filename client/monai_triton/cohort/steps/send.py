"""Send a scan to the model, and tell when a failure means that no later scan can succeed."""

from dataclasses import dataclass
from functools import cached_property

from monai_triton.client import Client
from monai_triton.cohort.record.records import MadeFrom, Record, failed
from monai_triton.cohort.settings import Settings
from monai_triton.core import VERSION
from monai_triton.core.errors import OutputError, ScanError, ServerUnavailableError
from monai_triton.core.scan import Scan
from monai_triton.finding.found import Found
from monai_triton.result import Segmentation
from monai_triton.rpc.connection import UnreachableError
from monai_triton.rpc.options import OutdatedServerError
from monai_triton.rpc.replicas import DifferentWeightsError

# One scan may bring a model down. This many in a row mean that the model is at fault.
_UNAVAILABLE_IN_A_ROW = 6


@dataclass(frozen=True)
class Outcome:
    """What came of one scan in this run."""

    record: Record
    reused: bool = False
    fatal: bool = False  # the next scan would fail in the same way
    notices: tuple[str, ...] = ()
    stem: str = ""  # of its files in a results folder


class Sender:
    """The client with the run's settings. The run's threads share it."""

    def __init__(self, client: Client, settings: Settings) -> None:
        self._client, self.settings, self._unavailable = client, settings, 0

    @cached_property
    def versions(self) -> dict[str, str | None]:
        """Those that the server's report does not give."""
        return {"client": VERSION, "triton": self._client._triton_version()}

    def segment(self, scan: Scan) -> Segmentation:
        """With the run's model and settings."""
        settings = self.settings
        result = self._client.segment(
            scan,
            mode=settings.mode,
            keep_largest=settings.keep_largest,
            labels=settings.labels,
            probabilities=settings.probabilities,
            version=settings.version,
        )
        self._unavailable = 0
        return result

    def repeat(self, was: MadeFrom, scan: Scan) -> Segmentation:
        """With the model and the settings of an earlier result."""
        model = was["model"]
        return self._client.segment(
            scan, model=model.name, version=model.version, **was["settings"]
        )

    def outcome_of(self, found: Found, error: Exception) -> Outcome:
        """The outcome of a scan that raised `error`, at whichever step."""
        self._unavailable += isinstance(error, ServerUnavailableError)
        fatal = is_fatal(error) or self._unavailable >= _UNAVAILABLE_IN_A_ROW
        return Outcome(failed(found, error), fatal=fatal)


def is_fatal(error: Exception) -> bool:
    """Whether the fault is the disk's, the servers' or an option's, so that the run had better stop."""
    full = isinstance(error, OutputError) and error.code == "disk_full"
    option = isinstance(error, ScanError) and error.code == "parameter"
    servers = isinstance(error, UnreachableError | DifferentWeightsError | OutdatedServerError)
    return full or option or servers
