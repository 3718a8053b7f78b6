"""What the routes of both protocols share: the models, the folders, and threads for slow work."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import anyio
from fastapi import Request
from numpy.typing import NDArray

from monai_triton.client import Client
from monai_triton.core.report import SegmentationReport
from monai_triton.core.scan import Scan
from monai_triton.core.summary import briefly, summary
from monai_triton.finding.pacs import Pacs
from monai_triton.web.gateway.corrections import Corrections
from monai_triton.web.gateway.offers import Offer, Offers
from monai_triton.web.gateway.refusals import Refusal
from monai_triton.web.gateway.shelf import Shelf
from monai_triton.web.gateway.uploads import Uploads

T = TypeVar("T")

_SCANS_AT_ONCE = 8  # each is held in memory


@dataclass(frozen=True, kw_only=True)
class GatewaySettings:
    """The options of `monai-triton gateway`."""

    host: str
    port: int
    origins: tuple[str, ...]
    models: tuple[str, ...]  # the models to offer; if empty, all of them
    accept: tuple[str, ...]
    pacs: Pacs | None
    folder: Path
    upload_bytes: float
    quota_bytes: float
    keep_s: float


class Gateway:
    """The state of a running gateway, which all of its routes share."""

    def __init__(
        self, client: Client, settings: GatewaySettings, log: Callable[[str], None]
    ) -> None:
        self._client, self.settings, self.log = client, settings, log
        self.offers = Offers(client, settings.models, log)
        self.uploads = Uploads(settings.folder / "uploads", settings.quota_bytes, settings.keep_s)
        self.shelf = Shelf(settings.folder, settings.quota_bytes)
        self.corrections = Corrections(self.uploads, self.shelf)
        self.stopping = threading.Event()
        self.viewer_log: deque[tuple[str, str]] = deque(maxlen=1000)  # an address and a line

    @cached_property
    def _scans(self) -> anyio.CapacityLimiter:
        return anyio.CapacityLimiter(_SCANS_AT_ONCE)

    async def run_slow(self, work: Callable[[], T]) -> T:
        """Run slow work on a scan in threads of its own, so that no other call waits behind it."""
        return await anyio.to_thread.run_sync(work, limiter=self._scans)

    def segment(
        self, request: Request, offer: Offer, scan: Scan, mode: str, values: dict[str, int]
    ) -> tuple[NDArray[Any], SegmentationReport]:
        """Return a label map with three axes, and its report. Call this within `run_slow`."""

        def stop_if_gone(_: object) -> None:
            if self.stopping.is_set():
                raise Refusal(503, "the gateway is stopping", "run it again when it is back")
            if anyio.from_thread.run(request.is_disconnected):
                raise Refusal(408, "the viewer left before the mask was ready", "run it again")

        if mode not in offer.modes:
            raise Refusal(422, "the model has no such mode", f"choose {' or '.join(offer.modes)}")
        result = self._client.segment(
            scan,
            model=offer.model,
            version=offer.version,
            mode=mode,
            accept=self.settings.accept,
            progress=stop_if_gone,
        )
        labels = offer.label_map(scan.as_volume(result.mask), result.report, values)
        warnings = "".join(f" Warning: {w['message']}." for w in briefly(result.report["warnings"]))
        self.log_for_viewer(request, f"{offer.id}: {summary(result.report)}.{warnings}")
        return labels, result.report

    def log_for_viewer(self, request: Request, line: str) -> None:
        """Add a line to `/logs/`. Two of the three plugins show no error's text, and none a warning."""
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        self.viewer_log.append((address_of(request), f"{now} {line}"))


def address_of(request: Request) -> str:
    """Return the caller's address. For a proxy on loopback, uvicorn takes it from X-Forwarded-For."""
    return request.client.host if request.client else ""
