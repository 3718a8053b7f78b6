"""A PACS, over DICOMweb: fetch a series by its UID, and store a result back."""

import contextlib
import io
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from monai_triton._extras import needs_extra
from monai_triton.contract import Limits
from monai_triton.errors import MonaiTritonError, ScanError
from monai_triton.formats.files import File
from monai_triton.formats.found import Found
from monai_triton.formats.selection import Series
from monai_triton.scan import Scan
from monai_triton.transports.connection import check_token

with needs_extra("dicom", "DICOMweb"):
    import requests
    from dicomweb_client import DICOMwebClient

    from monai_triton.formats import dicom

logging.getLogger("dicomweb_client").addHandler(logging.NullHandler())
_STUDY_UID, _INSTANCES = "0020000D", "00201209"
_FAILED_INSTANCES = "FailedSOPSequence"


class PacsError(MonaiTritonError):
    """The PACS failed, which says nothing about the scan."""


class Pacs:
    """`url` may hold `user:password@`, which no message or record repeats."""

    def __init__(self, url: str, token: str | None, timeout_s: float) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("--pacs takes the http:// or https:// URL of a DICOMweb service")
        self.url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")
        self._login = (
            (unquote(parts.username), unquote(parts.password or "")) if parts.username else None
        )
        check_token(token, "MONAI_TRITON_PACS_TOKEN")
        self._token, self._timeout_s = token, timeout_s

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        with requests.Session() as session:
            session.auth = self._login
            session.request = partial(_with_timeout, session.request, self._timeout_s)  # type: ignore[method-assign]
            headers = {"Authorization": f"Bearer {self._token}"} if self._token else None
            client = DICOMwebClient(self.url, session=session, headers=headers)
            client.set_http_retry_params(max_attempts=2)
            try:
                yield client
            except requests.HTTPError as error:
                status = error.response.status_code if error.response is not None else error
                raise PacsError(f"{self.url} answered with HTTP {status}") from error
            except (requests.RequestException, ValueError) as error:
                raise PacsError(
                    f"{self.url} gives no DICOMweb answer ({type(error).__name__})"
                ) from error

    def find(self, uid: str) -> Found:
        name, stem = (
            f"{self.url}/series/{uid}",
            "".join(c for c in uid if c in "0123456789.") or "series",
        )
        with self._client() as client:
            matches = client.search_for_series(search_filters={"SeriesInstanceUID": uid})
        if len(matches) != 1:
            return Found(
                name,
                stem,
                (),
                ScanError(f"{self.url} has {len(matches)} series with the UID {uid}", "series"),
            )
        study, count = (
            matches[0].get(tag, {}).get("Value", [""])[0] for tag in (_STUDY_UID, _INSTANCES)
        )
        series = Series(uid, study, "", "", "", None, int(count or 0))
        return Found(name, stem, (), partial(self._read, series, name), series)

    def _read(self, series: Series, name: str, limits: Limits) -> Scan:
        files, total = [], 0
        with self._client() as client:
            as_stored = (("application/dicom", "*"),)
            for dataset in client.iter_series(series.study_uid, series.uid, media_types=as_stored):
                buffer = io.BytesIO()
                dataset.save_as(buffer)
                limits.check_bytes(total := total + buffer.tell())
                files.append(File(Path(str(dataset.SOPInstanceUID)), content=buffer.getvalue()))
        slices = [file for file in files if not dicom.summarise(file).not_a_slice]
        if not slices:
            raise ScanError(f"{name}: it holds no slices of a volume", "not_a_volume")
        return dicom.read_series(slices, name, limits)

    def store(self, dataset: Any) -> None:
        with self._client() as client:
            if client.store_instances([dataset]).get(_FAILED_INSTANCES):
                raise PacsError(f"{self.url} refused the {dataset.Modality}")


def _with_timeout(request: Any, timeout_s: float, *args: Any, **kwargs: Any) -> Any:
    return request(*args, **kwargs | {"timeout": timeout_s})
